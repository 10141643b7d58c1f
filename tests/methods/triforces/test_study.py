"""The `triforces` study: both shipped scenarios at a tiny size, a user's files, and what judges the arms."""

from functools import partial

import ase.io
import numpy as np
import pandas as pd
import pytest
from ase.build import bulk, molecule
from ase.collections import dcdft
from ase.units import GPa
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler
from triforces_parts import ALLOYS

import hwbed
from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.methods import triforces as tf
from hwbed.methods.triforces.frames import frames_of
from hwbed.methods.triforces.model import parameter_count
from hwbed.methods.triforces.study import alloys, claims, curves, metals, probes, similarity, splits
from hwbed.methods.triforces.study.settings import METALS, Triforces

TINY = {
    "repeats": 1,
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
    "architecture.width": 8,
    "architecture.cutoff": 3.2,
    "training.steps": 1,
    "training.batch": 2,
}
PRETRAINING = {"pretraining.steps": 2, "pretraining.batch": 2}
GENERATED = {"elements": 3, "train": 6, "test": 2, "transfer": 1, "probed": 20}
CODE = """
import torch

class Abrupt(torch.nn.Module):
    def __init__(self, width, cutoff):
        super().__init__()
        self.layer = torch.nn.Linear(1, width)

    def forward(self, graph):
        return graph.sum_edges(self.layer(graph.lengths))

class Broken(Abrupt):
    def forward(self, graph):
        return graph.positions
"""


def run(scenario, overrides, runner=None):
    results = (runner or partial(hwbed.run, device="cpu"))(scenario, overrides=TINY | overrides)
    assert results.ok, results.failures
    return results


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, cells = tmp_path_factory.mktemp("triforces"), ALLOYS[:9]
    twin = cells[0].repeat((1, 2, 1))[::-1]
    twin.rotate(40, (1, 2, 3), rotate_cell=True)
    twin.calc = type(cells[0].calc)(twin, energy=1e6, forces=np.zeros((16, 3)))
    ase.io.write(folder / "train.extxyz", [twin, *cells[2:]])
    ase.io.write(folder / "test.extxyz", cells[:2])
    (folder / "mine.py").write_text(CODE)
    return folder


def own(files, **changes):
    data = {"data.train": files / "train.extxyz", "data.test": files / "test.extxyz"}
    return data | PRETRAINING | {"sizes": [7], "arms": ["pretrained"], "control.network": "none"} | changes


def test_the_quick_scenario(run_on_cuda):
    results = run("triforces", {"generated": GENERATED, "sizes": [6]}, run_on_cuda)
    assert [chart.name for chart in results.charts] == ["hardware_view", "streams"]
    assert "not DFT" in results.conclusion and len(results.overview["learning_curves"]) == 2 * 6
    assert "cannot tell" in str(results.card) and "parameter-matched" in results.conclusion  # One seed.
    assert results.claims.query("kind == 'claim'")["role"].tolist() == [
        "headline",
        "control",
        "detail",
        "detail",
    ]
    checks = results.claims.query("kind == 'check'")
    assert len(checks) == 9 and set(checks["verdict"]) == {"holds"}


def test_the_full_scenario_with_probes_keeps_the_other_arms_when_one_fails(monkeypatch):
    real = curves.Curve.run
    monkeypatch.setattr(curves.Curve, "run", lambda own, at: 1 / 0 if own.arm == "both" else real(own, at))
    changes = {
        "generated": GENERATED,
        "sizes": [4, 6],
        "parts": ["curves", "probes"],
        "control.network": "none",
    }
    overrides = TINY | PRETRAINING | changes | {"pretraining.directions": 8, "architecture.blocks": 1}
    results = hwbed.run("triforces-full", overrides=overrides, device="cpu")
    assert len(results.failures) == 1 and "headline" not in set(results.claims["role"])
    assert results.overview["arms"]["arm"].tolist() == ["linear", "matched", "pretrained"]
    assert {"learning_curves", "probes", "pretraining"} < {chart.name for chart in results.charts}
    assert "probe better than no rival" in results.conclusion  # One seed shows nothing.
    assert {"counts", "untrained", "pretrained"} < set(results.overview["probes"])


def test_the_generated_potential_gives_each_metal_about_its_volume_and_bulk_modulus():
    assert len(metals.GROUPS) == METALS
    for symbol in metals.GROUPS:
        cells = [bulk(symbol, "fcc", a=(4 * by * metals.volume(symbol)) ** (1 / 3)) for by in (0.999, 1.001)]
        (*_, squeezed), (*_, stretched) = metals.labels(frames_of(cells, metals.REACH))
        modulus = dcdft.data[symbol]["wien2k_B"]
        assert abs(squeezed) < 0.1 * modulus  # Second neighbours move it from 0.
        assert (squeezed - stretched) / 0.002 == pytest.approx(modulus, rel=0.6)


