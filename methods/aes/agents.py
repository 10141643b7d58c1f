"""Stable-Baselines3's SAC and PPO, with a `Scheduler` as their `ent_coef`.

SB3's own `train` makes every update. Under the paper's rule, torch's hooks read the TD errors and set the
coefficient as it goes, and draw no random numbers. The relative rule gets the newest TD errors before each
round of training, and multiplies the temperature that the learner would have had anyway.
"""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.methods.aes.scheduler import Scheduler

NEWEST = 256
_UPDATES_A_ROUND = 100
"""The most that a round of training counts for, so that the relative rule's window spans ten or more."""
_PPO_DISCRETE_BASE = 0.01
_PPO_CONTINUOUS_BASE = 0.001


def newest_transitions(agent: OffPolicyAlgorithm) -> Any:
    """Return the latest transitions. They show a drift at once, where a replayed batch would hide it."""
    buffer = agent.replay_buffer
    assert buffer
    steps = min(math.ceil(NEWEST / buffer.n_envs), buffer.size(), max(buffer.buffer_size - 1, 1))
    places = np.arange(buffer.pos - steps, buffer.pos) % buffer.buffer_size
    return buffer._get_samples(places.repeat(buffer.n_envs), env=agent._vec_normalize_env)


def next_value_weights(batch: Any, gamma: float) -> Tensor:
    """Return what the next state's value counts for in each transition's target, as [batch, 1]."""
    discounts = getattr(batch, "discounts", None)  # Only a buffer of n-step returns has them.
    weights: Tensor = (1 - batch.dones) * (gamma if discounts is None else discounts)
    return weights


def feed_errors(scheduler: Scheduler, errors: Any, gradient_steps: int = _UPDATES_A_ROUND) -> None:
    """Update the schedule once for each gradient step of the coming round, up to a limit."""
    for _ in range(min(gradient_steps, _UPDATES_A_ROUND)):
        scheduler.update(errors)


class Scheduled(BaseAlgorithm):
    """Lets `ent_coef` be a scheduler, and keeps its state as JSON inside SB3's saved file."""

    @property
    def ent_coef(self) -> Any:
        """The coefficient now, or "auto". Assign a number or a scheduler to change it."""
        return self.scheduler.temperature if self.scheduler else vars(self)["ent_coef"]

    @ent_coef.setter
    def ent_coef(self, value: Any) -> None:
        self._take_coefficient(value)

    def _take_coefficient(self, value: Any) -> None:
        if hasattr(self, "policy"):
            self._start_schedule(value)
        vars(self)["ent_coef"] = value  # SB3 saves and loads this dictionary.

    def _start_schedule(self, value: Any) -> None:
        if isinstance(value, Scheduler) and not value.updates:
            value.follow(self._first_base())

    def _first_base(self) -> float:
        """Automatic tuning starts at 1. A trained agent goes on from where it is."""
        return self.temperature if self._n_updates and self.temperature else 1.0

    @property
    def temperature(self) -> float:
        """The entropy's weight now, however it is set."""
        return float(self.ent_coef)

    @property
    def scheduler(self) -> Scheduler | None:
        """None if `ent_coef` was given a number, or "auto"."""
        given = vars(self)["ent_coef"]
        return given if isinstance(given, Scheduler) else None

    def _setup_model(self) -> None:
        if saved := vars(self).pop("aes_schedule", None):
            restored = Scheduler.from_state_dict(saved)
            if restored.temperature == vars(self)["ent_coef"]:  # or stock SB3 has changed it since
                self.ent_coef = restored
        super()._setup_model()  # type: ignore[safe-super]
        self._start_schedule(self.scheduler)

    def _setup_learn(self, *arguments: Any, **options: Any) -> Any:
        """Log as SB3 does, but without the empty temporary folder that it makes at each `learn`."""
        if self._custom_logger or self.tensorboard_log is not None or "SB3_LOGDIR" in os.environ:
            return super()._setup_learn(*arguments, **options)
        outputs: list[KVWriter] = [HumanOutputFormat(sys.stdout)] if self.verbose else []
        self.set_logger(Logger(None, outputs))
        try:
            return super()._setup_learn(*arguments, **options)
        finally:
            self._custom_logger = False

    @classmethod
    def load(cls, *arguments: Any, ent_coef: Scheduler | float | str | None = None, **options: Any) -> Self:
        """SB3's `load`. An `ent_coef` replaces the saved one."""
        agent = super().load(*arguments, **options)
        if ent_coef is not None:
            agent.ent_coef = ent_coef
        return agent

    def _record_schedule(self) -> None:
        if self.scheduler:
            for name in ("temperature", "smoothed_error", "share_at_minimum", "share_at_maximum"):
                self.logger.record(f"aes/{name}", getattr(self.scheduler, name))

    def save(self, *arguments: Any, **options: Any) -> None:
        """SB3's `save`, with the schedule inside the file."""
        if not (scheduler := self.scheduler):
            return super().save(*arguments, **options)
        vars(self).update(ent_coef=scheduler.temperature, aes_schedule=scheduler.state_dict())
        try:
            super().save(*arguments, **options)
        finally:
            vars(self)["ent_coef"] = scheduler
            del vars(self)["aes_schedule"]


