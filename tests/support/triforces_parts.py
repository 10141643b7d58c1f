"""Structures and small models for the tests of TriForces."""

from ase import Atoms
from ase.build import bulk, fcc111

from hwbed.methods import triforces as tf
from hwbed.methods.triforces.study import alloys

SMALL = {"width": 8, "heads": 2, "cutoff": 3.5}
RICH = SMALL | {"blocks": 2, "degree": 4, "scales": [0.75, 1], "messages": 1}
ALLOYS = alloys.held_out_alloys(12)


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
