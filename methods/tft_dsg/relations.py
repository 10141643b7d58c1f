"""Decomposed spectral geometry (DSG), as we reconstruct it, and the handcrafted relations of MCLN."""

import math

import torch
from torch import Tensor, nn

from hwbed.core.arguments import require_count, require_number
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.tft_dsg.options import RELATIONS
from hwbed.methods.tft_dsg.padding import require_shape, without_padding

_TINY = 1e-6


def offsets(positions: Tensor) -> Tensor:
    """Return Δ[..., i, j] = p[..., i] − p[..., j]."""
    return positions[..., :, None, :] - positions[..., None, :, :]


def handcrafted(delta: Tensor) -> Tensor:
    """Return (d, Δz/d, h/d, Δy/h, Δx/h), where d is the distance and h its horizontal part."""
    x, y, z = delta.to(torch.promote_types(delta.dtype, torch.float32)).unbind(-1)  # _TINY² is 0 in float16.
    flat = (x * x + y * y + _TINY**2).sqrt()
    whole = (flat * flat + z * z).sqrt()
    return torch.stack([whole, z / whole, flat / whole, y / flat, x / flat], -1).to(delta.dtype)


class SpectralGeometry(nn.Module):
    """S = cos(2πBΔ) and A = sin(2πBΔ), with B learned from a start of N(0, σ²).

    `sigma` is in cycles per unit of length. The default suits a room in metres.
    """

    def __init__(self, *, frequencies: int = 32, sigma: float = 0.15) -> None:
        super().__init__()
        require_count("frequencies", frequencies)
        require_number("sigma", sigma)
        self.basis = nn.Parameter(sigma * torch.randn(frequencies, 3))

    def _waves(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast("cuda" if vectors.is_cuda else "cpu", enabled=False):  # 16 bits blur angles.
            angles = vectors.to(self.basis.dtype) @ (2 * math.pi * self.basis.T)
        return angles.cos(), angles.sin()

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Take [..., n, 3]. Return the symmetric and antisymmetric parts, each [..., n, n, frequencies]."""
        if positions.ndim < 2 or positions.shape[-1] != 3:
            raise InputError(f"positions must have the shape [..., n, 3]; got {list(positions.shape)}.")
        return self._waves(offsets(positions))

    def bias(self, positions: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return u·S + v·A as [batch, heads, n, n], given [batch, n, 3] and [batch, heads, frequencies].

        The angle-difference identities make it one product, so that no [n, n, frequencies] is held.
        """
        cos, sin = (wave[:, None] for wave in self._waves(positions))
        u, v = u[:, :, None], v[:, :, None]
        return torch.cat([u * cos + v * sin, u * sin - v * cos], -1) @ torch.cat([cos, sin], -1).mT


class RelationAttention(nn.Module):
    """Self-attention among things in space, steered by a sentence t. It adds no residual or norm.

    To each head's logits, `relations` adds:

    - "spectral": u(t)·S + v(t)·A, where u and v are linear;
    - "handcrafted": ln max(sigmoid(w·g + b), 1e-6), with w and b from the token and t, as in MCLN;
    - "none": nothing.
    """

    def __init__(
        self,
        width: int,
        text_width: int,
        *,
        heads: int = 4,
        relations: str = "spectral",
        frequencies: int = 32,
        sigma: float = 0.15,
    ) -> None:
        super().__init__()
        for name, count in (("width", width), ("text_width", text_width), ("heads", heads)):
            require_count(name, count)
        require_choice("relations", relations, RELATIONS)
        if width % heads:
            raise InputError(f"width must be a multiple of heads; got {width} and {heads}.")
        self.heads, self.relations, self.text_width = heads, relations, text_width
        self.project, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        if relations == "spectral":
            self.geometry = SpectralGeometry(frequencies=frequencies, sigma=sigma)
            self.steer = nn.Linear(text_width, heads * 2 * frequencies)
            for each in self.steer.parameters():  # So that the sum over frequencies does not start as noise.
                each.data /= math.sqrt(2 * frequencies)
        elif relations == "handcrafted":
            self.sentence, self.steer = nn.Linear(text_width, width), nn.Linear(width, heads * 6)

    def _bias(self, tokens: Tensor, positions: Tensor, sentence: Tensor) -> Tensor:
        if self.relations == "spectral":
            u, v = self.steer(sentence).unflatten(-1, (2, self.heads, -1)).unbind(1)
            return self.geometry.bias(positions, u, v)
        steering = self.steer(tokens + self.sentence(sentence)[:, None]).unflatten(-1, (self.heads, 6))
        features = handcrafted(offsets(positions)).to(steering.dtype)
        gates = steering[..., :5] @ features.mT + steering[..., 5:]  # [batch, i, heads, j]
        bias: Tensor = gates.sigmoid().clamp(min=_TINY).log().transpose(1, 2)
        return bias

    def forward(
        self, tokens: Tensor, positions: Tensor, sentence: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        """Take [batch, n, width], [batch, n, 3] and [batch, text_width]. `mask` is true at real tokens."""
        require_shape("tokens", tokens, "batch", "n", self.out.in_features)
        require_shape("positions", positions, *tokens.shape[:2], 3)
        require_shape("sentence", sentence, len(tokens), self.text_width)
        tokens, mask = without_padding("mask", tokens, mask)
        query, key, value = self.project(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        logits = query @ key.mT / query.shape[-1] ** 0.5
        if self.relations != "none":
            logits = logits + self._bias(tokens, _centred(positions, mask), sentence)
        if mask is not None:
            logits = logits.masked_fill(~mask[:, None, None], -torch.inf)
        mixed: Tensor = self.out((logits.softmax(-1) @ value).transpose(1, 2).flatten(2))
        return mixed


def _centred(positions: Tensor, mask: Tensor | None) -> Tensor:
    """Only offsets matter, and angles far from the origin would lose their digits."""
    if mask is None:
        return positions - positions.mean(1, keepdim=True)
    real = mask[..., None]
    middle = positions.where(real, 0).sum(1, keepdim=True) / real.sum(1, keepdim=True)
    return (positions - middle).where(real, 0)
