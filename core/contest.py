"""Who wins a comparison, and where along a swept value the winner changes."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

TIE = 0.01
"""Results within this share of each other are a tie, where they have no error band."""


class Change(NamedTuple):
    at: float
    before: str
    """The earlier winner, or "tie"."""
    after: str


def rival_key(rivals: str, keys: Collection[str]) -> str:
    """Return the key that names the rivals, as `scheduler` or `scheduler.name` does, or ""."""
    return next((key for key in (rivals, f"{rivals}.name") if key in keys), "")


def is_tie(gain: Any, band: Any) -> Any:
    """Return whether two results, one `gain` above the other, are closer than the band."""
    return (gain <= band) & (gain >= 1 / (1 + band) - 1)


def leaders(values: "pd.Series[Any]", higher_is_better: bool, tie: float = TIE) -> list[Any]:
    """Return the rivals that tie with the best, in their given order."""
    best = values.max() if higher_is_better else values.min()
    return list(values.index[(values - best).abs() <= tie * values.abs().clip(upper=abs(best))])


def winner_changes(
    table: pd.DataFrame, higher_is_better: bool, *, log: bool, tie: ArrayLike = TIE
) -> list[Change]:
    """Find the changes in a table with a row per swept number, in order, and a column per rival.

    A winner stays until it is beaten by more than a tie. The change is placed where their
    relative difference crosses zero, interpolating on a linear or logarithmic axis. `tie` is one
    share, or one for each row.
    """
    ties = np.broadcast_to(tie, len(table))[table.notna().any(axis=1)]
    table = table.dropna(how="all")
    x = np.log(table.index.to_numpy(float)) if log else table.index.to_numpy(float)
    changes, since, holder = [], 0, None
    for row in range(len(table)):
        best = leaders(table.iloc[row], higher_is_better, ties[row])
        if holder is None:
            holder = best[0]
        if holder in best:
            continue
        # The challenger's relative lead over the holder, at each point since the holder took over.
        old, new = (table[name].to_numpy(float)[since : row + 1] for name in (holder, best[0]))
        lead = np.nan_to_num(2 * (new - old) / (np.abs(new) + np.abs(old) + 1e-300))
        lead *= 1 if higher_is_better else -1
        margins = 2 * ties[since : row + 1] / (2 + ties[since : row + 1])  # a tie, on the scale of `lead`
        had_led = bool((lead < -margins).any())
        if not had_led:
            lead -= margins
        behind = max(np.flatnonzero(lead[:-1] <= 0), default=len(lead) - 2)
        share = np.clip(lead[behind] / (lead[behind] - lead[behind + 1] or 1), 0, 1)
        at = x[since + behind] + share * (x[since + behind + 1] - x[since + behind])
        changes.append(
            Change(float(np.exp(at) if log else at), str(holder) if had_led else "tie", str(best[0]))
        )
        since, holder = row, best[0]
    return changes
