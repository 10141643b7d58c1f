"""Area, drop and recovery time from a return curve, and the choice among tuned values.

No measure divides by a return, so all of them make sense for negative ones.
"""

from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.methods.aes.patterns import PHASES, has_jumps
from hwbed.methods.aes.study.arms import FIXED
from hwbed.methods.aes.study.settings import Aes

WORLD = ["drift", "size"]
MEANS = [
    *("area", "late_area", "frozen_area", "drop", "recovery", "frozen_recovery", "unrecovered"),
    *("temperature", "at_minimum", "at_maximum"),
]


def after_changes(returns: Floats, floor: Floats, tolerance: float) -> dict[str, float]:
    """Return means over the four changes. The curve has equally many checkpoints in each fifth of training.

    The last checkpoint of a fifth is just after its change, before any learning in the new world.

    drop         the mean over the quarter of a phase before the change, less the lowest return in the quarter
                 after it; at least 0
    recovery     the share of training from the change until the return, at or past that lowest point, is
                 within `tolerance` × |R| of R, the run's best mean before any change so far
    unrecovered  the share of changes where that does not happen before the next one. Each counts as a whole
                 phase. So does one where R is no better than `floor`, as there was nothing to recover.
    """
    length = len(returns) // PHASES
    quarter = max(length // 4, 1)
    best, rows = -np.inf, []
    for change in range(length - 1, len(returns) - 1, length):
        before, after = slice(change - quarter, change), returns[change : change + length]
        best = max(best, returns[before].mean())
        lowest = int(after[:quarter].argmin())
        good = after >= best - tolerance * abs(best)
        back = [0] if good[lowest] else lowest + np.flatnonzero(good[lowest:])
        recovered = len(back) > 0 and best > floor[before].mean()
        wait = back[0] if recovered else length
        rows.append((max(returns[before].mean() - after[lowest], 0), wait / len(returns), not recovered))
    return dict(zip(("drop", "recovery", "unrecovered"), np.mean(rows, axis=0).tolist(), strict=True))


def areas(curve: pd.DataFrame, first_late: int) -> dict[str, float]:
    """Return the means over a finished run's checkpoints."""
    columns = {name: curve[name].to_numpy() for name in curve}
    return {
        "area": columns["return"].mean(),
        "late_area": columns["return"][first_late:].mean(),
        "frozen_area": columns["frozen_return"][first_late:].mean(),
        "temperature": curve["temperature"].mean(),
        "at_minimum": columns["at_minimum"][-1],
        "at_maximum": columns["at_maximum"][-1],
    }


def table_of_runs(settings: Aes, curves: pd.DataFrame, yardsticks: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Return a row for each finished run, and how many others there are."""
    weak = yardsticks[yardsticks["policy"] != "near-optimal"]
    floors = weak.groupby([*WORLD, "repeat", "step"], dropna=False)["return"].max().rename("floor")
    keys, rows = [*WORLD, "arm", "value", "repeat"], []
    each_run = curves.merge(floors.reset_index()).groupby(keys, sort=False, dropna=False)
    tolerance, count = settings.evaluation.tolerance, len(settings.checkpoints)
    for labels, curve in each_run:
        if len(curve) < count:
            continue
        row: dict[str, Any] = dict(zip(keys, labels, strict=True)) | areas(curve, settings.first_late)
        if row["drift"] == "steady" or has_jumps(row["drift"]):
            floor = curve["floor"].to_numpy()
            row |= after_changes(curve["return"].to_numpy(), floor, tolerance)
            row["frozen_recovery"] = after_changes(curve["frozen_return"].to_numpy(), floor, tolerance)[
                "recovery"
            ]
        rows.append(row)
    return pd.DataFrame(rows).reindex(columns=[*keys, *MEANS]), len(each_run.size()) - len(rows)


def _at_best_value(runs: pd.DataFrame, judges: pd.DataFrame) -> pd.DataFrame:
    return runs[runs["value"].isin([judges.groupby("value", dropna=False)["late_area"].mean().idxmax()])]


def held_out(runs: pd.DataFrame, judges: pd.DataFrame) -> pd.DataFrame:
    """Of one arm's runs, keep the even seeds' at the value that is best on the odd `judges`, and the reverse.

    Leaving out one seed at a time would not do. Where two values nearly tie, each seed would then get the one
    at which it did worse. A lone seed chooses for itself.
    """
    if judges.empty:
        return runs.iloc[:0]
    halves = []
    for parity in (0, 1):
        others = judges[judges["repeat"] % 2 != parity]
        halves.append(_at_best_value(runs[runs["repeat"] % 2 == parity], others if len(others) else judges))
    return pd.concat(halves)


def tuned(runs: pd.DataFrame) -> pd.DataFrame:
    """Of one arm's runs, keep those at the value that is best in hindsight, and add `held_out_area`."""
    kept = _at_best_value(runs, runs)
    return kept.assign(
        held_out_area=kept["repeat"].map(held_out(runs, runs).set_index("repeat")["late_area"])
    )


def scored(chosen: pd.DataFrame, yardsticks: pd.DataFrame) -> pd.DataFrame:
    """Add `score`: the held-out area, from the random policy's 0 to the best fixed temperature's 1.

    `span` is the return between those two. It is NaN where the random policy is no worse.
    """
    random = yardsticks[yardsticks["policy"] == "random"].groupby(WORLD, dropna=False)["late_return"].mean()
    fixed = chosen[chosen["arm"] == FIXED].groupby(WORLD, dropna=False)["held_out_area"].mean()
    table = chosen.merge(random.rename("zero").reset_index()).merge(
        fixed.rename("one").reset_index(), how="left"
    )
    span = (table["one"] - table["zero"]).where(table["one"] > table["zero"])
    return table.assign(span=span, score=(table["held_out_area"] - table["zero"]) / span)
