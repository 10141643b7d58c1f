"""TriForces as a library: its parts against closed forms, ASE and scipy, and whole models as potentials."""

import copy
import json
import math
from dataclasses import replace

import ase.io
import ase.neighborlist
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.calculators import fd
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.verlet import VelocityVerlet
from safetensors.torch import save_file
from scipy.special import sph_harm_y
from torch import nn
from triforces_parts import ALLOYS, RICH, SHAPES, SMALL, fitted, model_of, shaken

from hwbed.core.errors import InputError
from hwbed.methods import triforces as tf
from hwbed.methods.triforces import bases, prediction, pretraining
from hwbed.methods.triforces.fitting import reference_energies
from hwbed.methods.triforces.frames import frames_of
from hwbed.methods.triforces.neighbours import neighbour_list


def graph_of(model, *structures):
    return model._graph(frames_of(structures, model.architecture.cutoff))


def failing(model, atoms):
    return set(tf.check_physics(model, atoms).query("not holds")["check"])


@pytest.fixture(scope="module")
def model():
    return fitted(model_of(**RICH), 2)


class Own(nn.Module):
    """A user's network, with a fault on request."""

    def __init__(self, width, cutoff, fault=None):
        super().__init__()
        self.elements, self.fault = nn.Embedding(119, width), fault

    def forward(self, graph):
        weights = {
            None: graph.envelope,
            "cutoff smoothness": 1 / graph.lengths,
            "rotation": graph.envelope * graph.directions[:, :1] ** 2,
            "force gradient": graph.envelope.detach(),
            "permutation": graph.envelope * graph.neighbours[:, None],
        }[self.fault]
        return graph.sum_edges(self.elements(graph.numbers)[graph.neighbours] * weights)


def test_harmonics_are_scipys():
    points = np.vstack([np.random.default_rng(0).normal(size=(20, 3)), np.eye(3), -np.eye(3)])
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    polar, azimuth = np.arccos(points[:, 2]), np.arctan2(points[:, 1], points[:, 0])
    ours = bases.harmonics(torch.from_numpy(points), 12).numpy()
    for n in range(13):
        for m in range(-n, n + 1):
            y = sph_harm_y(n, abs(m), polar, azimuth) * ((-1) ** m * 2**0.5 if m else 1)
            np.testing.assert_allclose(ours[:, n * n + n + m], y.imag if m < 0 else y.real, atol=1e-11)


@pytest.mark.parametrize("shape", SHAPES)
def test_neighbours_are_ases(shape):
    def rows(*columns):
        return sorted(map(tuple, np.column_stack(columns).round(7)))

    theirs = ase.neighborlist.neighbor_list("ijD", SHAPES[shape], 5.1)
    assert rows(*neighbour_list(SHAPES[shape], 5.1)) == rows(*theirs)


def test_one_neighbours_spectrum_has_its_closed_form():
    model, r = model_of(**RICH).double(), 1.5
    graph, stream = graph_of(model, Atoms("H2", [[0, 0, 0], [0.5, 1, -1]])), model.parts["structure"]
    spectra = stream.spectrum(graph, bases.bessels(graph.lengths, 3.5, 8))[0].detach().numpy()
    radial = math.sqrt(2 / 3.5) * np.sin(np.arange(1, 9) * np.pi * r / 3.5) / r
    for scale, by_degree in zip((0.75, 1), spectra.reshape(2, 5, 4, 4), strict=True):
        g = radial @ stream.mixing.detach().numpy() * (1 + math.cos(math.pi * r / (3.5 * scale))) / 2
        np.testing.assert_allclose(by_degree, [np.outer(g, g) * (2 * n + 1) / (4 * np.pi) for n in range(5)])


def test_weighting_by_counts_is_torchs_attention_over_all_atoms():
    model = model_of(blocks=2, counts="raw").double()
    stream, atoms = model.parts["composition"], molecule("CH3CH2OH")
    tokens = stream.elements(torch.tensor([*atoms.numbers, 119]))
    for block in stream.blocks:
        attention = nn.MultiheadAttention(8, 2, dtype=torch.float64)
        attention.in_proj_weight, attention.in_proj_bias = block.project[1].weight, block.project[1].bias
        attention.out_proj, normed = block.merge, block.project[0](tokens)
        tokens = tokens + attention(normed, normed, normed)[0]
        tokens = tokens + block.feed(tokens)
    ours = stream(graph_of(model, molecule("H2"), atoms, molecule("CH3CONH2")))[2:11]
    torch.testing.assert_close(ours, stream.norm(tokens)[:-1], atol=1e-12, rtol=0)


