"""One iteration of ACE, or of a baseline.

The canonical network draws half of the batch. The explorer draws the rest, with ε-greedy actions, and the
canonical P_B retraces each of its objects. The canonical loss is w·mean δ² on its own trajectories, plus
(1 − w)·mean δ² on the retraced ones. Losses use the policies' probabilities, never the ε-mixed ones.

Two things are ours, and no baseline has either. One is the bounds on w. The other begins only if log Z falls
far behind a sharp reward: from then on log Z is lifted, and Huber's loss replaces δ².
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.ace import explorers
from hwbed.methods.ace.environment import Space, States
from hwbed.methods.ace.names import BACKWARD_POLICIES, LIFTED, METHODS, ONE_NETWORK
from hwbed.methods.ace.network import Network
from hwbed.methods.ace.walks import Trajectories, walker_for

_FAR_BEHIND_STEPS = 100
"""log Z is far behind if Adam would need more steps than this to close its lag.

A shorter lag is left alone: it makes the sampler imitate exploratory trajectories, and so find more modes.
"""
_LAG_AFTER_LIFT = 1.0
"""In nats. The slack is for the batch's noise."""


@dataclass(frozen=True)
class Recipe:
    """The options of `train` that define an iteration."""

    method: str
    backward: str
    hidden: Sequence[int]
    learning_rate: float
    log_z_learning_rate: float
    alpha: float
    beta: float
    epsilon: float
    novelty_weight: float

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_choice("backward policy", self.backward, BACKWARD_POLICIES)
        if not isinstance(self.hidden, Sequence):
            raise InputError(f"hidden must list the layers' widths, as (64, 64); got {self.hidden!r}.")
        for width in self.hidden:
            require_count("a hidden width", width)
        for name in ("learning_rate", "log_z_learning_rate", "alpha", "beta", "epsilon", "novelty_weight"):
            require_number(name, getattr(self, name), zero=name in ("beta", "epsilon"))
        if self.epsilon > 1:
            raise InputError(f"epsilon is a probability, so at most 1; got {self.epsilon!r}.")


class Snapshot(NamedTuple):
    """Everything that an iteration changes in a trainer."""

    tensors: dict[str, Tensor]
    """`N.value` for each trained parameter, and Adam's `N.step`, `N.exp_avg` and `N.exp_avg_sq`."""
    rng: Mapping[str, Any]
    fell_behind: bool
    best_log_reward: float


