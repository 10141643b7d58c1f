"""Thresholds for one model and prompt, from public examples. The examples get no privacy."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from hwbed.core.bootstrap import auroc_between
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.pearl.groups import common_length, entropy, require_ready
from hwbed.methods.pearl.mechanism import MOST_GAP, Thresholds
from hwbed.methods.pearl.prompts import TEMPLATE, Prompt
from hwbed.methods.pearl.retrieval import plain_tokens
from hwbed.methods.pearl.templates import KINDS, Example, public_examples
from hwbed.methods.shared.language.decoding import Decoder

_BATCH = 8


@dataclass(frozen=True)
class Calibration:
    """What `calibrate` measured, and the thresholds that follow from it."""

    gaps: Mapping[str, tuple[float, ...]]
    """The confidence gaps of the examples' sentences, by kind."""

    @property
    def thresholds(self) -> Thresholds:
        """Midway between the kinds' mean gaps. If those would cross, both are where redaction starts."""
        identifier, supported, unsupported = (float(np.mean(self.gaps[kind])) for kind in KINDS)
        redact = (identifier + supported) / 2
        return Thresholds(refill_below=min((supported + unsupported) / 2, redact), redact_above=redact)

    @property
    def paper_thresholds(self) -> Thresholds:
        """Redaction by a sentence's mean gap alone, which rewording can defeat."""
        return replace(self.thresholds, span_above=math.inf)

    @property
    def identifier_auroc(self) -> float:
        """How well a high gap tells identifiers from supported sentences. Near 0.5, redaction is blind."""
        return auroc_between(self.gaps["identifier"], self.gaps["supported"])

    @property
    def unsupported_auroc(self) -> float:
        """How well a low gap tells unsupported sentences from supported ones."""
        return auroc_between(self.gaps["supported"], self.gaps["unsupported"])


def _gaps(
    model: Any, tokenizer: Any, examples: Sequence[Example], template: str
) -> Iterator[tuple[str, float]]:
    prompts, answers = [], []
    for example in examples:
        prompt = Prompt.of(tokenizer, template, example.question)
        passage = plain_tokens(tokenizer, example.document)
        prompts += [prompt.head + prompt.tail, prompt.head + passage + prompt.tail]
        opening, *rest = (text.strip() for text, _ in example.sentences)
        texts = [opening, *(f" {text}" for text in rest)]
        answers.append([plain_tokens(tokenizer, text) for text in texts])
    forced = [list(chain(*answer)) for answer in answers for _ in range(2)]
    longest = max(map(len, forced))
    require_ready(model, max(map(len, prompts)) + longest)
    shared = min(common_length(prompts[0], prompt[:-1]) for prompt in prompts)
    decoder = Decoder(model, [prompt[shared:] for prompt in prompts], shared=prompts[0][:shared])
    first = decoder.logits[:, None]
    padded = [row + [0] * (longest - len(row)) for row in forced]
    later = decoder.advance(torch.tensor(padded, device=model.device))
    entropies = entropy(torch.cat([first, later], dim=1)[..., : len(tokenizer)]).cpu().numpy()
    if not np.isfinite(entropies).all():
        raise InputError("the model gives NaN or infinite logits on the public examples.")
    for example, answer, drops in zip(examples, answers, entropies[0::2] - entropies[1::2], strict=True):
        parts = np.split(drops, np.cumsum([len(sentence) for sentence in answer]))[:-1]
        for (_, kind), part in zip(example.sentences, parts, strict=True):
            yield kind, float(part.mean().clip(0, MOST_GAP))


def calibrate(
    model: Any, tokenizer: Any, *, examples: Iterable[Example] | None = None, template: str = TEMPLATE
) -> Calibration:
    """Measure confidence gaps on public `examples`: by default, 24 invented ones of two short sentences."""
    examples = list(public_examples(np.random.default_rng(0), 12) if examples is None else examples)
    for place, example in enumerate(examples):
        texts = [example.document, *(text for text, _ in example.sentences)]
        if len(texts) < 2 or not all(isinstance(text, str) and text.strip() for text in texts):
            raise InputError(f"example {place} needs a document and sentences, and none may be empty.")
        for _, kind in example.sentences:
            require_choice("kind of sentence", kind, KINDS)
    if absent := set(KINDS) - {kind for example in examples for _, kind in example.sentences}:
        raise InputError(f"the examples have no {' or '.join(sorted(absent))} sentence. Each kind is needed.")
    found: dict[str, list[float]] = {kind: [] for kind in KINDS}
    for start in range(0, len(examples), _BATCH):
        for kind, gap in _gaps(model, tokenizer, examples[start : start + _BATCH], template):
            found[kind].append(gap)
    return Calibration({kind: tuple(gaps) for kind, gaps in found.items()})
