"""One layer of experts: where its tokens go."""

import functools
import math
from statistics import NormalDist

import numpy as np

from hwbed.core.arrays import Floats

_DRAWS = 64


def visit_chances(popularity: Floats, k: int) -> Floats:
    """Return a token's chance of visiting each expert of the last axis.

    Chances sum to `k` and follow `popularity`, except that none can pass 1.
    """
    ranked = np.sort(popularity)[..., ::-1]
    rest = ranked[..., ::-1].cumsum(-1)[..., ::-1]
    # With the j most popular at 1, the rest share k − j. Too small a j would need a smaller factor.
    factor = ((k - np.arange(k)) / rest[..., :k]).max(-1, keepdims=True)
    return np.asarray(np.minimum(popularity * factor, 1.0))


def draw_visits(popularity: Floats, k: int, tokens: int, rng: np.random.Generator) -> Floats:
    """Return each expert's tokens. Experts are drawn apart, so they total `tokens` × `k` on average."""
    return np.asarray(rng.binomial(tokens, visit_chances(popularity, k)), float)


def by_gpu(visits: Floats, gpus: int) -> tuple[Floats, Floats]:
    """Return the visits to each GPU, and how many of its experts have any: [..., gpus] each."""
    held = visits.reshape(*visits.shape[:-1], gpus, -1)
    return held.sum(-1), (held > 0).sum(-1).astype(float)


def expected_maximum(count: int) -> float:
    """Return about how many deviations the largest of `count` normal draws is above their mean (Blom)."""
    return NormalDist().inv_cdf((count - 0.375) / (count + 0.25))


@functools.lru_cache(maxsize=64)
def _chances(experts: int, k: int, imbalance: float, seed: int) -> Floats:
    """Return [layers, experts], for log-normal popularity. A seed gives every K the same."""
    spread = math.sqrt(math.log1p(imbalance**2))
    return visit_chances(np.random.default_rng(seed).lognormal(0, spread, (_DRAWS, experts)), k)


@functools.lru_cache(maxsize=1 << 14)
def busiest_load(experts: int, k: int, gpus: int, tokens: float, imbalance: float, seed: int) -> float:
    """Return the mean load of the busiest of the `gpus` that divide the experts, over that of all."""
    if gpus == 1:
        return 1.0
    chances = _chances(experts, k, imbalance, seed).reshape(_DRAWS, gpus, -1)
    scatter = np.sqrt(tokens * (chances * (1 - chances)).sum(-1))
    visits = tokens * chances.sum(-1) + scatter * np.random.default_rng([seed, 1]).normal(size=scatter.shape)
    return max(float(visits.max(-1).mean()) * gpus / (tokens * k), 1.0)