def test_each_stream_is_blind_to_the_others_input(model):
    atoms = shaken(ALLOYS[0], "Cu5Au3")
    swapped = Atoms("Pd7Ag", atoms.positions, cell=atoms.cell, pbc=True)
    for by, alike in {
        "composition": [True, False],
        "structure": [False, True],
        "both": [False, False],
    }.items():
        first, *others = tf.embed(model, [atoms, shaken(atoms), swapped], by=by)
        assert [np.allclose(first, other, rtol=0, atol=1e-6) for other in others] == alike


def test_only_the_angular_network_sees_angles():
    wide, straight = (Atoms("Cu3", [[0, 0, 0], [2.4, 0, 0], end]) for end in ([-1.44, 1.92, 0], [-2.4, 0, 0]))
    for network, sees in (("distance", False), ("angular", True)):
        assert (
            np.ptp(tf.embed(model_of(network, ()).double(), [wide, straight]), axis=0).max() > 1e-9
        ) == sees


def test_sigreg_has_its_exact_values():
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(400, 16, generator=generator)
    assert pretraining.sigreg(torch.zeros(50, 400), directions) == pytest.approx(0.40205 * 50, rel=1e-4)
    # Along the axes, the 4,000 projections are independent. Their mean has a standard error of 0.015.
    draws = [pretraining.sigreg(x, torch.eye(200)) for x in torch.randn(20, 30, 200, generator=generator)]
    assert np.mean(draws) == pytest.approx(1.0525, abs=0.045)


def test_a_view_is_the_rotated_structure_with_its_noise_and_masks():
    model, plan, atoms = model_of().double(), tf.Pretraining(noise=0.05), molecule("C60")
    clean = model._graph(frames_of(frames_of(atoms, 3.9) * 100, 3.9))
    view, noise, masked = pretraining.corrupted(clean, plan, np.random.default_rng(0))
    assert masked.double().mean() == pytest.approx(0.2, abs=0.025)
    assert view.numbers.tolist() == [0 if each else 6 for each in masked]
    assert noise.square().mean() == pytest.approx(0.05**2 / 3, rel=0.27)  # three standard errors
    first = view.centres < 60
    i, j = view.centres[first], view.neighbours[first]
    before, after = (
        atoms.positions[j] - atoms.positions[i],
        (view.vectors[first] - noise[j] + noise[i]).numpy(),
    )
    turn = np.linalg.lstsq(before, after, rcond=None)[0]
    np.testing.assert_allclose(turn @ turn.T, np.eye(3), atol=1e-12)
    assert not np.allclose(turn, np.eye(3), atol=0.1)
    moved = Atoms("C60", atoms.positions @ turn + noise[:60].numpy())
    assert len(i) == len(neighbour_list(moved, 3.5)[0])


@pytest.mark.parametrize("shape", SHAPES)
def test_the_physics_holds(model, shape):
    table = tf.check_physics(model, SHAPES[shape])
    assert table["holds"].all(), table
    assert ("doubled cell" in set(table["check"])) == SHAPES[shape].pbc.any()


@pytest.mark.parametrize(("counts", "fails"), [("gcd", set()), ("raw", {"doubled cell"})])
def test_only_raw_counts_break_the_doubled_cell(counts, fails):
    papers = tf.Model("distance", tf.Architecture(**SMALL, counts=counts), local=False, device="cpu")
    assert failing(fitted(papers), SHAPES["slab"]) == fails


@pytest.mark.parametrize("fault", ["cutoff smoothness", "rotation", "force gradient", "permutation"])
def test_the_checks_catch_a_faulty_network(fault):
    model = fitted(model_of(lambda width, cutoff: Own(width, cutoff, fault), ()))
    assert fault in failing(model, SHAPES["cluster"])


def test_huge_total_energies_cost_no_precision():
    shifted = [atoms.copy() for atoms in ALLOYS[:6]]
    for atoms, old in zip(shifted, ALLOYS, strict=False):
        atoms.info["energy"] = old.get_potential_energy() - 5e5 * len(atoms)
        atoms.arrays["forces"] = old.get_forces()
    model, plain = (fitted(model_of(Own, ()), 2, each) for each in (shifted, ALLOYS[:6]))
    assert tf.evaluate(model, shifted) == pytest.approx(tf.evaluate(plain, ALLOYS[:6]), abs=1e-3)
    assert not failing(model, SHAPES["skewed"])


def test_forces_and_stress_match_ases_differences(model):
    atoms = SHAPES["skewed"].copy()
    atoms.calc = tf.Calculator(model)
    assert np.abs(atoms.get_forces()).max() > 1e-3 and np.abs(atoms.get_stress()).min() > 1e-5
    np.testing.assert_allclose(atoms.get_forces(), fd.calculate_numerical_forces(atoms, 1e-4), atol=1e-6)
    np.testing.assert_allclose(atoms.get_stress(), fd.calculate_numerical_stress(atoms), atol=1e-8)
    assert atoms.get_potential_energies().sum() == pytest.approx(atoms.get_potential_energy())
    with pytest.raises(PropertyNotImplementedError):
        atoms.calc.get_stress(SHAPES["cluster"])


