"""The real MACE, from mace-torch, inside the three streams."""

import copy
import os
import sys

import numpy as np
import pytest
import torch
from triforces_parts import ALLOYS, SHAPES, fitted, model_of

from hwbed.core.errors import InputError
from hwbed.methods import triforces as tf
from hwbed.methods.triforces.frames import frames_of
from hwbed.methods.triforces.model import parameter_count


@pytest.fixture(scope="module")
def model():
    return fitted(model_of("mace", width=4), 1)


def test_making_it_leaves_torchs_guard_and_default_type_alone(model):
    assert "mace" in sys.modules and "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD" not in os.environ
    assert torch.get_default_dtype() == next(model.parameters()).dtype == torch.float32


@pytest.mark.parametrize("shape", ["skewed", "no neighbours"])
def test_it_is_a_sound_potential(model, shape):
    assert tf.check_physics(model, SHAPES[shape])["holds"].all()


def test_its_features_are_those_that_the_package_finds_from_positions(model):
    from mace import data, tools

    network, atoms = copy.deepcopy(model.parts["interaction"]), ALLOYS[0]
    elements = tools.AtomicNumberTable(list(range(119)))
    own = data.AtomicData.from_config(data.config_from_atoms(atoms), elements, cutoff=3.5)
    batch = tools.torch_geometric.Batch.from_data_list([own]).to_dict()
    theirs, seen = network.model(batch, compute_force=False)["node_feats"], []
    network.model.register_forward_hook(lambda _, given, result: seen.append(result["node_feats"]))
    network(model._graph(frames_of(atoms, 3.5)))
    torch.testing.assert_close(seen[0], theirs, atol=1e-6, rtol=1e-4)
    assert theirs[:, 4:16].abs().max() > 1e-4  # The vectors, which an edge's direction would flip.


def test_fitting_and_pretraining_move_its_weights(model):
    for train in (
        lambda own: fitted(own, 2),
        lambda own: tf.pretrain(own, ALLOYS, tf.Pretraining(steps=2, batch=2)),
    ):
        train(own := copy.deepcopy(model))
        before, after = (each.parts["interaction"].model.interactions for each in (model, own))
        assert not any(map(torch.equal, before.parameters(), after.parameters()))


def test_its_file_gives_the_same_forces(model, tmp_path):
    model.save(path := tmp_path / "mace.safetensors")
    forces = [tf.Calculator(each).get_forces(ALLOYS[1]) for each in (model, path)]
    np.testing.assert_allclose(*forces, atol=1e-12)


def test_its_weights_for_each_element_are_not_counted(model):
    network = model.parts["interaction"]
    tables = sum(each.numel() for each in network.parameters()) - parameter_count(network)
    assert tables > 0 and tables % 119 == 0


def test_without_the_package_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mace", None)
    with pytest.raises(InputError, match="pip install mace-torch"):
        tf.Model("mace")
