"""The second network's losses: ACE's divergent trajectory balance, and the baselines'.

Each takes `tempered`, the explorer's residual δ′ against R^β on its own trajectories. The canonical
network's residual δ, where it is used, is on one backward trajectory from each of the same objects. Its
exponential is an unbiased estimate of R̂(x)/R(x), where R̂ = Z·P is the reward that the network implies.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from hwbed.methods.ace.network import Perceptron

WEIGHT_RANGE = (0.2, 0.8)
_TEACHER_EMPHASIS = 19
_TEACHER_FLOOR = 1e-3
_NOVELTY_WIDTHS = (64, 32)


def over_allocated(canonical: Tensor, alpha: float) -> Tensor:
    """Flag the objects where R̂ ≥ αR."""
    return canonical >= math.log(alpha)


def divergent_balance(tempered: Tensor, flagged: Tensor) -> Tensor:
    """Return δ′², or softplus(δ′)² where flagged: the explorer's flow goes to R^β, or there to 0."""
    return torch.where(flagged, softplus(tempered), tempered).square()


def canonical_weight(log_z: Tensor, explorer_log_z: Tensor) -> Tensor:
    """Return w = Z/(Z + Z′), the weight of the canonical network's own trajectories, with no gradient."""
    return torch.sigmoid(log_z - explorer_log_z).detach()


def bounded_weight(log_z: Tensor, explorer_log_z: Tensor, best_log_reward: float, beta: float) -> Tensor:
    """Return w as if the best reward so far were 1, and within `WEIGHT_RANGE`. It is ours.

    Z has the units of R, and Z′ those of R^β, so the plain ratio moves with the scale of R. In any units, Z′
    goes to 0 as the sampler comes to fit what it knows, which would shut out the explorer's next find.
    """
    weight = canonical_weight(log_z - best_log_reward, explorer_log_z - beta * best_log_reward)
    return weight.clamp(*WEIGHT_RANGE)


def teacher_log_bonus(canonical: Tensor) -> Tensor:
    """Return log(0.001 + (1 + 19·[δ < 0])·δ²), which is largest where the student samples too little.

    After Kim et al., "Adaptive teachers for amortized samplers", ICLR 2025, without its replay buffer.
    """
    return torch.log(_TEACHER_FLOOR + (1 + _TEACHER_EMPHASIS * (canonical < 0)) * canonical.square())


def with_novelty(log_rewards: Tensor, bonus: Tensor) -> Tensor:
    """Add a bonus to rewards, in units of their mean over the batch, so that their scale does not matter."""
    return torch.logaddexp(log_rewards, bonus.log() + log_rewards.logsumexp(0) - math.log(len(log_rewards)))


class Novelty(nn.Module):
    """Random network distillation: a state is as novel as a fixed random network is badly predicted there.

    After Madan et al., "Towards improving exploration through sibling augmented GFlowNets", ICLR 2025.
    """

    def __init__(self, inputs: int, rng: np.random.Generator, device: torch.device) -> None:
        super().__init__()
        self.target = Perceptron([inputs, *_NOVELTY_WIDTHS], rng, device).requires_grad_(False)
        self.predictor = Perceptron([inputs, *_NOVELTY_WIDTHS], rng, device)

    def forward(self, features: Tensor) -> Tensor:
        errors: Tensor = torch.linalg.vector_norm(self.predictor(features) - self.target(features), dim=1)
        return errors
