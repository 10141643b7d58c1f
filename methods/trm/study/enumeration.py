"""The surrogate's exact error, from every response of policies small enough to list them all."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.methods.trm.bounds import error_bounds

Tree = Sequence[Floats]
"""A policy. Level t has the next token's probabilities in each context: [vocabulary ** t, vocabulary]."""


@dataclass(frozen=True)
class Pair:
    """A rollout and a training policy. Arrays have an entry per response, in lexical order."""

    rollout: Floats
    trained: Floats
    surrogate: Floats
    """L is this times the rewards."""
    max_kl: float
    sequence_kl: float

    def error(self, rewards: Floats) -> float:
        return float((self.trained - self.rollout - self.surrogate) @ rewards)

    @property
    def worst_error(self) -> float:
        """Error is linear in the rewards, and its coefficients sum to 0: reward just the positive ones."""
        return self.error((self.trained - self.rollout > self.surrogate).astype(float))


def enumerate_pair(rollout: Tree, trained: Tree) -> Pair:
    reach, trained_reach, excess = np.ones(1), np.ones(1), np.zeros(1)
    max_kl = sequence_kl = 0.0
    for old, new in zip(rollout, trained, strict=True):
        step = (new - old) / old
        kl = (old * (step - np.log1p(step))).sum(axis=1)  # No term is negative, so none cancels.
        max_kl, sequence_kl = max(max_kl, float(kl.max())), sequence_kl + float(reach @ kl)
        reach, trained_reach = (reach[:, None] * old).ravel(), (trained_reach[:, None] * new).ravel()
        excess = (excess[:, None] + step).ravel()
    return Pair(reach, trained_reach, reach * excess, max_kl, sequence_kl)


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def random_pairs(count: int, longest: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a row per pair of policies: its worst error over all rewards in [0, 1], and its bounds.

    Logits are standard normal, and the trainer's differ by noise whose SD is log-uniform on [0.01, 2].
    Such pairs stay far inside the bounds. So every second pair has one distribution in all contexts,
    which makes the drift add up along a response and comes much closer.
    """
    rows = []
    for index in range(count):
        length, vocabulary = int(rng.integers(2, longest + 1)), int(rng.integers(2, 4))
        noise, aligned = np.exp(rng.uniform(np.log(0.01), np.log(2))), bool(index % 2)
        draws = [rng.normal(size=(2, vocabulary**level, vocabulary)) for level in range(length)]
        if aligned:
            draws = [np.broadcast_to(draws[0], draw.shape) for draw in draws]
        pair = enumerate_pair(
            [_softmax(logits) for logits, _ in draws],
            [_softmax(logits + noise * shift) for logits, shift in draws],
        )
        bounds = error_bounds(length, pair.max_kl, sequence_kl=pair.sequence_kl)
        shape = {"length": length, "vocabulary": vocabulary, "aligned": aligned}
        rows.append(shape | {"max_kl": pair.max_kl, "worst_error": pair.worst_error} | asdict(bounds))
    return pd.DataFrame(rows)
