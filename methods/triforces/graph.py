"""A batch of structures as one graph. Geometry enters through edge vectors alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from hwbed.methods.triforces.frames import Frame


@dataclass(frozen=True, eq=False)
class Graph:
    """What an interaction network is given. Every pair within the cutoff has an edge in each direction.

    An atom of a small cell has several edges to the same neighbour, and edges to itself. It may have none.
    """

    numbers: Tensor
    """[atoms] atomic numbers, from 1 to 118. Pretraining sets masked atoms to 0."""
    structures: Tensor
    """[atoms] which structure each atom is in."""
    sizes: Tensor
    """[structures] their numbers of atoms."""
    centres: Tensor
    """[edges] the atom that receives."""
    neighbours: Tensor
    """[edges] the atom that sends."""
    vectors: Tensor
    """[edges, 3] from centre to neighbour, in Å. Forces and stress are derivatives through these."""
    cutoff: float

    @cached_property
    def lengths(self) -> Tensor:
        """[edges, 1] in Å."""
        return self.vectors.square().sum(1, keepdim=True).sqrt()

    @cached_property
    def directions(self) -> Tensor:
        """[edges, 3] unit vectors."""
        return self.vectors / self.lengths

    @cached_property
    def envelope(self) -> Tensor:
        """[edges, 1] falls from 1 to 0 at the cutoff, with two zero derivatives. Multiply messages by it."""
        return (1 - (self.lengths / self.cutoff) ** 4) ** 3

    def sum_edges(self, values: Tensor) -> Tensor:
        """Sum [edges, ...] into each edge's centre, as [atoms, ...]."""
        return values.new_zeros(len(self.numbers), *values.shape[1:]).index_add(0, self.centres, values)

    def mean_atoms(self, values: Tensor) -> Tensor:
        """Average [atoms, width] over each structure."""
        totals = values.new_zeros(len(self.sizes), values.shape[1]).index_add(0, self.structures, values)
        return totals / self.sizes[:, None]


def graph_of(frames: Sequence[Frame], cutoff: float, like: Tensor) -> Graph:
    """Join frames, on the device and in the precision of `like`."""
    sizes = np.array([len(frame.atoms) for frame in frames])
    offsets = np.repeat(sizes.cumsum() - sizes, [len(frame.centres) for frame in frames])
    numbers = np.concatenate([frame.numbers for frame in frames])
    structures = np.repeat(np.arange(len(frames)), sizes)
    centres = np.concatenate([frame.centres for frame in frames]) + offsets
    neighbours = np.concatenate([frame.neighbours for frame in frames]) + offsets
    whole = partial(torch.as_tensor, dtype=torch.int64, device=like.device)
    atoms = whole(numbers), whole(structures), whole(sizes)
    ends = whole(centres), whole(neighbours)
    vectors = torch.from_numpy(np.concatenate([frame.vectors for frame in frames])).to(like)
    return Graph(*atoms, *ends, vectors, cutoff)
