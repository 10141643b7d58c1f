"""Who wins a comparison, and where along a swept value the winner changes."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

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


def leading_rivals(values: NDArray[np.float64], higher_is_better: bool, tie: Any) -> NDArray[np.bool]:
    """Mark the rivals, along the last axis, that tie with the best. NaN never does."""
    best = (np.fmax if higher_is_better else np.fmin).reduce(values, axis=-1, keepdims=True, initial=np.nan)
    with np.errstate(invalid="ignore"):
        leading: NDArray[np.bool] = abs(values - best) <= tie * np.minimum(abs(values), abs(best))
    return leading


def barred_leaders(
    values: NDArray[np.float64], overloaded: NDArray[np.bool], higher_is_better: bool, tie: Any
) -> NDArray[np.bool]:
    """Mark the overloaded rivals, along the last axis, that would lead or tie with one that keeps up.

    An overloaded server can have the lowest latency per token, by leaving requests in its queue.
    """
    keeping_up = np.where(overloaded, np.nan, values)
    best = (np.fmax if higher_is_better else np.fmin).reduce(keeping_up, axis=-1, keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        is_better = values > best if higher_is_better else values < best
        barred: NDArray[np.bool] = overloaded & (is_better | is_tie(values / best - 1, tie))
    return barred


def leaders(values: "pd.Series[Any]", higher_is_better: bool, tie: float = TIE) -> list[Any]:
    """Return the rivals that tie with the best, in their given order."""
    return list(values.index[leading_rivals(values.to_numpy(float), higher_is_better, tie)])


def winner_changes(
    table: pd.DataFrame, higher_is_better: bool, *, log: bool, tie: ArrayLike = TIE
) -> list[Change]:
    """Find the changes in a table with a row per swept number, in order, and a column per rival.

    A winner stays until it is beaten by more than a tie. The change is placed where their
    relative difference crosses zero, interpolating on a linear or logarithmic axis. `tie` is one
    share, or one for each row.
    """
    values, ties = table.to_numpy(float)[None], np.broadcast_to(tie, (1, len(table)))
    found = changes_by_table(values, list(table.index), list(table.columns), higher_is_better, log, ties)
    return found.get(0, [])


def changes_by_table(
    values: NDArray[np.float64],  # [table, swept number, rival]
    numbers: Sequence[float],
    rivals: Sequence[Any],
    higher_is_better: bool,
    log: bool,
    ties: NDArray[Any],  # [table, swept number]
) -> dict[int, list[Change]]:
    """`winner_changes` for many tables at once. Those with a steady winner are left out."""
    x = np.log(np.array(numbers, float)) if log else np.array(numbers, float)
    leading = leading_rivals(values, higher_is_better, ties[..., None])
    decided, tables = np.asarray(leading.any(axis=2)), np.arange(len(values))
    if not decided.any():
        return {}
    first = leading[tables, decided.argmax(axis=1)].argmax(axis=1)
    sign, found = (1 if higher_is_better else -1), {}
    for table in np.flatnonzero((decided & ~leading[tables, :, first]).any(axis=1)).tolist():
        rows = decided[table]
        changes = _changes(sign * values[table, rows], leading[table, rows], ties[table, rows], x[rows])
        found[table] = [
            Change(
                float(np.exp(at) if log else at), "tie" if old is None else str(rivals[old]), str(rivals[new])
            )
            for at, old, new in changes
        ]
    return found


def _changes(
    scores: NDArray[np.float64], leading: NDArray[np.bool], ties: NDArray[Any], x: NDArray[np.float64]
) -> Iterator[tuple[float, int | None, int]]:
    """Yield each change's place, the earlier winner unless it had only tied, and the later one."""
    since, holder = 0, int(leading[0].argmax())
    for row, leads in enumerate(leading.tolist()):
        if leads[holder]:
            continue
        # The challenger's relative lead over the holder, at each point since the holder took over.
        old, new = (scores[since : row + 1, rival] for rival in (holder, leads.index(True)))
        lead = 2 * (new - old) / (abs(new) + abs(old) + 1e-300)
        lead[np.isnan(lead)] = 0
        margins = 2 * ties[since : row + 1] / (2 + ties[since : row + 1])  # a tie, on the scale of `lead`
        had_led = bool((lead < -margins).any())
        gaps = (lead if had_led else lead - margins).tolist()
        behind = max((at for at, gap in enumerate(gaps[:-1]) if gap <= 0), default=len(gaps) - 2)
        share = min(max(gaps[behind] / (gaps[behind] - gaps[behind + 1] or 1), 0), 1)
        at = x[since + behind] + share * (x[since + behind + 1] - x[since + behind])
        yield at, holder if had_led else None, leads.index(True)
        since, holder = row, leads.index(True)
