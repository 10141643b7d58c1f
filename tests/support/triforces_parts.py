"""Structures and small models for the tests of TriForces."""

from itertools import combinations, cycle, islice

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from hwbed.methods import triforces as tf

SMALL = {"width": 8, "heads": 2, "cutoff": 3.5}
RICH = SMALL | {"blocks": 2, "degree": 4, "scales": [0.75, 1], "messages": 1}
VOLUMES = {"Cu": 11.6, "Ag": 16.8, "Au": 16.7, "Pd": 14.6}  # Å³ an atom


def emt_alloy(elements, rng):
    """A strained and shaken fcc cell of 8 atoms, labelled by ASE's own potential."""
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    atoms.symbols = rng.choice(elements, len(atoms), p=rng.dirichlet([2.0, 2.0]))
    stretch = (sum(VOLUMES[symbol] for symbol in atoms.symbols) / atoms.get_volume()) ** (1 / 3)
    deformation = np.eye(3) * (1 + rng.normal(0, 0.01)) + rng.normal(0, 0.005, (3, 3))
    atoms.set_cell(stretch * atoms.cell[:] @ deformation, scale_atoms=True)
    atoms.positions += rng.normal(0, rng.uniform(0.2, 1) * 0.08, (len(atoms), 3))
    atoms.calc = EMT()
    atoms.calc = SinglePointCalculator(atoms, energy=atoms.get_potential_energy(), forces=atoms.get_forces())
    return atoms


RNG = np.random.default_rng(2)
ALLOYS = [emt_alloy(pair, RNG) for pair in islice(cycle(combinations(VOLUMES, 2)), 12)]


def shaken(atoms, symbols=None):
    atoms = atoms.copy()
    atoms.rattle(0.08, seed=1)
    atoms.symbols = symbols or atoms.symbols
    return atoms


SHAPES = {
    "skewed": Atoms(
        "CuAu", [[0, 0, 0], [9, -7, 1.3]], cell=[[2.7, 0, 0], [5.9, 2.6, 0], [1, 1, 3]], pbc=True
    ),
    "one atom in a small cell": bulk("Cu", a=3.2),
    "slab": shaken(fcc111("Cu", (1, 2, 2)), "CuAuAgCu"),
    "wire": Atoms("CuAg", [[0, 0, 0], [1.2, 2, 0.1]], cell=[2.5, 0, 0], pbc=[True, False, False]),
    "cluster": shaken(Atoms("Cu2Pd", [[0, 0, 0], [0, 0, 2.4], [2.2, 0, 1]])),
    "no neighbours": Atoms("CuAu", [[0, 0, 0], [0, 0, 9]]),
    "one atom": Atoms("Cu"),
}


def model_of(network="angular", streams=("composition", "structure"), **sizes):
    return tf.Model(network, tf.Architecture(**SMALL | sizes), streams=streams, device="cpu")


def fitted(model, steps=0, structures=ALLOYS[:6], **options):
    tf.fit(model, structures, tf.Training(steps=steps, batch=4, learning_rate=0.02), **options)
    return model
