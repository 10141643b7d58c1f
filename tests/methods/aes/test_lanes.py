"""The study's fast path, against `SoftQ` and `MultiGoal`."""

import numpy as np
import pytest
import torch
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from hwbed.core.study import Context
from hwbed.methods import aes
from hwbed.methods.aes.multi_goal import stepped
from hwbed.methods.aes.study import arms, cells, side_by_side, tasks
from hwbed.methods.aes.study.lanes import Lanes, Transitions
from hwbed.methods.aes.study.settings import Aes

OPTIONS = {"learning_rate": 0.01, "tau": 0.3, "gamma": 0.9, "policy_kwargs": {"net_arch": [8]}}
UNIT = 3.0
TINY = Aes(
    task={"steps": 40, "episode_steps": 2, "size": 2},
    learner={
        "copies": 2,
        "temperatures": [0.5],
        "kappas": [0.1],
        "options": OPTIONS | {"learning_starts": 4, "batch_size": 4, "buffer_size": 12},
    },
    extra_arms=["automatic", "default", "explores"],
    evaluation={"checkpoints": 2, "episodes": 2, "actions": "drawn"},
)


def agent(ent_coef):
    made = aes.SoftQ("MlpPolicy", aes.MultiGoal(), ent_coef=ent_coef, seed=0, device="cpu", **OPTIONS)
    made.policy.unit.fill_(UNIT)
    made.policy.host_unit = UNIT
    return made


def lanes_of(*coefficients):
    lanes = Lanes(agent(1.0), coefficients, np.random.default_rng(0))
    lanes.set_units(np.full((len(coefficients), 1), UNIT))
    return lanes


def batches(count, lanes):
    """Yield the same transitions as SB3 holds them, and as lanes do."""
    rng = np.random.default_rng(1)
    for _ in range(count):
        states, actions, later, rest = torch.tensor(rng.uniform(-1, 1, (4, 16, 2)), dtype=torch.float32)
        rewards, dones = 9 * rest[:, :1], (rest[:, 1:] > 0.5).float()
        columns = (states.T, actions.T, later.T, rewards[:, 0], 1 - dones[:, 0])
        both = Transitions(*(each.expand(lanes, *each.shape) for each in columns))
        yield ReplayBufferSamples(states, actions, later, dones, rewards), both


def test_each_lane_learns_what_soft_q_does():
    agents, lanes = [agent(0.3), agent(4.0)], lanes_of(0.3, 4.0)
    for theirs, ours in batches(3, 2):
        lanes.update(ours)
        for each in agents:
            each._update(theirs)
    states = np.random.default_rng(2).normal(size=(2, 2, 5))
    for lane, each in enumerate(agents):
        weights = [*each.policy.online.parameters(), *each.policy.target.parameters()]
        for expected, found in zip(weights, lanes.online + lanes.target, strict=True):
            torch.testing.assert_close(found[lane].flatten(), expected.flatten(), atol=1e-4, rtol=0)
        best = each.predict(states[lane].T, deterministic=True)[0]
        np.testing.assert_allclose(lanes.policy()(states)[lane].T, best, atol=1e-3)


@pytest.mark.parametrize("temperature", [0.1, 3.0])
def test_a_lane_draws_actions_as_soft_q_does(temperature):
    states = np.ones((1, 2, 4000))
    ours = lanes_of(temperature).policy(np.random.default_rng(0))(states)[0].T
    theirs = agent(temperature).predict(states[0].T)[0]
    for statistic in (np.mean, np.std):  # The standard error of each is under 0.015.
        np.testing.assert_allclose(statistic(ours, 0), statistic(theirs, 0), atol=0.05)


def test_schedules_hear_soft_qs_errors_and_tuning_moves_as_its_does():
    ((theirs, ours),) = batches(1, 3)
    paper, tuning = agent(aes.Scheduler(0.1)), agent("auto")
    lanes = lanes_of(aes.Scheduler(0.1), "auto", aes.Scheduler(base=1.0))
    taken, target = paper._sides(theirs)[1](1.0)
    lanes.watch(lambda: ours)
    assert lanes.coefficients[2].smoothed_error == pytest.approx(
        (target - taken).abs().quantile(0.9).item(), 1e-4
    )
    lanes.update(ours)
    for each in (paper, tuning):
        each._update(theirs)
    assert lanes.temperatures[:2] == pytest.approx([paper.temperature, tuning.temperature], 1e-4)
    assert tuning.temperature < 1


