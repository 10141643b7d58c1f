"""Stable-Baselines3's SAC and PPO, with a `Scheduler` as their `ent_coef`.

SB3's own `train` makes every update. Torch's hooks read the TD errors and set the coefficient as it goes, and
draw no random numbers.
"""

from typing import Any, Self

import numpy as np
import stable_baselines3 as sb3
import torch
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.methods.aes.scheduler import PPO_MAXIMUM, Scheduler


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
        vars(self)["ent_coef"] = value  # SB3 saves and loads this dictionary.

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
        if not (scheduler := self.scheduler):
            return super().save(*arguments, **options)
        vars(self).update(ent_coef=scheduler.temperature, aes_schedule=scheduler.state_dict())
        try:
            super().save(*arguments, **options)
        finally:
            vars(self)["ent_coef"] = scheduler
            del vars(self)["aes_schedule"]


class SAC(Scheduled, sb3.SAC):
    """Takes SB3's arguments. `ent_coef` may also be a `Scheduler`, and is the paper's by default.

    Both critics' errors are pooled. The actor's loss has the new temperature at once, and the critics' target
    has it from the next update.
    """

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
        return float(self.ent_coef if self.log_ent_coef is None else self.log_ent_coef.detach().exp())

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        if self.log_ent_coef is None:
            self.ent_coef_tensor.fill_(self.temperature)
        if not (scheduler := self.scheduler):
            return super().train(gradient_steps, batch_size)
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
    """Takes SB3's arguments. `ent_coef` may also be a `Scheduler`, and is the paper's by default.

    The paper says only that PPO uses the value function's TD errors. Ours are the whole rollout's one-step
    errors, r + γV(s′) − V(s), as they were when it was collected. Every gradient step feeds them in again.
    """

    def __init__(self, *arguments: Any, ent_coef: Scheduler | float | None = None, **options: Any):
        options["ent_coef"] = Scheduler(maximum=PPO_MAXIMUM) if ent_coef is None else ent_coef
        super().__init__(*arguments, **options)

    @property
    def temperature(self) -> float:
        return float(self.ent_coef)

    def _td_errors(self) -> NDArray[np.float32]:
        """Undo the advantages' recursion, Aₜ = δₜ + γλAₜ₊₁. They already allow for time limits."""
        rollout = self.rollout_buffer
        advantages = rollout.advantages  # [steps, envs]
        errors = advantages.copy()
        errors[:-1] -= self.gamma * self.gae_lambda * (1 - rollout.episode_starts[1:]) * advantages[1:]
        return errors

    def train(self) -> None:
        if not (scheduler := self.scheduler):
            return super().train()
        errors = self._td_errors()

        def schedule(*_: Any) -> None:
            scheduler.update(errors)

        with self.policy.value_net.register_forward_hook(schedule):  # Once a minibatch, before its loss.
            super().train()
        self._record_schedule()
