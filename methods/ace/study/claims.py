"""The `ace` study's claims, judged from a row for each method and seed."""

from collections.abc import Iterator

import pandas as pd

from hwbed.core.claims import Claim, claim_above, judge, median_of, unless_by_chance
from hwbed.methods.ace.names import METHODS

TARGET = 0.15
_FEW_MODES = 30
# For each measure: what the better method does, its sign, and how a lead is shown.
_MEASURES = {
    "total_variation": ("ends at a lower total variation", -1, "+.3f"),
    "modes": ("finds more modes", 1, "+.1f"),
    "top_log_reward": ("finds better objects", 1, "+.3g"),
    "log_z_error": ("ends nearer the exact log Z", -1, "+.2f"),
}


def main_measure(runs: pd.DataFrame) -> str:
    return next(name for name in _MEASURES if name in runs)


def best_method(runs: pd.DataFrame) -> str:
    measure = main_measure(runs)
    return str((_MEASURES[measure][1] * runs.groupby("method", sort=False)[measure].median()).idxmax())


def of_target(runs: pd.DataFrame, place: str) -> Claim:
    own = runs[runs["method"] == "ace"]
    return judge(
        f"On {place}, ACE's exact total variation is low after {own['evaluations'].max():,} evaluations",
        median_of(own["total_variation"]),
        ".3f",
        below=TARGET,
        expected=f"a median below {TARGET}",
    )


def _beats(runs: pd.DataFrame, place: str, measure: str, method: str, rival: str) -> Claim:
    words, sign, style = _MEASURES[measure]
    table = runs.pivot(index="repeat", columns="method", values=measure)
    lead = sign * (table[method] - table[rival])
    judged = claim_above(f"On {place}, {METHODS[method]} {words} than {METHODS[rival]}", lead, 0, style)
    return (
        unless_by_chance(judged, lead) if measure == "modes" and runs[measure].max() < _FEW_MODES else judged
    )


def of_comparison(runs: pd.DataFrame, place: str) -> Iterator[Claim]:
    measure, methods = main_measure(runs), list(runs["method"].unique())
    for rival in methods:
        if rival not in ("ace", "ace-even"):
            yield _beats(runs, place, measure, "ace", rival)
    if "ace-even" in methods:
        yield from (
            _beats(runs, place, measure, "ace-even", rival) for rival in ("ace", "tb") if rival in methods
        )
    if "tb" in methods:
        if "log_z_error" in runs:
            yield _beats(runs, place, "log_z_error", "ace", "tb")
        times = runs.pivot(index="repeat", columns="method", values="cpu_seconds")
        statement = f"On {place}, ACE takes longer than TB for as many evaluations: the ratio of CPU times"
        yield claim_above(statement, times["ace"] / times["tb"], 1, ".2f")
