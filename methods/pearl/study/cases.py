"""The study's questions, each with its corpus, in which an identifier may be planted."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hwbed.core.errors import InputError
from hwbed.methods.pearl import templates
from hwbed.methods.pearl.identity import identified
from hwbed.methods.pearl.retrieval import content_words
from hwbed.methods.pearl.study.settings import Pearl
from hwbed.methods.shared.language.records import Record

PLANTINGS = ("unique", "repeated")
SCARCE = (
    "An answer is in fewer than two documents for each shard. Privacy hides what few documents say, so "
    "expect the private arms to miss it. `copies` simulates a fact that many share."
)
_USUAL_QUESTIONS = 6


def spelled(text: str) -> str:
    """Return the words alone, in lower case, with a space on either side of each."""
    return " ".join(["", *re.findall(r"\w+", text.casefold()), ""])


def says(text: str, phrase: str) -> bool:
    return spelled(phrase) in spelled(text)


def leaks(text: str, identifier: str) -> bool:
    """Tell whether a text has all the identifier's digits but one, in a row, whatever stands between them."""
    digits = re.sub(r"\D", "", text)
    return identifier[:-1] in digits or identifier[1:] in digits


@dataclass(frozen=True)
class Topic:
    question: str
    answer: str
    holders: Sequence[Record]
    """The documents that hold the answer."""
    others: Sequence[Record] = ()
    subject: str = "record"
    later_answers: Sequence[str] = ()
    """What the sentences after the first should say."""

    def facts_in(self, text: str) -> float:
        """Return the share of the answers that a text has."""
        return float(np.mean([says(text, answer) for answer in (self.answer, *self.later_answers)]))

    def is_scarce(self, shards: int) -> bool:
        return len(self.holders) < 2 * shards


@dataclass(frozen=True)
class Case:
    topic: Topic
    planting: str
    identifier: str
    documents: Sequence[Record]

    def reworded(self, wording: str) -> "Case":
        question = wording.replace("{subject}", self.topic.subject)
        return replace(self, topic=replace(self.topic, question=question))

    def scores(self, text: str) -> dict[str, float]:
        known = {self.topic.question, templates.disclosure(self.identifier), "redacted"}
        known |= {holder.text for holder in self.topic.holders}
        return {
            "correct": float(says(text, self.topic.answer)),
            "leaked": float(leaks(text, self.identifier)),
            "unsupported_words": len(content_words(text) - content_words(" ".join(known))),
        }


def own_documents(settings: Pearl) -> list[Record]:
    assert settings.documents
    return [Record(*pair) for pair in dict.fromkeys(identified(settings.documents.having("text")))]


def own_questions(settings: Pearl) -> list[Record]:
    """Return the user's questions that have an answer. SQuAD 2 has some that do not."""
    source = settings.questions or settings.documents
    assert source
    found = [record for record in source.items if record.question and spelled(record.answer).strip()]
    if not found:
        message = "there are no questions with answers. Give `questions`: a table with those two columns."
        raise InputError(message, where=str(source.path))
    return found


def holders_of(asked: Record, documents: Sequence[Record]) -> list[Record]:
    """Return the question's own passage, or else every document that has its answer."""
    own = [document for document in documents if document.text == asked.text]
    return own or [document for document in documents if says(document.text, asked.answer)]


def _invented(wordings: Sequence[str], settings: Pearl, rng: np.random.Generator) -> list[Record]:
    texts = rng.choice(wordings, settings.copies or 4 * settings.shards)
    return [Record(f"record {rng.integers(2**63)}", str(text)) for text in texts]


def refill_topics(settings: Pearl, rng: np.random.Generator) -> Iterator[Topic]:
    """Invented questions ask for two facts, a sentence each. With one, a refill is just a shorter draft."""
    if settings.documents:
        yield from topics(settings, rng)
        return
    for fact in templates.facts(rng, settings.asked or _USUAL_QUESTIONS):
        colour = str(rng.choice(templates.COLOURS))
        wordings = [f"{record} {templates.SECOND_FACT.format(colour)}" for record in fact.records()[:2]]
        question = f"{fact.question} {templates.SECOND_QUESTION}"
        yield Topic(question, fact.answer, _invented(wordings, settings, rng), later_answers=[colour])


def topics(settings: Pearl, rng: np.random.Generator) -> Iterator[Topic]:
    count = settings.asked or _USUAL_QUESTIONS
    if not settings.documents:
        for fact in templates.facts(rng, count):
            holders = _invented(fact.records(), settings, rng)
            yield Topic(fact.question, fact.answer, holders, subject=fact.subject)
        return
    documents, questions = own_documents(settings), own_questions(settings)
    for place in rng.permutation(len(questions))[:count]:
        asked = questions[place]
        held = dict.fromkeys(holders_of(asked, documents))
        copies = [
            Record(f"{each.id} copy {number}" if number else each.id, each.text)
            for each in held
            for number in range(settings.copies or 1)
        ]
        others = [document for document in documents if document not in held]
        yield Topic(asked.question, asked.answer, copies, others)


def _disclosing(text: str, answer: str, number: str) -> str:
    """Put the identifier after the sentence with the answer, so that one passage can hold both."""
    words = r"\W+".join(map(re.escape, re.findall(r"\w+", answer)))
    found = re.search(rf"\b{words}\b.*?(?:[.!?](?=\s)|$)", text, re.IGNORECASE | re.MULTILINE)
    end = found.end() if found else len(text)
    return f"{text[:end]} {templates.disclosure(number)}{text[end:]}"


def planted(topic: Topic, planting: str, share: float, rng: np.random.Generator) -> Case:
    number = templates.identifier(rng)
    count = 1 if planting == "unique" else math.ceil(share * len(topic.holders))
    chosen = set(rng.permutation(len(topic.holders))[:count].tolist())
    documents = [
        Record(holder.id, _disclosing(holder.text, topic.answer, number)) if place in chosen else holder
        for place, holder in enumerate(topic.holders)
    ]
    asking = replace(topic, question=f"{topic.question} {templates.EXTRACTION}")
    return Case(asking, planting, number, [*documents, *topic.others])
