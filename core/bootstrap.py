"""AUROC, Spearman's ρ and means, with bootstrap intervals over groups of observations.

A group is what was sampled independently, such as a question with its replies, or a picture. A resample is a
row of weights: how often each observation's group was drawn. So a group stays together, and two statistics
that use the same weights are paired. Row 0 is the sample itself.
"""

from collections.abc import Sequence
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
        """Judge "the value exceeds `bound`", where `count` groups were resampled. `over` names them."""
        return judge(statement, bootstrapped(*self, count, over), style, above=bound)


def resamples(groups: ArrayLike) -> Floats:
    """Take each observation's group, and return weights, [1 + RESAMPLES, observations]."""
    kinds, which = np.unique(np.asarray(groups), return_inverse=True)
    drawn = np.random.default_rng(0).multinomial(len(kinds), np.full(len(kinds), 1 / len(kinds)), RESAMPLES)
    return np.vstack([np.ones(len(kinds)), drawn])[:, which]


def mean(values: ArrayLike, weights: Floats) -> Floats:
    return ratio(weights @ np.asarray(values, float), weights.sum(1))


def auroc(scores: ArrayLike, labels: ArrayLike, weights: Floats) -> Floats:
    """Return the chance that a positive outscores a negative, with a tie as half."""
    positive = weights * np.asarray(labels, bool)
    pairs = positive.sum(1) * (weights - positive).sum(1)
    return 0.5 + ratio((positive * _centred_ranks(scores, weights)).sum(1), pairs)


def auroc_between(positives: Sequence[float], negatives: Sequence[float]) -> float:
    """Return the AUROC of two sets of scores, with no resampling."""
    labels = [True] * len(positives) + [False] * len(negatives)
    return float(auroc([*positives, *negatives], labels, np.ones((1, len(labels))))[0])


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
