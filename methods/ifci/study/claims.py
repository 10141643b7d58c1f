"""The `ifci` study's checks and claims, and the tables that they rest on."""

from collections.abc import Iterator
from itertools import pairwise, product
from typing import Literal

import pandas as pd

from hwbed.core.claims import Claim, check, claim, mean_of
from hwbed.methods.ifci.stages import STAGES
from hwbed.methods.shared.experiment.comparison import Comparison, compare

EXPECTED = {
    (3, "∅"): (56, 11, 0, 0),
    (4, "∅"): (2492, 248, 0, 0),
    (3, "∅, AB"): (74, 30, 4, 0),
    (4, "∅, A, B"): (5630, 2850, 0, 0),
    (4, "∅, AB"): (3997, 1269, 394, 30),
    (4, "∅, AB, BC"): (6736, 4284, 2199, 105),
}
"""Counted by separate code: I-MAGs, classes, and the classes that I-FCI and the local rules leave open."""
_COUNTS = "{:,} I-MAGs in {:,} classes; I-FCI incomplete on {:,}, the local rules on {}"
_ARMS = {"fci": "observational FCI"} | STAGES
_SUBJECTS = _ARMS | {"local": "the local rules", "enumeration": "the enumeration"}
_BETTER: dict[str, Literal["lower", "higher"]] = {"shd": "lower", "f1": "higher"}
_WORDS = {"shd": "a lower SHD", "f1": "a higher endpoint F1"}


def of_classes(table: pd.DataFrame) -> Iterator[Claim]:
    total = table.sum(numeric_only=True)
    for statement, column, unit in (
        ("No stage sets a wrong mark or edge", "wrong_marks", "in"),
        ("The enumeration finds every compelled mark", "incomplete_enumeration", "incomplete of"),
        ("The enumeration lists as many I-MAGs as the class has", "miscounted", "miscounted of"),
    ):
        measured = f"{total[column]:,} {unit} {total['classes']:,} classes"
        yield check(statement, "0", measured, holds=not total[column])
    for row in table.to_dict("records"):
        if expected := EXPECTED.get((row["nodes"], row["environments"])):
            found = tuple(row[name] for name in ("imags", "classes", "incomplete_ifci", "incomplete_local"))
            statement = f"The counts for {row['nodes']} nodes and the environments {row['environments']}"
            wanted = _COUNTS.format(*expected[:3], f"at most {expected[3]:,}")
            measured = _COUNTS.format(*found[:3], f"{found[3]:,}")
            measured += f", the enumeration on {row['incomplete_enumeration']:,}"
            agrees = found[:3] == expected[:3] and found[3] <= expected[3]
            yield check(statement, wanted, measured, holds=agrees)
    if missed := total["incomplete_ifci"]:
        left = total["incomplete_local"]
        statement = "The local rules complete classes that I-FCI does not"
        yield claim(statement, "some", f"they complete {missed - left:,} of {missed:,}", holds=left < missed)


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
        for (measure, better), (before, after) in product(_BETTER.items(), pairwise(_SUBJECTS)):
            result = f"{_SUBJECTS[after]} gave {_WORDS[measure]} than {_SUBJECTS[before]}"
            statement = f"On data with bidirected density {density:g}, {result}"
            step = Comparison(statement, measure, after, before, better, "+.3f", over="trials", is_count=True)
            yield from compare(own, [step])
