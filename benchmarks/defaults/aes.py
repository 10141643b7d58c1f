"""Tries the default schedule on Gymnasium's tasks, beside the plain agent.

The world changes once, after 60% of training. The return is the mean over training's episodes, in the task's
own units whatever the agent is paid in. `rise` is the highest temperature in the tenth of training after the
change, and `end` the mean in the last tenth, each over the mean in the tenth before the change.
Give the names of some agents (PPO, SoftQ, SAC) to try only those.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
import stable_baselines3 as sb3
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor

from hwbed.core.claims import mean_of
from hwbed.methods import aes

SEEDS = range(3)
CHANGES = {"CartPole-v1": ("force_mag", 10.0, -10.0), "Pendulum-v1": ("g", 7.0, 13.0)}


class Trial(NamedTuple):
    agent: str
    task: str
    steps: int
    scale: float
    """Multiplies the rewards."""
    options: dict[str, Any]


_SMALL = {"learning_rate": 0.003, "tau": 0.03, "train_freq": 4, "policy_kwargs": {"net_arch": [64, 64]}}
TRIALS = (
    Trial("PPO", "CartPole-v1", 12_288, 1, {"n_steps": 1024, "n_epochs": 5}),
    Trial("SoftQ", "CartPole-v1", 6000, 0.001, {"train_freq": 4}),
    Trial("SAC", "Pendulum-v1", 6000, 1, _SMALL),
)


def arms(agent: str) -> dict[str, Callable[..., Any]]:
    ours = getattr(aes, agent)

    def plain(*arguments: Any, **options: Any) -> Any:
        if agent == "SoftQ":  # Stable-Baselines3 has none.
            return ours(*arguments, ent_coef="auto", **options)
        return getattr(sb3, agent)(*arguments, **options)

    return {"plain": plain, "default": ours}


def run(trial: Trial, make: Callable[..., Any], seed: int) -> dict[str, float]:
    env, (parameter, before, after) = Monitor(gym.make(trial.task)), CHANGES[trial.task]
    paid = gym.wrappers.TransformReward(env, lambda reward: trial.scale * float(reward))
    agent = make("MlpPolicy", paid, seed=seed, device="cpu", **trial.options)
    agent.set_logger(Logger(None, []))  # Stock SB3 would make a folder.
    temperatures = []

    def watch(*_: Any) -> bool:
        setattr(env.unwrapped, parameter, before if agent.num_timesteps < 0.6 * trial.steps else after)
        temperatures.append(getattr(agent, "temperature", 0))
        return True

    agent.learn(trial.steps, watch)
    figures = {"return": float(np.average(env.get_episode_rewards(), weights=env.get_episode_lengths()))}
    if scheduler := getattr(agent, "scheduler", None):
        tenths = np.array_split(np.array(temperatures), 10)
        usual = tenths[5].mean()
        figures |= {"rise": tenths[6].max() / usual, "end": tenths[9].mean() / usual}
        figures |= {"at minimum": scheduler.share_at_minimum, "at maximum": scheduler.share_at_maximum}
    return figures


def row(trial: Trial) -> dict[str, object]:
    plain, default = (
        pd.DataFrame([run(trial, make, seed) for seed in SEEDS]) for make in arms(trial.agent).values()
    )
    return {
        "agent": trial.agent,
        "task": trial.task,
        "rewards ×": trial.scale,
        "plain": plain["return"].mean(),
        "default": default["return"].mean(),
        "lead": mean_of(default["return"] - plain["return"]).text("+.1f"),
        **default.drop(columns="return").mean().to_dict(),
    }


if __name__ == "__main__":
    chosen = [trial for trial in TRIALS if trial.agent in sys.argv[1:] or not sys.argv[1:]]
    print(pd.DataFrame(map(row, chosen)).round(3).to_string(index=False))
