"""Soft Q-learning (Haarnoja, Tang, Abbeel and Levine, 2017), as a Stable-Baselines3 algorithm.

    Q(s, a) ← r + γV(s′),   V(s) = λ log ∫ exp(Q(s, a)/λ) da,   π(a | s) = exp((Q(s, a) − V(s))/λ)

For continuous actions they train a sampler network by Stein variational descent. We make Q a soft maximum
of a few quadratics in the action instead. One network gives V and π exactly, and π can have several modes.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError
from hwbed.methods.aes.agents import Scheduled, feed_errors, newest_transitions, next_value_weights
from hwbed.methods.aes.boltzmann import Bumps, Table
from hwbed.methods.aes.scheduler import Scheduler

LEAST_CURVATURE = 1e-4
FIRST_BASE = 0.1
"""The relative rule starts at this share of the first rewards' root mean square."""


def _read_unit(policy: "SoftQPolicy", _: object = None) -> None:
    policy.host_unit = float(policy.unit)


class SoftQPolicy(BasePolicy):
    unit: Tensor
    """What an output of 1 is worth in reward, so that the network's outputs stay small. 0 until it is set."""

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        lr_schedule: Schedule,
        net_arch: tuple[int, ...] = (64, 64),
        activation_fn: type[nn.Module] = nn.ReLU,
        bumps: int = 4,
    ) -> None:
        require_count("bumps", bumps)
        super().__init__(observation_space, action_space, squash_output=isinstance(action_space, spaces.Box))
        extractor: Any = CombinedExtractor if isinstance(observation_space, spaces.Dict) else FlattenExtractor
        self.extractor = extractor(observation_space)
        if isinstance(action_space, spaces.Discrete):
            outputs = int(action_space.n)
        else:
            outputs = bumps * (1 + 2 * get_action_dim(action_space))
        layers = create_mlp(self.extractor.features_dim, outputs, list(net_arch), activation_fn)
        self.online = nn.Sequential(*layers)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.register_buffer("unit", torch.zeros(()))
        self.host_unit = 0.0
        """`unit` as a number. Reading the buffer in every pass would wait for the GPU."""
        self.register_load_state_dict_post_hook(_read_unit)  # type: ignore[no-untyped-call]
        self.bumps, self.temperature = bumps, 1.0
        self._shape = {"net_arch": net_arch, "activation_fn": activation_fn, "bumps": bumps}
        self.weights = list(self.target.parameters()), list(self.online.parameters())
        self.optimizer = torch.optim.Adam(self.online.parameters(), lr_schedule(1), fused=True)

    def forward(self, observations: PyTorchObs, *, target: bool = False) -> Table | Bumps:
        network = self.target if target else self.online
        outputs = network(self.extract_features(observations, self.extractor))
        unit = self.host_unit or 1.0
        if not self.squash_output:
            return Table(unit * outputs)
        count = outputs.shape[1] // self.bumps // 2
        peak, mode, curvature = outputs.view(len(outputs), self.bumps, -1).split([1, count, count], dim=2)
        curvature = nn.functional.softplus(curvature) + LEAST_CURVATURE
        return Bumps(unit * peak[..., 0], mode.tanh(), unit * curvature)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        values = self.forward(observation)
        return values.best() if deterministic else values.sample(self.temperature)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        both = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {**both, **self._shape, "lr_schedule": self._dummy_schedule}

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.temperature, dtype=torch.float64)

    def set_extra_state(self, state: Tensor) -> None:
        self.temperature = float(state)

    def set_training_mode(self, mode: bool) -> None:
        """No layer has a mode, and SB3 would walk them all at every step."""


