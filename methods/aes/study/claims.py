"""The `aes` study's checks and claims. Arms are compared seed by seed."""

from collections.abc import Iterator
from functools import cache

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check, claim_above
from hwbed.methods.aes.scheduler import Scheduler
from hwbed.methods.aes.study.arms import AUTOMATIC, DEFAULT, EXPLORES, FIXED, FORGETS, PAPER, TUNED, WINDOWED
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide

MATTERS = 0.05
"""The least gain in score that would matter. The paper reports 22% more area on this task."""
HEADLINE = "tuned AES scores higher than the best fixed temperature"
_NAMES = {
    FIXED: "the best fixed temperature",
    AUTOMATIC: "automatic tuning",
    FORGETS: "a learner that is told of each jump, and empties its replay buffer,",
    EXPLORES: "a learner that is told of each jump, and raises its temperature,",
}
_DETAILS = ((TUNED, AUTOMATIC), (DEFAULT, AUTOMATIC), (EXPLORES, FIXED), (PAPER, FIXED), (WINDOWED, TUNED))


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


def _higher(drift: str, arm: str, rival: str) -> Comparison:
    statement = f"{under(drift)}, {_NAMES.get(arm, arm)} scores higher than {_NAMES.get(rival, rival)}"
    return Comparison(statement, "score", arm, rival)


def of_main_drift(chosen: pd.DataFrame, drift: str, control: str) -> Iterator[Claim]:
    """Judge the headline, its control and the other arms, from each arm's `score`."""
    yield from decide(chosen, _higher(drift, TUNED, FIXED), _higher(drift, control, FIXED), matters=MATTERS)
    yield from compare(chosen, [_higher(drift, arm, rival) for arm, rival in _DETAILS if arm != control])


def of_other_drift(chosen: pd.DataFrame, drift: str) -> Iterator[Claim]:
    return compare(chosen, [_higher(drift, TUNED, FIXED)])


def of_task(chosen: pd.DataFrame, drift: str) -> Iterator[Claim]:
    """If learning on gains nothing, then the task does not test recovery."""
    fixed = chosen[chosen["arm"] == FIXED]
    if drift != "steady" and len(fixed):
        statement = (
            "the best fixed temperature's return is above that of its policy frozen before the first change"
        )
        yield claim_above(
            f"{under(drift)}, {statement}", fixed["late_area"] - fixed["frozen_area"], 0, "+,.1f"
        )
