"""The `ace` study's claims, judged from a row for each method and seed."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import pandas as pd

from hwbed.core.claims import Claim
from hwbed.methods.ace.names import BEST_OBJECTS, CONTROL, METHODS
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

MATTERS = 0.1
"""The smallest gain that matters: a tenth of the rival's figure, or 0.1 in log reward."""
_FEW_MODES = 30


class Measure(NamedTuple):
    name: str
    words: str
    style: str
    winner: str
    """What the better method does."""
    better: Literal["higher", "lower"] = "higher"
    is_relative: bool = True
    """A lead is a share of the rival's mean."""


_MEASURES = (
    Measure("total_variation", "exact total variation", ".3f", "ends at a lower total variation", "lower"),
    Measure("modes", "count of modes found", ",.0f", "finds more modes"),
    Measure(
        "top_log_reward",
        f"mean log reward over its best {BEST_OBJECTS} objects",
        ".4g",
        "finds better objects",
        is_relative=False,
    ),
)


def main_measure(runs: pd.DataFrame) -> Measure:
    return next(each for each in _MEASURES if each.name in runs)


def _comparison(runs: pd.DataFrame, statement: str, method: str, rival: str) -> Comparison:
    """Compare in the column that `_in_units_of` adds."""
    measure = main_measure(runs)
    style = "+.1%" if measure.is_relative else "+.3g"
    few = measure.name == "modes" and runs["modes"].max() < _FEW_MODES
    return Comparison(statement, "scaled", method, rival, measure.better, style, by="method", is_count=few)


def _in_units_of(runs: pd.DataFrame, rival: str) -> pd.DataFrame:
    measure = main_measure(runs)
    unit = runs.loc[runs["method"] == rival, measure.name].mean() if measure.is_relative else 1
    return runs.assign(scaled=runs[measure.name] / (unit or 1))  # A rival may find no mode at all.


def _ahead(runs: pd.DataFrame, place: str, rival: str) -> Comparison:
    statement = f"On {place}, ACE {main_measure(runs).winner} than {METHODS[rival]}"
    return _comparison(runs, statement, "ace", rival)


def of_headline(runs: pd.DataFrame, place: str, extra: float) -> list[Claim]:
    """The control has the share `extra` more evaluations than the tempered explorer."""
    known = f"On {place}, the tempered explorer {main_measure(runs).winner} with {extra:.0%} more evaluations"
    headline, control = _ahead(runs, place, "tempered"), _comparison(runs, known, CONTROL, "tempered")
    return decide(_in_units_of(runs, "tempered"), headline, control, matters=MATTERS)


def of_rivals(runs: pd.DataFrame, place: str, rivals: list[str]) -> Iterator[Claim]:
    for rival in rivals:
        yield from compare(_in_units_of(runs, rival), [_ahead(runs, place, rival)])