class Trainer:
    def __init__(self, space: Space, recipe: Recipe, seed: int, device: torch.device) -> None:
        self.space, self.recipe, self.walker = space, recipe, walker_for(space)
        first, second, third, self.rng = np.random.default_rng(seed).spawn(4)
        self.canonical = Network(space, recipe.hidden, recipe.backward, first, device)
        self.explorer, self.novelty = None, None
        self.best_log_reward, self.fell_behind = -math.inf, False
        if recipe.method not in ONE_NETWORK:
            self.explorer = Network(space, recipe.hidden, recipe.backward, second, device)
        networks = [each for each in (self.canonical, self.explorer) if each]
        weights = [weight for each in networks for weight in each.policy.parameters()]
        if recipe.method == "novelty":
            self.novelty = explorers.Novelty(space.inputs, third, device)
            weights += self.novelty.predictor.parameters()
        # No loss reaches another network's parameters, so this is one Adam for each.
        groups: list[dict[str, Any]] = [
            {"params": weights, "lr": recipe.learning_rate},
            {"params": [each.log_z for each in networks], "lr": recipe.log_z_learning_rate},
        ]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self._trained: list[Tensor] = [weight for group in groups for weight in group["params"]]

    def snapshot(self) -> Snapshot:
        tensors = {
            f"{index}.{name}": value.detach().clone()
            for index, weight in enumerate(self._trained)
            for name, value in {"value": weight, **self.optimizer.state.get(weight, {})}.items()
        }
        return Snapshot(tensors, self.rng.bit_generator.state, self.fell_behind, self.best_log_reward)

    def restore(self, snapshot: Snapshot) -> None:
        """Raises KeyError or ValueError if the snapshot is not whole, or is of other networks."""

        def stored(name: str, like: Tensor) -> Tensor:
            value = snapshot.tensors[name]
            if (value.shape, value.dtype) != (like.shape, like.dtype) or not value.isfinite().all():
                raise ValueError(f"the tensor {name} has another shape or type, or is not finite")
            return value.to(like.device, copy=True)

        for index, weight in enumerate(self._trained):
            weight.detach().copy_(stored(f"{index}.value", weight))
            if f"{index}.step" in snapshot.tensors:  # The first lift of log Z clears some of Adam's state.
                step = weight.new_zeros((), dtype=torch.float32)
                likes = {"step": step, "exp_avg": weight, "exp_avg_sq": weight}
                self.optimizer.state[weight] = {
                    name: stored(f"{index}.{name}", likes[name]) for name in likes
                }
        self.rng.bit_generator.state = snapshot.rng
        self.fell_behind, self.best_log_reward = snapshot.fell_behind, snapshot.best_log_reward

    def draw(self, count: int) -> tuple[list[Trajectories], States]:
        """Return each network's trajectories, and the `count` objects whose rewards `update` needs."""
        recipe, forward = self.recipe, self.walker.forward
        if self.explorer is None:
            epsilon = recipe.epsilon if recipe.method == "epsilon" else 0
            drawn = [forward(self.canonical.forward_logits, count, self.rng, epsilon)]
        else:
            drawn = [
                forward(self.canonical.forward_logits, count // 2, self.rng),
                forward(self.explorer.forward_logits, count - count // 2, self.rng, recipe.epsilon),
            ]
        return drawn, np.concatenate([each.objects for each in drawn])

    def _start_log_z(self, drawn: list[Trajectories], log_rewards: Tensor) -> None:
        """Fit each log Z to the first batch. From 0, a log reward near −500 would take 5,000 steps."""
        shares = torch.split(log_rewards, [len(walks.objects) for walks in drawn])
        networks = (self.canonical, 1), (self.explorer, self.recipe.beta)
        with torch.no_grad():
            for (network, power), walks, share in zip(networks, drawn, shares, strict=False):
                assert network
                network.log_z.sub_((network.log_flow(walks) - power * share).mean())

    def _lift_log_z(self, lag: float) -> None:
        """Keep log Z up with a sharp reward, from the first step at which it is far behind.

        `lag` is the mean of −δ on the sampler's own trajectories, so log Z + `lag` estimates a lower bound on
        log ΣR. Far below that bound, log Z makes every good object look under-sampled.
        """
        if not self.fell_behind and lag > _FAR_BEHIND_STEPS * self.recipe.log_z_learning_rate:
            self.fell_behind = True
            # Adam's memory of the squared loss's large gradients would shrink its steps on Huber's loss.
            for weight in self.canonical.parameters():
                self.optimizer.state.pop(weight, None)
        if self.fell_behind:
            self.canonical.log_z.detach().add_(max(lag - _LAG_AFTER_LIFT, 0))

    def update(self, drawn: list[Trajectories], log_rewards: Floats) -> dict[str, float]:
        """Take a step, and return what the trace shows of it. A loss that is not finite changes nothing."""
        rewards = self.canonical.tensor(log_rewards)
        if not self.optimizer.state:
            self._start_log_z(drawn, rewards)
        self.best_log_reward = max(self.best_log_reward, float(log_rewards.max()))
        with torch.enable_grad():
            total, parts = self.losses(drawn, rewards)
        # One read, since each would wait for the GPU.
        loss, *values = torch.stack([total.detach(), *parts.values()]).tolist()
        figures = dict(zip(parts, values, strict=True))
        if not abs(loss) <= torch.finfo(torch.float32).max:
            raise InputError(f"the loss is {loss:.3g}. Scale `log_reward`, or lower the learning rate.")
        self.optimizer.zero_grad()
        torch.autograd.backward(total)
        self.optimizer.step()
        if self.recipe.method in LIFTED:
            self._lift_log_z(figures["lag"])
        figures.pop("lag", None)
        return figures

    def _mean_loss(self, residuals: Tensor) -> Tensor:
        """Return the mean of δ². Once log Z has fallen behind, take 2|δ| − 1 where |δ| > 1.

        With so sharp a reward, an explorer's poor objects can have a δ of 100, whose square drowns the rest.
        """
        if not self.fell_behind:
            return residuals.square().mean()
        return 2 * huber_loss(residuals, torch.zeros_like(residuals))

    def losses(self, drawn: list[Trajectories], log_rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        canonical, explorer, recipe = self.canonical, self.explorer, self.recipe
        if explorer is None:
            loss = (canonical.log_flow(drawn[0]) - log_rewards).square().mean()
            return loss, {"loss": loss.detach()}
        own, explored = drawn
        half = len(own.objects)
        retraced = self.walker.backward(canonical.backward_logits, explored.objects, self.rng)
        residuals = canonical.log_flow(own + retraced) - log_rewards
        known, target = residuals[half:].detach(), recipe.beta * log_rewards[half:]
        flagged, weight = torch.zeros_like(known, dtype=torch.bool), known.new_tensor(0.5)
        distillation = known.new_zeros(())
        if self.novelty:
            errors = self.novelty(explorer.tensor(self.space.features(explored.states)))
            bonus = torch.zeros_like(target).index_add(0, explorer.tensor(explored.owner), errors.double())
            target = explorers.with_novelty(target, recipe.novelty_weight * bonus.detach())
            distillation = errors.square().mean()
        elif recipe.method == "teacher":
            target = target + explorers.teacher_log_bonus(known)
        elif recipe.method != "tempered":
            flagged = explorers.over_allocated(known, recipe.alpha)
        log_zs = canonical.log_z, explorer.log_z
        if recipe.method in ("ace", "tempered"):
            weight = explorers.bounded_weight(*log_zs, self.best_log_reward, recipe.beta)
        elif recipe.method == "ace-paper":
            weight = explorers.canonical_weight(*log_zs)
        loss = weight * self._mean_loss(residuals[:half]) + (1 - weight) * self._mean_loss(residuals[half:])
        explorer_loss = explorers.divergent_balance(explorer.log_flow(explored) - target, flagged).mean()
        figures = {"loss": loss.detach(), "weight": weight, "flagged": flagged.double().mean()}
        figures |= {"explorer_log_z": explorer.log_z.detach(), "lag": -residuals[:half].detach().mean()}
        return loss + explorer_loss + distillation, figures
