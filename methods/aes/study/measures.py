"""Area, drop and recovery time from a return curve, and the choice among tuned values.

No measure divides by a return, so all of them make sense for negative ones.
"""

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.methods.aes.patterns import PHASES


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


def _best(runs: pd.DataFrame) -> object:
    return runs.groupby("value", dropna=False)["area"].mean().idxmax()


def at_best_value(runs: pd.DataFrame) -> pd.DataFrame:
    """Of one arm's runs, keep those at the value with the best mean area.

    Hindsight flatters that area. `held_out_area` has none: each seed takes the other seeds' best value.
    """
    held_out = {}
    for repeat, own in runs.groupby("repeat"):
        if len(others := runs[runs["repeat"] != repeat]):
            held_out[repeat] = own[own["value"].isin([_best(others)])]["area"].mean()
    kept = runs[runs["value"].isin([_best(runs)])]
    return kept.assign(held_out_area=kept["repeat"].map(held_out).astype(float))
