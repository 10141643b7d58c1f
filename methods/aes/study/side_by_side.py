"""The fast cell: all of a seed's runs of soft Q-learning on the multi-goal task, in one set of tensors.

It collects and replays as Stable-Baselines3 does. Every run has the same starts, noise and places in replay.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.study import Context, Result
from hwbed.methods.aes.agents import NEWEST
from hwbed.methods.aes.multi_goal import goal_shift, starts, stepped
from hwbed.methods.aes.patterns import parts
from hwbed.methods.aes.soft_q import SoftQ
from hwbed.methods.aes.study import arms, cells
from hwbed.methods.aes.study.lanes import Lanes, Transitions
from hwbed.methods.aes.study.learners import agent_for, coefficient
from hwbed.methods.aes.study.settings import Aes

_OPTIONS = {"learning_rate", "tau", "gamma", "buffer_size", "learning_starts", "batch_size", "target_entropy"}
_POLICY_OPTIONS = {"net_arch", "bumps"}
_REWARD = 6
"""Its row in replay, after a state, an action and the next state."""


def suits(settings: Aes) -> bool:
    """Whether lanes can do all that the settings ask."""
    options = dict(settings.learner.options)
    is_plain = set(options.pop("policy_kwargs", None) or {}) <= _POLICY_OPTIONS and set(options) <= _OPTIONS
    return is_plain and settings.task.moves_goals and settings.learner.name == "soft-q"


class Worlds:
    """A multi-goal task for each lane, whose goals drift by that lane's size."""

    def __init__(self, settings: Aes, drift: str, sizes: Floats, context: Context) -> None:
        self._drift, self._rounds, self._sizes = drift, settings.rounds, sizes[:, None, None]
        self.episode_steps = settings.task.multi_goal_steps
        seeds = cells.evaluation_seeds(settings, context)
        self._starts = np.hstack([starts(np.random.default_rng(seed), 1) for seed in seeds])

    def offsets(self, clock: int) -> Floats:
        shift = goal_shift(*parts(self._drift, min(clock, self._rounds - 1), self._rounds))
        return np.asarray(self._sizes * [[shift.real], [shift.imag]])

    def mean_returns(self, policy: Callable[[Floats], Floats], clock: int) -> Floats:
        """`Arena.mean_return`, for every lane."""
        positions, offsets = np.tile(self._starts, (len(self._sizes), 1, 1)), self.offsets(clock)
        totals = np.zeros(positions[:, 0].shape)
        playing = np.ones(totals.shape, bool)
        for _ in range(self.episode_steps):
            positions, rewards, arrived = stepped(positions, policy(positions), offsets)
            totals += rewards * playing
            playing &= ~arrived
            if not playing.any():
                break
        return np.asarray(totals.mean(1))


