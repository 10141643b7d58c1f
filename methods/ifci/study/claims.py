"""The `ifci` study's checks and claims, and the tables that they rest on."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from hwbed.core.claims import Claim, check, claim, mean_of
from hwbed.methods.ifci.stages import STAGES
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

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
SHD_THAT_MATTERS = 0.2
"""One more right edge in every five graphs, which is about a fifth of what I-FCI gets wrong."""
_LOWER_SHD = partial(Comparison, measure="shd", better="lower", style="+.2f", is_count=True)
HEADLINE = _LOWER_SHD(
    "On data, the completed graph has a lower SHD than I-FCI's", arm="enumeration", rival="ifci"
)
_CONTROL = _LOWER_SHD("I-FCI has a lower SHD on all the rows than on half of them", arm="ifci", rival="half")
_STEPS = (
    _LOWER_SHD("On data, I-FCI has a lower SHD than observational FCI", arm="ifci", rival="fci"),
    _LOWER_SHD("On data, the local rules give a lower SHD than I-FCI", arm="local", rival="ifci"),
    _LOWER_SHD(
        "On data, the enumeration gives a lower SHD than the local rules", arm="enumeration", rival="local"
    ),
)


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


def _by_seed(scores: pd.DataFrame, *comparisons: Comparison) -> pd.DataFrame:
    """A seed's trials share their directed edges, so their mean is one sample. They must have both arms."""
    table = scores.pivot_table("shd", ["repeat", "bidirected"], "arm")
    wanted = list({arm: None for each in comparisons for arm in (each.arm, each.rival)})
    table = table.reindex(columns=wanted).dropna(subset=[comparisons[0].arm, comparisons[0].rival])
    means = table.groupby("repeat").mean().mask(table.isna().groupby("repeat").any())
    means = means.rename_axis(columns="arm")
    return means.melt(ignore_index=False, value_name="shd").reset_index()


def of_trials(scores: pd.DataFrame, samples: int) -> Iterator[Claim]:
    half = scores[(scores["rows"] == samples // 2) & (scores["arm"] == "ifci")].assign(arm="half")
    runs = pd.concat([scores[scores["rows"] == samples], half])
    yield from decide(_by_seed(runs, HEADLINE, _CONTROL), HEADLINE, _CONTROL, matters=SHD_THAT_MATTERS)
    for step in _STEPS:
        yield from compare(_by_seed(runs, step), [step])


def gains_by_rows(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the headline's gain at each number of rows. The oracle has infinitely many."""
    gains = {rows: HEADLINE.leads(_by_seed(own, HEADLINE)) for rows, own in scores.groupby("rows")}
    found = [(rows, *mean_of(leads)[:4]) for rows, leads in gains.items() if len(leads)]
    return pd.DataFrame(found, columns=["rows", "shd_gain", "low", "high", "seeds"])
