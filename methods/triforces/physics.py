"""Tests that a fitted model is a sound potential: symmetric, conservative, smooth and extensive."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from ase import Atoms
from scipy.spatial.transform import Rotation

from hwbed.core.arrays import Floats
from hwbed.methods.triforces.calculator import Calculator
from hwbed.methods.triforces.frames import frames_of
from hwbed.methods.triforces.model import Model

Finding = tuple[str, float, float]
"""A name, an error and its tolerance."""

_EXACT = 1e-9
_DIFFERENCES = 1e-6
_STEP = 1e-5  # Å, or strain


def _moved(atoms: Any, matrix: Floats | None = None, shift: Floats | float = 0.0) -> Any:
    matrix = np.eye(3) if matrix is None else matrix
    return Atoms(atoms.numbers, atoms.positions @ matrix + shift, cell=atoms.cell[:] @ matrix, pbc=atoms.pbc)


def _gap(calculator: Calculator, atoms: Any, energy: float, forces: Floats) -> float:
    """Return the larger of the errors in the energy per atom and in the forces."""
    gaps = np.abs(calculator.get_forces(atoms) - forces).ravel()
    return float(np.max([*gaps, abs(calculator.get_potential_energy(atoms) - energy) / len(atoms)]))


def _symmetries(calculator: Calculator, atoms: Any, rng: np.random.Generator) -> Iterator[Finding]:
    energy, forces = calculator.get_potential_energy(atoms), calculator.get_forces(atoms)
    turn, order = Rotation.from_quat(rng.normal(size=4)).as_matrix(), rng.permutation(len(atoms))
    for name, matrix in (("rotation", turn), ("reflection", -turn)):
        yield name, _gap(calculator, _moved(atoms, matrix), energy, forces @ matrix), _EXACT
    yield "translation", _gap(calculator, _moved(atoms, shift=rng.normal(0, 5, 3)), energy, forces), _EXACT
    yield "permutation", _gap(calculator, atoms[order], energy, forces[order]), _EXACT
    yield "net force", float(np.abs(forces.sum(0)).max()), _EXACT
    if atoms.pbc.any():
        doubled = atoms.repeat(1 + (np.arange(3) == atoms.pbc.argmax()))
        yield "doubled cell", _gap(calculator, doubled, 2 * energy, np.tile(forces, (2, 1))), _EXACT


def _derivatives(calculator: Calculator, atoms: Any, rng: np.random.Generator) -> Iterator[Finding]:
    """Compare with central differences along a random displacement, and a random strain."""
    energy = calculator.get_potential_energy
    way = rng.normal(size=(len(atoms), 3))
    way /= np.linalg.norm(way)
    slope = (energy(_moved(atoms, shift=_STEP * way)) - energy(_moved(atoms, shift=-_STEP * way))) / _STEP / 2
    yield "force gradient", abs(slope + (calculator.get_forces(atoms) * way).sum()), _DIFFERENCES
    if atoms.cell.rank == 3:
        strain = rng.normal(size=(3, 3))
        strain = (strain + strain.T) / np.linalg.norm(strain + strain.T)
        more, less = (energy(_moved(atoms, np.eye(3) + step * strain)) for step in (_STEP, -_STEP))
        xx, yy, zz, yz, xz, xy = calculator.get_stress(atoms)
        work = (np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]) * strain).sum()
        yield "stress gradient", abs((more - less) / (2 * _STEP * atoms.get_volume()) - work), _DIFFERENCES


def _crossing(calculator: Calculator, atoms: Any, cutoff: float) -> Finding:
    """Cut the structure out as a cluster, and bring one more atom across the cutoff of its outermost."""
    outermost = atoms.positions[atoms.positions[:, 0].argmax()]
    inside, outside = (
        Atoms([*atoms.numbers, atoms.numbers[0]], [*atoms.positions, outermost + np.eye(3)[0] * distance])
        for distance in (cutoff - 1e-10, cutoff + 1e-10)
    )
    energy, forces = calculator.get_potential_energy(outside), calculator.get_forces(outside)
    return "cutoff smoothness", _gap(calculator, inside, energy, forces), 1e-7


@torch.inference_mode(False)
def check_physics(model: Model, atoms: Any, *, seed: int = 0) -> pd.DataFrame:
    """Test the model in float64 near one structure. Return each check's error, tolerance and verdict.

    Errors are in eV per atom, eV/Å or eV/Å³. The structure is shaken by 0.02 Å, since symmetry could make
    its forces vanish. One with no cell has no doubled cell or stress.
    """
    cutoff, rng, calculator = model.architecture.cutoff, np.random.default_rng(seed), Calculator(model)
    calculator._model._references[:] = 0  # An all-electron total's rounding would swamp the differences.
    atoms = frames_of([atoms], cutoff)[0].atoms
    atoms = _moved(atoms, shift=rng.normal(0, 0.02, (len(atoms), 3)))
    rows = [*_symmetries(calculator, atoms, rng), *_derivatives(calculator, atoms, rng)]
    rows.append(_crossing(calculator, atoms, cutoff))
    table = pd.DataFrame(rows, columns=["check", "error", "tolerance"])
    return table.assign(holds=table["error"] <= table["tolerance"])
