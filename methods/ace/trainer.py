"""One iteration of ACE, or of a baseline.

The canonical network draws half of the batch. The explorer draws the rest, with ε-greedy actions, and the
canonical P_B retraces each of its objects. The canonical loss is w·mean δ² on its own trajectories, plus
(1 − w)·mean δ² on the retraced ones. Losses use the policies' probabilities, never the ε-mixed ones.

Three things are ours, and ace-paper has none: the bounds on w, Huber's loss in place of δ², and the lift of
log Z. The methods with one network keep δ².
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.ace import explorers
from hwbed.methods.ace.environment import Space, States
from hwbed.methods.ace.names import BACKWARD_POLICIES, METHODS, ONE_NETWORK
from hwbed.methods.ace.network import Network
from hwbed.methods.ace.walks import Trajectories, walker_for

_MOST_LAG = 1.0
"""How far log Z may be below its batch's lower bound, in nats. The slack is for the batch's noise."""


@dataclass(frozen=True)
class Recipe:
    """`train` says what each means."""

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


class Trainer:
    def __init__(self, space: Space, recipe: Recipe, seed: int, device: torch.device) -> None:
        self.space, self.recipe, self.walker = space, recipe, walker_for(space)
        first, second, third, self.rng = np.random.default_rng(seed).spawn(4)
        self.canonical = Network(space, recipe.hidden, recipe.backward, first, device)
        self.explorer, self.novelty = None, None
        self.best_log_reward = -math.inf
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

    def draw(self, count: int) -> tuple[list[Trajectories], States]:
        """Return each network's trajectories, and the `count` objects whose rewards `update` needs."""
        recipe, forward = self.recipe, self.walker.forward
        if self.explorer is None:
            epsilon = recipe.epsilon * (recipe.method == "epsilon")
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

    def _lift_log_z(self, own_residual: Tensor) -> None:
        """On the sampler's own trajectories, log Z less the mean δ estimates a lower bound on log ΣR.

        With a sharp reward that bound rises by tens of nats, far faster than Adam moves log Z. Left behind,
        log Z makes every good object look under-sampled, whatever its probability.
        """
        with torch.no_grad():
            self.canonical.log_z.add_((-own_residual - _MOST_LAG).clamp(min=0))

    def update(self, drawn: list[Trajectories], log_rewards: Floats) -> dict[str, Tensor]:
        """Take a step, and return what the trace shows of it. A loss that is not finite changes nothing."""
        rewards = self.canonical.tensor(log_rewards)
        if not self.optimizer.state:
            self._start_log_z(drawn, rewards)
        with torch.enable_grad():
            total, figures = self.losses(drawn, rewards)
        if not total.detach().float().isfinite():
            raise InputError(
                f"the loss is {total.item():.3g}. Scale `log_reward`, or lower the learning rate."
            )
        self.optimizer.zero_grad()
        torch.autograd.backward(total)
        self.optimizer.step()
        own_residual = figures.pop("own_residual")
        if self.recipe.method != "ace-paper":
            self._lift_log_z(own_residual)
        return figures

    def _mean_loss(self, residuals: Tensor) -> Tensor:
        """Return the mean of δ², or of 2|δ| − 1 where |δ| > 1.

        An explorer's poor objects can have a δ of 100. Squared, they drown out the objects that matter.
        """
        if self.recipe.method == "ace-paper":
            return residuals.square().mean()
        return 2 * huber_loss(residuals, torch.zeros_like(residuals))

    def losses(self, drawn: list[Trajectories], log_rewards: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        canonical, explorer, recipe = self.canonical, self.explorer, self.recipe
        if explorer is None:
            residuals = canonical.log_flow(drawn[0]) - log_rewards
            loss = residuals.square().mean()
            return loss, {"loss": loss.detach(), "own_residual": residuals.detach().mean()}
        self.best_log_reward = max(self.best_log_reward, log_rewards.max().item())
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
        if recipe.method in ("ace", "tempered"):
            weight = explorers.bounded_weight(
                canonical.log_z, explorer.log_z, self.best_log_reward, recipe.beta
            )
        elif recipe.method == "ace-paper":
            weight = explorers.canonical_weight(canonical.log_z, explorer.log_z)
        loss = weight * self._mean_loss(residuals[:half]) + (1 - weight) * self._mean_loss(residuals[half:])
        explorer_loss = explorers.divergent_balance(explorer.log_flow(explored) - target, flagged).mean()
        figures = {"loss": loss.detach(), "weight": weight, "flagged": flagged.double().mean()}
        figures |= {
            "explorer_log_z": explorer.log_z.detach(),
            "own_residual": residuals[:half].detach().mean(),
        }
        return loss + explorer_loss + distillation, figures
