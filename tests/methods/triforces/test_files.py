"""The structures, labels and model files that TriForces reads, and those that it refuses."""

import json
import math

import ase.io
import ase.neighborlist
import numpy as np
import pytest
import torch
from ase import Atoms
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from triforces_parts import ALLOYS, RICH, SHAPES, fitted, model_of

from hwbed.core.errors import InputError
from hwbed.methods import triforces as tf
from hwbed.methods.triforces.frames import frames_of


@pytest.fixture(scope="module")
def model():
    return fitted(model_of(**RICH), 2)


def test_a_bad_model_file_is_refused(model, tmp_path):
    model.save(good := tmp_path / "good.safetensors")
    with safe_open(good, "pt") as file:
        header = json.loads(file.metadata()["hwbed.triforces"])
    bad, tensors = tmp_path / "bad", load_file(good)
    for fields, weights, message in [
        ({"format_version": 3}, {}, "format_version"),
        ({"network": "newer"}, {}, "bad.*network 'newer'"),
        ({"streams": []}, {}, "do not fit"),
        ({}, {"head.1.bias": torch.tensor([math.nan])}, "not finite"),
    ]:
        save_file(tensors | weights, bad, {"hwbed.triforces": json.dumps(header | fields)})
        with pytest.raises(InputError, match=message):
            tf.Model.load(bad)
    bad.write_bytes(good.read_bytes()[:-9])
    for path, message in ((bad, "cut short"), (tmp_path / "absent", "cannot read")):
        with pytest.raises(InputError, match=message):
            tf.Model.load(path)


@pytest.mark.parametrize("ending", ["extxyz", "xyz.gz", "traj", "db"])
def test_labelled_files_read_as_their_structures_do(model, tmp_path, ending):
    ase.io.write(path := tmp_path / f"at@home.{ending}", ALLOYS[:2])
    assert tf.evaluate(model, path) == pytest.approx(tf.evaluate(model, ALLOYS[:2]), rel=1e-4)


@pytest.mark.parametrize("name", ["one.cif", "POSCAR"])
def test_crystal_files_embed_as_their_structures_do(model, tmp_path, name):
    ase.io.write(tmp_path / name, ALLOYS[0])
    np.testing.assert_allclose(tf.embed(model, tmp_path / name), tf.embed(model, ALLOYS[0]), atol=1e-4)


def with_keys(**values):
    atoms = SHAPES["wire"].copy()
    for key, value in values.items():
        (atoms.arrays if np.ndim(value) else atoms.info)[key] = value
    return atoms


FORCES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        ({"REF_energy": -2, "REF_forces": FORCES}, {}),
        ({"Energy": -2, "free_energy": 5, "force": FORCES}, {}),
        ({"energy": 5, "dft_energy": -2, "f": FORCES}, {"energy": "dft_energy", "forces": "f"}),
    ],
)
def test_labels_are_found_under_their_usual_keys(values, labels):
    (frame,) = frames_of(with_keys(**values), 3, tf.Labels(**labels))
    assert frame.energy == -2 and (frame.forces == FORCES).all()


@pytest.mark.parametrize(
    ("structures", "labels", "message"),
    [
        ([], {}, "no structures"),
        ([Atoms()], {}, "no atoms"),
        ([3], {}, "expected ASE's Atoms"),
        (Atoms("X"), {}, "no element"),
        (Atoms("Cu", [[0, np.nan, 0]]), {}, "position of atom 0"),
        (Atoms("Cu2"), {}, "atoms 0 and 1 overlap"),
        (Atoms("Cu", pbc=True), {}, "cell is missing"),
        (Atoms("Cu", cell=[0.03] * 3, pbc=True), {}, "must be in Å"),
        (Atoms("Cu", info={"occupancy": {"0": {"Cu": 0.5, "Au": 0.5}}}), {}, "partly occupied"),
        ([ALLOYS[0], with_keys(energy=1)], {}, "structure 1: it has no 'forces'"),
        (with_keys(energy=np.nan, forces=FORCES), {}, "'energy' is not finite"),
        (with_keys(energy="1,5", forces=FORCES), {}, "must be one number"),
        (with_keys(energy=1, forces=np.ones(2)), {}, r"shape \(2, 3\)"),
        (with_keys(energy=1, REF_energy=2), {}, "could be 'REF_energy' or 'energy'"),
        (with_keys(energy=1, pull=FORCES), {"forces": "pul", "partial": True}, "Did you mean 'pull'"),
        (with_keys(), {"partial": True}, "no structure has 'energy' or 'forces'"),
    ],
)
def test_bad_structures_are_refused(structures, labels, message):
    with pytest.raises(InputError, match=message):
        frames_of(structures, 3.5, tf.Labels(**labels))


def test_a_file_that_ase_reads_in_part_or_not_at_all_is_refused(tmp_path):
    path, frame = tmp_path / "some.xyz", "1\n\nCu 0 0 0\n"
    path.write_text(frame * 2 + "\n\n")
    assert len(frames_of(path, 3)) == 2
    for text, message in (
        (f"{frame}\n{frame}", "line 4: ASE reads nothing"),
        (frame + "2\n\n", "ASE cannot"),
    ):
        path.write_text(text)
        with pytest.raises(InputError, match=message):
            frames_of(path, 3)
    with pytest.raises(InputError, match="cannot read"):
        frames_of(tmp_path / "absent.db", 3)
    assert not (tmp_path / "absent.db").exists()
