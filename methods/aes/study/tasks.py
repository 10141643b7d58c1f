"""Makes a scenario's environments, and plays episodes in them."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from hwbed.core.errors import InputError, about, suggest
from hwbed.core.io.code_setting import Code
from hwbed.core.io.user_code import failure_in
from hwbed.methods.aes.drift import Drift, Drifting, Env, MujocoDrift, is_mujoco
from hwbed.methods.aes.multi_goal import GoalDrift, MultiGoal
from hwbed.methods.aes.study.settings import MULTI_GOAL, Task

Policy = Callable[[Sequence[Env], Any], Any]
"""Takes the environments that are still playing and their observations, and returns an action for each."""

_LONGEST_EPISODE = 20_000
_RANDOM_PLAYS = 10  # Its returns vary far more than the others'.


class _Finite(gym.Wrapper[Any, Any, Any, Any]):
    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, *_ = outcome = self.env.step(action)
        if not math.isfinite(reward) or not np.isfinite(observation).all():
            fault = "an observation with NaN or infinity" if math.isfinite(reward) else f"the reward {reward}"
            raise InputError(f"the environment gave {fault}.", key=("task",))
        return outcome


@contextmanager
def failures_of(task: Task) -> Iterator[None]:
    """Turn whatever an environment or hook raises into an input error."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        causes = [failure_in(code.path, error) for code in (task.hook, task.name) if isinstance(code, Code)]
        cause = max(causes, key=len, default=f"{type(error).__name__}: {error}")
        raise InputError(f"{task.label} cannot be used. {cause}", key=("task",)) from error


def _plain(task: Task) -> Env:
    if task.name == MULTI_GOAL:
        return MultiGoal(task.multi_goal_steps)
    if isinstance(task.name, Code):
        with about("task", "name"):
            env = task.name.load()
        env = env(**task.arguments) if callable(env) else env
        if not isinstance(env, gym.Env):
            message = f"{task.label} must make a gymnasium.Env; got {type(env).__name__}."
            raise InputError(message, key=("task", "name"))
        env = gym.wrappers.TimeLimit(env, task.episode_steps) if task.episode_steps else env
    else:
        env = gym.make(task.name, max_episode_steps=task.episode_steps, **task.arguments)
    if isinstance(env.observation_space, gym.spaces.Dict | gym.spaces.Tuple):
        env = gym.wrappers.FlattenObservation(env)
    return _Finite(env)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number | np.ndarray) and not isinstance(value, bool)


def _scaling(env: Env, name: str, size: float) -> Callable[[Any, float], None]:
    keys = [key for key in dir(env.unwrapped) if not key.startswith("np_random")]
    attributes: dict[str, Any] = {key: getattr(env.unwrapped, key, None) for key in keys}
    numbers = {key: value for key, value in attributes.items() if _is_number(value)}
    if name not in numbers:
        public = [key for key in numbers if not key.startswith("_")]
        advice = suggest(name, public) if public else "It has none: give a `hook`."
        raise InputError(f"the environment has no number named '{name}'. {advice}", key=("task", "parameter"))
    return lambda inner, level: setattr(inner, name, numbers[name] * (1 + size * level))


def make(task: Task, pattern: str, steps: int) -> Drifting:
    env = _plain(task)
    if task.hook:
        with about("task", "hook"):
            return Drift(env, task.hook.load(), pattern, steps=steps)
    size = task.drift_size
    assert size is not None
    if task.parameter:
        return Drift(env, _scaling(env, task.parameter, size), pattern, steps=steps)
    if task.moves_goals:
        return GoalDrift(env, pattern, steps=steps, size=size)
    if not is_mujoco(env):
        raise InputError(f"say what drifts in {task.label}: give a `parameter` or a `hook`.", key=("task",))
    with about("task", "size"):
        return MujocoDrift(env, pattern, steps=steps, mass=size, friction=size)


class Arena:
    """Copies of an environment for evaluation, each with its own start. Time stands still in them."""

    def __init__(self, task: Task, pattern: str, steps: int, starts: Sequence[int]) -> None:
        self.envs, self._starts, self._steps = [make(task, pattern, steps) for _ in starts], starts, steps
        for env in self.envs:
            env.frozen = True

    def mean_return(self, policy: Policy, clock: int) -> float:
        for env, start in zip(self.envs, self._starts, strict=True):
            env.clock = min(clock, self._steps - 1)  # The end of training is not another change.
            env.action_space.seed(start)
        plays = _RANDOM_PLAYS if policy is _random else 1
        return sum(self._play(policy) for _ in range(plays)) / plays

    def _play(self, policy: Policy) -> float:
        playing = {env: env.reset(seed=start)[0] for env, start in zip(self.envs, self._starts, strict=True)}
        total = 0.0
        for _ in range(_LONGEST_EPISODE):
            envs = list(playing)
            for env, action in zip(envs, policy(envs, np.stack(list(playing.values()))), strict=True):
                playing[env], reward, ended, cut, _info = env.step(action)
                total += float(reward)
                if ended or cut:
                    del playing[env]
            if not playing:
                return total / len(self.envs)
        message = f"an episode did not end in {_LONGEST_EPISODE:,} steps. Set a limit."
        raise InputError(message, key=("task", "episode_steps"))

    def close(self) -> None:
        for env in self.envs:
            env.close()


def _random(envs: Sequence[Env], observations: Any) -> list[Any]:
    return [env.action_space.sample() for env in envs]


def _do_nothing(envs: Sequence[Env], observations: Any) -> list[Any]:
    """The action nearest 0. Among discrete actions that is the first, which may well do something."""
    space = envs[0].action_space
    action = np.zeros(space.shape or (), space.dtype)[()]
    return [action.clip(space.low, space.high) if isinstance(space, gym.spaces.Box) else action] * len(envs)


def _near_optimal(envs: Sequence[Any], observations: Any) -> list[Any]:
    return [env.unwrapped.near_optimal_action() for env in envs]


def yardsticks(env: Env) -> dict[str, Policy]:
    """Return the reference policies, which do not learn."""
    known = {"near-optimal": _near_optimal} if hasattr(env.unwrapped, "near_optimal_action") else {}
    return {**known, "do-nothing": _do_nothing, "random": _random}
