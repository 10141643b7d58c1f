"""TriForces' defaults on QM9's energies and on molecular dynamics of four metals, beside plain baselines.

HWBED_DATA names a folder with qm9/qm9_3000.extxyz and nbmotaw/elemental_md.extxyz. `apart` is the energy of
two test structures 50 Å apart less the sum of their own, which should be 0: its mean size over pairs.
"""

import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import pandas as pd
from ase import Atoms
from ase.units import Hartree

from hwbed.methods import triforces
from hwbed.methods.triforces.fitting import reference_energies
from hwbed.methods.triforces.frames import frames_of
from hwbed.methods.triforces.prediction import Prediction, mean_errors

ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "the paper's": {"local": False},
    "the network alone": {"streams": []},
}
LABELS = triforces.Labels(partial=True)  # QM9 has no forces.
PAIRS = 10


def molecules(data: Path) -> tuple[list[Any], list[Any]]:
    found = list(ase.io.read(data / "qm9/qm9_3000.extxyz", ":"))
    for atoms in found:
        atoms.info["energy"] = atoms.info["U0"] * Hartree
    return [atoms for index, atoms in enumerate(found) if index % 5], found[::5]


def metals(data: Path) -> tuple[list[Any], list[Any]]:
    """The last fifth of each metal's frames is the test."""
    by_metal: dict[int, list[Any]] = {}
    for atoms in ase.io.read(data / "nbmotaw/elemental_md.extxyz", ":"):
        by_metal.setdefault(atoms.numbers[0], []).append(atoms)
    train, test = [], []
    for frames in by_metal.values():
        cut = len(frames) * 4 // 5
        train += frames[:cut]
        test += frames[cut:]
    return train, test


def apart(model: triforces.Model, test: list[Any]) -> float:
    energy, gaps = triforces.Calculator(model).get_potential_energy, []
    clusters = [Atoms(each.numbers, each.positions) for each in test[:: len(test) // PAIRS]]
    for first, second in pairwise(clusters):
        if set(first.numbers) == set(second.numbers) and len(set(first.numbers)) == 1:
            continue  # One element has one composition.
        moved = Atoms(second.numbers, second.positions + 50)
        gaps.append(energy(first + moved) - energy(first) - energy(second))
    return 1e3 * float(np.abs(gaps).mean())


def rows(train: list[Any], test: list[Any]) -> Iterator[dict[str, Any]]:
    references, frames = reference_energies(frames_of(train, 1, LABELS)), frames_of(test, 1, LABELS)
    guesses = [Prediction(references[each.numbers], np.zeros(3), np.zeros((3, 3))) for each in frames]
    yield {"arm": "an energy an element"} | mean_errors(frames, guesses)
    for arm, options in ARMS.items():
        model = triforces.Model(**options)
        triforces.fit(model, train, labels=LABELS)
        yield {"arm": arm, **triforces.evaluate(model, test, labels=LABELS), "apart_mev": apart(model, test)}


def main() -> None:
    for split in (molecules, metals):
        train, test = split(Path(os.environ["HWBED_DATA"]))
        print(f"{split.__name__}: {len(train)} to train on and {len(test)} to test, one seed, measured")
        print(pd.DataFrame(rows(train, test)).round(1).to_string(index=False, na_rep=""))


if __name__ == "__main__":
    main()
