"""Draws the study's bit targets and knapsacks."""

import numpy as np

from hwbed.methods.ace.environments import Knapsack
from hwbed.methods.ace.names import BYTES

_GREEDY_STARTS = 2000


def random_targets(bits: int, count: int, rng: np.random.Generator) -> list[list[int]]:
    """Return distinct strings made of five bytes, as in Malkin et al., so that one mode hints at others."""
    targets: dict[str, None] = {}
    while len(targets) < count:
        targets["".join(rng.choice(BYTES, bits // 8))] = None
    return [[int(bit) for bit in target] for target in targets]


def greedy_worth(knapsack: Knapsack, rng: np.random.Generator) -> float:
    """Return the best of many packings by noisy gain for weight. It is a lower bound on the optimum."""
    profits, states = knapsack.profits, np.tile(knapsack.start, (_GREEDY_STARTS, 1))
    while (fits := knapsack.forward_mask(states)[:, :-1]).any():
        gains = (profits.diagonal() + states @ (profits + profits.T)) / knapsack.weights
        noise = np.where(states.any(1, keepdims=True), 0.2, 5) * rng.standard_normal(states.shape)
        going = fits.any(1)
        states[going, np.where(fits, gains * np.exp(noise), -1).argmax(1)[going]] = 1
    return float(knapsack.worth(states).max())


def random_knapsack(
    items: int,
    capacity: int,
    *,
    density: float,
    goal: float,
    sharpness: float,
    offset: float,
    rng: np.random.Generator,
) -> Knapsack:
    """Weights are 5 to 15. A share `density` of the items and pairs have a profit, of 1 to 100.

    `goal` is a share of the greedy worth, and `sharpness` is in units of that worth, whose log R is `offset`.
    """
    weights = rng.integers(5, 16, items)
    profits = np.triu(rng.integers(1, 101, (items, items)) * (rng.random((items, items)) < density))
    best = max(greedy_worth(Knapsack(weights, profits, capacity, goal=0), rng), 1)
    return Knapsack(
        weights, profits, capacity, goal=goal * best, sharpness=sharpness / best, offset=offset - sharpness
    )
