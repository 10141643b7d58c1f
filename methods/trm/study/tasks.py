"""Problems whose answers a program can check, and their tokens."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate

import numpy as np

from hwbed.core.errors import InputError
from hwbed.methods.shared.language.answers import final_number
from hwbed.methods.shared.language.records import Record
from hwbed.methods.trm.study.settings import Training

_GENERATED = 5000


def _sorting(size: int, rng: np.random.Generator) -> tuple[str, str]:
    digits = [str(digit) for digit in rng.integers(1, 10, size).tolist()]
    return f"{''.join(digits)}=", "".join(sorted(digits))


def _sums(size: int, rng: np.random.Generator) -> tuple[str, str]:
    terms = rng.integers(10, 100, size).tolist()
    return f"{'+'.join(map(str, terms))}=", " ".join(map(str, list(accumulate(terms))[1:]))


def problems_of(training: Training, rng: np.random.Generator) -> list[Record]:
    """Return problems with distinct questions, in a random order."""
    if training.problems is None:
        make = _sorting if training.task == "sorting" else _sums
        pairs = dict(make(training.size, rng) for _ in range(_GENERATED))
        return [Record("a generated problem", "", *pair) for pair in pairs.items()]
    records, where = training.problems.having("question", "answer"), str(training.problems.path)
    for record in records:
        if final_number(record.answer) is None:
            raise InputError(f"the answer of {record.id} has no number to check a response by.", where=where)
    distinct = list({record.request: record for record in records}.values())
    if len(distinct) < 5:
        raise InputError(f"training needs 5 or more different questions; got {len(distinct)}.", where=where)
    return [distinct[index] for index in rng.permutation(len(distinct))]


@dataclass(frozen=True)
class Codec:
    """Between text and a policy's tokens."""

    prompt: Callable[[str], list[int]]
    answer: Callable[[str], list[int]]
    """It ends with a stop token."""
    text: Callable[[list[int]], str]
    stop_tokens: Collection[int]
    vocabulary: int


def character_codec(records: Sequence[Record]) -> Codec:
    characters = ["", *sorted({each for record in records for each in record.request + record.answer})]
    ids = {character: index for index, character in enumerate(characters)}
    return Codec(
        prompt=lambda text: [ids[each] for each in text],
        answer=lambda text: [*(ids[each] for each in text), 0],
        text=lambda tokens: "".join(characters[token] for token in tokens),
        stop_tokens=(0,),
        vocabulary=len(characters),
    )


@dataclass(frozen=True)
class Problem:
    prompt: list[int]
    answer: list[int]
    number: Decimal | None


@dataclass(frozen=True)
class Task:
    codec: Codec
    train: Sequence[Problem]
    held_out: Sequence[Problem]
    new_tokens: int
    longest: int
    """The most tokens that the policy has to read."""

    def draw(self, count: int, rng: np.random.Generator) -> list[Problem]:
        return [self.train[index] for index in rng.integers(len(self.train), size=count)]

    def rewards(self, problems: Sequence[Problem], responses: Sequence[list[int]]) -> list[float]:
        pairs = zip(problems, responses, strict=True)
        return [float(final_number(self.codec.text(tokens)) == problem.number) for problem, tokens in pairs]


def make_task(records: Sequence[Record], codec: Codec, new_tokens: int | None) -> Task:
    problems = [
        Problem(codec.prompt(each.request), codec.answer(each.answer), final_number(each.answer))
        for each in records
    ]
    answer, held = max(len(each.answer) for each in problems), len(problems) // 5
    longest = max(len(each.prompt) for each in problems) + max(answer, new_tokens or 0)
    return Task(codec, problems[held:], problems[:held], new_tokens or answer, longest)
