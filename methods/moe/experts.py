"""One layer of experts: where its tokens go."""

import numpy as np

from hwbed.core.arrays import Floats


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
