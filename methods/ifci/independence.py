"""Tests on data: for independence within environments, and for invariance between them."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Real

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtr, fdtrc

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.ifci.design import Design
from hwbed.methods.ifci.graphs import bits
from hwbed.methods.ifci.skeleton import Test

IndependenceTest = Callable[[pd.DataFrame, str, str, list[str]], float]
InvarianceTest = Callable[[pd.DataFrame, pd.DataFrame, str, list[str]], float]
_SMALLEST = 1e-300


class Gaussian:
    """Tests that are exact, or nearly, for linear-Gaussian data. They allow for heavy tails."""

    def __init__(self, design: Design, frames: Sequence[pd.DataFrame]) -> None:
        tables = [frame.to_numpy(float) for frame in frames]
        scale = np.max([np.abs(table).max(axis=0) for table in tables], axis=0)
        tables = [table / scale for table in tables]
        means = np.array([table.mean(axis=0) for table in tables])
        self.rows = np.array([len(table) for table in tables])
        self.centred = [(table - mean).T.copy() for table, mean in zip(tables, means, strict=True)]
        self.scatter = np.array([each @ each.T for each in self.centred])
        self.first_root = len(design.variables)
        pairs = [(root, *pair) for root, own in enumerate(design.pairs.values()) for pair in own]
        self.root, self.first, self.second = np.array(pairs, int).reshape(-1, 3).T
        weight = (1 / self.rows[self.first] + 1 / self.rows[self.second]) ** -0.5
        self.shift = (means[self.first] - means[self.second]) * weight[:, None]  # [pairs, variables]
        self._invariances = lru_cache(maxsize=1 << 16)(self._of_every_root)

    def _scatter_of(self, given: int, *last: int) -> Floats:
        order = [*bits(given), *last]
        return self.scatter.take(order, axis=1).take(order, axis=2)

    def independence(self, a: int, b: int, given: int) -> float:
        """Fisher's z in each environment. The sum of their squares is chi-squared, whatever their signs."""
        factor = np.linalg.cholesky(self._scatter_of(given, a, b))
        z = np.arcsinh(factor[:, -1, -2] / factor[:, -1, -1])  # artanh of the partial correlation
        return float(chdtrc(len(z), z**2 @ (self.rows - given.bit_count() - 3)))

    def invariance(self, y: int, root: int, given: int) -> float:
        """Chow's test of equal regressions, and an F test of equal residual variances.

        Tippett's rule joins them: it is exact for Gaussian noise, and safe when skew makes the two agree.
        Heavy tails make a variance less certain, so its freedom shrinks by 2/(kurtosis − 1) (Box, 1953).
        """
        return float(self._invariances(y, given)[root - self.first_root])

    def _kurtoses(self, scatter: Floats, y: int, given: int) -> Floats:
        """Return the kurtosis of y's residuals in each environment."""
        weights = np.zeros((len(self.rows), self.first_root))
        # The last row of the factor's inverse makes the residuals, with a sum of squares of 1.
        weights[:, [*bits(given), y]] = np.linalg.inv(np.linalg.cholesky(scatter))[:, -1]
        # BLAS would start threads for these, which slow the other workers.
        squares = (np.einsum("v,vr", *pair) ** 2 for pair in zip(weights, self.centred, strict=True))
        return np.array([len(each) * np.einsum("r,r", each, each) for each in squares])

    def _of_every_root(self, y: int, given: int) -> Floats:
        scatter, terms = self._scatter_of(given, y), given.bit_count() + 1
        residual, freedom = np.linalg.cholesky(scatter)[:, -1, -1] ** 2, self.rows - terms
        i, j = self.first, self.second
        # The pooled fit adds the shift of the means as a rank-one update, which survives a huge shift.
        factor = np.linalg.cholesky(scatter[i] + scatter[j])
        shift = np.linalg.solve(factor, self.shift[:, [*bits(given), y], None])[..., 0] ** 2
        pooled = factor[:, -1, -1] ** 2 * (1 + shift[:, -1] / (1 + shift[:, :-1].sum(axis=1)))
        gain, both = np.maximum(pooled / (residual[i] + residual[j]) - 1, 0), freedom[i] + freedom[j]
        chow = fdtrc(terms, both, gain * both / terms)
        variance, certain = residual / freedom, freedom * 2 / (self._kurtoses(scatter, y, given).clip(3) - 1)
        below = fdtr(certain[i], certain[j], variance[i] / variance[j])
        least = np.minimum(chow, 2 * np.minimum(below, 1 - below))
        evidence = -2 * np.log(np.maximum(least * (2 - least), _SMALLEST))
        return np.asarray(chdtrc(2 * np.bincount(self.root), np.bincount(self.root, evidence)))


def _joined(name: str, p_values: Sequence[object]) -> float:
    """Join the p-values that a user's test gave on separate rows, by Fisher's method."""
    evidence = 0.0
    for p_value in p_values:
        if not isinstance(p_value, Real) or isinstance(p_value, bool) or not 0 <= float(p_value) <= 1:
            raise InputError(f"{name} must return a p-value from 0 to 1; got {p_value!r}.")
        evidence -= 2 * math.log(max(float(p_value), _SMALLEST))
    return float(chdtrc(2 * len(p_values), evidence))


def data_test(
    design: Design,
    frames: Sequence[pd.DataFrame],
    independence: IndependenceTest | None,
    invariance: InvarianceTest | None,
) -> Test:
    """Return the search's test, given a frame for each environment. None stands for a Gaussian test."""
    names = design.variables
    gaussian = lru_cache(lambda: Gaussian(design, frames))

    def test(a: int, b: int, given: int) -> float:
        if b not in design.targets:
            if independence is None:
                return gaussian().independence(a, b, given)
            found = [independence(frame, names[a], names[b], list(design.names(given))) for frame in frames]
            return _joined("independence_test", found)
        if invariance is None:
            return gaussian().invariance(a, b, given)
        pairs = design.pairs[design.targets[b]]
        found = [invariance(frames[i], frames[j], names[a], list(design.names(given))) for i, j in pairs]
        return _joined("invariance_test", found)

    return test