class SAC(Scheduled, sb3.SAC):
    """Takes SB3's arguments. `ent_coef` may also be a `Scheduler`, and is `Scheduler()` by default.

    Both critics' errors are pooled. The relative rule's base is tuned as SB3 tunes its "auto" temperature.
    Under the paper's rule, the actor's loss has the new temperature at once, and the critics' target has it
    from the next update.
    """

    _tuner: tuple[Tensor, torch.optim.Adam] | None = None

    def __init__(self, *arguments: Any, ent_coef: Scheduler | float | str | None = None, **options: Any):
        options["ent_coef"] = Scheduler() if ent_coef is None else ent_coef
        super().__init__(*arguments, **options)

    def _take_coefficient(self, value: Any) -> None:
        is_set_up = hasattr(self, "critic")
        if is_set_up and isinstance(value, str) and self.log_ent_coef is None:
            raise InputError(f"SAC can tune its temperature only from the start; got ent_coef={value!r}.")
        super()._take_coefficient(value)
        if is_set_up and not isinstance(value, str):
            self.log_ent_coef = self.ent_coef_optimizer = None
            self.ent_coef_tensor = torch.tensor(float(self.ent_coef), device=self.device)

    @property
    def temperature(self) -> float:
        """The entropy's weight now, however it is set."""
        return float(self.ent_coef if self.log_ent_coef is None else self.log_ent_coef.detach().exp())

    @torch.no_grad()
    def _newest_errors(self) -> Tensor:
        batch = newest_transitions(self)
        actions, log_chances = self.actor.action_log_prob(batch.next_observations)
        later = torch.cat(self.critic_target(batch.next_observations, actions), 1).amin(1, keepdim=True)
        soft_values = later - self.temperature * log_chances.reshape(-1, 1)
        targets: Tensor = batch.rewards + next_value_weights(batch, self.gamma) * soft_values
        return torch.cat(self.critic(batch.observations, batch.actions), 1) - targets

    @contextmanager
    def _tuning(self, scheduler: Scheduler) -> Iterator[None]:
        """Let SB3 tune a copy of the temperature for one round, then scale the base by the same factor.

        Between rounds the agent has a fixed coefficient, so its files are alike under every schedule.
        """
        if self._tuner is None:
            weight = torch.zeros(1, device=self.device, requires_grad=True)
            self._tuner = weight, torch.optim.Adam([weight], self.lr_schedule(1))
        log_temperature = self._tuner[0].detach()
        before = log_temperature.fill_(math.log(scheduler.temperature)).item()
        self.log_ent_coef, self.ent_coef_optimizer = self._tuner
        try:
            yield
        finally:
            self.log_ent_coef = self.ent_coef_optimizer = None
        scheduler.follow(scheduler.base * math.exp(log_temperature.item() - before))

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_tuner"]

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """SB3's round of gradient steps, under the schedule."""
        if self.log_ent_coef is None:
            self.ent_coef_tensor.fill_(self.temperature)
        if not (scheduler := self.scheduler):
            return super().train(gradient_steps, batch_size)
        if scheduler.is_relative:
            feed_errors(scheduler, self._newest_errors(), gradient_steps)
            self.ent_coef_tensor.fill_(scheduler.temperature)
            with self._tuning(scheduler) if scheduler.follows_learner else nullcontext():
                super().train(gradient_steps, batch_size)
            return self._record_schedule()
        values: list[Tensor] = []

        def keep(critic: Any, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
            values[:] = outputs
            for each in outputs:
                each.retain_grad()

        def schedule(*_: Any) -> None:
            # The loss is ½ Σ mean((Q − target)²), so its gradient in Q is the TD error over the batch's size.
            errors = [each.grad * len(each) for each in values if each.grad is not None]
            self.ent_coef_tensor.fill_(scheduler.update(errors))

        with self.critic.register_forward_hook(keep), self.critic.optimizer.register_step_pre_hook(schedule):
            super().train(gradient_steps, batch_size)
        self._record_schedule()


class PPO(Scheduled, sb3.PPO):
    """Takes SB3's arguments. `ent_coef` may also be a `Scheduler`, and is `Scheduler()` by default.

    The paper says only that PPO uses the value function's TD errors. Ours are the whole rollout's one-step
    errors, r + γV(s′) − V(s), as they were when it was collected. Under the paper's rule, every gradient
    step feeds them in again. PPO normalises its advantages, so the relative rule's base has no units: it is
    0.001 for continuous actions, and 0.01 for others.
    """

    def __init__(self, *arguments: Any, ent_coef: Scheduler | float | None = None, **options: Any):
        options["ent_coef"] = Scheduler() if ent_coef is None else ent_coef
        super().__init__(*arguments, **options)

    def _first_base(self) -> float:
        return _PPO_CONTINUOUS_BASE if isinstance(self.action_space, spaces.Box) else _PPO_DISCRETE_BASE

    def _td_errors(self) -> NDArray[np.float32]:
        """Undo the advantages' recursion, Aₜ = δₜ + γλAₜ₊₁. They already allow for time limits."""
        rollout = self.rollout_buffer
        advantages = rollout.advantages  # [steps, envs]
        errors = advantages.copy()
        errors[:-1] -= self.gamma * self.gae_lambda * (1 - rollout.episode_starts[1:]) * advantages[1:]
        return errors

    def train(self) -> None:
        """SB3's epochs over one rollout, under the schedule."""
        if not (scheduler := self.scheduler):
            return super().train()
        errors = self._td_errors()
        if scheduler.is_relative:
            feed_errors(scheduler, errors)
            super().train()
            return self._record_schedule()

        def schedule(*_: Any) -> None:
            scheduler.update(errors)

        with self.policy.value_net.register_forward_hook(schedule):  # Once a minibatch, before its loss.
            super().train()
        self._record_schedule()