def test_generated_forces_and_pressure_are_the_energys_derivatives():
    (frame,) = alloys.generated("transfer", 1, METALS, 3.0)
    moved = [frame.atoms.copy() for _ in range(4)]
    for sign, shifted, scaled in zip((1, -1), moved[:2], moved[2:], strict=True):
        shifted.positions[3, 1] += sign * 1e-5
        scaled.set_cell(scaled.cell * (1 + sign * 1e-5) ** (1 / 3), scale_atoms=True)
    right, left, larger, smaller = (each[0] for each in metals.labels(frames_of(moved, metals.REACH)))
    assert frame.reach == 3 and frame.forces[3, 1] == pytest.approx((left - right) / 2e-5, rel=1e-5)
    pressure = (smaller - larger) / (2e-5 * frame.atoms.get_volume() * GPa)
    assert frame.stored["pressure_gpa"] == pytest.approx(pressure, rel=1e-5)


def test_your_files_and_network(files, monkeypatch):
    given = []
    for name in ("fitting", "pretrain"):
        real = getattr(curves, name)
        monkeypatch.setattr(curves, name, lambda *a, real=real, **k: given.append(a[1]) or real(*a, **k))
    results = run("triforces", own(files, network=f"{files}/mine.py:Abrupt"))
    assert [[len(frame.atoms) for frame in frames] for frames in given] == [[8] * 7] * 2  # not the twin
    warnings = " ".join(results.warnings)
    assert "copies of test structures" in warnings and "does not hold: Energy and forces do not" in warnings
    (files / "model.safetensors").write_bytes(results.files["model.safetensors"])
    exec(CODE, names := {})
    saved = tf.Model.load(files / "model.safetensors", names["Abrupt"])
    errors = tf.evaluate(saved, files / "test.extxyz")
    assert saved.local
    assert errors == pytest.approx(results.overview["arms"].iloc[-1][list(errors)].to_dict(), rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": [8]}, "only 7 structures"),
        ({"sizes": [1]}, "can miss some"),
        ({"data.labels.energy": "enrgy"}, "Did you mean 'energy'"),
        ({"network": "FILES/mine.py:Broken"}, "Broken fails.*positions"),
        ({"data.test": "FILES/train.extxyz"}, "all its structures are copies"),
        ({"probes": {"data": "FILES/train.extxyz", "targets": ["gap"]}}, "structure 0: it has no 'gap'"),
    ],
)
def test_bad_input_is_refused(files, changes, message):
    def placed(value):
        if isinstance(value, dict):
            return {key: placed(each) for key, each in value.items()}
        return value.replace("FILES", str(files)) if isinstance(value, str) else value

    with pytest.raises(InputError, match=message):
        run("triforces", own(files, **placed(changes)))


def test_held_out_structures_are_in_no_training_set(files):
    path = files / "train.extxyz"
    corpus = splits.corpus_of(Triforces(data={"train": path, "unlabelled": path, "held_out": 0.25}))
    held = {frame.place for frame in corpus.tests["test"]}
    assert len(held) == 2 and len(corpus.train) == len(corpus.unlabelled) == 6
    assert not held & {frame.place for frame in corpus.train + corpus.unlabelled}


def held_out_steps(folder, lengths):
    """Return each trajectory's steps that the default split holds out."""
    frames = []
    for run, length in enumerate(lengths):
        for step in range(length):
            atoms = bulk("Cu", a=3.4 + 0.002 * len(frames)).repeat((1, 1, 1 + run % 2))
            atoms.info = {"run": run, "step": step, "REF_energy": 0.0}
            frames.append(atoms)
    ase.io.write(folder / "md.extxyz", frames)
    corpus = splits.corpus_of(Triforces(data={"train": folder / "md.extxyz", "labels": {"partial": True}}))
    held = pd.DataFrame(frame.stored for frame in corpus.tests["test"])
    return held.groupby("run")["step"].agg(sorted).tolist()


@pytest.mark.parametrize(
    ("lengths", "steps"),
    [([20], [[16, 17, 18, 19]]), ([10] * 3, [[8, 9]] * 3), ([3] * 10, [[0, 1, 2]] * 2)],
)
def test_held_out_frames_do_not_lie_between_training_frames_of_their_trajectory(lengths, steps, tmp_path):
    assert held_out_steps(tmp_path, lengths) == steps


