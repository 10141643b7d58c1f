"""The scheduled agents against stock Stable-Baselines3, and soft Q-learning against exact solutions."""

import json
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from scipy.special import logsumexp
from scipy.stats import kstest

from hwbed import InputError
from hwbed.methods import aes
from hwbed.methods.aes.boltzmann import Bumps, Table

SMALL = {"seed": 0, "device": "cpu", "batch_size": 8}
REPLAY = SMALL | {"learning_starts": 12, "buffer_size": 50}
OPTIONS = {"SAC": REPLAY, "SoftQ": REPLAY, "PPO": SMALL | {"n_steps": 16, "n_epochs": 2}}


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))


class Listening(aes.Scheduler):
    def update(self, *errors):
        self.heard = errors[0]
        return super().update(*errors)


def trained(library, name, ent_coef, **options):
    options["policy_kwargs"] = {"net_arch": [8]}
    agent = getattr(library, name)(
        "MlpPolicy", aes.MultiGoal(5), ent_coef=ent_coef, **OPTIONS[name] | options
    )
    return agent.learn(16)


def same_weights(first, second):
    return all(map(torch.equal, first.policy.parameters(), second.policy.parameters()))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SAC", {}), ("SAC", {"gradient_steps": 2, "target_update_interval": 2}), ("PPO", {})],
)
def test_a_constant_schedule_gives_stock_sb3s_weights_and_a_moving_one_does_not(name, options):
    stock = trained(sb3, name, 0.25, **options)
    constant = trained(aes, name, aes.Scheduler(minimum=0.25, maximum=0.25), **options)
    assert same_weights(stock, constant) and constant.scheduler.updates == (8 if options else 4)
    assert not same_weights(stock, trained(aes, name, aes.Scheduler(0.001, maximum=0.25), **options))


@pytest.mark.parametrize("name", OPTIONS)
def test_learning_logs_as_usual_and_leaves_no_folder(name, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("SB3_LOGDIR")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    agent = trained(aes, name, None)
    assert not capsys.readouterr().out
    agent.verbose = 1
    agent.learn(1).logger.record("mine", 1)
    agent.logger.dump()
    assert "| mine" in capsys.readouterr().out
    assert not list(tmp_path.glob("SB3*"))


def test_automatic_tuning_is_stock_sb3s():
    ours = trained(aes, "SAC", "auto")
    assert same_weights(trained(sb3, "SAC", "auto"), ours) and 0.99 < ours.temperature < 1


def test_the_papers_schedules_by_name():
    states = [aes.Scheduler.paper(name).state_dict() for name in ("sac", "soft-q", "ppo")]
    assert [(each["kappa"], each["maximum"]) for each in states] == [(1, 1), (1, 1), (1, 0.1)]


class Paid(gym.RewardWrapper):
    def __init__(self, scale):
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=4))
        self.scale = scale

    def reward(self, reward):
        return self.scale * reward


@pytest.mark.parametrize("scale", [0.001, 1000])
@pytest.mark.parametrize("name", OPTIONS)
def test_the_default_stays_in_range_and_answers_a_drift_at_any_scale(name, scale, monkeypatch):
    """Short rounds and a short window stand in for a long run."""
    monkeypatch.setattr("hwbed.methods.aes.scheduler._WINDOW", 600 if name == "PPO" else 12, raising=False)
    monkeypatch.setattr("hwbed.methods.aes.agents.NEWEST", 32, raising=False)
    rounds = {"n_steps": 32, "n_epochs": 1, "batch_size": 32} if name == "PPO" else {"train_freq": 32}
    env, options = Paid(scale), OPTIONS[name] | rounds | {"policy_kwargs": {"net_arch": [8]}}
    agent = getattr(aes, name)("MlpPolicy", env, **options)

    def temperatures(count):
        return [agent.learn(32, reset_num_timesteps=False).temperature for _ in range(count)]

    calm = temperatures(8)[-1]
    env.scale = 8 * max(scale, 1)  # An untrained critic's own errors are near 1.
    after = temperatures(8 if name == "PPO" else 30)
    assert max(after[:8]) > 1.2 * calm and after[-1] < calm + 0.5 * (max(after) - calm)
    assert agent.scheduler.share_at_minimum == 0 and agent.scheduler.share_at_maximum < 0.05


