"""The truth for small graphs: every ADMG, grouped by the answers that it gives to every possible test.

This file shares no graph code with the method. An edge is a pair that no set separates, and a mark is
compelled when all the ADMGs of a class agree on whether its node is an ancestor of the other.
"""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arrays import Mask
from hwbed.methods.ifci.graphs import Admg
from hwbed.methods.ifci.pag import CIRCLE, HEAD, TAIL, Marks

NAMES = "ABCD"
"""Five nodes would have 30 million ADMGs."""


class Class(NamedTuple):
    example: Admg
    marks: Marks
    admgs: int
    imags: int


def _every_subset(nodes: int, pairs: Sequence[tuple[int, int]]) -> Mask:
    edges = np.zeros((nodes, nodes, 2 ** len(pairs)), bool)
    for bit, pair in enumerate(pairs):
        edges[pair] = np.arange(edges.shape[-1]) >> bit & 1
    return edges


def _closure(edges: Mask) -> Mask:
    paths = edges.copy()
    for node in range(len(edges)):
        paths |= paths[:, None, node] & paths[None, node]
    return paths


def _every_admg(nodes: int) -> tuple[Mask, Mask]:
    """Return the directed and the bidirected edges, each [nodes, nodes, graphs]."""
    directed = _every_subset(nodes, list(permutations(range(nodes), 2)))
    directed = directed[..., ~_closure(directed).diagonal().any(axis=1)]
    bidirected = _every_subset(nodes, list(combinations(range(nodes), 2)))
    bidirected |= bidirected.swapaxes(0, 1)
    return np.repeat(directed, bidirected.shape[-1], axis=-1), np.tile(bidirected, directed.shape[-1])


def _are_connected(
    directed: Mask, bidirected: Mask, ancestry: Mask, a: int, b: int, given: Sequence[int]
) -> Mask:
    """Richardson's criterion. Among the ancestors of all three, join the ends of every collider path."""
    kept: Mask = ancestry[:, [a, b, *given]].max(axis=1)
    kept[[a, b, *given]] = True
    inside, same = kept[:, None] & kept, np.eye(len(kept), dtype=bool)[..., None]
    district = _closure(bidirected & inside | same)
    # touches[v, w]: v is in w's district, or is a parent of it.
    touches: Mask = ((directed & inside | same)[:, :, None] & district).max(axis=1)
    joined: Mask = (touches[:, None] & touches).max(axis=2)
    free = [node for node in range(len(kept)) if node not in given]
    return np.asarray(_closure(joined[free][:, free])[free.index(a), free.index(b)])


def _answers(directed: Mask, bidirected: Mask, changed: Sequence[int] | None) -> dict[tuple[int, int], Mask]:
    """By pair, whether each set connects it: [sets, graphs]. With `changed`, the pairs of its F node."""
    nodes = len(directed)
    pairs = list(combinations(range(nodes), 2))
    if changed is not None:
        directed, bidirected = (np.pad(edges, ((0, 1), (0, 1), (0, 0))) for edges in (directed, bidirected))
        directed[nodes, changed] = True
        pairs = [(node, nodes) for node in range(nodes)]
    ancestry, answers = _closure(directed), {}
    for a, b in pairs:
        others = [node for node in range(nodes) if node not in (a, b)]
        sets = [given for size in range(len(others) + 1) for given in combinations(others, size)]
        answers[a, b] = np.array([_are_connected(directed, bidirected, ancestry, a, b, s) for s in sets])
    return answers


def _numbered(flags: Mask) -> NDArray[np.intp]:
    """Give equal columns equal numbers, from 0."""
    packed = np.ascontiguousarray(np.packbits(flags, axis=0).T)
    return np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True)[1]


def equivalence_classes(nodes: int, targets: Sequence[Sequence[str]]) -> list[Class]:
    directed, bidirected = _every_admg(nodes)
    within = _answers(directed, bidirected, None)
    answers = list(within.values())
    for changed in {frozenset(first) ^ frozenset(second) for first, second in combinations(targets, 2)}:
        answers += _answers(directed, bidirected, [NAMES.index(name) for name in changed]).values()
    adjacent = np.zeros_like(directed)
    for (a, b), connected in within.items():
        adjacent[a, b] = adjacent[b, a] = connected.all(axis=0)
    tails = (_closure(directed) & adjacent).swapaxes(0, 1)  # [a, b]: the edge has a tail at b
    class_of, tails_of = _numbered(np.concatenate(answers)), _numbered(tails.reshape(nodes**2, -1))
    names, classes = np.array(list(NAMES[:nodes])), []
    for own in np.split(np.argsort(class_of, kind="stable"), np.cumsum(np.bincount(class_of))[:-1]):
        always, ever = tails[..., own].all(axis=-1), tails[..., own].any(axis=-1)
        marks = np.where(always, TAIL, np.where(ever, CIRCLE, HEAD))
        edges = (names[np.argwhere(each[..., own[0]])].tolist() for each in (directed, bidirected))
        example = Admg(*edges, nodes=names.tolist())
        imags = len(set(tails_of[own].tolist()))
        classes.append(Class(example, (marks * adjacent[..., own[0]]).astype(np.int8), len(own), imags))
    return classes