@pytest.mark.parametrize("network", ["pairs", "angular"])
def test_the_matched_arm_has_just_more_parameters_than_both_streams(network):
    both, matched = (curves.model_of(Triforces(), network, arm, Context()) for arm in ("both", "matched"))
    assert not matched.streams and 1 <= parameter_count(matched) / parameter_count(both) < 1.04
    assert not both.local  # The generated alloys test the paper's model.


def test_the_probe_is_sklearns_ridge():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 12)) * np.logspace(-2, 2, 12)
    y = x[:, 6:8] + rng.normal(size=(50, 2)) * [0.01, 5]
    scaled = StandardScaler().fit(x[:40]).transform(x)
    theirs = RidgeCV(probes.PENALTIES, alpha_per_target=True).fit(scaled[:40], y[:40])
    np.testing.assert_allclose(probes.ridge(x[:40], y[:40], x[40:]), theirs.predict(scaled[40:]), atol=1e-8)


def test_retrievals_truth_and_score_have_closed_forms():
    iron, hydrogen = frames_of([bulk("Fe", a=3), molecule("H2")], 3)
    assert similarity.average_minimum_distances(iron) == pytest.approx([1.5 * 3**0.5] * 8 + [3] * 4)
    assert similarity.average_minimum_distances(hydrogen) == pytest.approx([0.737] + [6] * 11, abs=1e-3)
    distances = np.array([[4.0, 0, 2]])
    assert [similarity.retrieval_score(distances, np.array([[match]])) for match in range(3)] == [-1, 1, 0]


@pytest.mark.parametrize(
    ("errors", "half", "weak", "verdicts"),
    [
        ([6, 6.1, 6.2], 14, 3, ["holds", "holds"]),
        ([9, 9.1, 9.2], 14, 3, ["fails", "holds"]),  # A tenth is too little to matter.
        ([12, 12.1, 12.2], 14, 3, ["fails", "holds"]),
        ([5, 6, 14], 14, 3, ["inconclusive", "holds"]),
        ([12, 12.1, 12.2], 9, 3, ["inconclusive", "fails"]),
        ([12, 12.1, 12.2], 14, 6, ["inconclusive", "fails"]),
        ([6], 14, 3, ["inconclusive", "inconclusive"]),
    ],
)
def test_the_headline_follows_the_errors_and_needs_both_controls(errors, half, weak, verdicts):
    rows = [
        (seed, *row)
        for seed, error in enumerate(errors)
        for row in (
            ("angular", "matched", 200, 10, 5),
            ("angular", "both", 200, error, 4),
            ("angular", "matched", 100, half, 5),
            ("pairs", "matched", 200, 10, 5),
            ("pairs", "both", 200, 10, weak),
        )
    ]
    columns = ["repeat", "network", "arm", "structures", *claims.ERRORS.values()]
    runs = pd.DataFrame(rows, columns=columns).assign(set="test")
    headline, control, *_ = claims.of_curves(runs, "angular", 200)
    assert (headline.role, control.role) == ("headline", "control")
    assert [headline.verdict, control.verdict] == verdicts and "energy error" in headline.statement
    headline, *_ = claims.of_curves(runs.assign(energy_mae_mev_atom=np.nan), "angular", 200)
    assert headline.role == "headline" and "force error" in headline.statement


def test_small_rattles_of_a_large_cell_are_distinct_but_a_rounded_double_is_a_copy():
    cells = [bulk("Cu", cubic=True).repeat(3) for _ in range(16)]
    for seed, atoms in enumerate(cells):
        atoms.rattle(0.01, seed=seed)
    twin = cells[0].repeat((1, 2, 1))[::-1]
    twin.rotate(40, (1, 2, 3), rotate_cell=True)
    twin.positions = twin.positions.round(5)
    frames = frames_of([*cells, twin], 4)
    assert splits.without_copies(frames[8:], frames[:8]) == frames[8:-1]


def test_real_dft_frames_give_their_known_floor_and_hide_doubled_test_cells(data):
    test = frames_of(data / "nbmotaw/binary_test.extxyz", 4, tf.Labels())
    train = frames_of(ase.io.read(data / "nbmotaw/binary_train.extxyz", "::12"), 4, tf.Labels())
    references = curves.reference_energies(train)[[41, 42, 73, 74]]
    np.testing.assert_allclose(references, [-10.0981, -10.9172, -11.9055, -12.9789], atol=0.015)
    copies = set(train) - set(splits.without_copies(train, test))
    energies = np.array([frame.energy / 8 for frame in test])
    assert copies and all(np.abs(energies - frame.energy / 16).min() < 0.002 for frame in copies)
