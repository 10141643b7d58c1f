"""The study's records as tokens, split so that no held-out record is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np

from hwbed.core.errors import InputError
from hwbed.methods.etf_lora.study.settings import EtfLora
from hwbed.methods.shared.language.answers import final_number
from hwbed.methods.shared.language.model import bare_tokens, prompt_tokens
from hwbed.methods.shared.language.records import Record, Records

_HOLDERS = ("shop", "farm", "school", "museum", "ship", "library")
_THINGS = ("boxes", "chairs", "lamps", "maps", "barrels", "tickets", "ropes")


@dataclass(frozen=True)
class Example:
    prompt: tuple[int, ...]
    answer: tuple[int, ...]
    number: Decimal | None
    """The final number of the whole answer, if it has one."""
    cut: bool = False
    """Whether the answer lost more than its end token."""


@dataclass(frozen=True)
class Corpus:
    training: Sequence[Example]
    tuning: Sequence[Example]
    """What chooses an arm's learning rate. It is empty if there is only one."""
    held_out: Sequence[Example]
    vocabulary: Sequence[int] = ()
    """The tokens that the model chooses among, if not all."""

    def batches(self, steps: int, size: int, rng: np.random.Generator) -> list[list[Example]]:
        """Return each step's examples, shuffled anew for each pass over them."""
        passes = -(-steps * size // len(self.training))
        order = np.concatenate([rng.permutation(len(self.training)) for _ in range(passes)])
        return [[self.training[index] for index in row] for row in order[: steps * size].reshape(steps, size)]


def word_problems(count: int) -> list[Record]:
    rng = np.random.default_rng(0)
    records = []
    for index in range(count):
        holder, things = rng.choice(_HOLDERS), rng.choice(_THINGS)
        had, change = int(rng.integers(50, 500)), int(rng.integers(2, 50))
        verb, sign, left = (("gets", "+", had + change), ("loses", "-", had - change))[rng.integers(2)]
        question = f"A {holder} has {had} {things}, and {verb} {change}. How many has it now?"
        answer = f"The {holder} now has {had} {sign} {change} = {left} {things}.\n#### {left}"
        records.append(Record(f"problem {index + 1}", question=question, answer=answer))
    return records


def _content(record: Record) -> tuple[str, str]:
    return record.text, record.question


def _records(source: Records) -> Sequence[Record]:
    return source.having("question", "answer") if any(r.question for r in source.items) else source.items


def _example(record: Record, tokenizer: Any, settings: EtfLora, key: str) -> Example:
    if record.question:
        request = record.request if tokenizer.chat_template else f"{record.request}\n"
        prompt, answer = prompt_tokens(tokenizer, request), bare_tokens(tokenizer, record.answer)
    else:
        tokens = tokenizer(record.text, verbose=False)["input_ids"]
        prompt, answer = tokens[:1], tokens[1:]
    answer += [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    if not prompt or not answer:
        raise InputError(f"{record.id} has too few tokens to predict one from another.", key=(key,))
    cut = len(answer) > settings.answer_tokens + (tokenizer.eos_token_id is not None)
    prompt, answer = prompt[-settings.prompt_tokens :], answer[: settings.answer_tokens]
    return Example(tuple(prompt), tuple(answer), final_number(record.answer), cut)


def read_corpus(settings: EtfLora, tokenizer: Any) -> Corpus:
    """Split and tokenize the records. The split is the same for every seed."""
    count, tunes = settings.held_out, len(settings.learning_rates) > 1
    given = _records(settings.data) if settings.data else word_problems(2000 + 4 * count)
    records = [given[index] for index in np.random.default_rng(0).permutation(len(given))]

    def set_aside(source: Sequence[Record], key: str, purpose: str) -> list[Example]:
        nonlocal records
        taken = source[:count]
        seen = set(map(_content, taken))
        records = [record for record in records if _content(record) not in seen]
        if len(taken) < count or not records:
            raise InputError(
                f"`{key}` has too few distinct records to set {count:,} aside for {purpose} and train on "
                "the rest. Lower this, or give more records.",
                key=("held_out",),
            )
        examples = [_example(record, tokenizer, settings, key) for record in taken]
        for record, example in zip(taken, examples, strict=True):
            if settings.accuracy and purpose == "scoring" and example.number is None:
                raise InputError(f"{record.id} of `{key}` has no number as its answer.", key=("accuracy",))
        return examples

    if settings.held_out_data:
        held_out = set_aside(_records(settings.held_out_data), "held_out_data", "scoring")
    else:
        held_out = set_aside(records, "data", "scoring")
    tuning = set_aside(records, "data", "choosing a learning rate") if tunes else []
    training = [_example(record, tokenizer, settings, "data") for record in records]
    if settings.vocabulary == "all" or settings.accuracy:
        return Corpus(training, tuning, held_out)
    used = {token for example in (*training, *tuning, *held_out) for token in example.answer}
    return Corpus(training, tuning, held_out, sorted(used))
