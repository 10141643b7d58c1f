"""Finds the faults in an environment that would otherwise train a wrong sampler in silence."""

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.ace.environment import Environment, Space, States, shown
from hwbed.methods.ace.graph import Graph, cycle_at, enumerate_states
from hwbed.methods.ace.walks import Walker

_MOST_ENUMERATED = 5000
_WALKS = 32
_REWARDS = 32
_ALONE = 3
_MOST_EDGES = 50_000


def _deep_states(space: Space, rng: np.random.Generator) -> States:
    """Return the states on random walks that stop only when they must."""
    states, owners = np.tile(space.start, (_WALKS, 1)), np.arange(_WALKS)
    seen, visited = set(), []
    for _ in range(space.max_steps + 1):
        visited.append(states)
        for owner, state in zip(owners, states, strict=True):
            if (key := (owner, state.tobytes())) in seen:
                raise cycle_at(state)
            seen.add(key)
        mask = space.forward_mask(states)[:, :-1]
        if not (going := mask.any(1)).any():
            return np.unique(np.concatenate(visited), axis=0)
        actions = np.where(mask, rng.random(mask.shape), -1).argmax(1)
        states, owners = space.step(states[going], actions[going]), owners[going]
    raise space.endless(states[0], "forward")


def _check_edges(space: Space, states: States, rng: np.random.Generator, *, forward: bool) -> None:
    """Each move one way must be allowed the other way, and be undone by it."""
    there, back = ("step", "backward_step") if forward else ("backward_step", "step")
    out, home = ("forward_mask", "backward_mask") if forward else ("backward_mask", "forward_mask")
    edges = np.argwhere(getattr(space, out)(states)[:, : space.stop])
    if not len(edges):
        return
    rows, actions = (rng.choice(edges, _MOST_EDGES, replace=False) if len(edges) > _MOST_EDGES else edges).T
    before = states[rows]
    after = getattr(space, there)(before, actions)

    def move(index: np.intp) -> str:
        return f"`{there}` takes {shown(before[index])} to {shown(after[index])} by action {actions[index]}"

    if not (allowed := getattr(space, home)(after)[np.arange(len(rows)), actions]).all():
        raise InputError(f"{move(allowed.argmin())}, which `{out}` allows, but `{home}` forbids it there.")
    returned = getattr(space, back)(after, actions)
    if (wrong := (returned != before).any(1)).any():
        raise InputError(f"{move(wrong.argmax())}, but `{back}` returns to {shown(returned[wrong][0])}.")


def _check_parents_are_reached(space: Space, graph: Graph) -> None:
    if len(extra := np.argwhere(space.backward_mask(graph.states) & (graph.parents < 0))):
        state, action = graph.states[extra[0, 0]], extra[0, 1]
        raise InputError(
            f"`backward_mask` allows action {action} at {shown(state)}, but no trajectory from the start "
            "arrives there by it."
        )


def _depends_on_batch(name: str, state: States) -> InputError:
    return InputError(f"`{name}` answers differently for {shown(state)} alone and in a batch.")


def _check_rows_are_separate(space: Space, states: States) -> None:
    """A state's answer must not depend on its batch, as it does when an axis is forgotten."""
    for name in ("forward_mask", "backward_mask", "features"):
        together = getattr(space, name)(states).astype(float)
        for state, expected in zip(states, together, strict=True):
            if not np.allclose(getattr(space, name)(state[None])[0], expected, rtol=1e-3, atol=1e-4):
                raise _depends_on_batch(name, state)


def _check_rewards(space: Space, objects: States) -> None:
    """A reward must not depend on its batch, as `r - r.max()` does. Asking twice excuses a noisy one."""

    def ask() -> Floats:
        alone = [space.log_reward(each[None]) for each in objects[:_ALONE]]
        return np.concatenate([*alone, space.log_reward(objects[: _REWARDS // 2 - _ALONE])])

    first, count = ask(), min(_ALONE, len(objects))
    differs = ~np.isclose(first[:count], first[count : 2 * count], rtol=1e-3, atol=1e-2)
    if differs.any() and np.array_equal(first, ask()):
        raise _depends_on_batch("log_reward", objects[differs.argmax()])


def check_environment(environment: Environment) -> None:
    """Raise an `InputError` that names the first fault found, and a state that shows it.

    It tests shapes, dead ends, cycles, termination, that parents and steps agree, and that features and
    rewards are finite and do not depend on their batch. Up to 5,000 states are all visited. A larger space
    is sampled, so a rare fault can pass. It evaluates at most 32 rewards.
    """
    space, rng = Space(environment), np.random.default_rng(0)
    graph = enumerate_states(space, _MOST_ENUMERATED)
    states = graph.states if graph else _deep_states(space, rng)
    space.features(states)
    _check_rows_are_separate(space, states[rng.permutation(len(states))[:8]])
    _check_edges(space, states, rng, forward=True)
    _check_edges(space, states, rng, forward=False)
    if graph:
        _check_parents_are_reached(space, graph)
    objects = rng.permutation(states[space.forward_mask(states)[:, -1]])[:_WALKS]
    _check_edges(space, Walker(space).backward(None, objects, rng).states, rng, forward=False)
    _check_rewards(space, objects)
    space.modes(objects)
