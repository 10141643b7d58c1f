"""The grounding network: a frozen point encoder, tuned by the text at each level, and a decoder."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hwbed.methods.tft_dsg.options import SLABS, Design
from hwbed.methods.tft_dsg.relations import RelationAttention
from hwbed.methods.tft_dsg.tuning import TextAwareTuning

ROLES = OTHER, OF_THE_CLASS, ANCHOR = range(3)
"""What a proposal is to a sentence. The first decoder layer is trained to tell."""
_WHITENED = 2000
"""The most sentences that the whitening is fitted to."""


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def _normed(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, tokens.shape[-1:])


class PointEncoder(nn.Module):
    """A PointNet of three levels: points within a slab, slabs within a proposal, and the whole proposal."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.points, self.among = _mlp(6, width, width), nn.Linear(width, width)
        self.slabs, self.whole = _mlp(width, width, width), _mlp(SLABS * width, width, width)

    def first(self, samples: Tensor) -> Tensor:
        """[..., points, 6] → [..., slabs, width]"""
        return _normed(self.points(3 * samples).unflatten(-2, (SLABS, -1)).amax(-2))

    def second(self, slabs: Tensor) -> Tensor:
        mixed: Tensor = slabs + self.slabs(slabs + self.among(slabs.mean(-2, keepdim=True)))
        return mixed

    def third(self, slabs: Tensor) -> Tensor:
        """[..., slabs, width] → [..., 1, width]"""
        return _normed(slabs.mean(-2) + self.whole(slabs.flatten(-2)))[..., None, :]

    def forward(self, samples: Tensor) -> Tensor:
        return self.third(self.second(self.first(samples)))[..., 0, :]


class Whitening(nn.Module):
    """Keeps the leading principal components of the training sentences' tokens, each at unit variance.

    "Left" and "right" lie close together in a text encoder's space. Without this, they are learned slowly.
    """

    centre: Tensor
    matrix: Tensor

    def __init__(self, text_width: int, components: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(text_width))
        self.register_buffer("matrix", torch.eye(text_width, components))

    def fit(self, sentences: Sequence[Tensor]) -> None:
        tokens = torch.cat(list(sentences[:: -(-len(sentences) // _WHITENED)])).double()
        variances, axes = torch.linalg.eigh(torch.cov(tokens.T, correction=0))
        scales = variances.clamp(min=1e-3 * variances[-1] + 1e-12).rsqrt()
        self.centre.copy_(tokens.mean(0))
        self.matrix.copy_((axes * scales).flip(1)[:, : self.matrix.shape[1]])

    def forward(self, tokens: Tensor) -> Tensor:
        return (tokens.to(self.centre.device) - self.centre) @ self.matrix


class Batch(NamedTuple):
    slabs: Tensor
    """[batch, proposals, slabs, width]: the first level's output, which no sentence can change."""
    places: Tensor
    mask: Tensor
    words: Tensor
    """Whitened."""
    word_mask: Tensor


class _Layer(nn.Module):
    def __init__(self, design: Design) -> None:
        super().__init__()
        width, self.heads = design.width, design.heads
        self.ask, self.answer = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.heard, self.think = nn.Linear(width, width), _mlp(width, 2 * width, width)
        sizes = design.model_dump(include={"heads", "relations", "frequencies", "sigma"})
        self.relate = RelationAttention(width, width, **sizes)

    def read(self, tokens: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        query = self.ask(_normed(tokens)).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        key, value = self.answer(words).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        heard = functional.scaled_dot_product_attention(query, key, value, mask[:, None, None])
        tokens = tokens + self.heard(heard.transpose(1, 2).flatten(2))
        read: Tensor = tokens + self.think(_normed(tokens))
        return read


class GroundingNetwork(nn.Module):
    def __init__(self, design: Design, text_width: int) -> None:
        super().__init__()
        self.design, width = design, design.width
        self.encoder = PointEncoder(width).requires_grad_(False)
        components = min(design.text_components, text_width)
        self.whitening = Whitening(text_width, components)
        self.words, self.salience = nn.Linear(components, width), nn.Linear(width, 1)
        self.place = _mlp(3, width, width)  # Every arm knows where things are, with or without DSG.
        self.role, self.score = nn.Linear(width, len(ROLES)), _mlp(width, 2 * width, 1)
        self.layers = [_Layer(design) for _ in range(design.layers)]
        self.decoder = nn.ModuleList(self.layers)
        levels = 0 if design.tuning == "none" else 3
        self.tunings = nn.ModuleList(TextAwareTuning(width, width) for _ in range(levels))

    def _tuned(self, level: int, visual: Tensor, words: Tensor, mask: Tensor) -> Tensor:
        if self.design.tuning == "text-aware":
            visual = self.tunings[level](visual, words, mask)
        elif self.design.tuning == "text-free":  # The same weights, with a proposal's own tokens for words.
            own = visual.flatten(0, 1)
            visual = self.tunings[level](own, own).view_as(visual)
        return visual

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each proposal's logit, and its logits of the roles."""
        words, mask = batch.words, batch.word_mask
        if self.design.blind:
            words, mask = torch.zeros_like(words[:, :1]), mask[:, :1]
        words = _normed(self.words(words))
        weights = self.salience(words)[..., 0].masked_fill(~mask, -torch.inf).softmax(-1)
        sentence = (weights[:, None] @ words)[:, 0]
        visual = self._tuned(0, batch.slabs, words, mask)
        visual = self._tuned(1, self.encoder.second(visual), words, mask)
        visual = self._tuned(2, self.encoder.third(visual), words, mask)
        tokens, roles = visual[:, :, 0] + self.place(batch.places), None
        for layer in self.layers:
            tokens = layer.read(tokens, words, mask)
            normed = _normed(tokens)
            roles = self.role(normed) if roles is None else roles
            tokens = tokens + layer.relate(normed, batch.places, sentence, batch.mask)
        assert roles is not None
        return self.score(_normed(tokens))[..., 0].masked_fill(~batch.mask, -torch.inf), roles
