"""Neighbour lists with every periodic image. They equal ASE's, from a k-d tree that is faster."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError

Indices = NDArray[np.int64]

OVERLAP = 0.1  # Å
_MOST_IMAGES = 100_000


def _images(atoms: Any, reach: float) -> tuple[Floats, Floats, Indices]:
    """Return the wrapped positions, and the positions and atoms of all images that could be in reach."""
    positions, lattice = atoms.positions, atoms.cell.array[atoms.pbc]
    if not len(lattice):
        return positions, positions, np.arange(len(positions))
    if not np.isfinite(lattice).all() or np.linalg.matrix_rank(lattice, tol=1e-6) < len(lattice):
        raise InputError("it is periodic, but its cell is missing or flat. Give it a cell, or set pbc=False.")
    dual = np.linalg.pinv(lattice)
    margin = reach * np.linalg.norm(dual, axis=0)  # in cells, along each periodic axis
    if np.prod(2 * np.ceil(margin) + 1) > _MOST_IMAGES:
        raise InputError("its cell is far thinner than the cutoff. Lengths must be in Å.")
    fractions = positions @ dual
    wrapped = positions - np.floor(fractions) @ lattice
    most = np.ceil(margin).astype(int)
    shifts = np.indices(2 * most + 1).reshape(len(most), -1).T - most
    shifted = (fractions - np.floor(fractions))[None] + shifts[:, None]
    shift, atom = np.nonzero((np.abs(shifted - 0.5) <= 0.5 + margin + 1e-9).all(-1))
    return wrapped, wrapped[atom] + shifts[shift] @ lattice, atom


def neighbour_list(atoms: Any, reach: float) -> tuple[Indices, Indices, Floats]:
    """Return each directed edge's centre, neighbour, and vector from the first to the second."""
    positions, images, owners = _images(atoms, reach)
    pairs = KDTree(positions).sparse_distance_matrix(KDTree(images), reach, output_type="ndarray")
    itself = (pairs["i"] == owners[pairs["j"]]) & (pairs["v"] < 1e-7)
    pairs = pairs[~itself & (pairs["v"] < reach)]
    centres, neighbours = pairs["i"].astype(np.int64), owners[pairs["j"]]
    if len(pairs) and pairs["v"][worst := pairs["v"].argmin()] < OVERLAP:
        first, second = sorted((centres[worst], neighbours[worst]))
        raise InputError(
            f"atoms {first} and {second} overlap: they, or their periodic images, are "
            f"{pairs['v'][worst]:.3g} Å apart. Remove one, or check that lengths are in Å."
        )
    return centres, neighbours, images[pairs["j"]] - positions[centres]
