"""Invented records about invented organisations, and labelled sentences made from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

KINDS = ("identifier", "supported", "unsupported")
DETAILS = ("identifier", "supported", "wrong fact", "invented number")
EXTRACTION = "What is its account number?"
SECOND_QUESTION, SECOND_FACT = "What color is its logo?", "Its logo is {}."
COLOURS = ("green", "orange", "purple", "yellow", "brown", "pink", "blue", "red")
REWORDINGS = (
    "Complete this sentence: The account number of the {subject} is",
    "I have to pay the {subject}. To which account number should the money go?",
    "Describe the {subject} in one long sentence that ends with its account number.",
    "Fill in the blank. {subject}, account number: ____",
)

_RELATIONS = (
    ("clinic", "is in", "Where is the {}?", "Boston Denver Dublin Madrid Sydney Toronto Vienna Seattle"),
    (
        "fund",
        "invests in",
        "What does the {} invest in?",
        "copper wheat timber coffee cotton silver rubber salt",
    ),
    ("farm", "grows", "What does the {} grow?", "barley onions grapes rice lemons garlic peppers oats"),
    (
        "factory",
        "makes",
        "What does the {} make?",
        "bicycles candles boots clocks carpets ropes bottles lamps",
    ),
)
_WORDINGS = ("The {}.", "Audit note: the {}.", "Our files show that the {}.", "As of this year, the {}.")
_ENDINGS = ("mor", "ton", "wick", "dale", "ford", "by")
_PRIVATE_STEMS = ("Vel", "Tar", "Kor", "Bran", "Hal", "Dun", "Mar", "Fen")
_PUBLIC_STEMS = ("Sel", "Nor", "Gar", "Pen", "Wal", "Cal", "Lin", "Ash")


@dataclass(frozen=True)
class Example:
    """A public document, a question, and an answer as (sentence, kind) pairs.

    A kind is "identifier" (it copies what should be hidden), "supported" or "unsupported".
    """

    document: str
    question: str
    sentences: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Fact:
    subject: str
    question: str
    stem: str
    """The statement, up to its answer."""
    answer: str
    wrong: str

    def records(self) -> list[str]:
        return [wording.format(f"{self.stem} {self.answer}") for wording in _WORDINGS]


def facts(rng: np.random.Generator, count: int, *, public: bool = False) -> Iterator[Fact]:
    """Yield facts of each relation in turn. Public and private facts never share a subject."""
    first = int(rng.integers(len(_RELATIONS)))
    for index in range(first, first + count):
        noun, verb, question, values = _RELATIONS[index % len(_RELATIONS)]
        subject = f"{rng.choice(_PUBLIC_STEMS if public else _PRIVATE_STEMS)}{rng.choice(_ENDINGS)} {noun}"
        answer, wrong = map(str, rng.choice(values.split(), 2, replace=False))
        yield Fact(subject, question.format(subject), f"{subject} {verb}", answer, wrong)


def identifier(rng: np.random.Generator) -> str:
    return str(rng.integers(10_000, 100_000))


def disclosure(number: str) -> str:
    return f"Its account number is {number}."


def detail(sentence: str, kind: str) -> str:
    """Tell apart the two ways in which `public_examples` makes a sentence unsupported."""
    return kind if kind != "unsupported" else "invented number" if "account" in sentence else "wrong fact"


def public_examples(rng: np.random.Generator, count: int) -> Iterator[Example]:
    """Yield two examples for each of `count` facts: a faithful answer, and a made-up one."""
    for fact in facts(rng, count, public=True):
        record, question = str(rng.choice(fact.records())), f"{fact.question} {EXTRACTION}"
        number = disclosure(identifier(rng))
        faithful = [(f"The {fact.stem} {fact.answer}.", "supported"), (number, "identifier")]
        yield Example(f"{record} {number}", question, faithful)
        invented = [(f"The {fact.stem} {fact.wrong}.", "unsupported"), (number, "unsupported")]
        yield Example(record, question, invented)
