"""A batch of prompts continued token by token, for methods that choose the tokens themselves."""

import copy
import inspect
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from typing import Any, Self

import torch


def left_padded(
    rows: Sequence[Sequence[int]], device: Any, width: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return tokens and their attention mask, both [rows, the longest row or `width`]."""
    longest = max(width, *map(len, rows))
    tokens = [[0] * (longest - len(row)) + list(row) for row in rows]
    mask = [[0] * (longest - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def last_logits(model: Any, tokens: torch.Tensor, mask: torch.Tensor, count: int, cache: Any = None) -> Any:
    """Run left-padded tokens, and return float32 logits after the last `count`: [rows, count, vocabulary].

    With a cache, `mask` also covers what the cache holds.
    """
    positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
    return _logits(model, tokens, mask, positions, count, cache)


def _logits(
    model: Any, tokens: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, count: int, cache: Any
) -> Any:
    base = model.get_base_model() if hasattr(model, "get_base_model") else model  # under peft's wrapper
    wanted: dict[str, Any] = {"position_ids": positions, "logits_to_keep": count}
    known = inspect.signature(base.forward).parameters
    taken = {name: value for name, value in wanted.items() if name in known}
    taken["cache" if "cache" in known else "past_key_values"] = cache  # transformers renamed it.
    output = model(input_ids=tokens, attention_mask=mask, use_cache=cache is not None, **taken)
    return output.logits[:, -count:].float()


class Decoder:
    """Prompts and their KV cache. `logits` [rows, vocabulary] are those of each row's next token.

    `shared` tokens come before every prompt, and are run once. Prompts are padded to at least `width`.
    """

    def __init__(
        self, model: Any, prompts: Sequence[Sequence[int]], *, shared: Sequence[int] = (), width: int = 0
    ) -> None:
        from transformers import DynamicCache

        self._model, self._cache = model, DynamicCache(config=model.config)
        if not self.can_rewind and min(map(len, prompts)) < max(width, *map(len, prompts)):
            # A window or a recurrence would count the padding between the shared tokens and a prompt.
            prompts, width, shared = [(*shared, *each) for each in prompts], width + len(shared), ()
        tokens, self._mask = left_padded(prompts, model.device, width)
        with torch.no_grad():
            if shared:
                head, seen = left_padded([shared], model.device)
                last_logits(model, head, seen, 1, self._cache)
                self._cache.reorder_cache(head.new_zeros(len(prompts)))  # A copy for each row.
                self._mask = torch.cat([seen.expand(len(prompts), -1), self._mask], dim=1)
            self.logits: torch.Tensor = last_logits(model, tokens, self._mask, 1, self._cache)[:, -1]

    def advance(self, tokens: torch.Tensor) -> torch.Tensor:
        """Append tokens [rows, count], and return the logits after each: [rows, count, vocabulary]."""
        return self._append(tokens, tokens.shape[1])

    def _append(self, tokens: torch.Tensor, kept: int) -> torch.Tensor:
        self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        with torch.no_grad():
            logits: torch.Tensor = last_logits(self._model, tokens, self._mask, kept, self._cache)
        self.logits = logits[:, -1]
        return logits

    def greedy(self, most: int, ends: Collection[int], vocabulary: int | None = None) -> list[list[int]]:
        """Return each row's likeliest tokens: at most `most`, and only those before any of `ends`."""
        tokens = self.logits[:, :vocabulary].argmax(-1, keepdim=True)
        while tokens.shape[1] < most and any(set(ends).isdisjoint(row) for row in tokens.tolist()):
            tokens = torch.cat([tokens, self.advance(tokens[:, -1:])[..., :vocabulary].argmax(-1)], dim=1)
        return [list(takewhile(lambda token: token not in ends, row)) for row in tokens.tolist()]

    @property
    def can_rewind(self) -> bool:
        """Sliding windows and recurrent layers forget what going back would need."""
        from transformers import DynamicLayer

        return all(type(layer) is DynamicLayer for layer in self._cache.layers)

    def rewrite(self, dropped: int, tokens: torch.Tensor) -> None:
        """Take back the last `dropped` tokens, which needs `can_rewind`, and append tokens [rows, count]."""
        if dropped:
            self._cache.crop(-dropped)
            self._mask = self._mask[:, :-dropped]
        self._append(tokens, 1)

    def fork(self) -> Self:
        """Return a decoder that goes on from here by itself."""
        twin = copy.copy(self)
        twin._cache = copy.deepcopy(self._cache)
        return twin

    @property
    def can_branch(self) -> bool:
        """A `Tree` needs a model that takes its masks and positions as they are given. ALiBi does not."""
        return self.can_rewind and getattr(self._model, "_supports_attention_backend", False)


class Tree:
    """Many continuations of a decoder's rows, in one cache. It needs a decoder that `can_branch`.

    Each token is run once, and sees only the prompt and its own ancestors. So a pass can extend every
    continuation, and on a few rows it costs little more than extending one.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._root = decoder.fork()
        self._lineages: dict[tuple[int, ...], list[int]] = {(): []}
        """Where each continuation's tokens are in the cache, counted from the prompt's end."""

    def grow(self, paths: Iterable[tuple[int, ...]]) -> dict[tuple[int, ...], torch.Tensor]:
        """Return the logits [rows, vocabulary] after each of these paths and their prefixes that is new."""
        prefixes = dict.fromkeys(path[:end] for path in paths for end in range(1, len(path) + 1))
        if not (new := [path for path in prefixes if path not in self._lineages]):
            return {}
        model, prompt = self._root._model, self._root._mask
        sees = torch.zeros(len(new), len(self._lineages) - 1 + len(new), dtype=torch.bool)
        for row, path in enumerate(new):
            self._lineages[path] = [*self._lineages[path[:-1]], len(self._lineages) - 1]
            sees[row, self._lineages[path]] = True
        shape = len(prompt), len(new), -1
        seen = torch.cat([prompt.bool()[:, None].expand(shape), sees.to(model.device).expand(shape)], dim=2)
        mask = torch.zeros_like(seen, dtype=model.dtype).masked_fill(~seen, torch.finfo(model.dtype).min)
        tokens, depths = torch.tensor([(path[-1], len(path) - 1) for path in new], device=model.device).T
        positions, tokens = prompt.sum(1, keepdim=True) + depths, tokens.expand(len(prompt), -1)
        with torch.no_grad():  # The mask is [rows, heads, new tokens, all tokens].
            logits = _logits(model, tokens, mask[:, None], positions, len(new), self._root._cache)
        return dict(zip(new, logits.unbind(1), strict=True))
