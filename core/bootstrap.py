"""AUROC, Spearman's ρ and means, with bootstrap intervals over questions.

A resample is a row of weights: how often each generation's question was drawn. So one question's replies
stay together, and two scores that use the same weights are paired. Row 0 is the sample itself.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.arrays import Floats
from hwbed.core.claims import Claim, bootstrapped, judge

RESAMPLES = 1000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, resampled: Floats) -> "Estimate":
        """Take a statistic under each row of weights. Resamples on which it is undefined are left out."""
        if not len(defined := resampled[1:][np.isfinite(resampled[1:])]):
            return cls(np.nan, np.nan, np.nan)
        return cls(float(resampled[0]), *np.percentile(defined, [2.5, 97.5]).tolist())

    def text(self, style: str = ".3f") -> str:
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"

    def above(
        self, statement: str, bound: float, style: str, count: int, *, over: str = "questions"
    ) -> Claim:
        """Judge "the value exceeds `bound`", where `count` questions were resampled."""
        return judge(statement, bootstrapped(*self, count, over), style, above=bound)


def resamples(questions: ArrayLike) -> Floats:
    """Return weights, [1 + RESAMPLES, generations]."""
    kinds, which = np.unique(np.asarray(questions), return_inverse=True)
    drawn = np.random.default_rng(0).multinomial(len(kinds), np.full(len(kinds), 1 / len(kinds)), RESAMPLES)
    return np.vstack([np.ones(len(kinds)), drawn])[:, which]


def mean(values: ArrayLike, weights: Floats) -> Floats:
    return ratio(weights @ np.asarray(values, float), weights.sum(1))


def auroc(scores: ArrayLike, labels: ArrayLike, weights: Floats) -> Floats:
    """Return the chance that a positive outscores a negative, with a tie as half."""
    positive = weights * np.asarray(labels, bool)
    pairs = positive.sum(1) * (weights - positive).sum(1)
    return 0.5 + ratio((positive * _centred_ranks(scores, weights)).sum(1), pairs)


def spearman(first: ArrayLike, second: ArrayLike, weights: Floats) -> Floats:
    x, y = _centred_ranks(first, weights), _centred_ranks(second, weights)
    return ratio((weights * x * y).sum(1), np.sqrt((weights * x * x).sum(1) * (weights * y * y).sum(1)))


def _centred_ranks(values: ArrayLike, weights: Floats) -> Floats:
    _, which, counts = np.unique(np.asarray(values, float), return_inverse=True, return_counts=True)
    tied = np.add.reduceat(weights[:, np.argsort(which)], counts.cumsum() - counts, axis=1)
    ranks: Floats = tied.cumsum(1) - tied / 2 - tied.sum(1, keepdims=True) / 2
    return ranks[:, which]


def ratio(top: Floats, bottom: Floats) -> Floats:
    quotient: Floats = np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)
    return quotient
