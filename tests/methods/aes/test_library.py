"""The scheduler and the drift wrappers, against exact values, a bandit and MuJoCo's own compiler."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from scipy.optimize import minimize

from hwbed import InputError
from hwbed.methods import aes


def temperatures(proxies, kappa=1, **options):
    scheduler = aes.Scheduler(kappa, **options)
    return [scheduler.update(proxy) for proxy in proxies]


def test_the_exact_values():
    scheduler = aes.Scheduler()
    scheduler.update(np.arange(1, 11) / 100)
    assert scheduler.smoothed_error == pytest.approx(0.091, abs=1e-6)
    assert temperatures([0.04, 0.04, 0.64]) == pytest.approx([0.2, 0.2, 0.223607], abs=1e-6)
    assert temperatures([0.16, 0.16, 2.56]) == pytest.approx([0.4, 0.4, 0.447214], abs=1e-6)


@pytest.mark.parametrize(("calm", "last"), [(100, 0.641488), (10_000, 0.133980)])
def test_the_response_fades_with_the_history(calm, last):
    found = temperatures([0.01] * calm + [1] * 100)
    assert (found[calm - 1], found[-1]) == pytest.approx((0.1, last), abs=1e-6)


@pytest.mark.parametrize("scale", [1e-12, 1, 1e9])
def test_the_default_rises_after_a_late_jump_and_comes_down_at_any_scale(scale):
    scheduler = aes.Scheduler()
    found = [scheduler.update(scale * error) for error in [1] * 3000 + [9] * 1200]
    smoothed = 9 - 8 * 0.95 ** np.arange(1, 51)
    assert found[3049] == pytest.approx(0.1 * np.sqrt(smoothed[-1] / ((950 + smoothed.sum()) / 1000)))
    assert (found[2999], found[-1]) == pytest.approx((0.1, 0.1), rel=1e-3) and max(found) > 0.24
    assert scheduler.share_at_minimum == scheduler.share_at_maximum == 0


def test_the_relative_rule_is_bounded_and_takes_errors_of_zero():
    found = temperatures([0] * 50 + [1e6, 0], None, base=2, smoothing=0)
    assert found[-3:] == [2, 8, 0.5]
    limited = aes.Scheduler(maximum=0.1)
    limited.follow(50)
    assert limited.update(7) == 0.05


def test_a_released_schedule_keeps_the_papers_rule():
    state = {"format_version": 1, "kappa": 1.0, "minimum": 0.0001, "maximum": 1.0, "quantile": 0.9}
    state |= {"smoothing": 0.95, "window": None, "updates": 2, "at_minimum": 0, "at_maximum": 0}
    state |= {"smoothed": 0.04, "total": 0.08, "recent": []}
    scheduler = aes.Scheduler.from_state_dict(state)
    assert scheduler.state_dict() == state
    assert scheduler.update(0.64) == pytest.approx(0.223607, abs=1e-6) and scheduler.update(1e4) == 1


def test_a_window_forgets_the_history_and_a_huge_error():
    proxies = np.random.default_rng(0).random(60)
    proxies[5] = 1e30
    expected = [np.sqrt(proxies[max(t - 6, 0) : t + 1].mean()) for t in range(60)]
    assert temperatures(proxies, window=7, smoothing=0, maximum=1e20) == pytest.approx(expected)


@pytest.mark.parametrize("quantile", [0, 0.37, 0.9, 1])
def test_arrays_and_tensors_are_pooled_as_numpy_would(quantile):
    errors = torch.randn(2, 17, 1, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    plain = errors.detach().double().numpy()
    for given in ([errors], errors, [list(errors)], [plain], [plain.tolist()], [errors[0], plain[1, :, 0]]):
        scheduler = aes.Scheduler(quantile=quantile)
        scheduler.update(*given)
        assert scheduler.smoothed_error == pytest.approx(np.quantile(abs(plain), quantile))


def test_time_at_the_limits_is_counted():
    scheduler = aes.Scheduler(1, smoothing=0, window=1)
    assert [scheduler.update(each) for each in (0, 0.25, 9, 9)] == [1e-4, 0.5, 1, 1]
    assert (scheduler.share_at_minimum, scheduler.share_at_maximum) == (0.25, 0.5)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ([1, np.nan], "1 of 2 TD errors are NaN"),
        ([-np.inf], "infinite"),
        ([], "no TD errors"),
        ("x", "numbers"),
    ],
)
def test_bad_errors_leave_the_schedule_as_it_was(errors, message):
    scheduler = aes.Scheduler(window=3)
    scheduler.update(0.5)
    before = scheduler.state_dict()
    with pytest.raises(InputError, match=message):
        scheduler.update(errors)
    assert scheduler.state_dict() == before


@pytest.mark.parametrize(
    "options",
    [
        *({"kappa": 0}, {"minimum": 2, "kappa": 1}, {"quantile": 90}, {"smoothing": 1}, {"window": 0.5}),
        *({"base": 0}, {"base": 1, "kappa": 1}),
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        aes.Scheduler(**options)


@pytest.mark.parametrize(("window", "done"), [(None, 0), (None, 9), (4, 2), (4, 9)])
@pytest.mark.parametrize("rule", [{"kappa": 0.3, "maximum": 0.37}, {"base": 3}, {"minimum": 0.01}, {}])
def test_a_saved_schedule_goes_on_exactly(rule, window, done, tmp_path):
    batches = np.random.default_rng(0).normal(size=(20, 8))
    first = aes.Scheduler(**rule, quantile=0.8, smoothing=0.5, window=window)
    first.follow(0.7)
    for batch in batches[:done]:
        first.update(batch)
    first.save(tmp_path / "schedule.json")
    second = aes.Scheduler.load(tmp_path / "schedule.json")
    assert [second.update(each) for each in batches[done:]] == [first.update(each) for each in batches[done:]]
    assert second.state_dict() == first.state_dict()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 3}, "Upgrade hwbed"),
        ({"format_version": 1}, "no `kappa`"),
        ({"recent": [1]}, "damaged"),
        ({"minimum": 5, "maximum": 1}, "at most"),
    ],
)
def test_a_bad_file_is_refused(change, message, tmp_path):
    (tmp_path / "schedule.json").write_text(json.dumps(aes.Scheduler().state_dict() | change))
    with pytest.raises(InputError, match=f"schedule.json.*{message}"):
        aes.Scheduler.load(tmp_path / "schedule.json")


def test_the_scheduler_needs_only_numpy(tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys("torch gymnasium stable_baselines3 pandas pydantic scipy ruamel".split()))
from hwbed.methods.aes import Scheduler
print(Scheduler().update([0.25]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip() == "0.1"


def test_on_the_bandit_tuned_aes_ties_the_best_fixed_temperature_and_the_papers_loses():
    """Rows: four fixed temperatures, κ = 1, κ = 0.3 and the default. The best arm moves every 800 steps."""
    rng, schedulers = np.random.default_rng(0), [aes.Scheduler.paper(), aes.Scheduler(0.3), aes.Scheduler()]
    heat, values, earned = np.array([0.02, 0.1, 0.4, 1, 1, 1, 1]), np.zeros((7, 5)), np.zeros(7)
    rows = np.arange(7)[:, None]
    for step in range(4000):
        odds = np.exp(values / heat[:, None])
        chances = odds / odds.sum(1, keepdims=True)
        earned += chances[:, step // 800] / 4000
        pulled = (rng.random((7, 8, 1)) > chances.cumsum(1)[:, None, :4]).sum(2)
        residuals = (pulled == step // 800) + rng.normal(0, 0.05, (7, 8)) - values[rows, pulled]
        np.add.at(values, (rows, pulled), 0.1 / 8 * residuals)
        heat[4:] = [each.update(row) for each, row in zip(schedulers, residuals[4:], strict=True)]
    assert earned[5:].min() > earned[:4].max() - 0.02
    means_of_30_runs = [0.969, 0.975, 0.724, 0.392, 0.775, 0.972]
    assert earned[:6] == pytest.approx(means_of_30_runs, abs=0.015)


@pytest.mark.parametrize(
    ("pattern", "levels"),
    [
        ("steady", [0, 0, 0, 0, 0, 0]),
        ("abrupt", [1, 1, -1, -1, 1, 1]),
        ("linear", [1, 0.8, 0.6, 0.4, 0.2, 0]),
        ("periodic", [1, -1, 1, -1, 1, -1]),
        ("mixed", [1, 0.45, -0.1, -0.65, 0.8, 0.25]),
    ],
)
def test_a_hook_sets_any_parameter_on_a_clock_that_outlasts_episodes(pattern, levels):
    env = aes.Drift(gym.make("Pendulum-v1"), lambda e, level: setattr(e, "g", 10 + level), pattern, steps=10)
    for level in levels:
        env.reset(seed=0)
        env.unwrapped.g = 99  # As a reset that makes the parameter afresh would.
        assert env.level == pytest.approx(level)
        plain = gym.make("Pendulum-v1", g=10 + level)
        plain.reset(seed=0)
        assert env.step([0.0])[0] == pytest.approx(plain.step([0.0])[0])
    env.frozen = True
    env.step([0.0])
    assert env.clock == 6


def test_the_goals_jump_and_circle():
    for pattern, clock, offset in [
        ("abrupt", 3, (0.5, 0)),
        ("abrupt", 4, (-0.5, 0)),
        ("periodic", 5, (0, 0.25)),
    ]:
        env = aes.GoalDrift(aes.MultiGoal(), pattern, steps=20)
        env.clock = clock
        env.reset()
        assert env.unwrapped.offset == pytest.approx(offset)


def test_the_multi_goal_task():
    check_env(aes.MultiGoal(), skip_render_check=True)
    env = aes.MultiGoal(episode_steps=9)
    env.offset = (0.5, 0)
    start = env.reset(seed=0)[0]
    for step in range(1, 6):
        seen, reward, arrived, cut, _ = env.step([3 if step < 5 else 0.8, 0])  # 3 is cut to 1.
        assert (arrived, cut) == (step == 5, False)
    assert seen == pytest.approx(start + np.array([4.8, 0]))
    assert reward == pytest.approx(10 - 30 * 0.8**2 - np.square(seen - np.array([5.5, 0])).sum(), abs=1e-5)
    env.reset()
    assert [env.step([0, 0])[3] for _ in range(9)] == [False] * 8 + [True]


def test_the_near_optimal_policy_is_within_two_percent_of_the_best_plan():
    env, earned, arrived = aes.MultiGoal(), 0, False
    far = np.linalg.norm(
        env.reset(seed=0)[0] - 5 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]]), axis=1
    ).min()
    while not arrived:
        _, reward, arrived, _, _ = env.step(env.near_optimal_action())
        earned += reward

    def cost(distances):
        return 30 * np.square(np.diff(distances, prepend=far)).sum() + np.square(distances).sum() - 10

    best = min(
        minimize(cost, np.linspace(far, 1, n), bounds=[(1, 7)] * (n - 1) + [(0, 1)]).fun for n in range(7, 12)
    )
    assert best <= -earned <= 1.02 * best


def test_mujoco_drift_moves_like_a_model_compiled_with_those_masses_and_friction(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs a warning about this model to the working folder.
    made = aes.MujocoDrift(gym.make("HalfCheetah-v5"), steps=50, mass=0.5, friction=0.25)
    env = copy.deepcopy(made)
    text = Path(env.unwrapped.fullpath).read_text()
    text = text.replace('settotalmass="14"', 'settotalmass="7"').replace('friction=".4 ', 'friction=".3 ')
    (tmp_path / "light.xml").write_text(text)
    light, usual = (
        gym.make("HalfCheetah-v5", xml_file=str(tmp_path / "light.xml")),
        gym.make("HalfCheetah-v5"),
    )
    env.reset(seed=0)
    assert mujoco.mj_getTotalmass(env.unwrapped.model) == pytest.approx(21)
    env.clock, ends = 10, []
    for each in (env, light, usual):
        each.reset(seed=0)
        ends.append([each.step(np.full(6, 0.5))[0] for _ in range(10)][-1])
    assert ends[0] == pytest.approx(ends[1], abs=1e-6) and abs(ends[0] - ends[2]).max() > 0.01


def test_a_change_of_mass_leaves_the_pose_alone():
    env = aes.MujocoDrift(gym.make("Hopper-v5"), "linear", steps=5, mass=1e-12, friction=0)
    plain = gym.make("Hopper-v5")
    env.reset(seed=0), plain.reset(seed=0)
    for _ in range(4):
        assert env.step(np.ones(3))[0] == pytest.approx(plain.step(np.ones(3))[0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: aes.GoalDrift(aes.MultiGoal(), "abrubt", steps=5), "Did you mean 'abrupt'"),
        (lambda: aes.GoalDrift(aes.MultiGoal(), steps=0), "steps must be"),
        (lambda: aes.GoalDrift(gym.make("CartPole-v1"), steps=5), "not a MultiGoal"),
        (lambda: aes.MujocoDrift(aes.MultiGoal(), steps=5), "no MuJoCo model"),
        (lambda: aes.MujocoDrift(gym.make("Hopper-v5"), steps=5, mass=1), "below 1"),
        (lambda: aes.Drift(aes.MultiGoal(), "abrupt", steps=5), "must be a function"),
        (lambda: aes.MultiGoal().step([np.nan, 0]), "two numbers"),
    ],
)
def test_misuse_is_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