def test_sacs_base_is_tuned_as_stock_sb3_tunes_its_temperature():
    stock, ours = trained(sb3, "SAC", "auto"), trained(aes, "SAC", None)
    assert ours.scheduler.base == pytest.approx(stock.log_ent_coef.exp().item(), abs=2e-5)
    assert ours.scheduler.base < 0.999 and trained(aes, "SAC", aes.Scheduler(base=3)).scheduler.base == 3


def test_soft_qs_default_is_the_same_policy_in_any_units_of_reward():
    options = REPLAY | {"policy_kwargs": {"net_arch": [8]}}
    small, large = (aes.SoftQ("MlpPolicy", Paid(scale), **options).learn(24) for scale in (1e-3, 1e3))
    assert large.temperature == pytest.approx(1e6 * small.temperature, rel=1e-3)


@pytest.mark.parametrize("options", [{}, {"n_steps": 3}, {"use_sde": True}, {"buffer_size": 5}])
def test_sacs_default_hears_the_newest_transitions(options, monkeypatch):
    monkeypatch.setattr("hwbed.methods.aes.agents.NEWEST", 4)
    agent = trained(aes, "SAC", Listening(), learning_rate=0.0, gamma=0.0, **options)
    buffer, newest = agent.replay_buffer, np.arange(12, 16) % agent.buffer_size
    seen, taken = (torch.tensor(each[newest, 0]).float() for each in (buffer.observations, buffer.actions))
    expected = torch.cat(agent.critic(seen, taken), 1) - torch.tensor(buffer.rewards[newest])
    torch.testing.assert_close(agent.scheduler.heard, expected)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_default_schedule_is_saved_and_takes_weights_from_the_papers(name, tmp_path):
    agent, path = trained(aes, name, None), tmp_path / "agent.zip"
    agent.save(path)
    loaded = type(agent).load(path, aes.MultiGoal(5), device="cpu")
    assert loaded.scheduler.state_dict() == agent.scheduler.state_dict()
    assert loaded.learn(2, reset_num_timesteps=False).scheduler.updates > agent.scheduler.updates
    (paper := trained(aes, name, aes.Scheduler.paper())).save(path)
    agent.set_parameters(path)
    assert same_weights(agent, paper)


def test_sac_hears_both_critics_td_errors():
    agent = trained(aes, "SAC", Listening(0.01), learning_rate=0.0, gamma=0.0)  # The target is the reward.
    batch = agent.replay_buffer.sample(8)
    agent.replay_buffer.sample = lambda *_, **__: batch
    agent.train(1, 8)
    expected = [each - batch.rewards for each in agent.critic(batch.observations, batch.actions)]
    torch.testing.assert_close(agent.scheduler.heard, expected)
    assert float(agent.ent_coef_tensor) == pytest.approx(agent.logger.name_to_value["aes/temperature"])


