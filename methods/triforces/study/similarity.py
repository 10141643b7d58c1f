"""Notions of similarity that owe nothing to a model, and how well a retrieval agrees with them."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from hwbed.core.arrays import Floats
from hwbed.methods.triforces.frames import Frame, element_counts
from hwbed.methods.triforces.neighbours import Indices, neighbour_list

_NEIGHBOURS = 12
_REACH = 6.0  # Å


def average_minimum_distances(frame: Frame) -> Floats:
    """Return the atoms' mean distance to their kth neighbour, for k up to 12 (Widdowson et al.'s AMD).

    A neighbour beyond 6 Å, or one that a small molecule lacks, counts as 6 Å away.
    """
    centres, _, vectors = neighbour_list(frame.atoms, _REACH)
    lengths = np.linalg.norm(vectors, axis=1)
    order = np.lexsort((lengths, centres))
    ranks = np.arange(len(order)) - np.searchsorted(centres[order], centres[order])
    nearer = np.bincount(ranks, _REACH - lengths[order], _NEIGHBOURS)[:_NEIGHBOURS]
    return np.asarray(_REACH - nearer / len(frame.atoms), dtype=np.float64)


def fractions(frames: Sequence[Frame]) -> Floats:
    counts = element_counts(frames)
    return np.asarray(counts / counts.sum(1, keepdims=True))


def true_distances(library: Sequence[Frame], queries: Sequence[Frame]) -> dict[str, Floats]:
    """Return [queries, library] for each kind of search. "both" adds the two, each over its mean."""
    composition = cdist(fractions(queries), fractions(library), "cityblock")
    shapes = [[average_minimum_distances(frame) for frame in frames] for frames in (queries, library)]
    structure = cdist(shapes[0], shapes[1])
    both = composition / (composition.mean() or 1) + structure / (structure.mean() or 1)
    return {"composition": composition, "structure": structure, "both": both}


def retrieval_score(distances: Floats, matches: Indices) -> float:
    """Return 1 if the matches are the truly nearest, and 0 if they are as far as random ones."""
    found = np.take_along_axis(distances, matches, 1).mean()
    best, chance = np.sort(distances, 1)[:, : matches.shape[1]].mean(), distances.mean()
    return float((chance - found) / (chance - best)) if chance - best > 1e-12 else np.nan
