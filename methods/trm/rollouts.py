"""A rollout model, and the responses sampled from it."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.emu import get_format, quantize_model
from hwbed.emu.models.torch_model import plan_model
from hwbed.methods.shared.language.decoding import Decoder, last_logits, left_padded


def rounded_weights(model: Any, format: str) -> list[Tensor]:
    """Return the weights that `format` rounds. The 8-bit formats take the same layers as NVFP4."""
    if format == "none":
        return []
    layout = get_format("nvfp4" if format in ("int8", "fp8") else format)
    plan = plan_model(model, layout, (), activations=False)
    return [each.weight for each in plan if not each.kept_because]


def round_weights(model: Any, format: str) -> None:
    """Round the linear layers in place. int8 and fp8 (E4M3) have a scale for each output."""
    if format not in ("none", "int8", "fp8"):
        quantize_model(model, format)
        return
    largest = 448 if format == "fp8" else 127
    for weight in rounded_weights(model, format):
        scale = weight.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / largest
        steps = weight / scale
        weight.copy_((steps.to(torch.float8_e4m3fn).float() if format == "fp8" else steps.round()) * scale)


def rollout_copy(model: Any, dtype: str) -> Any:
    """Return a frozen copy. Buffers, such as rotary frequencies, keep their precision."""
    twin = copy.deepcopy(model).requires_grad_(False)
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return twin


@dataclass(frozen=True)
class Sampler:
    """Samples from the whole distribution: top-p or top-k would be a mismatch of their own."""

    new_tokens: int
    stop_tokens: Collection[int]
    generator: torch.Generator
    temperature: float = 1.0

    def stream(self, model: Any, prompts: Sequence[Sequence[int]]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each position's tokens, whether each is part of its response, and the logits behind them."""
        decoder = Decoder(model, prompts)
        stops = torch.tensor(list(self.stop_tokens), dtype=torch.long, device=model.device)
        live = torch.ones(len(prompts), dtype=torch.bool, device=model.device)
        for position in range(self.new_tokens):
            chances = (decoder.logits / self.temperature).softmax(-1)
            faulty = chances[:, 0].isnan().any()
            tokens = torch.multinomial(chances.nan_to_num_(1.0), 1, generator=self.generator)
            later = live & (tokens != stops).all(1)
            is_faulty, goes_on = torch.stack([faulty, later.any()]).tolist()  # one wait for the GPU
            if is_faulty:
                raise InputError(f"the model being sampled gives NaN or infinite logits at token {position}.")
            yield tokens[:, 0], live, decoder.logits
            live = later
            if position + 1 == self.new_tokens or not goes_on:
                return
            decoder.advance(tokens)

    def sample(self, model: Any, prompts: Sequence[Sequence[int]], at_once: int) -> "Responses":
        shape, device = (len(prompts), self.new_tokens), model.device
        tokens = torch.zeros(shape, dtype=torch.long, device=device)
        mask, log_probs = torch.zeros_like(tokens, dtype=torch.bool), torch.zeros(shape, device=device)
        for start in range(0, len(prompts), at_once):
            rows = slice(start, start + at_once)
            for position, (chosen, live, logits) in enumerate(self.stream(model, prompts[rows])):
                scores = (logits / self.temperature).log_softmax(-1).gather(1, chosen[:, None])[:, 0]
                tokens[rows, position], mask[rows, position] = chosen, live
                log_probs[rows, position] = scores * live
        return Responses(prompts, tokens, mask, log_probs)


@dataclass(frozen=True)
class Responses:
    """Tensors are [responses, tokens], padded on the right."""

    prompts: Sequence[Sequence[int]]
    tokens: Tensor
    mask: Tensor
    log_probs: Tensor
    """Under the model that sampled them."""

    def __len__(self) -> int:
        return len(self.prompts)

    def __getitem__(self, rows: slice) -> "Responses":
        at = rows, slice(int(self.mask[rows].sum(1).max()))
        return Responses(self.prompts[rows], self.tokens[at], self.mask[at], self.log_probs[at])

    def lists(self) -> list[list[int]]:
        rows = zip(self.tokens.tolist(), self.mask.sum(1).tolist(), strict=True)
        return [row[:length] for row, length in rows]

    def logits(self, model: Any) -> Tensor:
        """Return the logits that predict each token, from one pass: [responses, tokens, vocabulary]."""
        prompts, seen = left_padded(self.prompts, self.tokens.device)
        fed = self.tokens[:, :-1]
        tokens, mask = torch.cat([prompts, fed], 1), torch.cat([seen, torch.ones_like(fed)], 1)
        logits: Tensor = last_logits(model, tokens, mask, self.tokens.shape[1])
        return logits
