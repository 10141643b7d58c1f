"""The shipped environments: a hypergrid, bit sequences and a knapsack. Each follows `Environment`."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats, Mask
from hwbed.core.errors import InputError
from hwbed.methods.ace.environment import Indices, States


def _set(states: States, columns: Indices, values: ArrayLike) -> States:
    changed = states.copy()
    changed[np.arange(len(states)), columns] = values
    return changed


def _one_hot(states: States, levels: int) -> Mask:
    hot: Mask = states[:, :, None] == np.arange(levels)
    return hot.reshape(len(states), -1)


def _numbers(name: str, given: ArrayLike, dimensions: int) -> Floats:
    try:
        values = np.array(given, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be numbers, in rows of one length.") from error
    if values.ndim != dimensions or not values.size or not np.isfinite(values).all():
        raise InputError(
            f"{name} must be finite, not empty, and {dimensions}-D; its shape is {values.shape}."
        )
    return values


class Hypergrid:
    """An action adds 1 to a coordinate, and any cell may stop. From Bengio et al., 2021.

    With u = |x/(side − 1) − ½|, R = floor + ½·[every u > 0.25] + 2·[every 0.3 < u < 0.4]. The thresholds
    are compared in integers. A mode is the peak in one of the 2^dimensions corners.
    """

    def __init__(self, side: int = 24, dimensions: int = 2, *, floor: float = 1e-4) -> None:
        require_count("side", side, least=2)
        require_count("dimensions", dimensions)
        require_number("floor", floor)
        self.side, self.floor = side, floor
        self.start = np.zeros(dimensions, dtype=np.int32)
        self.max_steps = dimensions * (side - 1)
        twice = np.abs(2 * np.arange(side) - (side - 1))  # This is 2u·(side − 1).
        self._outer = 2 * twice > side - 1
        self._peak = (3 * (side - 1) < 5 * twice) & (5 * twice < 4 * (side - 1))

    def forward_mask(self, states: States) -> Mask:
        return np.column_stack([states < self.side - 1, np.ones(len(states), dtype=bool)])

    def step(self, states: States, actions: Indices) -> States:
        return _set(states, actions, states[np.arange(len(states)), actions] + 1)

    def backward_mask(self, states: States) -> Mask:
        return states > 0

    def backward_step(self, states: States, actions: Indices) -> States:
        return _set(states, actions, states[np.arange(len(states)), actions] - 1)

    def features(self, states: States) -> Mask:
        return _one_hot(states, self.side)

    def log_reward(self, states: States) -> Floats:
        logs: Floats = np.log(self.floor + self._outer[states].all(1) / 2 + 2 * self._peak[states].all(1))
        return logs

    def modes(self, states: States) -> list[Hashable]:
        corners, peaks = (states >= self.side / 2).tolist(), np.asarray(self._peak[states].all(1))
        return [tuple(corner) if peak else None for corner, peak in zip(corners, peaks, strict=True)]


class BitSequences:
    """Fills a string of bits a word at a time, in any order, so an object has a parent for each word.

    `targets` is [modes, bits], of 0 and 1. With d the Hamming distance to the nearest, log R is
    `offset` − `sharpness`·d. An object within `radius` bits of a target has found that mode. A state
    holds each word's value, or −1.
    """

    def __init__(
        self,
        targets: ArrayLike,
        *,
        word: int = 4,
        radius: int = 4,
        sharpness: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        self.targets = _numbers("targets", targets, 2)
        require_count("word", word)
        require_count("radius", radius, least=0)
        require_number("sharpness", sharpness)
        if not np.isin(self.targets, (0, 1)).all():
            raise InputError("targets must hold only 0 and 1.")
        if word > 8 or self.targets.shape[1] % word:
            raise InputError(
                f"word must be at most 8, and divide the {self.targets.shape[1]} bits; got {word}."
            )
        self.word, self.radius, self.sharpness, self._values = word, radius, sharpness, 2**word
        self.offset = float(_numbers("offset", offset, 0))
        self.max_steps = self.targets.shape[1] // word
        self.start = np.full(self.max_steps, -1, dtype=np.int16)
        self._bits = (np.arange(self._values)[:, None] >> np.arange(word)[::-1]) & 1
        # A word's features are its bits as ±1, or zeros while it is empty: the last row.
        self._signs = np.vstack([2 * self._bits - 1, np.zeros(word)]).astype(np.float32)

    def bits(self, states: States) -> NDArray[np.int64]:
        """Return finished objects as [n, bits]."""
        return self._bits[states].reshape(len(states), -1)

    def forward_mask(self, states: States) -> Mask:
        empty = states < 0
        return np.column_stack([empty.repeat(self._values, 1), ~empty.any(1)])

    def step(self, states: States, actions: Indices) -> States:
        return _set(states, actions // self._values, actions % self._values)

    def backward_mask(self, states: States) -> Mask:
        return _one_hot(states, self._values)

    def backward_step(self, states: States, actions: Indices) -> States:
        return _set(states, actions // self._values, -1)

    def features(self, states: States) -> NDArray[np.float32]:
        return self._signs[states].reshape(len(states), -1)

    def _distances(self, states: States) -> Floats:
        distances: Floats = (self.targets.shape[1] - self.features(states) @ (2 * self.targets.T - 1)) / 2
        return distances

    def log_reward(self, states: States) -> Floats:
        logs: Floats = self.offset - self.sharpness * self._distances(states).min(1)
        return logs

    def modes(self, states: States) -> list[Hashable]:
        return [int(row.argmin()) if row.min() <= self.radius else None for row in self._distances(states)]


class Knapsack:
    """Adds items in any order, and stops when no more fit. A state marks the items that are in.

    `profits` is a value for each item, or a matrix P, which makes a packing x worth xᵀPx. log R is
    `offset` + `sharpness`·worth, and each packing that is worth `goal` or more is a mode.
    """

    def __init__(
        self,
        weights: ArrayLike,
        profits: ArrayLike,
        capacity: float,
        *,
        goal: float,
        sharpness: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        self.weights = _numbers("weights", weights, 1)
        try:
            self.profits = np.diag(_numbers("profits", profits, 1))
        except InputError:
            self.profits = _numbers("profits", profits, 2)
        require_number("capacity", capacity)
        require_number("goal", goal, zero=True)
        require_number("sharpness", sharpness)
        if len(self.weights) != len(self.profits) or len(self.profits) != self.profits.shape[1]:
            raise InputError("profits must have one value, or a row and a column, for each of the weights.")
        if not 0 < self.weights.min() <= capacity:
            raise InputError("weights must be above 0, and one item at least must fit in the capacity.")
        self.capacity, self.goal, self.sharpness = capacity, goal, sharpness
        self.offset = float(_numbers("offset", offset, 0))
        self.start, self.max_steps = np.zeros(len(self.weights), dtype=np.int8), len(self.weights)

    def worth(self, states: States) -> Floats:
        """Return each packing's total profit."""
        worth: Floats = ((states @ self.profits) * states).sum(1)
        return worth

    def forward_mask(self, states: States) -> Mask:
        # The slack keeps rounding from making an exact fit depend on the order of packing.
        room = self.capacity * (1 + 1e-12) - states @ self.weights
        fits = (states == 0) & (self.weights <= room[:, None])
        return np.column_stack([fits, ~fits.any(1)])

    def step(self, states: States, actions: Indices) -> States:
        return _set(states, actions, 1)

    def backward_mask(self, states: States) -> Mask:
        return states > 0

    def backward_step(self, states: States, actions: Indices) -> States:
        return _set(states, actions, 0)

    def features(self, states: States) -> Floats:
        return np.column_stack([states, states @ self.weights / self.capacity])

    def log_reward(self, states: States) -> Floats:
        return self.offset + self.sharpness * self.worth(states)

    def modes(self, states: States) -> list[Hashable]:
        good = self.worth(states) >= self.goal
        return [np.packbits(row).tobytes() if kept else None for row, kept in zip(states, good, strict=True)]