def test_the_task_on_arrays_is_the_environment():
    rng, env = np.random.default_rng(0), aes.MultiGoal()
    positions, moves, offsets = rng.uniform(-1, 1, (3, 2, 300)) * np.array([7, 1.5, 3])[:, None, None]
    moved, rewards, arrived = stepped(positions, moves, offsets)
    assert arrived.any()
    for index in range(300):
        env._position, env.offset = complex(*positions[:, index]), tuple(offsets[:, index])
        seen, reward, ended, *_ = env.step(moves[:, index])
        assert [*seen, reward, ended] == pytest.approx([*moved[:, index], rewards[index], arrived[index]])


@pytest.mark.parametrize("clock", [1, 13, 40])
def test_lanes_are_evaluated_as_the_yardsticks_are(clock):
    settings, sizes = Aes(task={"steps": 40}), [0.5, 2.5]
    worlds = side_by_side.Worlds(settings, "mixed", np.array(sizes), Context())
    found = worlds.mean_returns(lambda seen: (np.array([[0], [5]]) - seen) / 6, clock)
    starts = cells.evaluation_seeds(settings, Context())
    arenas = [tasks.Arena(settings.at_size(size).task, "mixed", settings.rounds, starts) for size in sizes]
    expected = [each.mean_return(lambda _, seen: ([0, 5] - seen) / 6, clock) for each in arenas]
    assert found == pytest.approx(expected, 1e-5)


@pytest.fixture(scope="module")
def curves():
    return side_by_side.SideBySide(TINY, "abrupt", 1).run(Context()).tables["curves"]


def test_a_told_arm_is_the_fixed_run_until_the_first_jump(curves):
    fixed, forgets, explores = (curves[curves["arm"] == a] for a in (arms.FIXED, arms.FORGETS, arms.EXPLORES))
    assert explores["temperature"].tolist() == [0.5, 2] * 4 + [0.5, 0.5]
    for told, alike in ((explores, 1), (forgets, 2)):
        assert (told["return"].to_numpy() == fixed["return"].to_numpy()).tolist() == [True] * alike + [
            False
        ] * (10 - alike)


def test_a_lane_replays_all_that_it_holds_and_nothing_that_it_forgot():
    learner = agent(1.0)
    learner.buffer_size = 5
    worlds = side_by_side.Worlds(TINY, "steady", np.zeros(2), Context())
    seen = side_by_side._Experience(learner, lanes_of(1.0, 1.0), worlds, np.random.default_rng(0))
    rewards = []
    for clock in range(8):
        if clock == 6:
            seen.forget([1])
        seen.step(clock)
        rewards.append(seen.newest().rewards[0, 0].item())
    assert [set(row) for row in seen.sample(200).rewards.tolist()] == [set(rewards[3:]), set(rewards[6:])]


@pytest.mark.parametrize("fault", ["raises", "diverges"])
def test_one_arms_failure_leaves_the_others_as_they_were(fault, curves, monkeypatch):
    class Faulty(aes.Scheduler):
        def update(self, *errors):
            if self.updates >= 6 and fault == "raises":
                raise RuntimeError("planted")
            return super().update(*errors)

        @property
        def temperature(self):
            return np.nan if self.updates >= 6 and fault == "diverges" else super().temperature

    def coefficient(settings, candidate, updates, usual=side_by_side.coefficient):
        return Faulty(0.1) if candidate.arm == arms.TUNED else usual(settings, candidate, updates)

    monkeypatch.setattr(side_by_side, "coefficient", coefficient)
    result = side_by_side.SideBySide(TINY, "abrupt", 1).run(Context())
    assert not result.checks[cells.FINISHED] and "'tuned AES' stopped" in result.warnings[0]
    found = result.tables["curves"]
    assert 0 < (found["arm"] == arms.TUNED).sum() < 10
    kept, before = (each.loc[each["arm"] != arms.TUNED, "return"].tolist() for each in (found, curves))
    assert kept == before


@pytest.mark.parametrize(
    ("change", "suits"),
    [
        ({}, True),
        ({"learner": {"options": {"train_freq": 2}}}, False),
        ({"learner": {"options": {"policy_kwargs": {"other": 1}}}}, False),
        ({"learner": "sac"}, False),
        ({"task": {"parameter": "offset"}}, False),
    ],
)
def test_what_lanes_would_ignore_goes_to_stable_baselines(change, suits):
    assert side_by_side.suits(Aes(**change)) == suits
