"""The `ace` study's claims, judged from a row for each method and seed."""

from collections.abc import Iterator
from typing import Literal

import pandas as pd

from hwbed.core.claims import Claim, claim_above, judge, median_of
from hwbed.methods.ace.names import METHODS
from hwbed.methods.shared.experiment.comparison import Comparison, compare, paired

TARGET = 0.15
_FEW_MODES = 30
# For each measure: what the better method does, which way is better, and how a lead is shown.
_MEASURES: dict[str, tuple[str, Literal["higher", "lower"], str]] = {
    "total_variation": ("ends at a lower total variation", "lower", "+.3f"),
    "modes": ("finds more modes", "higher", "+.1f"),
    "top_log_reward": ("finds better objects", "higher", "+.3g"),
    "log_z_error": ("ends nearer the exact log Z", "lower", "+.2f"),
}


def main_measure(runs: pd.DataFrame) -> str:
    return next(name for name in _MEASURES if name in runs)


def best_method(runs: pd.DataFrame) -> str:
    measure = main_measure(runs)
    medians = runs.groupby("method", sort=False)[measure].median()
    return str(medians.idxmax() if _MEASURES[measure][1] == "higher" else medians.idxmin())


def of_target(runs: pd.DataFrame, place: str) -> Claim:
    own = runs[runs["method"] == "ace"]
    budget, errors = own["evaluations"].max(), median_of(own["total_variation"])
    statement = f"On {place}, ACE's exact total variation is low after {budget:,} evaluations"
    return judge(statement, errors, ".3f", below=TARGET, expected=f"a median below {TARGET}")


def of_comparison(runs: pd.DataFrame, place: str) -> Iterator[Claim]:
    main, methods = main_measure(runs), list(runs["method"].unique())
    pairs = [(main, "ace", rival) for rival in methods if rival not in ("ace", "ace-even")]
    pairs += [(main, "ace-even", "ace"), (main, "ace-even", "tb"), ("log_z_error", "ace", "tb")]
    for measure, method, rival in pairs:
        words, better, style = _MEASURES[measure]
        statement = f"On {place}, {METHODS[method]} {words} than {METHODS[rival]}"
        few = measure == "modes" and runs[measure].max() < _FEW_MODES
        comparison = Comparison(statement, measure, method, rival, better, style, by="method", is_count=few)
        yield from compare(runs, [comparison])
    if "tb" in methods:
        times = paired(runs, "cpu_seconds", "ace", "tb", by="method")
        statement = f"On {place}, ACE takes longer than TB for as many evaluations: the ratio of CPU times"
        yield claim_above(statement, times["ace"] / times["tb"], 1, ".2f")