def test_a_batch_gives_what_each_structure_gives_alone(model, monkeypatch):
    monkeypatch.setattr(prediction, "_EDGES_AT_ONCE", 60)
    model, frames = copy.deepcopy(model).double(), frames_of(SHAPES.values(), 3.5)
    for frame, together in zip(frames, prediction.predict(model, frames), strict=True):
        (alone,) = prediction.predict(model, [frame])
        for name in ("energies", "forces", "virial"):
            np.testing.assert_allclose(getattr(together, name), getattr(alone, name), atol=1e-12)


def test_fitting_learns_forces_and_the_model_conserves_energy_in_dynamics():
    model = fitted(model_of("distance"), 50, ALLOYS[:8])
    no_forces = 1e3 * np.abs([atoms.get_forces() for atoms in ALLOYS[8:]]).mean()
    assert tf.evaluate(model, ALLOYS[8:])["force_mae_mev_a"] < 0.6 * no_forces
    atoms = ALLOYS[8].copy()
    atoms.calc = tf.Calculator(model)
    before = atoms.get_total_energy()
    VelocityVerlet(atoms, 2 * units.fs).run(10)
    assert abs(atoms.get_total_energy() - before) < 0.005 * atoms.get_kinetic_energy()


def test_the_huber_loss_is_torchs(model):
    atoms = ALLOYS[0].copy()
    atoms.calc = SinglePointCalculator(atoms, forces=(forces := np.linspace(-3, 3, 24).reshape(8, 3)))
    plan, labels = tf.Training(steps=1, loss="huber"), tf.Labels(partial=True)
    expected = nn.functional.huber_loss(*map(torch.tensor, (tf.Calculator(model).get_forces(atoms), forces)))
    assert tf.fit(copy.deepcopy(model), atoms, plan, labels=labels)["loss"][0] == pytest.approx(
        expected.item(), 1e-5
    )


def test_pretraining_lowers_its_losses_and_leaves_a_model_to_fit():
    cells = [bulk(name, "fcc", a=3.6, cubic=True) for name in ("Cu", "Au")] * 2
    model, plan = fitted(model_of("distance", width=16)), tf.Pretraining(steps=60, learning_rate=0.01)
    history = tf.pretrain(model, cells, plan)
    early, late = history[:10].mean(), history[-15:].mean()
    assert late["mask"] < 0.3 * early["mask"] and late["jepa"] < early["jepa"]
    assert late["denoise"] < 0.8 * late["noise"]
    np.testing.assert_allclose(history["loss"], history.eval("10 * denoise + mask + 0.1 * jepa"), rtol=1e-5)
    with pytest.raises(InputError, match="not been fitted"):
        tf.Calculator(model)


def test_a_seed_fixes_training_and_torchs_own_stream_is_left_alone():
    def trained(seed):
        model = model_of(Own)
        tf.pretrain(model, [*SHAPES.values()], tf.Pretraining(steps=1), seed=seed)
        return fitted(model, 1, seed=seed)._bytes()

    state = torch.get_rng_state()
    assert trained(1) == trained(1) != trained(2)
    assert torch.equal(state, torch.get_rng_state())


def test_a_diverging_step_is_refused_and_the_weights_stay_finite():
    model = model_of(Own)
    with pytest.raises(InputError, match="not finite"):
        tf.fit(model, ALLOYS[:6], tf.Training(steps=5, learning_rate=1e20))
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_each_search_finds_its_own_kind_of_twin(model):
    lattice, other = bulk("Cu", cubic=True), bulk("Cu", "bcc", a=2.6, cubic=True).repeat((2, 1, 1))
    query = shaken(lattice, "Cu3Au")
    library = [
        shaken(other, "Cu3Au"),
        shaken(lattice, "Pd2Ag2"),
        query.repeat((1, 2, 1)),
        shaken(other, "Ag4"),
    ]
    index = tf.Index(model, library)
    library[0].symbols = "Pd4"  # The index has its own copy.
    for by, twins in {"composition": {0, 2}, "structure": {1, 2}, "both": {2}}.items():
        found = index.search(query, by=by, count=9)
        assert set(found.query("similarity > 1 - 1e-9")["match"]) == twins
        assert len(found) == 4 and found["similarity"].is_monotonic_decreasing