class SoftQ(Scheduled, OffPolicyAlgorithm):
    """For `Box` or `Discrete` actions. It takes the arguments of SB3's off-policy algorithms.

    `ent_coef` is a `Scheduler`, by default `Scheduler()`, or a number, or "auto" for SAC's tuning towards
    `target_entropy`. That is −n by default for n continuous actions, and half the greatest for discrete ones.
    The relative rule's base is tuned likewise. Under the paper's rule, as in its template, errors are
    measured at the old temperature and the target is made at the new.
    `policy_kwargs` takes `net_arch`, `activation_fn` and `bumps`, the number of quadratics.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": SoftQPolicy,
        "MultiInputPolicy": SoftQPolicy,
    }
    policy: SoftQPolicy

    def __init__(
        self,
        policy: str | type[SoftQPolicy],
        env: Any,
        *,
        ent_coef: Scheduler | float | str | None = None,
        target_entropy: float | str = "auto",
        learning_rate: float | Schedule = 1e-3,
        batch_size: int = 128,
        tau: float = 0.02,
        _init_setup_model: bool = True,
        **options: Any,
    ) -> None:
        if options.get("use_sde"):
            raise InputError("soft Q-learning explores by its own policy. Leave out use_sde.")
        super().__init__(
            policy,
            env,
            learning_rate,
            batch_size=batch_size,
            tau=tau,
            sde_support=False,
            support_multi_env=True,
            supported_action_spaces=(spaces.Box, spaces.Discrete),
            **options,
        )
        self.ent_coef = Scheduler() if ent_coef is None else ent_coef
        self.target_entropy: Any = target_entropy
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        if isinstance(self.action_space, spaces.Discrete):
            if self.action_space.start:
                raise InputError(f"discrete actions must start at 0; got {self.action_space}.")
            usual = math.log(self.action_space.n) / 2
        else:
            usual = -get_action_dim(self.action_space)
        self.target_entropy = usual if self.target_entropy == "auto" else float(self.target_entropy)
        self.log_ent_coef = torch.zeros((), device="cpu", requires_grad=True)  # Only the host reads it.
        self.ent_coef_optimizer = torch.optim.Adam([self.log_ent_coef], self.lr_schedule(1), fused=True)

    def _take_coefficient(self, value: Any) -> None:
        if value != "auto" and not isinstance(value, Scheduler):
            require_number('ent_coef, unless it is a Scheduler or "auto",', value)
        super()._take_coefficient(value)

    def _store_transition(self, buffer: Any, action: Any, seen: Any, rewards: Any, *rest: Any) -> None:
        if not np.isfinite(rewards).all():
            raise InputError(f"the environment gave a reward that is NaN or infinite: {rewards}.")
        super()._store_transition(buffer, action, seen, rewards, *rest)

    @property
    def temperature(self) -> float:
        """The entropy's weight now, however it is set."""
        return math.exp(self.log_ent_coef.item()) if self.ent_coef == "auto" else float(self.ent_coef)

    def predict(self, *arguments: Any, **options: Any) -> Any:
        """SB3's `predict`, at the current temperature."""
        self.policy.temperature = self.temperature
        return super().predict(*arguments, **options)

    def train(self, gradient_steps: int, batch_size: int) -> None:
        """Take a round of gradient steps on replayed transitions."""
        assert self.replay_buffer
        self._update_learning_rate([self.policy.optimizer, self.ent_coef_optimizer])
        if not self.policy.host_unit:
            rewards = self.replay_buffer.sample(1024, env=self._vec_normalize_env).rewards
            self.policy.unit.fill_(float(rewards.square().mean().sqrt()) or 1.0)
            _read_unit(self.policy)
            if self.scheduler and not self.scheduler.updates:
                self.scheduler.follow(FIRST_BASE * self.policy.host_unit)
        if self.scheduler and self.scheduler.is_relative:
            with torch.no_grad():
                taken, target = self._sides(newest_transitions(self))[1](self.temperature)
            feed_errors(self.scheduler, target - taken, gradient_steps)
        for _ in range(gradient_steps):
            self._update(self.replay_buffer.sample(batch_size, env=self._vec_normalize_env))
        self._n_updates += gradient_steps
        self.policy.temperature = self.temperature
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/ent_coef", self.temperature)
        self._record_schedule()

    def _sides(self, batch: Any) -> tuple[Table | Bumps, Callable[[float], tuple[Tensor, Tensor]]]:
        """Return the action values, and the two sides of the Bellman equation at any temperature."""
        values, later = self.policy(batch.observations), self.policy(batch.next_observations, target=True)
        weights = next_value_weights(batch, self.gamma)[:, 0]

        def sides(temperature: float) -> tuple[Tensor, Tensor]:
            target = batch.rewards[:, 0] + weights * later.soft_value(temperature)
            return values.at(batch.actions, temperature), target

        return values, sides

    def _tune(self, values: Table | Bumps, temperature: float) -> None:
        taken = values.at(values.sample(temperature), temperature)
        surprise = (values.soft_value(temperature) - taken) / temperature  # −log π
        self.log_ent_coef.grad = (surprise.mean() - self.target_entropy).to(self.log_ent_coef.device)
        self.ent_coef_optimizer.step()

    def _update(self, batch: Any) -> None:
        (values, sides), old, scheduler = self._sides(batch), self.temperature, self.scheduler
        taken, target = sides(old)
        with torch.no_grad():
            if self.ent_coef == "auto":
                self._tune(values, old)
            elif scheduler and scheduler.follows_learner:
                self.log_ent_coef.fill_(math.log(scheduler.base))
                self._tune(values, old)
                scheduler.follow(math.exp(self.log_ent_coef.item()))
            elif scheduler and not scheduler.is_relative:
                scheduler.update(target - taken)
        if self.temperature != old:
            taken, target = sides(self.temperature)
        loss = nn.functional.smooth_l1_loss(taken, target, beta=self.policy.host_unit)
        self.policy.optimizer.zero_grad()
        (loss / self.policy.unit).backward()  # type: ignore[no-untyped-call]
        self.policy.optimizer.step()
        get_ema_multi_avg_fn(1 - self.tau)(*self.policy.weights, None)  # type: ignore[no-untyped-call]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer", "ent_coef_optimizer"], ["log_ent_coef"]
