"""The `ifci` study's checks and claims, and the tables that they rest on."""

from collections.abc import Iterator

import pandas as pd

from hwbed.core.claims import Claim, check, claim, claim_above, mean_of, unless_by_chance
from hwbed.methods.ifci.stages import STAGES

EXPECTED = {
    (3, "∅"): (56, 11, 0, 0),
    (4, "∅"): (2492, 248, 0, 0),
    (3, "∅, AB"): (74, 30, 4, 0),
    (4, "∅, A, B"): (5630, 2850, 0, 0),
    (4, "∅, AB"): (3997, 1269, 394, 30),
    (4, "∅, AB, BC"): (6736, 4284, 2199, 105),
}
"""From an earlier count by separate code: I-MAGs, classes, and those that I-FCI and the local rules leave."""
_COUNTS = "{:,} I-MAGs in {:,} classes; I-FCI incomplete on {:,}, the local rules on {}{:,}"
_ARMS = {"fci": "observational FCI"} | STAGES
_STEPS = (("fci", "ifci"), ("ifci", "local"), ("local", "enumeration"))
_SUBJECTS = {"fci": "observational FCI", "ifci": "I-FCI", "local": "the local rules"}


def of_classes(table: pd.DataFrame) -> Iterator[Claim]:
    total = table.sum(numeric_only=True)
    for statement, column, unit in (
        ("No stage sets a wrong mark or edge", "wrong_marks", "in"),
        ("The enumeration finds every compelled mark", "incomplete_enumeration", "incomplete of"),
        ("The enumeration lists as many I-MAGs as the class has", "miscounted", "miscounted of"),
    ):
        yield check(
            statement, "0", f"{total[column]:,} {unit} {total['classes']:,} classes", holds=not total[column]
        )
    for row in table.to_dict("records"):
        if expected := EXPECTED.get((row["nodes"], row["environments"])):
            found = tuple(row[name] for name in ("imags", "classes", "incomplete_ifci", "incomplete_local"))
            yield check(
                f"The counts for {row['nodes']} nodes and the environments {row['environments']}",
                _COUNTS.format(*expected[:3], "at most ", expected[3]),
                _COUNTS.format(*found[:3], "", found[3])
                + f", the enumeration on {row['incomplete_enumeration']:,}",
                holds=found[:3] == expected[:3] and found[3] <= expected[3],
            )
    if missed := total["incomplete_ifci"]:
        left = total["incomplete_local"]
        measured = f"they complete {missed - left:,} of {missed:,}"
        yield claim(
            "The local rules complete classes that I-FCI does not", "some", measured, holds=left < missed
        )


def trial_means(scores: pd.DataFrame) -> pd.DataFrame:
    """The ends of an interval are NaN with too few trials."""
    rows = []
    for (tests, density, arm), own in scores.groupby(["tests", "bidirected", "arm"], sort=False):
        row = {"tests": tests, "bidirected": density, "arm": _ARMS[str(arm)], "trials": len(own)}
        for name in ("shd", "f1"):
            interval = mean_of(own[name])[:3]
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), interval, strict=True))
        rows.append(row)
    return pd.DataFrame(rows).sort_values(["tests", "bidirected"], kind="stable", ignore_index=True)


def of_trials(scores: pd.DataFrame) -> Iterator[Claim]:
    for density, own in scores[scores["tests"] == "data"].groupby("bidirected"):
        for name, sign, words in (("shd", -1, "a lower SHD"), ("f1", 1, "a higher endpoint F1")):
            arms = own.pivot(index="repeat", columns="arm", values=name)
            for before, after in _STEPS:
                gains = sign * (arms[after] - arms[before]) + 0.0
                statement = (
                    f"On data with bidirected density {density:g}, {_SUBJECTS.get(after, 'the enumeration')} "
                    f"gave {words} than {_SUBJECTS[before]}"
                )
                yield unless_by_chance(claim_above(statement, gains, 0, "+.3f", over="trials"), gains)