def test_unseen_elements_are_refused_except_by_structure(model):
    iron = bulk("Fe")
    with pytest.raises(InputError, match=r"Fe, which the model was not fitted to \(only Cu, Pd, Ag, Au\)"):
        tf.Calculator(model).get_potential_energy(iron)
    with pytest.raises(InputError, match="Fe, which the model never saw"):
        tf.embed(model, iron)
    assert tf.embed(model, iron, by="structure").shape == (1, 8)
    iron.calc = SinglePointCalculator(iron, energy=-8.0, forces=np.zeros((1, 3)))
    wider = fitted(copy.deepcopy(model), 0, iron)
    assert tf.Calculator(wider).get_potential_energy(iron) == pytest.approx(-8, abs=1e-5)


def test_a_saved_model_is_the_same_model(model, tmp_path):
    model.save(path := tmp_path / "model.safetensors")
    assert tf.Model.load(path, device="cpu")._bytes() == model._bytes()
    energies = [tf.Calculator(each).get_potential_energy(ALLOYS[0]) for each in (model, path)]
    assert energies[0] == pytest.approx(energies[1], abs=1e-10)
    (own := fitted(model_of(Own).double())).save(path)
    assert tf.Model.load(path, Own, device="cpu")._bytes() == own._bytes()
    with pytest.raises(InputError, match="Pass the same one"):
        tf.Model.load(path)
    energies = [
        c.get_potential_energy(ALLOYS[0]) for c in (tf.Calculator(own), tf.Calculator(path, network=Own))
    ]
    assert energies[0] == pytest.approx(energies[1], abs=1e-10)
    with pytest.raises(InputError, match="only with a file"):
        tf.Calculator(own, network=Own)


def energy_of_joining(model):
    """Of two clusters of different elements, 50 Å apart."""
    first, second = (Atoms(pair, [[x, 0, 0], [x, 0, 2.4]]) for pair, x in (("CuAg", 0), ("Au2", 50)))
    energy = tf.Calculator(model).get_potential_energy
    return energy(first + second) - energy(first) - energy(second)


def test_the_energies_of_distant_parts_add_up(model):
    assert abs(energy_of_joining(model)) < 1e-10


def test_a_version_1_file_keeps_the_papers_energies(tmp_path):
    papers = fitted(tf.Model("distance", tf.Architecture(**SMALL), local=False, device="cpu"), 2)
    header = {"format_version": 1, "network": "distance", "streams": papers.streams, "architecture": SMALL}
    save_file(papers.state_dict(), tmp_path / "old", {"hwbed.triforces": json.dumps(header)})
    assert abs(energy_of_joining(papers)) > 1e-4
    assert energy_of_joining(tf.Model.load(tmp_path / "old")) == pytest.approx(energy_of_joining(papers))


def test_saving_cannot_replace_the_data(model, tmp_path):
    (path := tmp_path / "train.extxyz").write_text("precious")
    with pytest.raises(InputError, match=r"must end in \.safetensors"):
        model.save(path)
    assert path.read_text() == "precious"


@pytest.mark.parametrize("device", ["auto", "cuda:99"])
def test_an_unusable_device_is_refused(device):
    with pytest.raises(InputError, match="device"):
        tf.Model(device=device)


def test_a_callers_inference_mode_changes_nothing():
    def used():
        tf.pretrain(model := model_of(Own, ()), ALLOYS[:2], tf.Pretraining(steps=1))
        errors = tf.evaluate(fitted(model, 1), ALLOYS[:2])
        return errors, tf.Calculator(model).get_forces(ALLOYS[0]).tolist(), failing(model, SHAPES["cluster"])

    with torch.inference_mode():
        inside = used()
    assert inside == used()


def test_a_new_element_in_one_stoichiometry_leaves_the_old_ones_energies():
    copper, alloy = (shaken(bulk("Cu", cubic=True), symbols) for symbols in ("Cu4", "Cu2Au2"))
    for atoms, energy in ((copper, -14.8), (alloy, -13.0)):
        atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=np.zeros((4, 3)))
    model = fitted(model_of(Own, ()), 0, copper)
    with pytest.warns(UserWarning, match="cannot determine the reference energies of Cu, Au,") as caught:
        tf.fit(model, alloy, tf.Training(steps=0))
    assert caught[0].filename == __file__
    assert tf.evaluate(model, [copper, alloy])["energy_mae_mev_atom"] < 1e-3


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("anglar", "Did you mean 'angular'"),
        (Own(8, 3), "got an instance"),
        (lambda width, cutoff: Own(3, cutoff), r"must return \[atoms, width\]"),
    ],
)
def test_a_bad_network_is_refused(network, message):
    with pytest.raises(InputError, match=message):
        tf.embed(model_of(network), ALLOYS[0])


def test_reference_energies_are_each_elements_own():
    frames = [replace(each, energy=-0.1 * each.numbers.sum()) for each in frames_of(ALLOYS, 3)]
    np.testing.assert_allclose(reference_energies(frames)[[29, 46, 47, 79]], [-2.9, -4.6, -4.7, -7.9])
