"""The model run on every shard's passage at once. Nothing here is private yet.

With z the logits of one shard, its vote is clip(z − max z + c, −c, c), and the utility is the mean vote.
Its entropy drop is the next token's entropy without a passage, less the entropy with it.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.pearl.mechanism import CLIP, Step
from hwbed.methods.pearl.prompts import Prompt
from hwbed.methods.pearl.retrieval import Tokens
from hwbed.methods.shared.language.decoding import Decoder
from hwbed.methods.shared.language.model import end_tokens, most_tokens


def require_ready(model: Any, tokens: int) -> None:
    """Refuse a model that is training, or that cannot read this many tokens."""
    if model.training:
        raise InputError("the model is in training mode. Call model.eval() first.")
    if tokens > (most := most_tokens(model.config)):
        raise InputError(
            f"prompt, passage and answer need {tokens:,} tokens, and the model reads at most {most:,}."
        )


def below_best(logits: torch.Tensor) -> torch.Tensor:
    """Return z − max z. It is finite whatever z is: an error would give away the passage that caused it."""
    finite = logits.nan_to_num(nan=-1e30, posinf=1e30, neginf=-1e30)
    return finite - finite.amax(-1, keepdim=True)


def entropy(logits: torch.Tensor) -> torch.Tensor:
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def tally(logits: torch.Tensor, counts: torch.Tensor) -> Step:
    """Reduce logits [rows, vocabulary]. Row 0 has no passage, and `counts` [rows] shards read each row."""
    logits = below_best(logits)
    votes = (logits + CLIP).clamp(min=-CLIP).double()
    entropies = entropy(logits).double()
    weights = counts.to(votes.device, torch.float64) / int(counts.sum())
    both = torch.cat([entropies[0] - entropies, weights @ votes]).cpu()  # one wait for the GPU
    return Step(both[len(counts) :].numpy(), both[: len(counts)].repeat_interleave(counts).numpy())


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


class Unaided:
    """The model with the question and no passage. It is never given a document, so it is public."""

    def __init__(self, model: Any, tokenizer: Any, prompt: Prompt) -> None:
        self.question, self._device, self._tokenizer = prompt.question, model.device, tokenizer
        self._model, self._prompt = model, prompt
        self._known: dict[Tokens, Floats] = {(): np.zeros(0)}

    @cached_property
    def _asked(self) -> Decoder:
        return Decoder(self._model, [self._prompt.head + self._prompt.tail])

    def surprisals(self, tokens: Tokens) -> Floats:
        """Return −ln p of each token of an answer, given those before it."""
        if tokens not in self._known:
            said = torch.tensor([tokens], device=self._device)
            logits = torch.cat([self._asked.logits, self._asked.fork().advance(said)[0, :-1]])
            logs = below_best(logits[:, : len(self._tokenizer)]).log_softmax(-1)
            self._known[tokens] = -logs.gather(1, said.T)[:, 0].cpu().double().numpy()
        return self._known[tokens]

    def text(self, tokens: Tokens) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=True))


class Groups:
    """A row for each shard, and one with no passage. Each answer prefix is computed once.

    The batch's shape is public: every passage is padded to `width`. Were it not, one document could change
    the kernels, and with them the rounding of every other row. With `width` None, equal passages share a row
    and padding is the least. That is quicker, and only for experiments.
    """

    def __init__(
        self, model: Any, tokenizer: Any, prompt: Prompt, passages: Sequence[Tokens], width: int | None
    ) -> None:
        self.shards, self._model, self._tokenizer, self._prompt = len(passages), model, tokenizer, prompt
        if width is None:
            counted: Counter[Tokens] = Counter({(): 0})
            counted.update(passages)
            self._rows, counts = list(counted), list(counted.values())
        else:
            self._rows, counts = [(), *passages], [0] + [1] * len(passages)
        self._counts, self._width = torch.tensor(counts), (width or 0) + len(prompt.tail)
        self.ends = frozenset(end_tokens(tokenizer, model.generation_config))
        self.public = Unaided(model, tokenizer, prompt)
        self._steps: dict[Tokens, Step] = {}
        self._start()

    def _start(self) -> None:
        rows = [(*row, *self._prompt.tail) for row in self._rows]
        self._decoder = Decoder(self._model, rows, shared=self._prompt.head, width=self._width)
        self._path: Tokens = ()
        self._tally()

    def _tally(self) -> None:
        # Some models have more logits than their tokenizer has tokens.
        self._steps[self._path] = tally(self._decoder.logits[:, : len(self._tokenizer)], self._counts)

    def after(self, prefix: Tokens) -> Step:
        if prefix not in self._steps:
            kept = min(common_length(self._path, prefix), len(prefix) - 1)
            if kept < len(self._path) and not self._decoder.can_rewind:
                self._start()
                kept = 0
            tokens = torch.tensor([prefix[kept:]] * len(self._rows), device=self._model.device)
            self._decoder.rewrite(len(self._path) - kept, tokens)
            self._path = prefix
            self._tally()
        return self._steps[prefix]

    def text(self, tokens: Tokens) -> str:
        return self.public.text(tokens)
