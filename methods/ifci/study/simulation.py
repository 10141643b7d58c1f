"""The paper's trials: a random ADMG, random targets, and linear-Gaussian data with soft interventions."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.methods.ifci.graphs import Admg

ENVIRONMENT = "environment"


def random_admg(rng: np.random.Generator, nodes: int, directed: float, bidirected: float) -> Admg:
    """Each pair has each kind of edge with the given chance. The causal order is random."""
    names = [f"X{index}" for index in range(1, nodes + 1)]
    pairs = list(combinations(rng.permutation(names).tolist(), 2))
    edges = ([pair for pair in pairs if rng.random() < chance] for chance in (directed, bidirected))
    return Admg(*edges, nodes=names)


def random_targets(
    rng: np.random.Generator, graph: Admg, environments: int, most: int
) -> list[tuple[str, ...]]:
    """The first environment is observational. The others have distinct sets of 1 to `most` targets."""
    sets = [each for size in range(1, most + 1) for each in combinations(graph.nodes, size)]
    return [(), *(sets[index] for index in rng.choice(len(sets), environments - 1, replace=False))]


def _weights(rng: np.random.Generator, *shape: int) -> Floats:
    return np.asarray(rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape))


def simulate(
    rng: np.random.Generator, graph: Admg, targets: Sequence[Sequence[str]], rows: int
) -> pd.DataFrame:
    """Return `rows` rows for each set of targets, numbered in the column `environment`.

    Each bidirected edge is a hidden standard normal. Weights are ±0.5 to 1.5, and noise is standard. A
    target gets new weights, an intercept of that size and a noise of 1.5 to 2, the same wherever it is one.
    """
    place, hidden = {name: index for index, name in enumerate(graph.nodes)}, list(graph.bidirected)
    nodes = len(place)
    causes = np.zeros((nodes, nodes + len(hidden)), bool)
    for a, b in graph.directed:
        causes[place[b], place[a]] = True
    for column, ends in enumerate(hidden, start=nodes):
        causes[[place[end] for end in ends], column] = True
    usual, changed = _weights(rng, 2, *causes.shape) * causes
    intercepts, noises = _weights(rng, nodes), rng.uniform(1.5, 2, nodes)
    frames = []
    for number, own in enumerate(targets):
        is_target = np.isin(graph.nodes, list(own))
        weights = np.where(is_target[:, None], changed, usual)
        inputs = rng.standard_normal((rows, len(hidden))) @ weights[:, nodes:].T + intercepts * is_target
        inputs += rng.standard_normal((rows, nodes)) * np.where(is_target, noises, 1)
        values = inputs @ np.linalg.inv(np.eye(nodes) - weights[:, :nodes]).T
        frames.append(pd.DataFrame(values, columns=list(graph.nodes)).assign(**{ENVIRONMENT: number}))
    return pd.concat(frames, ignore_index=True)
