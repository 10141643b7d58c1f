"""Makes a scenario's agents."""

import copy
import math
import random
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.methods.aes.agents import PPO, SAC
from hwbed.methods.aes.scheduler import Scheduler
from hwbed.methods.aes.soft_q import SoftQ
from hwbed.methods.aes.study import arms, tasks
from hwbed.methods.aes.study.settings import LEARNERS, Aes

Agent = SAC | PPO | SoftQ
Coefficient = Scheduler | float | str
_WINDOW = 0.02
_CLASSES: dict[str, type[Agent]] = {"soft-q": SoftQ, "sac": SAC, "ppo": PPO}


@contextmanager
def global_streams_kept() -> Iterator[None]:
    """SB3 seeds and draws from the global random streams. Put them back afterwards."""
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def planned_updates(agent: Agent, rounds: int) -> int:
    if isinstance(agent, PPO):
        batches = math.ceil(agent.n_steps * agent.n_envs / agent.batch_size)
        return (rounds - 1) // agent.n_steps * agent.n_epochs * batches
    every: Any = agent.train_freq
    if every.unit.value != "step":
        raise InputError("give a number of steps.", key=("learner", "options", "train_freq"))
    each = agent.gradient_steps if agent.gradient_steps >= 0 else every.frequency * agent.n_envs
    return int(max(rounds - 1 - agent.learning_starts // agent.n_envs, 0) // every.frequency * each)


def coefficient(settings: Aes, candidate: arms.Candidate, updates: int) -> Coefficient:
    learner, (arm, value) = settings.learner, candidate
    if arm == arms.DEFAULT:
        return Scheduler()
    if arm == arms.PAPER:
        return Scheduler.paper(learner.name)
    if value is None:
        return "auto"
    if arm in (arms.FIXED, arms.FORGETS, arms.EXPLORES):
        return value
    window = math.ceil((learner.window or _WINDOW) * updates) if arm == arms.WINDOWED else None
    return Scheduler(value, maximum=learner.tuned_maximum, window=window)


@contextmanager
def agent_for(
    settings: Aes, drift: str, candidate: arms.Candidate, context: Context, updates: int = 1
) -> Iterator[Agent]:
    """Every arm of one repeat has the same seed, and so the same first weights."""
    learner = settings.learner
    envs = DummyVecEnv([partial(tasks.make, settings.task, drift, settings.rounds)] * learner.copies)
    options: dict[str, Any] = {"buffer_size": settings.task.steps} if learner.name != "ppo" else {}
    with closing(envs), global_streams_kept():
        try:
            agent = _CLASSES[learner.name](
                "MlpPolicy",
                envs,
                ent_coef=coefficient(settings, candidate, updates),  # type: ignore[arg-type]
                seed=int(context.rng("agent").integers(2**31)),
                device=context.device,
                **options | copy.deepcopy(learner.options),  # SB3 writes into `policy_kwargs`.
            )
        except (AssertionError, TypeError, ValueError) as error:
            message = f"{LEARNERS[learner.name]} cannot be set up for {settings.task.label}: {error}"
            raise InputError(message, key=("learner",)) from error
        yield agent