def test_ppo_hears_one_step_td_errors():
    agent = trained(aes, "PPO", Listening())
    rollout = agent.rollout_buffer
    rewards, values, starts = (
        each.ravel() for each in (rollout.rewards, rollout.values, rollout.episode_starts)
    )
    expected = rewards[:-1] + 0.99 * values[1:] * (1 - starts[1:]) - values[:-1]
    assert starts[1:].any() and agent.scheduler.heard[:-1, 0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", OPTIONS)
def test_save_and_load_keep_the_schedule_as_json(name, tmp_path):
    agent, path = trained(aes, name, aes.Scheduler(0.01, window=3)), tmp_path / "agent.zip"
    agent.save(path)
    with zipfile.ZipFile(path) as file:
        assert json.loads(file.read("data"))["aes_schedule"] == agent.scheduler.state_dict()
    loaded = type(agent).load(path, aes.MultiGoal(5), device="cpu")
    assert same_weights(agent, loaded) and loaded.scheduler.state_dict() == agent.scheduler.state_dict()
    loaded.learn(16 if name == "PPO" else 2, reset_num_timesteps=False)
    assert loaded.scheduler.updates > 4 and loaded.temperature != agent.temperature


def test_files_pass_to_and_from_stock_sb3(tmp_path):
    agent, path = trained(aes, "PPO", aes.Scheduler(0.001)), tmp_path / "agent.zip"
    agent.save(path)
    assert sb3.PPO.load(path, device="cpu").ent_coef == agent.temperature
    assert aes.PPO.load(path, device="cpu", ent_coef=0.5).scheduler is None
    trained(sb3, "SAC", "auto").save(path)
    assert aes.SAC.load(path, device="cpu").scheduler is None


@pytest.mark.parametrize(
    ("name", "first"), [("SAC", "auto"), ("SAC", None), ("PPO", None), ("SoftQ", "auto")]
)
def test_the_coefficient_can_be_replaced_on_loading_or_by_assignment(name, first, tmp_path):
    path, more = tmp_path / "agent.zip", {"total_timesteps": 2, "reset_num_timesteps": False}
    trained(aes, name, first).save(path)
    load = partial(getattr(aes, name).load, path, aes.MultiGoal(5), device="cpu")
    fixed = load(ent_coef=0.05).learn(**more)
    assert (fixed.scheduler, fixed.temperature) == (None, 0.05)
    assert same_weights(fixed, load(ent_coef=aes.Scheduler(minimum=0.05, maximum=0.05)).learn(**more))
    fixed.ent_coef = scheduler = aes.Scheduler(0.001)
    assert fixed.learn(**more).temperature == scheduler.temperature < 0.05
    fixed.save(path)
    assert fixed.scheduler is scheduler and load().scheduler.updates == scheduler.updates
    if name == "SAC":
        with pytest.raises(InputError, match="only from the start"):
            load(ent_coef="auto")


def test_soft_q_refuses_nan_rewards_and_sde():
    spoiled = gym.wrappers.TransformReward(aes.MultiGoal(5), lambda reward: np.nan)
    with pytest.raises(InputError, match="reward that is NaN"):
        aes.SoftQ("MlpPolicy", spoiled, ent_coef=0.1, **REPLAY).learn(1)
    with pytest.raises(InputError, match="use_sde"):
        aes.SoftQ("MlpPolicy", aes.MultiGoal(5), use_sde=True)


def test_gymnasium_remakes_a_drift_from_its_spec():
    def pull(env, level):
        env.g = 10 + level

    again = gym.make(aes.Drift(gym.make("Pendulum-v1"), pull, "linear", steps=4).spec)
    again.set_wrapper_attr("clock", 1)
    again.reset(seed=0)
    assert again.unwrapped.g == 10.5


def test_soft_q_keeps_its_automatic_temperature_and_its_policy_saves_alone(tmp_path):
    agent = trained(aes, "SoftQ", "auto")
    agent.save(tmp_path / "agent.zip")
    assert aes.SoftQ.load(tmp_path / "agent.zip", device="cpu").temperature == agent.temperature < 1
    agent.policy.save(tmp_path / "policy")
    policy, seen = type(agent.policy).load(tmp_path / "policy", "cpu"), np.ones(2)
    assert policy.temperature == agent.temperature
    assert (policy.predict(seen, deterministic=True)[0] == agent.predict(seen, deterministic=True)[0]).all()


@pytest.mark.parametrize("temperature", [0.05, 1, 50])
def test_the_soft_value_and_the_policy_match_quadrature(temperature):
    def bumps(count):
        parts = ([0.0, 0.04], [[-0.9], [0.4]], [[2.0], [9.0]])
        return Bumps(*(torch.tensor([each] * count) for each in parts))

    torch.manual_seed(0)
    actions = (torch.arange(1000) + 0.5) / 500 - 1
    density = (bumps(1000).at(actions[:, None], temperature) / temperature).exp().numpy() / 500
    exact = temperature * np.log(density.sum())
    assert float(bumps(1).soft_value(temperature)) == pytest.approx(exact, rel=1e-4)
    drawn = bumps(3000).sample(temperature)[:, 0].numpy()
    assert kstest(drawn, lambda a: np.interp(a, actions, density.cumsum() / density.sum())).pvalue > 0.01
    assert float(bumps(1).best()) == pytest.approx(0.4)
    values = torch.tensor([[0.0, 0.04, -1.0]])
    shares = Table(values.repeat(3000, 1)).sample(temperature).bincount(minlength=3) / 3000
    assert shares.tolist() == pytest.approx((values[0] / temperature).softmax(0).tolist(), abs=0.03)


class TwoSteps(gym.Env):
    """Two moves and the end. A discrete action pays itself, and a continuous one pays −(a − 3)²."""

    observation_space = gym.spaces.Discrete(3)

    def __init__(self, actions):
        self.action_space = actions

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        self.state += 1
        reward = -((action[0] - 3) ** 2) if self.action_space.shape else action
        return self.state, float(reward), self.state == 2, False, {}


@pytest.mark.parametrize("actions", [gym.spaces.Discrete(3), gym.spaces.Box(0, 4, (1,))])
def test_soft_q_learns_the_exact_soft_values(actions):
    options = {"learning_starts": 60, "train_freq": 64, "gradient_steps": 130, "gamma": 0.5, "tau": 0.3}
    options |= {"learning_rate": 0.03, "batch_size": 32, "policy_kwargs": {"net_arch": [16], "bumps": 1}}
    agent = aes.SoftQ("MlpPolicy", TwoSteps(actions), ent_coef=2.0, **REPLAY | options).learn(64)
    if actions.shape:  # The density is over the box scaled to [−1, 1].
        last = 2 * logsumexp(-np.square((np.arange(1000) + 0.5) / 250 - 3) / 2, b=2 / 1000)
    else:
        last = 2 * logsumexp(np.arange(3) / 2)
    assert agent.policy(torch.arange(2)).soft_value(2.0).tolist() == pytest.approx(
        [1.5 * last, last], abs=0.05
    )
    assert agent.predict(0, deterministic=True)[0] == pytest.approx(3 if actions.shape else 2, abs=0.05)


def test_soft_q_measures_at_the_old_temperature_and_learns_at_the_new():
    def updated_once(ent_coef):
        env, options = TwoSteps(gym.spaces.Discrete(3)), REPLAY | {"learning_starts": 99}
        agent = aes.SoftQ("MlpPolicy", env, ent_coef=ent_coef, **options).learn(16)
        agent.train(1, 8)
        return agent

    rising, cold = Listening(1e9, maximum=0.5), Listening(1, maximum=1e-4)
    rising.update(0)  # The temperature is now the least, and the next update takes it to 0.5.
    agent = updated_once(rising)
    assert same_weights(agent, updated_once(0.5)) and not same_weights(agent, updated_once(cold))
    assert torch.equal(rising.heard, cold.heard)


@pytest.mark.parametrize(("target", "warmer"), [(0.0, False), (1.2, True)])
def test_soft_qs_automatic_temperature_moves_towards_its_entropy(target, warmer):
    env = TwoSteps(gym.spaces.Discrete(3))
    agent = aes.SoftQ("MlpPolicy", env, ent_coef="auto", target_entropy=target, **REPLAY).learn(16)
    assert (agent.temperature > 1) == warmer


def test_soft_q_refuses_what_it_cannot_use():
    with pytest.raises(InputError, match="ent_coef"):
        aes.SoftQ("MlpPolicy", aes.MultiGoal(), ent_coef=0, **REPLAY)
    with pytest.raises(InputError, match="start at 0"):
        aes.SoftQ("MlpPolicy", TwoSteps(gym.spaces.Discrete(3, start=1)), **REPLAY)
