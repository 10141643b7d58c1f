"""A faulty environment is refused with its cause, whether or not its states can all be listed."""

import numpy as np
import pytest
import torch

from hwbed import InputError
from hwbed.methods import ace
from hwbed.methods.ace import checks

GOOD = ace.Hypergrid(6)


def changed(**members):
    environment = ace.Hypergrid(6)
    vars(environment).update(members)
    return environment


def wrapping_step(states, actions):
    return GOOD.step(states, actions) % 6


FAULTS = [
    ({"start": np.zeros(2)}, "whole numbers"),
    ({"forward_mask": lambda s: GOOD.forward_mask(s)[0]}, r"\[n, actions \+ 1\]"),
    ({"forward_mask": lambda s: GOOD.forward_mask(s) * 1.0}, "must return booleans"),
    ({"forward_mask": lambda s: GOOD.forward_mask(s) & [True, True, False]}, r"allows nothing at \[5, 5\]"),
    ({"forward_mask": lambda s: np.ones((len(s), 3), bool)}, "not ended after 10 steps"),
    ({"forward_mask": lambda s: np.ones((len(s), 3), bool), "step": wrapping_step}, "no cycle"),
    ({"step": lambda s, a: s}, "no cycle"),
    ({"step": lambda s, a: None}, "array of numbers"),
    ({"step": lambda s, a: s + 0.5}, "cannot hold"),
    ({"step": lambda s, a: s[99, 99]}, "`step` fails: IndexError.*test_checks.py, line"),
    ({"backward_mask": GOOD.forward_mask}, "no column for the stop"),
    ({"backward_mask": lambda s: s >= 0}, "gives the start a parent"),
    ({"backward_mask": lambda s: s > 1}, "no parent, and it is not the start"),
    ({"backward_mask": lambda s: (s > 0) & ((s[:, :1] == 0) | [True, False])}, "`backward_mask` forbids"),
    ({"backward_mask": lambda s: (s > 0) | s.any(1, keepdims=True)}, "no trajectory from|only real parents"),
    ({"backward_step": lambda s, a: GOOD.backward_step(s, 1 - a)}, "`backward_step` returns to"),
    ({"features": lambda s: s / max(s.max(), 1)}, "alone and in a batch"),
    ({"features": lambda s: np.where(s == 5, np.nan, s)}, "`features` is nan"),
    ({"log_reward": lambda s: np.where(s[:, 0] > 2, -np.inf, 0)}, "-inf at.*floor"),
    ({"log_reward": lambda s: s.sum(1) - s.sum(1).max()}, "`log_reward` answers differently"),
    ({"log_reward": lambda s: s[:, :1]}, "`log_reward` must return the shape"),
    ({"modes": lambda s: s[:, 0] > 2}, "got a boolean"),
    ({"modes": lambda s: s}, "hashable"),
]


@pytest.mark.parametrize("listed", [100, 1])
@pytest.mark.parametrize(("members", "message"), FAULTS)
def test_a_fault_is_named(members, message, listed, monkeypatch):
    monkeypatch.setattr(checks, "_MOST_ENUMERATED", listed)
    with pytest.raises(InputError, match=message):
        ace.train(changed(**members), evaluations=32, seed=0, progress=lambda _: pytest.fail("trained"))


@pytest.mark.parametrize(("given", "message"), [(ace.Hypergrid, "is a class"), (len, "no `start`, `forward")])
def test_what_is_no_environment_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        ace.check_environment(given)


def test_an_environment_may_overwrite_its_input_and_return_tensors():
    def step(states, actions):
        states[np.arange(len(states)), actions] += 1
        return torch.from_numpy(states).long()

    scale = torch.ones((), requires_grad=True)
    loose = changed(step=step, log_reward=lambda s: scale * torch.from_numpy(GOOD.log_reward(s)))
    first, second = (ace.train(each, evaluations=64, seed=0, device="cpu") for each in (GOOD, loose))
    assert first.sampler.log_z == second.sampler.log_z


@pytest.mark.parametrize(("late", "message", "kept"), [(np.nan, "is nan", 64), (1e30, "the loss is", 96)])
def test_a_fault_in_training_keeps_the_work_so_far(late, message, kept):
    rewards = iter([0, 0, late])
    environment = changed(log_reward=lambda s: np.full(len(s), next(rewards)))
    with pytest.raises(ace.TrainingStopped, match=f"after {kept} evaluations.*{message}") as caught:
        ace.train(environment, evaluations=320, seed=0, check=False)
    run = caught.value.run
    assert len(run.objects) == len(run.log_rewards) == kept and run.sampler.sample(3, seed=0).shape == (3, 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ace.BitSequences([[0, 2]], word=1), "only 0 and 1"),
        (lambda: ace.BitSequences([[0, 1, 1]]), "divide the 3 bits"),
        (lambda: ace.BitSequences([]), "not empty"),
        (lambda: ace.Knapsack([1, np.nan], [1, 1], 2, goal=1), "weights must be finite"),
        (lambda: ace.Knapsack([1, 2], [1, 1, 1], 2, goal=1), "each of the weights"),
        (lambda: ace.Knapsack([3, 4], [1, 1], 2, goal=1), "must fit"),
    ],
)
def test_bad_data_for_a_shipped_environment_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


def test_a_noisy_reward_passes_within_the_checks_budget():
    rng, asked = np.random.default_rng(0), []
    ace.check_environment(changed(log_reward=lambda s: asked.append(len(s)) or rng.integers(2, size=len(s))))
    assert sum(asked) == 32


def test_a_faulty_observer_keeps_the_run():
    with pytest.raises(ace.TrainingStopped, match="`observe` must return a dict") as stopped:
        ace.train(GOOD, evaluations=32, seed=0, observe=lambda sampler: 0.5)
    assert len(stopped.value.run.objects) == 32
