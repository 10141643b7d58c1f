"""Samples trajectories, forwards from the start or backwards from objects.

`Walker` asks the environment and the policy at every step. `TableWalker` asks the policy once, about every
state of a small graph. From the same random numbers they give the same trajectories.
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from hwbed.core.arrays import Floats, Mask
from hwbed.methods.ace.environment import Indices, Space, States
from hwbed.methods.ace.graph import Graph, enumerate_states

Logits = Callable[[NDArray[np.float32]], NDArray[Any]]
"""Takes features, and returns a logit for each action. None stands for a uniform policy."""

_MOST_TABULATED = 2000
_ENTRIES_PER_STEP = 150  # Tabulating this many probabilities costs about as much as one of `Walker`'s steps.


@dataclass(frozen=True, eq=False)
class Trajectories:
    """A row for each visited state. One trajectory's rows need not be adjacent."""

    states: States
    taken: Indices
    """The action out of the state, which is the stop in the last."""
    arrived: Indices
    """The action into it, or −1 at the start."""
    owner: Indices
    """The trajectory's number."""
    objects: States
    """Where each trajectory ends."""
    numbers: Indices | None = None
    """Each state's place in the graph, if there is one."""

    def distinct(self) -> tuple[States, Indices]:
        """Return the states without their known repeats, and each row's place among them."""
        if self.numbers is None:
            return self.states, np.arange(len(self.states))
        _, first, places = np.unique(self.numbers, return_index=True, return_inverse=True)
        return self.states[first], places

    def __add__(self, other: Self) -> "Trajectories":
        return Trajectories(
            np.concatenate([self.states, other.states]),
            np.concatenate([self.taken, other.taken]),
            np.concatenate([self.arrived, other.arrived]),
            np.concatenate([self.owner, other.owner + len(self.objects)]),
            np.concatenate([self.objects, other.objects]),
            None if self.numbers is None or other.numbers is None else np.append(self.numbers, other.numbers),
        )


def probabilities(logits: NDArray[Any], mask: Mask) -> Floats:
    """Return the softmax over allowed actions. Every row must have one."""
    shares: Floats = torch.from_numpy(np.where(mask, logits, -np.inf)).softmax(1, torch.float64).numpy()
    return shares


def _cumulative(logits: NDArray[Any] | None, mask: Mask, epsilon: float) -> Floats:
    """Each row ends at exactly 1, so that a draw from [0, 1) never picks a forbidden action."""
    weights = mask if logits is None else probabilities(logits, mask)
    if epsilon:
        weights = (1 - epsilon) * weights + epsilon * mask / mask.sum(1, keepdims=True)
    sums = weights.cumsum(1)
    shares: Floats = sums / sums[:, -1:]
    return shares


class Walker:
    def __init__(self, space: Space) -> None:
        self.space = space

    def _choose(
        self, logits: Logits | None, states: States, mask: Mask, draws: Floats, epsilon: float
    ) -> Any:
        scores = logits(self.space.features(states)) if logits else None
        return (_cumulative(scores, mask, epsilon) <= draws[:, None]).sum(1)

    def forward(
        self, logits: Logits | None, count: int, rng: np.random.Generator, epsilon: float = 0
    ) -> Trajectories:
        """With probability `epsilon`, an action is uniform over the allowed ones."""
        space, rows = self.space, []
        states, owner, arrived = np.tile(space.start, (count, 1)), np.arange(count), np.full(count, -1)
        objects = states.copy()
        for _ in range(space.max_steps + 1):
            mask, draws = space.forward_mask(states), rng.random(count)[owner]
            forced = not mask[:, :-1].any()
            taken = self._choose(None if forced else logits, states, mask, draws, epsilon)
            rows.append((states, taken, arrived, owner))
            objects[owner] = states
            if not (going := taken != space.stop).any():
                return _joined(rows, objects)
            owner, arrived = owner[going], taken[going]
            states = space.step(states[going], arrived)
        raise space.endless(states[0], "forward")

    def backward(self, logits: Logits | None, objects: States, rng: np.random.Generator) -> Trajectories:
        space, count, rows = self.space, len(objects), []
        states, owner, taken = objects, np.arange(count), np.full(count, space.stop)
        for _ in range(space.max_steps + 1):
            mask, draws, arrived = space.backward_mask(states), rng.random(count), np.full(len(states), -1)
            rows.append((states, taken, arrived, owner))
            if not (going := mask.any(1)).any():
                return _joined(rows, objects)
            states, owner = states[going], owner[going]
            arrived[going] = taken = self._choose(logits, states, mask[going], draws[owner], 0)
            states = space.backward_step(states, taken)
        raise space.endless(states[0], "backward")


def _joined(rows: list[Any], objects: States) -> Trajectories:
    states, taken, arrived, owner = map(np.concatenate, zip(*rows, strict=True))
    return Trajectories(states, taken, arrived, owner, objects)


class TableWalker(Walker):
    def __init__(self, space: Space, graph: Graph) -> None:
        super().__init__(space)
        self.graph = graph
        self.children, self.parents = graph.children.tolist(), graph.parents.tolist()
        self.numbers = {state.tobytes(): number for number, state in enumerate(graph.states)}
        self.backward_mask = graph.parents >= 0
        self.backward_mask[0] = True  # The start's row is never drawn from.
        self.uniform_backward = _cumulative(None, self.backward_mask, 0).tolist()

    def _draws(self, count: int, rng: np.random.Generator) -> Any:
        return rng.random((len(self.graph.levels), count)).T.tolist()

    def _trajectories(self, rows: list[int]) -> Trajectories:
        numbers, taken, arrived, owner = np.array(rows).reshape(-1, 4).T.copy()
        states = self.graph.states[numbers]
        return Trajectories(states, taken, arrived, owner, states[taken == self.space.stop], numbers)

    def forward(
        self, logits: Logits | None, count: int, rng: np.random.Generator, epsilon: float = 0
    ) -> Trajectories:
        scores = logits(self.graph.features) if logits else None
        table, stop = _cumulative(scores, self.graph.forward_mask, epsilon).tolist(), self.space.stop
        rows: list[int] = []
        for owner, draws in enumerate(self._draws(count, rng)):
            state, arrived = 0, -1
            for draw in draws:
                taken = bisect_right(table[state], draw)
                rows += state, taken, arrived, owner
                if taken == stop:
                    break
                state, arrived = self.children[state][taken], taken
        return self._trajectories(rows)

    def backward(self, logits: Logits | None, objects: States, rng: np.random.Generator) -> Trajectories:
        table = self.uniform_backward
        if logits:
            table = _cumulative(logits(self.graph.features), self.backward_mask, 0).tolist()
        rows: list[int] = []
        for owner, draws in enumerate(self._draws(len(objects), rng)):
            state, taken = self.numbers[objects[owner].tobytes()], self.space.stop
            for draw in draws:
                arrived = bisect_right(table[state], draw) if state else -1
                rows += state, taken, arrived, owner
                if not state:
                    break
                state, taken = self.parents[state][arrived], arrived
        return self._trajectories(rows)


def walker_for(space: Space) -> Walker:
    graph = enumerate_states(space, _MOST_TABULATED)
    if graph and graph.forward_mask.size <= _ENTRIES_PER_STEP * len(graph.levels):
        return TableWalker(space, graph)
    return Walker(space)
