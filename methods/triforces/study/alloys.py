"""Generated alloys of many metals, on four lattices, labelled by the potential of `metals.py`.

A structure depends only on its set and its place in it, as if it were read from a file.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk

from hwbed.methods.triforces.frames import Frame, frames_of
from hwbed.methods.triforces.prediction import chunks
from hwbed.methods.triforces.study import metals

TARGETS = ("energy_per_atom", "pressure_gpa", "rms_force")
_STRAIN = 0.02
_SHAKE = 0.1  # Å: the largest standard deviation of an atom's displacement.


class _Set(NamedTuple):
    seed: int
    repeats: tuple[int, int, int]
    """Of a cell of four atoms."""
    kinds: tuple[int, int]
    """The fewest and the most elements in a structure."""


_SETS = {
    "train": _Set(1, (1, 1, 1), (2, 3)),
    "test": _Set(2, (1, 1, 1), (2, 3)),
    "transfer": _Set(3, (1, 2, 2), (4, 6)),
    "probed": _Set(4, (1, 1, 2), (1, 3)),
}


def _lattices() -> list[Any]:
    return [
        bulk("Cu", "fcc", a=3.6, cubic=True),
        bulk("Cu", "bcc", a=2.9, cubic=True).repeat((2, 1, 1)),
        bulk("Cu", "hcp", a=2.55, orthorhombic=True),
        bulk("Cu", "sc", a=2.3).repeat((2, 2, 1)),
    ]


def _alloy(lattice: Any, elements: list[str], plan: _Set, rng: np.random.Generator) -> Any:
    chosen = rng.permutation(elements)[: rng.integers(*plan.kinds, endpoint=True)]
    symbols = rng.permutation([*chosen, *rng.choice(chosen, len(lattice) - len(chosen))]).tolist()
    stretch = (sum(map(metals.volume, symbols)) / lattice.get_volume()) ** (1 / 3)
    deformation = stretch * (np.eye(3) * (1 + rng.normal(0, _STRAIN)) + rng.normal(0, _STRAIN, (3, 3)))
    shifts = rng.normal(0, rng.uniform(0.2, 1) * _SHAKE, (len(lattice), 3))
    positions, cell = lattice.positions @ deformation + shifts, lattice.cell[:] @ deformation
    return Atoms(symbols, positions, cell=cell, pbc=True)


def generated(name: str, count: int, elements: int, reach: float) -> list[Frame]:
    """Return labelled structures of one set, from the first `elements` metals, with edges up to `reach`."""
    plan, symbols = _SETS[name], list(metals.GROUPS)[:elements]
    rng, lattices = np.random.default_rng(plan.seed), [each.repeat(plan.repeats) for each in _lattices()]
    structures = (_alloy(lattices[index % len(lattices)], symbols, plan, rng) for index in range(count))
    labelled = []
    for chunk in chunks(frames_of(structures, metals.REACH)):
        for frame, (energy, forces, pressure) in zip(chunk, metals.labels(chunk), strict=True):
            figures = (energy / len(forces), pressure, np.mean(forces**2) ** 0.5)
            stored = dict(zip(TARGETS, figures, strict=True))
            labelled.append(replace(frame, stored=stored, energy=energy, forces=forces))
    return frames_of(labelled, reach)
