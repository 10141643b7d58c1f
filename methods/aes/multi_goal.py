"""The paper's two-dimensional task and its drift, as in its released code."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats, Mask
from hwbed.core.errors import InputError
from hwbed.methods.aes.drift import Drifting, Env

_GOALS = (5 + 0j, -5 + 0j, 5j, -5j)
_BOUND = 7.0
_ACTION_COST = 30.0
_PRIZE = 10.0
_START_SPREAD = 0.1
# The cost to go from distance d is 5d² when each step covers a sixth of it: 30/6² + (1 + 5)(5/6)² = 5.
_BEST_STRIDE = 1 / 6


def _clipped(x: float, y: float, bound: float) -> complex:
    return complex(min(max(x, -bound), bound), min(max(y, -bound), bound))


class MultiGoal(gym.Env[NDArray[np.float32], NDArray[np.float32]]):
    """A point starts near the origin, and each action is added to it. Goals are at (±5, 0) and (0, ±5).

    The reward is −30‖action‖², less the squared distance to the nearest goal. Coming within 1 of a goal adds
    10 and ends the episode. The point sees only its own position.
    """

    def __init__(self, episode_steps: int = 1000) -> None:
        require_count("episode_steps", episode_steps)
        self.observation_space = gym.spaces.Box(-_BOUND, _BOUND, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.offset = (0.0, 0.0)
        """It is added to every goal."""
        self._episode_steps, self._taken, self._position = episode_steps, 0, 0j

    def _observation(self) -> NDArray[np.float32]:
        return np.array([self._position.real, self._position.imag], dtype=np.float32)

    def _to_goal(self) -> complex:
        here = self._position - complex(*self.offset)
        return min((goal - here for goal in _GOALS), key=abs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[NDArray[np.float32], dict[str, Any]]:
        """Start near the origin."""
        super().reset(seed=seed)
        self._taken, self._position = 0, complex(*self.np_random.normal(0, _START_SPREAD, 2))
        return self._observation(), {}

    def step(self, action: Any) -> tuple[NDArray[np.float32], float, bool, bool, dict[str, Any]]:
        """Move by the action, clipped to ±1 on each axis."""
        numbers = np.ravel(action).tolist()
        if len(numbers) != 2 or math.isnan(sum(numbers)):
            raise InputError(f"an action must be two numbers; got {numbers}.")
        move = _clipped(numbers[0], numbers[1], 1)
        moved = self._position + move
        self._position, self._taken = _clipped(moved.real, moved.imag, _BOUND), self._taken + 1
        distance = abs(self._to_goal())
        arrived = distance < 1
        reward = (_PRIZE if arrived else 0.0) - _ACTION_COST * abs(move) ** 2 - distance**2
        return self._observation(), reward, arrived, self._taken >= self._episode_steps, {}

    def near_optimal_action(self) -> NDArray[np.float32]:
        """Head for the nearest goal as a linear-quadratic regulator would. No agent knows where that is."""
        move = _BEST_STRIDE * self._to_goal()
        return np.array([move.real, move.imag], dtype=np.float32).clip(-1, 1)


def starts(rng: np.random.Generator, count: int) -> Floats:
    """Return [2, count] first positions."""
    return rng.normal(0, _START_SPREAD, (2, count))


def stepped(positions: Floats, moves: Floats, offsets: Floats) -> tuple[Floats, Floats, Mask]:
    """`MultiGoal.step` for arrays of [..., 2, points]. Return the positions, rewards and who has arrived."""
    moves = moves.clip(-1, 1)
    positions = (positions + moves).clip(-_BOUND, _BOUND)
    here = abs(positions - offsets)
    # The nearest goal is on the axis along which the point is further out.
    squared = (here.max(-2) - abs(_GOALS[0])) ** 2 + here.min(-2) ** 2
    arrived = squared < 1
    return positions, _PRIZE * arrived - _ACTION_COST * (moves**2).sum(-2) - squared, arrived


def goal_shift(straight: float, turning: complex) -> complex:
    """Return how far a drift of size 1 has moved the goals."""
    return straight + turning / 2


class GoalDrift(Drifting):
    """Moves the goals by size × level along x. The periodic part circles instead, at half that radius.

    `Drift` describes `pattern` and `steps`.
    """

    def __init__(self, env: Env, pattern: str = "abrupt", *, steps: int, size: float = 0.5) -> None:
        if not isinstance(env.unwrapped, MultiGoal):
            raise InputError(f"{env.unwrapped} is not a MultiGoal. Use Drift, with a hook.")
        require_number("size", size, zero=True)
        super().__init__(env, pattern, steps, size=size)
        self._task, self._size = env.unwrapped, size

    def _apply(self, straight: float, turning: complex) -> None:
        offset = self._size * goal_shift(straight, turning)
        self._task.offset = (offset.real, offset.imag)
