"""The `aes` study's cells: one run of training, or the yardsticks of one drift."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import pandas as pd
from stable_baselines3.common.callbacks import BaseCallback

from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.methods.aes.patterns import parts
from hwbed.methods.aes.study import arms, tasks
from hwbed.methods.aes.study.learners import Agent, agent_for, planned_updates
from hwbed.methods.aes.study.settings import Aes

FINISHED = "Every run reaches its last checkpoint"


def _arena(settings: Aes, drift: str, context: Context, episodes: int = 0) -> closing[tasks.Arena]:
    starts = context.rng("starts").integers(2**31, size=episodes or settings.evaluation.episodes).tolist()
    return closing(tasks.Arena(settings.task, drift, settings.rounds, starts))


def _greedy(agent: Agent) -> tasks.Policy:
    return lambda _, observations: agent.predict(observations, deterministic=True)[0]


def _in_each_world(
    settings: Aes, drift: str, clocks: Sequence[int], play: Callable[[int], float]
) -> list[float]:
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
    with agent_for(settings, "steady", arms.Candidate(arms.TUNED, 1.0), Context()) as agent:
        updates = planned_updates(agent, settings.rounds)
    if not updates:
        option = "n_steps" if settings.learner.name == "ppo" else "learning_starts"
        remedy = f"Raise this, or lower learner.options.{option}."
        raise InputError(f"training would end before the first update. {remedy}", key=("task", "steps"))
    return updates


class _Checkpoints(BaseCallback):
    def __init__(self, settings: Aes, drift: str, agent: Agent, arena: tasks.Arena, context: Context) -> None:
        super().__init__()
        self._due, self._agent, self._arena, self._context = settings.checkpoints, agent, arena, context
        self._settings, self._drift = settings, drift
        self.rows: list[tuple[int, float, float, float]] = []
        self.frozen: list[float] = []
        """What the policy from just before the first change would return at each later checkpoint."""

    def _on_step(self) -> bool:
        if self.n_calls == self._due[len(self.rows)]:
            scheduler = self._agent.scheduler
            begun = not scheduler or scheduler.updates  # Until then, the temperature is only a placeholder.
            earned = self._arena.mean_return(_greedy(self._agent), self.n_calls)
            temperature = self._agent.temperature if begun else math.nan
            error = scheduler.smoothed_error if scheduler and begun else math.nan
            self.rows.append((self.num_timesteps, earned, temperature, error))
            if len(self.rows) == self._settings.evaluation.checkpoints - 1:
                play = partial(self._arena.mean_return, _greedy(self._agent))
                self.frozen = _in_each_world(self._settings, self._drift, self._due[len(self.rows) :], play)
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
            checkpoints = _Checkpoints(settings, self.drift, agent, arena, context)
            try:
                agent.learn(settings.task.steps, checkpoints, log_interval=None)  # type: ignore[arg-type]
            except ValueError as error:  # Something turned NaN. The curve so far is kept.
                faults.append(f"A run stopped at step {agent.num_timesteps:,}: {str(error).splitlines()[0]}")
        curve = pd.DataFrame(checkpoints.rows, columns=["step", "return", "temperature", "smoothed_error"])
        late = curve.index[settings.evaluation.checkpoints - 1 :]
        curve["frozen_return"] = curve["return"]
        curve.loc[late, "frozen_return"] = checkpoints.frozen[: len(late)]
        metrics = {
            "area": math.nan if faults else curve["return"].mean(),
            "late_area": math.nan if faults else curve["return"][late].mean(),
            "frozen_area": math.nan if faults else curve["frozen_return"][late].mean(),
            "temperature": curve["temperature"].mean(),
            "at_minimum": agent.scheduler.share_at_minimum if agent.scheduler else math.nan,
            "at_maximum": agent.scheduler.share_at_maximum if agent.scheduler else math.nan,
        }
        tables = {"curves": curve.astype(float)}
        return Result(metrics, tables, checks={FINISHED: not faults}, warnings=faults)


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
                returns[name] = _in_each_world(settings, self.drift, clocks, play)
                context.progress(len(returns) / len(policies))
        table = pd.DataFrame({"step": [clock * settings.learner.copies for clock in clocks], **returns})
        rows = table.melt("step", var_name="policy", value_name="return")
        unmoved = self.drift != "steady" and all(len(set(each)) == 1 for each in returns.values())
        warning = "The drift never changed a yardstick's return. See that the environment uses what drifts."
        return Result({}, {"yardsticks": rows}, warnings=[warning] if unmoved else [])
