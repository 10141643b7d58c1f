"""A model's loss, gradients and accuracy on examples, a few at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hwbed.methods.etf_lora.study.examples import Example
from hwbed.methods.shared.language.answers import final_number
from hwbed.methods.shared.language.decoding import Decoder, last_logits, left_padded
from hwbed.methods.shared.language.model import end_tokens

_UNSCORED = -100


def _losses(model: Any, examples: Sequence[Example], at_once: int) -> Iterator[Tensor]:
    """Yield terms that add up to the mean loss of the answers' tokens."""
    total = sum(len(example.answer) for example in examples)
    for start in range(0, len(examples), at_once):
        part = examples[start : start + at_once]
        tokens, mask = left_padded([each.prompt + each.answer[:-1] for each in part], model.device)
        answers, scored = left_padded([each.answer for each in part], model.device)
        logits = last_logits(model, tokens, mask, answers.shape[1])
        labels = answers.masked_fill(scored == 0, _UNSCORED).flatten()
        loss = functional.cross_entropy(logits.flatten(0, 1), labels, ignore_index=_UNSCORED, reduction="sum")
        yield loss / total


def mean_loss(model: Any, examples: Sequence[Example], at_once: int) -> float:
    with torch.no_grad():
        return float(sum(_losses(model, examples, at_once)))


def backward(model: Any, examples: Sequence[Example], at_once: int, weight: int = 1) -> Tensor:
    """Add `weight` times the gradient of the mean loss to the parameters', and return that loss."""
    terms = []
    for term in _losses(model, examples, at_once):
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
