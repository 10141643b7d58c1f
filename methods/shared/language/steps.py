"""A language model's steps for the hardware view: reading prompts, and decoding a token."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from hwbed.methods.shared.hardware_view.jobs import Call
from hwbed.methods.shared.language.decoding import Decoder, last_logits
from hwbed.sim.torch_step.record import record_operations


def ragged(rows: int, tokens: int) -> list[list[int]]:
    """Return stand-in prompts. In a batch one is shorter, since padding decides how attention runs."""
    return [[0] * (tokens - (row == 1 and tokens > 1)) for row in range(rows)]


class Generation:
    """Replies of `new_tokens` to prompts of `prompt_tokens`."""

    def __init__(self, model: Any, prompt_tokens: int, new_tokens: int) -> None:
        self.model, self.prompt_tokens, self.new_tokens = model, prompt_tokens, new_tokens

    def reading(self, rows: int) -> Call:
        prompts = ragged(rows, self.prompt_tokens)
        return Call(lambda: Decoder(self.model, prompts))

    @cached_property
    def _first(self) -> Any:
        """The cache of one token. Only while it is recorded can a model run with no weights."""
        decoders: list[Decoder] = []
        record_operations(lambda: decoders.append(Decoder(self.model, [[0]])))
        return decoders[0]._cache

    def _cache(self, rows: int, tokens: int) -> Any:
        cache = copy.deepcopy(self._first)
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long, device=self.model.device))
        for layer in cache.layers:
            if getattr(layer, "keys", None) is not None:  # A recurrent layer's state does not grow.
                states = (layer.keys, layer.values)
                layer.update(*(each.expand(-1, -1, tokens - 1, -1) for each in states))
        return cache

    def decoding(self, rows: int, then: Callable[[torch.Tensor], object] = lambda logits: logits) -> Call:
        """Decode the token halfway through the replies, with the memory that their last token takes.

        `then` takes the logits, [rows, vocabulary].
        """
        device, seen = self.model.device, self.prompt_tokens + (self.new_tokens - 1) // 2
        cache, mask = self._cache(rows, seen), torch.ones(rows, seen + 1, dtype=torch.long)
        mask[1:2, 0] = seen == 1
        last = self._cache(rows, self.prompt_tokens + self.new_tokens - 1)
        later = torch.empty(_bytes(last) - _bytes(cache), dtype=torch.uint8, device=device)

        def step() -> object:
            own = cache
            if device.type != "meta":  # It will be timed, so each call must start from the same cache.
                own = copy.copy(cache)
                own.layers = [copy.copy(layer) for layer in cache.layers]
            tokens = torch.zeros(rows, 1, dtype=torch.long, device=device)
            with torch.no_grad():
                return then(last_logits(self.model, tokens, mask.to(device), 1, own)[:, -1])

        return Call(step, [later])


def _bytes(cache: Any) -> int:
    grown = (layer for layer in cache.layers if getattr(layer, "keys", None) is not None)
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in grown)
