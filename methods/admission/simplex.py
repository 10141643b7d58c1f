"""The small linear programme that mixes columns within budgets, by the revised simplex method.

It keeps its basis as columns are added, so a round takes a pivot or two. That is what lets a gate solve
between requests: each call of SciPy's `linprog` starts afresh, and takes milliseconds.
"""

import numpy as np

from hwbed.core.arrays import Floats

_LEAST_GAIN, _LEAST_PIVOT, _LEAST_WEIGHT = 1e-12, 1e-10, 1e-12
_PIVOTS_A_ROW = 20


class Mixer:
    """Maximises Σ weight·gain, where the weights sum to 1 and each Σ weight·load is at most 1.

    The first column must fit by itself. One that would overrun a budget is shrunk until it does not, so
    that no number is above 1.
    """

    def __init__(self, budgets: int) -> None:
        self._slacks = self._count = budgets
        self._columns = np.eye(budgets + 64, budgets + 1)  # [columns, loads and then the weight's unit]
        self._gains = np.zeros(len(self._columns))
        self._basis = np.arange(budgets + 1)
        self._levels = np.zeros(budgets + 1)

    def add(self, gain: float, loads: Floats) -> None:
        if self._count == len(self._gains):
            self._columns = np.vstack([self._columns, self._columns])
            self._gains = np.append(self._gains, self._gains)
        shrink, column = 1 / max(1.0, *loads.tolist()), self._columns[self._count]
        column[:-1], column[-1], self._gains[self._count] = loads * shrink, shrink, gain * shrink
        self._count += 1

    def optimise(self) -> tuple[float, Floats]:
        """Return the best value, and what the whole of each budget is worth."""
        columns, gains, basis = self._columns[: self._count], self._gains[: self._count], self._basis
        least_gain = _LEAST_GAIN * gains.max()
        for pivots_left in range(_PIVOTS_A_ROW * len(basis), -1, -1):
            inverse = np.linalg.inv(columns[basis])
            self._levels, duals = np.maximum(inverse.sum(axis=0), 0), inverse @ gains[basis]
            reduced = gains - columns @ duals
            reduced[basis] = 0
            entering = reduced.argmax()
            if reduced[entering] <= least_gain or not pivots_left:
                break
            falls = columns[entering] @ inverse
            falling = (falls > _LEAST_PIVOT * falls.max()).nonzero()[0]
            # Of rows that reach zero together, this takes the steepest, which keeps the basis well formed.
            basis[falling[((self._levels[falling] + _LEAST_WEIGHT) / falls[falling]).argmin()]] = entering
        return float(self._levels @ gains[basis]), np.maximum(duals[:-1], 0)

    def weights(self) -> dict[int, float]:
        """Return the last optimum's columns, by their order of adding."""
        return {
            column - self._slacks: level * float(self._columns[column, -1])
            for column, level in sorted(zip(self._basis.tolist(), self._levels.tolist(), strict=True))
            if column >= self._slacks and level > _LEAST_WEIGHT
        }
