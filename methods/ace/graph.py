"""Every state of a small environment, and the steps between them. Making it evaluates no reward."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arrays import Floats, Mask
from hwbed.core.errors import InputError
from hwbed.methods.ace.environment import Indices, Space, States, shown

_CHILDREN_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Graph:
    states: States
    """[S, size], with the start first."""
    features: NDArray[np.float32]
    forward_mask: Mask
    children: Indices
    """[S, A], with −1 where the action is not allowed."""
    parents: Indices
    """[S, A]: the state from which each action leads here, or −1."""
    levels: list[Indices]
    """The states, grouped so that each one's parents are in earlier groups."""

    def stopping_probabilities(self, policy: Floats) -> Floats:
        """Take P_F as [S, A + 1], and return the chance of stopping in each state, over all its paths."""
        reached = np.zeros(len(self.states))
        reached[0] = 1
        for level in self.levels:
            rows, actions = np.nonzero(self.children[level] >= 0)
            sources = level[rows]
            np.add.at(reached, self.children[sources, actions], reached[sources] * policy[sources, actions])
        return reached * policy[:, -1]


def cycle_at(state: States) -> InputError:
    return InputError(f"`step` leads from {shown(state)} back to itself. The states must have no cycle.")


def _levels(states: States, children: Indices, parents: Indices) -> list[Indices]:
    waiting = np.bincount(children[children >= 0], minlength=len(states))
    levels, level = [], np.flatnonzero(waiting == 0)
    while len(level):
        levels.append(level)
        below = children[level]
        touched, counts = np.unique(below[below >= 0], return_counts=True)
        waiting[touched] -= counts
        level = touched[waiting[touched] == 0]
    if waiting.any():
        state = int(waiting.argmax())
        for _ in range(np.count_nonzero(waiting)):  # Going up through waiting states ends on the cycle.
            state = next((each for each in parents[state] if each >= 0 and waiting[each]), state)
        raise cycle_at(states[state])
    return levels


def enumerate_states(space: Space, most: int) -> Graph | None:
    """Return the graph, or None if it has more than `most` states."""
    found, numbers, masks, edges = [space.start], {space.start.tobytes(): 0}, [], []
    done = 0
    while done < len(found):
        batch = np.stack(found[done : done + max(_CHILDREN_AT_ONCE // space.stop, 1)])
        masks.append(space.forward_mask(batch).copy())
        rows, actions = np.nonzero(masks[-1][:, :-1])
        after = space.step(batch[rows], actions) if len(rows) else batch[:0]
        for row, action, child in zip(rows, actions, after, strict=True):
            number = numbers.setdefault(child.tobytes(), len(found))
            if number == len(found):
                found.append(child)
            edges.append((done + row, action, number))
        if len(found) > most:
            return None
        done += len(batch)
    states = np.stack(found)
    sources, actions, targets = np.array(edges, dtype=np.intp).reshape(-1, 3).T
    children, parents = np.full((2, len(states), space.stop), -1, dtype=np.intp)
    children[sources, actions], parents[targets, actions] = targets, sources
    levels = _levels(states, children, parents)
    if len(levels) > space.max_steps + 1:
        raise space.endless(states[levels[space.max_steps][0]], "forward")
    return Graph(states, space.features(states), np.concatenate(masks), children, parents, levels)
