"""Action values at a batch of states, whose soft value and policy π ∝ exp(Q/λ) have closed forms."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


def _draw(logits: Tensor) -> Tensor:
    """Draw from each row's softmax, by the Gumbel-max trick."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(1)


@dataclass(frozen=True)
class Table:
    """Q for each of a few actions."""

    values: Tensor  # [batch, actions]

    def at(self, actions: Tensor, temperature: float) -> Tensor:
        return self.values.gather(1, actions.long().reshape(-1, 1))[:, 0]

    def best(self) -> Tensor:
        return self.values.argmax(1)

    def soft_value(self, temperature: float) -> Tensor:
        return temperature * (self.values / temperature).logsumexp(1)

    def sample(self, temperature: float) -> Tensor:
        return _draw(self.values / temperature)


@dataclass(frozen=True)
class Bumps:
    """Q on [−1, 1]ⁿ is the soft maximum, at λ, of the quadratics peak − Σ curvatureᵢ (aᵢ − modeᵢ)².

    Its policy is a mixture of truncated Gaussians. One bump is a diagonal form of the normalised advantage
    function of Gu, Lillicrap, Sutskever and Levine (2016).
    """

    peak: Tensor  # [batch, bumps]
    mode: Tensor  # [batch, bumps, n], inside the box
    curvature: Tensor  # [batch, bumps, n], positive

    def at(self, actions: Tensor, temperature: float) -> Tensor:
        each = self.peak - (self.curvature * (actions[:, None] - self.mode).square()).sum(2)
        return temperature * (each / temperature).logsumexp(1)

    def best(self) -> Tensor:
        """Return the mode of the highest bump."""
        return self.mode.take_along_dim(self.peak.argmax(1)[:, None, None], 1)[:, 0]

    def _gaussians(self, temperature: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return log ∫ exp(bump/λ); w, where that is ∝ exp(−(a − mode)²/w²); and erf at the two bounds."""
        width = (temperature / self.curvature).sqrt()
        low, high = ((-1 - self.mode) / width).erf(), ((1 - self.mode) / width).erf()
        masses = math.sqrt(math.pi) / 2 * width * (high - low)
        return self.peak / temperature + masses.log().sum(2), width, low, high

    def soft_value(self, temperature: float) -> Tensor:
        return temperature * self._gaussians(temperature)[0].logsumexp(1)

    def sample(self, temperature: float) -> Tensor:
        uniforms = torch.rand_like(self.mode)
        return self.drawn(temperature, uniforms, torch.empty_like(self.peak).exponential_())

    def drawn(self, temperature: float, uniforms: Tensor, exponentials: Tensor) -> Tensor:
        """Return the sample that this noise gives. It has the shapes of `mode` and of `peak`."""
        log_masses, width, low, high = self._gaussians(temperature)
        each = self.mode + width * low.lerp(high, uniforms).clamp(-1 + 1e-7, 1 - 1e-7).erfinv()
        chosen = (log_masses - exponentials.log()).argmax(1)
        return each.take_along_dim(chosen[:, None, None], 1)[:, 0].clamp(-1, 1)
