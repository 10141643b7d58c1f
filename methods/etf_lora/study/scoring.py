"""A model's loss, gradients and accuracy on examples, a few at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwbed.methods.etf_lora.study.examples import Example
from hwbed.methods.etf_lora.study.shortcuts import FrozenOutputs
from hwbed.methods.shared.language.answers import final_number
from hwbed.methods.shared.language.decoding import Decoder, last_logits, left_padded
from hwbed.methods.shared.language.model import end_tokens

_UNSCORED = -100


class Scorer:
    """Takes the mean loss of answers' tokens, `at_once` examples at a time.

    `vocabulary` is what a trimmed head predicts. `frozen` spares the layers below the adapters.
    """

    def __init__(
        self, at_once: int, vocabulary: Sequence[int] = (), frozen: FrozenOutputs | None = None
    ) -> None:
        self._at_once, self._frozen = at_once, frozen or FrozenOutputs(None)
        self._places = {token: place for place, token in enumerate(vocabulary)}

    def _labels(self, example: Example) -> Sequence[int]:
        return [self._places[token] for token in example.answer] if self._places else example.answer

    def _terms(self, model: Any, examples: Sequence[Example]) -> Iterator[Tensor]:
        total = sum(len(example.answer) for example in examples)
        for start in range(0, len(examples), self._at_once):
            part = examples[start : start + self._at_once]
            rows = tuple(each.prompt + each.answer[:-1] for each in part)
            tokens, mask = left_padded(rows, model.device)
            answers, scored = left_padded([self._labels(each) for each in part], model.device)
            with self._frozen.reused(model, rows):
                logits = last_logits(model, tokens, mask, answers.shape[1]).flatten(0, 1)
            labels = answers.masked_fill(scored == 0, _UNSCORED).flatten()
            yield functional.cross_entropy(logits, labels, ignore_index=_UNSCORED, reduction="sum") / total

    def loss(self, model: Any, examples: Sequence[Example]) -> float:
        with torch.no_grad():
            return float(sum(self._terms(model, examples)))

    def backward(self, model: Any, examples: Sequence[Example], weight: int = 1) -> Tensor:
        """Add `weight` times the gradient of the loss to the parameters', and return that loss."""
        terms = []
        for term in self._terms(model, examples):
            torch.autograd.backward(term * weight)
            terms.append(term.detach())
        return torch.stack(terms).sum()


@contextmanager
def weight_gradients(layers: Mapping[str, Any]) -> Iterator[dict[str, Tensor]]:
    """Give a dictionary that, after the block, holds these frozen layers' gradients as [outputs, inputs]."""
    gradients: dict[str, Tensor] = {}
    for layer in layers.values():
        layer.weight.requires_grad_(True)
    yield gradients
    for name, layer in layers.items():
        gradient, layer.weight.grad = layer.weight.grad, None
        layer.weight.requires_grad_(False)
        if gradient is not None and 0 < gradient.abs().amax() < torch.inf:  # Some layers never run.
            gradients[name] = (gradient if isinstance(layer, torch.nn.Linear) else gradient.T).float()


def accuracy(model: Any, tokenizer: Any, examples: Sequence[Example], most: int, at_once: int) -> float:
    """Return the share of greedy answers, of at most `most` tokens, whose final number is right."""
    right = 0
    for start in range(0, len(examples), at_once):
        part = examples[start : start + at_once]
        answers = Decoder(model, [example.prompt for example in part]).greedy(most, end_tokens(tokenizer))
        for example, answer in zip(part, answers, strict=True):
            right += final_number(tokenizer.decode(answer)) == example.number
    return right / len(examples)
