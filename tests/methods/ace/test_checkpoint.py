"""A run that is stopped and resumed equals one that never stopped, to the bit."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from hwbed import InputError
from hwbed.methods import ace
from hwbed.methods.ace.names import METHODS
from hwbed.methods.ace.trainer import Trainer

OPTIONS = {"seed": 3, "batch": 4, "hidden": (4,), "device": "cpu", "check": False, "trace_every": 2}


def grid(floor=0.1):
    return ace.Hypergrid(4, floor=floor)


def train(evaluations, path=None, environment=None, **options):
    options = OPTIONS | {"observe": lambda sampler: {"twice": np.float64(2 * sampler.log_z)}} | options
    return ace.train(environment or grid(), evaluations=evaluations, checkpoint=path, **options)


def assert_same(run, other):
    np.testing.assert_array_equal(run.objects, other.objects, strict=True)
    np.testing.assert_array_equal(run.log_rewards, other.log_rewards, strict=True)
    traces = (each.trace.drop(columns=["seconds", "cpu_seconds"]) for each in (run, other))
    pd.testing.assert_frame_equal(*traces, check_exact=True)
    assert run.sampler._bytes() == other.sampler._bytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("method", METHODS)
def test_every_method_resumes_to_the_bit(method, path):
    train(12, path, method=method, backward="learned")
    assert_same(*(train(20, each, method=method, backward="learned") for each in (path, None)))


@pytest.mark.parametrize(
    ("first", "second", "evaluated"), [(12, 12, 0), (14, 14, 6), (14, 23, 15), (5, 8, 8)]
)
def test_any_budget_can_be_repeated_or_raised(first, second, evaluated, path):
    train(first, path)
    counted, sizes = grid(), []
    counted.log_reward = lambda states: sizes.append(len(states)) or grid().log_reward(states)
    assert_same(train(second, path, counted), train(second))
    assert sum(sizes) == evaluated


def test_a_run_resumes_at_every_step_around_the_lift_of_log_z(path):
    sharp = grid()
    sharp.log_reward = lambda states: 50.0 * states.sum(1)
    options = {"log_z_learning_rate": 0.01, "learning_rate": 0.1}
    without_adam = []
    for evaluations in range(4, 25, 4):
        resumed = train(evaluations, path, sharp, **options)
        without_adam.append("0.step" not in load_file(path))
    assert any(without_adam[:-1])
    assert_same(resumed, train(24, None, sharp, **options))


@pytest.mark.parametrize(
    ("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (InputError, ace.TrainingStopped)]
)
def test_a_stop_in_the_middle_of_a_step_spoils_nothing(error, raised, path, monkeypatch):
    calls = iter(range(9))

    def stop_after_the_weights_moved(trainer, lag):
        if next(calls) == 3:
            raise error("stop")

    with monkeypatch.context() as patch, pytest.raises(raised):
        patch.setattr(Trainer, "_lift_log_z", stop_after_the_weights_moved)
        train(20, path)
    assert len(load_file(path)["log_rewards"]) == 12
    assert_same(train(20, path), train(20))


@pytest.mark.parametrize(("every_s", "saved"), [(0, [4, 8, 12]), (60, [4, 4, 4])])
def test_the_file_is_written_during_the_run(every_s, saved, path):
    seen = []
    train(
        12, path, checkpoint_every_s=every_s, progress=lambda _: seen.append(len(load_file(path)["objects"]))
    )
    assert seen == saved


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 4}, "its seed is 3, and not 4"),
        ({"learning_rate": 0.1}, "its learning_rate is 0.003, and not 0.1"),
        ({"environment": ace.Hypergrid(5)}, "its features is 8, and not 10"),
        ({"environment": grid(floor=0.2), "check": True}, "another reward"),
        ({"evaluations": 8}, "already has 12 evaluations.*give 12, or 16 or more"),
        ({"evaluations": 13}, "already has 12"),
    ],
)
def test_another_run_is_refused_and_the_file_is_kept(changes, message, path):
    train(12, path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        train(path=path, **{"evaluations": 20} | changes)
    assert path.read_bytes() == before


def test_a_damaged_or_foreign_file_is_refused(path):
    run = train(8, path)
    tensors, whole = {name: value.clone() for name, value in load_file(path).items()}, path.read_bytes()
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    for name, value in (
        ("0.value", tensors["0.value"] * torch.nan),
        ("1.exp_avg", torch.zeros(1)),
        ("objects", tensors["objects"][:-1]),
    ):
        save_file(tensors | {name: value}, path, metadata)
        with pytest.raises(InputError, match="damaged"):
            train(20, path)
    for content in (whole[:-9], b"", b"notes", run.sampler._bytes()):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not an ACE checkpoint"):
            train(20, path)
        assert path.read_bytes() == content


def test_what_cannot_be_saved_stops_the_run_at_once(path):
    with pytest.raises(ace.TrainingStopped, match="after 4 evaluations: cannot write") as stopped:
        train(20, path / "no-folder")
    assert len(stopped.value.run.objects) == 4
    with pytest.raises(ace.TrainingStopped, match="columns from `observe` must be single numbers"):
        train(20, path, observe=lambda sampler: {"it": sampler})
    assert_same(train(20, path), train(20))
    with pytest.raises(InputError, match="checkpoint must be a file's path"):
        train(20, True)


def test_a_noisy_reward_is_not_taken_for_another(path):
    noisy, rng = grid(), np.random.default_rng(0)
    noisy.log_reward = lambda states: rng.normal(size=len(states))
    first = train(8, path, noisy)
    np.testing.assert_array_equal(train(12, path, noisy, check=True).log_rewards[:8], first.log_rewards)
