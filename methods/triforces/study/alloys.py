"""Generated alloys, labelled by ASE's effective-medium potential (EMT). These labels are not DFT.

A structure depends only on its set and its place in it, as if it were read from a file.
"""

from itertools import combinations
from typing import Any

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.units import GPa

TARGETS = ("energy_per_atom", "pressure_gpa", "rms_force")
_VOLUMES = {"Cu": 11.6, "Ag": 16.8, "Au": 16.7, "Pd": 14.6}  # Å³ an atom, near EMT's own in fcc
_PAIRS = list(combinations(_VOLUMES, 2))


def _alloy(lattice: Any, elements: Any, shake: float, strain: float, rng: np.random.Generator) -> Any:
    atoms = lattice.copy()
    symbols = rng.choice(elements, len(atoms), p=rng.dirichlet(np.full(len(elements), 2.0)))
    atoms.set_chemical_symbols(symbols)
    stretch = (sum(_VOLUMES[symbol] for symbol in symbols) / atoms.get_volume()) ** (1 / 3)
    deformation = np.eye(3) * (1 + rng.normal(0, strain)) + rng.normal(0, strain / 2, (3, 3))
    atoms.set_cell(stretch * atoms.cell[:] @ deformation, scale_atoms=True)
    atoms.positions += rng.normal(0, rng.uniform(0.2, 1) * shake, (len(atoms), 3))
    atoms.calc = EMT()
    stress, forces, energy = atoms.get_stress(), atoms.get_forces(), atoms.get_potential_energy()
    figures = (energy / len(atoms), -stress[:3].mean() / GPa, np.mean(forces**2) ** 0.5)
    atoms.info.update(zip(TARGETS, figures, strict=True))
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=forces)
    return atoms


def _fcc(*repeats: int) -> Any:
    return bulk("Cu", cubic=True).repeat(repeats)


def training_alloys(count: int) -> list[Any]:
    rng, lattice = np.random.default_rng(1), _fcc(2, 2, 1)
    return [_alloy(lattice, _PAIRS[index % len(_PAIRS)], 0.08, 0.01, rng) for index in range(count)]


def held_out_alloys(count: int) -> list[Any]:
    rng, lattice = np.random.default_rng(2), _fcc(2, 1, 1)
    return [_alloy(lattice, _PAIRS[index % len(_PAIRS)], 0.08, 0.01, rng) for index in range(count)]


def transfer_alloys(count: int) -> list[Any]:
    rng, lattice = np.random.default_rng(3), _fcc(2, 2, 2)
    return [_alloy(lattice, list(_VOLUMES), 0.15, 0.01, rng) for _ in range(count)]


def varied_alloys(count: int) -> list[Any]:
    rng = np.random.default_rng(4)
    lattices = [
        _fcc(2, 1, 1),
        bulk("Cu", "bcc", a=2.9, cubic=True).repeat((2, 2, 1)),
        bulk("Cu", "hcp", a=2.55).repeat((3, 2, 1)),
        bulk("Cu", "sc", a=2.3).repeat(2),
    ]
    return [
        _alloy(lattices[index % 4], rng.permutation(list(_VOLUMES))[: rng.integers(1, 4)], 0.1, 0.02, rng)
        for index in range(count)
    ]