class _Experience:
    """The training episodes under way, and the replay buffer that they fill."""

    def __init__(self, agent: SoftQ, lanes: Lanes, worlds: Worlds, rng: np.random.Generator) -> None:
        self._lanes, self._worlds, self._rng, self._copies = lanes, worlds, rng, agent.n_envs
        self._random_steps, count = agent.learning_starts, len(lanes.coefficients)
        capacity = max(agent.buffer_size // self._copies, 1) * self._copies
        self._replay = np.zeros((count, _REWARD + 2, capacity), np.float32)
        self._positions = np.tile(starts(rng, self._copies), (count, 1, 1))
        self._ages = np.zeros((count, self._copies), int)
        self._forgotten = np.zeros((count, 1, 1), int)
        self.taken = 0

    @property
    def _held(self) -> int:
        return min(self.taken, self._replay.shape[2])

    def step(self, clock: int) -> None:
        here, rng = self._positions, self._rng
        if self.taken < self._random_steps:
            moves = np.broadcast_to(rng.uniform(-1, 1, here.shape[1:]), here.shape)
        else:
            moves = self._lanes.policy(rng)(here)
        there, rewards, arrived = stepped(here, moves, self._worlds.offsets(clock))
        place = self.taken % self._replay.shape[2]
        rows = [here, moves, there, rewards[:, None], ~arrived[:, None]]
        self._replay[:, :, place : place + self._copies] = np.concatenate(rows, 1)
        self.taken += self._copies
        ended = arrived | (self._ages + 1 >= self._worlds.episode_steps)
        self._ages = np.where(ended, 0, self._ages + 1)
        self._positions = np.where(ended[:, None], starts(rng, self._copies), there)

    def rewards(self) -> Floats:
        return self._replay[:, _REWARD, : self._held].astype(float)

    def forget(self, lanes: list[int]) -> None:
        self._forgotten[lanes] = self.taken

    def _back(self, shares: Floats, most: int) -> Transitions:
        """Return the transitions that lie these shares of the way back among each lane's newest `most`."""
        ages = (shares * np.minimum(most, self.taken - self._forgotten)).astype(int)
        places = (self.taken - 1 - ages) % self._replay.shape[2]
        rows = self._lanes.tensor(np.take_along_axis(self._replay, places, 2))
        return Transitions(rows[:, :2], rows[:, 2:4], rows[:, 4:6], rows[:, _REWARD], rows[:, _REWARD + 1])

    def newest(self) -> Transitions:
        count = min(NEWEST, self._held)
        return self._back((np.arange(count) + 0.5) / count, count)

    def sample(self, count: int) -> Transitions:
        return self._back(self._rng.random(count), self._held)


@dataclass(frozen=True)
class SideBySide:
    settings: Aes
    drift: str
    updates: int

    @property
    def runs(self) -> list[tuple[float | None, arms.Candidate]]:
        settings, drift = self.settings, self.drift
        return [
            (size, each) for size in settings.sizes(drift) for each in arms.candidates(settings, drift, size)
        ]

    def _train(self, agent: SoftQ, lanes: Lanes, context: Context) -> tuple[list[list[cells.Row]], Floats]:
        """Return each lane's checkpoints, and the frozen policies' returns as [checkpoints, lanes]."""
        settings, runs, due = self.settings, self.runs, self.settings.checkpoints
        worlds = Worlds(settings, self.drift, np.array([size for size, _ in runs]), context)
        seen = _Experience(agent, lanes, worlds, context.rng("experience"))
        told = {
            lane: each.value
            for lane, (_, each) in enumerate(runs)
            if each.arm == arms.EXPLORES and each.value
        }
        rows: list[list[cells.Row]] = [[] for _ in runs]
        noise = context.rng("evaluation") if settings.evaluation.actions == "drawn" else None
        is_learning, frozen = False, []
        for clock in range(1, settings.rounds + 1):
            if arms.follows_a_jump(clock - 1, settings.rounds):
                seen.forget([lane for lane, (_, each) in enumerate(runs) if each.arm == arms.FORGETS])
            seen.step(clock - 1)
            for lane, value in told.items():
                lanes.coefficients[lane] = value * arms.told_factor(settings.learner, clock, settings.rounds)
            if clock in due:
                play = partial(worlds.mean_returns, lanes.policy(noise))
                for lane, (earned, temperature) in enumerate(
                    zip(play(clock), lanes.temperatures, strict=True)
                ):
                    if lane not in lanes.faults:
                        rows[lane].append(
                            cells.row(seen.taken, earned, temperature, lanes.coefficients[lane])
                        )
                if clock == due[settings.first_late - 1]:
                    frozen = cells.in_each_world(settings, self.drift, due[settings.first_late :], play)
                context.progress(clock / settings.rounds)
            if seen.taken > agent.learning_starts and clock < settings.rounds:
                if not is_learning:
                    lanes.set_units(seen.rewards())
                    is_learning = True
                lanes.watch(seen.newest)
                lanes.update(seen.sample(agent.batch_size))
        return rows, np.array(frozen)

    def run(self, context: Context) -> Result:
        settings, runs = self.settings, self.runs
        with agent_for(settings, self.drift, arms.Candidate(arms.FIXED, 1.0), context) as agent:
            assert isinstance(agent, SoftQ)
            coefficients = [coefficient(settings, each, self.updates) for _, each in runs]
            lanes = Lanes(agent, coefficients, context.rng("tuning"))
            rows, frozen = self._train(agent, lanes, context)
        labels = [{"size": size, "arm": arm, "value": value or math.nan} for size, (arm, value) in runs]
        curves = [cells.curve_of(settings, own, frozen[:, lane]) for lane, own in enumerate(rows)]
        table = pd.concat(curves, keys=range(len(curves)), names=["lane", None]).droplevel(1)
        faults = [f"A run of '{runs[lane][1].arm}' stopped: {why}" for lane, why in lanes.faults.items()]
        return Result(
            {"runs": len(runs), "mean_area": table["return"].mean()},
            {"curves": pd.DataFrame(labels).join(table, how="inner").reset_index(drop=True)},
            checks={cells.FINISHED: not faults},
            warnings=faults,
        )
