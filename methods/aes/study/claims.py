"""The `aes` study's checks and claims. Arms are compared seed by seed."""

from collections.abc import Iterator
from functools import cache
from typing import Literal

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check, claim_above
from hwbed.methods.aes.scheduler import Scheduler
from hwbed.methods.aes.study.arms import AUTOMATIC, DEFAULT, FIXED, PAPER, TUNED, WINDOWED
from hwbed.methods.shared.experiment.comparison import Comparison, compare, lead

JUMPING = ("abrupt", "mixed")
NAMES = {FIXED: "the best fixed temperature", AUTOMATIC: "automatic tuning"}
_RIVALS = (
    *((arm, rival) for arm in (DEFAULT, PAPER, TUNED) for rival in (AUTOMATIC, FIXED)),
    (WINDOWED, TUNED),
)
# For each measure: what the better arm does, which way is better, and how a lead is shown.
_MEASURES: dict[str, tuple[str, Literal["higher", "lower"], str]] = {
    "area": ("has more area than", "higher", "+,.1f"),
    "drop": ("drops less than", "lower", "+,.1f"),
    "recovery": ("recovers sooner than", "lower", "+.1%"),
}


def _last_temperature(proxies: list[float]) -> float:
    scheduler = Scheduler.paper()
    return [scheduler.update(proxy) for proxy in proxies][-1]


@cache
def of_scheduler() -> tuple[Claim, ...]:
    first = Scheduler.paper()
    first.update(np.arange(1, 11) / 100)
    fades = "updates at 0.01, a hundred at 1 raise λ from 0.1 to"
    cases = (
        ("Errors of 0.01, 0.02, …, 0.1 give the proxy", 0.091, first.smoothed_error),
        ("Proxies of 0.04, 0.04 and 0.64 give λ", 0.223607, _last_temperature([0.04, 0.04, 0.64])),
        ("Four times those errors give twice that", 0.447214, _last_temperature([0.16, 0.16, 2.56])),
        (f"After 100 {fades}", 0.641488, _last_temperature([0.01] * 100 + [1] * 100)),
        (f"After 10,000 {fades}", 0.133980, _last_temperature([0.01] * 10_000 + [1] * 100)),
    )
    return tuple(
        check(statement, f"{exact:.6f}", f"{found:.6f}", holds=abs(found - exact) < 1e-6)
        for statement, exact, found in cases
    )


def under(drift: str) -> str:
    return "With no drift" if drift == "steady" else f"Under {drift} drift"


def over_yardstick(runs: pd.DataFrame, yardsticks: pd.DataFrame, drift: str, policy: str) -> Claim:
    """Judge the weakest of all a seed's runs, at any value tried."""
    floor = yardsticks[yardsticks["policy"] == policy].groupby("repeat")["return"].mean()
    margins = (runs.groupby("repeat")["area"].min() - floor).dropna()
    statement = f"{under(drift)}, each seed's weakest run has more area than the {policy} policy"
    return claim_above(statement, margins, 0, "+,.1f")


def over_frozen(chosen: pd.DataFrame, drift: str) -> Claim:
    """If learning on gains nothing, then drop and recovery say little about tracking."""
    gains = (chosen["late_area"] - chosen["frozen_area"]).groupby(chosen["repeat"]).mean()
    statement = f"{under(drift)}, the arms do better than their own policies frozen before the first change"
    return claim_above(statement, gains, 0, "+,.1f")


def of_arms(chosen: pd.DataFrame, drift: str) -> Iterator[Claim]:
    for measure in _MEASURES if drift in JUMPING else ["area"]:
        words, better, style = _MEASURES[measure]
        for arm, rival in _RIVALS:
            statement = f"{under(drift)}, {arm} {words} {NAMES.get(rival, rival)}"
            yield from compare(chosen, [Comparison(statement, measure, arm, rival, better, style)])


def of_control(drifting: pd.DataFrame, steady: pd.DataFrame, drift: str) -> Iterator[Claim]:
    """A gain that is as large with no drift does not come from tracking it."""
    for arm, rival in ((DEFAULT, AUTOMATIC), (PAPER, AUTOMATIC), (TUNED, FIXED)):
        if len(extra := (lead(drifting, "area", arm, rival) - lead(steady, "area", arm, rival)).dropna()):
            statement = f"{under(drift)}, {arm} gains more area on {NAMES[rival]} than it does with no drift"
            yield claim_above(statement, extra, 0, "+,.1f")
