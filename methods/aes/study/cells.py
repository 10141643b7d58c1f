"""The `aes` study's cells: one run of training, or the yardsticks of one drift."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from stable_baselines3.common.callbacks import BaseCallback

from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.methods.aes.agents import PPO
from hwbed.methods.aes.patterns import parts
from hwbed.methods.aes.scheduler import Scheduler
from hwbed.methods.aes.study import arms, tasks
from hwbed.methods.aes.study.learners import Agent, agent_for, planned_updates
from hwbed.methods.aes.study.measures import areas
from hwbed.methods.aes.study.settings import Aes

FINISHED = "Every run reaches its last checkpoint"
_COLUMNS = ["step", "return", "temperature", "smoothed_error", "at_minimum", "at_maximum"]
Row = tuple[float, ...]
Earned = TypeVar("Earned")


def evaluation_seeds(settings: Aes, context: Context) -> list[int]:
    return [int(seed) for seed in context.rng("starts").integers(2**31, size=settings.evaluation.episodes)]


def _arena(settings: Aes, drift: str, context: Context, most: int | None = None) -> closing[tasks.Arena]:
    return closing(
        tasks.Arena(settings.task, drift, settings.rounds, evaluation_seeds(settings, context)[:most])
    )


def row(step: int, earned: float, temperature: float, schedule: object) -> Row:
    """Return a checkpoint's figures. Until a scheduler's first update, its temperature is a placeholder."""
    if not isinstance(schedule, Scheduler):
        return step, earned, temperature, math.nan, math.nan, math.nan
    if not schedule.updates:
        return step, earned, math.nan, math.nan, math.nan, math.nan
    return (
        step,
        earned,
        temperature,
        schedule.smoothed_error,
        schedule.share_at_minimum,
        schedule.share_at_maximum,
    )


def curve_of(settings: Aes, rows: Sequence[Row], frozen: ArrayLike) -> pd.DataFrame:
    """`frozen` is what the policy from just before the first change returns at each later checkpoint."""
    figures = np.reshape(rows, (-1, len(_COLUMNS)))
    unchanged = np.concatenate([figures[: settings.first_late, 1], np.asarray(frozen)])[: len(rows)]
    return pd.DataFrame(np.column_stack([figures, unchanged]), columns=[*_COLUMNS, "frozen_return"])


def _policy(agent: Agent, settings: Aes) -> tasks.Policy:
    is_best = settings.evaluation.actions == "best"
    return lambda _, observations: agent.predict(observations, deterministic=is_best)[0]


def in_each_world(
    settings: Aes, drift: str, clocks: Sequence[int], play: Callable[[int], Earned]
) -> list[Earned]:
    """Return an unchanging policy's return at each clock. Where the drift repeats, it plays only once."""
    worlds = [parts(drift, min(clock, settings.rounds - 1), settings.rounds) for clock in clocks]
    known = {world: play(clock) for world, clock in dict(zip(worlds, clocks, strict=True)).items()}
    return [known[world] for world in worlds]


def checked_updates(settings: Aes) -> int:
    """Refuse an environment or a learner that cannot run. Return how many updates a run makes."""
    with tasks.failures_of(settings.task), _arena(settings, "abrupt", Context(), 1) as arena:
        env = arena.envs[0]
        observation = env.reset(seed=0)[0]
        shape, expected = getattr(observation, "shape", ()), env.observation_space.shape
        if shape != expected:
            message = f"an observation has the shape {shape}, but its space has {expected}."
            raise InputError(message, key=("task",))
        for clock in (0, settings.rounds * 3 // 10):  # The level is +1, and then −1.
            arena.mean_return(tasks.yardsticks(env)["random"], clock)
    for size in settings.task.other_sizes or ():
        try:
            tasks.make(settings.at_size(size).task, "abrupt", settings.rounds).close()
        except InputError as error:
            raise InputError(error.message, key=("task", "other_sizes")) from error
    with agent_for(settings, "steady", arms.Candidate(arms.TUNED, 1.0), Context()) as agent:
        updates = planned_updates(agent, settings.rounds)
    if not updates:
        option = "n_steps" if settings.learner.name == "ppo" else "learning_starts"
        remedy = f"Raise this, or lower learner.options.{option}."
        raise InputError(f"training would end before the first update. {remedy}", key=("task", "steps"))
    return updates


class _Checkpoints(BaseCallback):
    def __init__(self, run: "Trained", agent: Agent, arena: tasks.Arena, context: Context) -> None:
        super().__init__()
        self._run, self._agent, self._arena, self._context = run, agent, arena, context
        self._due = run.settings.checkpoints
        self.rows: list[Row] = []
        self.frozen: list[float] = []

    def _on_step(self) -> bool:
        settings, (arm, value), agent = self._run.settings, self._run.candidate, self._agent
        if arm == arms.FORGETS and arms.follows_a_jump(self.n_calls - 1, settings.rounds):
            assert not isinstance(agent, PPO) and agent.replay_buffer
            agent.replay_buffer.reset()  # SB3 stores this step after the call.
        if arm == arms.EXPLORES and value:
            wanted = value * arms.told_factor(settings.learner, self.n_calls, settings.rounds)
            if wanted != agent.ent_coef:
                agent.ent_coef = wanted
        if self.n_calls == self._due[len(self.rows)]:
            play = partial(self._arena.mean_return, _policy(agent, settings))
            self.rows.append(row(self.num_timesteps, play(self.n_calls), agent.temperature, agent.scheduler))
            if len(self.rows) == settings.first_late:
                self.frozen = in_each_world(settings, self._run.drift, self._due[len(self.rows) :], play)
        self._context.progress(self.n_calls / self._due[-1])
        return len(self.rows) < len(self._due)


@dataclass(frozen=True)
class Trained:
    settings: Aes
    drift: str
    candidate: arms.Candidate
    updates: int

    def run(self, context: Context) -> Result:
        settings, faults = self.settings, []
        with (
            agent_for(settings, self.drift, self.candidate, context, self.updates) as agent,
            _arena(settings, self.drift, context) as arena,
        ):
            checkpoints = _Checkpoints(self, agent, arena, context)
            try:
                agent.learn(settings.task.steps, checkpoints, log_interval=None)  # type: ignore[arg-type]
            except ValueError as error:  # Something turned NaN. The curve so far is kept.
                faults.append(f"A run stopped at step {agent.num_timesteps:,}: {str(error).splitlines()[0]}")
        curve = curve_of(settings, checkpoints.rows, checkpoints.frozen)
        metrics = {} if faults else areas(curve, settings.first_late)
        return Result(metrics, {"curves": curve}, checks={FINISHED: not faults}, warnings=faults)


@dataclass(frozen=True)
class Yardsticks:
    settings: Aes
    drift: str

    def run(self, context: Context) -> Result:
        settings, clocks, returns = self.settings, self.settings.checkpoints, {}
        with _arena(settings, self.drift, context) as arena:
            policies = tasks.yardsticks(arena.envs[0])
            for name, policy in policies.items():
                play = partial(arena.mean_return, policy)
                returns[name] = in_each_world(settings, self.drift, clocks, play)
                context.progress(len(returns) / len(policies))
        table = pd.DataFrame({"step": [clock * settings.learner.copies for clock in clocks], **returns})
        rows = table.melt("step", var_name="policy", value_name="return")
        unmoved = (
            self.drift != "steady"
            and settings.task.size != 0
            and all(len(set(each)) == 1 for each in returns.values())
        )
        warning = "The drift never changed a yardstick's return. See that the environment uses what drifts."
        return Result({}, {"yardsticks": rows}, warnings=[warning] if unmoved else [])
