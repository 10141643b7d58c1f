"""The study's questions, and the prompts that ask them with and without evidence."""

import itertools
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from hwbed.core.study import Context
from hwbed.methods.shared.language.records import Record

_SYLLABLES = "bar den fal gor hal kes lin mar nor pel ros tam ver wick"
_FACTS = (
    ("The town of {name} was founded in {year}.", "In what year was the town of {name} founded?", "year"),
    ("The {name} bridge was designed by {person}.", "Who designed the {name} bridge?", "person"),
    ("The {name} river flows into Lake {place}.", "Which lake does the {name} river flow into?", "place"),
    ("The library of {name} holds {count} maps.", "How many maps does the library of {name} hold?", "count"),
    ("The novel {name} was written by {person}.", "Who wrote the novel {name}?", "person"),
    ("The treaty of {name} was signed in {year}.", "When was the treaty of {name} signed?", "year"),
    ("The composer {name} was born in {place}.", "Where was the composer {name} born?", "place"),
    ("The ship {name} carried {count} passengers.", "How many passengers did the {name} carry?", "count"),
)


@cache
def invented_questions() -> Sequence[Record]:
    """Return about 20,000 questions, each with the one sentence that answers it."""
    rng = np.random.default_rng(0)
    names = ["".join(parts).title() for parts in itertools.product(_SYLLABLES.split(), repeat=3)]
    records: list[Record] = []
    subjects = list(itertools.product(names, _FACTS))
    draws = rng.integers(len(names), size=(len(subjects), 3)).tolist()
    for (name, (fact, question, asked)), (a, b, c) in zip(subjects, draws, strict=True):
        person = f"{names[a]} {names[b]}"
        values = {"person": person, "place": names[c], "year": 1400 + a % 600, "count": 2 + b}
        text, asking = (each.format(name=name, **values) for each in (fact, question))
        records.append(Record(f"invented {len(records)}", text, asking, str(values[asked])))
    return records


def drawn(total: int, count: int, context: Context) -> list[int]:
    """Return which questions a repeat asks: its own stretch of one shuffle that all repeats share."""
    order = Context(context.seed).rng("questions").permutation(total)
    return [int(order[(context.repeat * count + place) % total]) for place in range(count)]


def evidence(record: Record) -> str:
    """Return the first sentence that holds the answer, or the whole text if none does."""
    sentences = re.split(r"(?<=[.!?])\s+(?=[A-Z])", record.text) if record.answer else []
    return next((each for each in sentences if record.answer in each), record.text)


def request(record: Record, passage: str = "") -> str:
    question = f"Question: {record.question}\nAnswer:"
    return f"Context: {passage}\n{question}" if passage else question


def buried(record: Record, filler: Sequence[int], position: str, tokenizer: Any) -> str:
    """Return a passage with the evidence at the front, in the middle or at the end of these tokens."""
    words = re.findall(r"\s*\S+", tokenizer.decode(filler))
    split = {"front": 0, "middle": len(words) // 2, "end": len(words)}[position]
    parts = ("".join(words[:split]).strip(), evidence(record), "".join(words[split:]).strip())
    return "\n".join(filter(None, parts))
