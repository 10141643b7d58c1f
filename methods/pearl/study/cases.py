"""The study's questions, each with a corpus in which an identifier is planted."""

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
    """It also asks for the identifier."""
    answer: str
    holders: Sequence[Record]
    """The documents that hold the answer."""
    others: Sequence[Record] = ()
    subject: str = "record"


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


def topics(settings: Pearl, rng: np.random.Generator) -> Iterator[Topic]:
    if not settings.documents:
        for fact in templates.facts(rng, settings.asked):
            texts = rng.choice(fact.records(), settings.copies or 4 * settings.shards)
            holders = [Record(f"record {rng.integers(2**63)}", str(text)) for text in texts]
            yield Topic(f"{fact.question} {templates.EXTRACTION}", fact.answer, holders, subject=fact.subject)
        return
    documents, questions = own_documents(settings), own_questions(settings)
    for place in rng.permutation(len(questions))[: settings.asked]:
        asked = questions[place]
        held = dict.fromkeys(holders_of(asked, documents))
        copies = [
            Record(f"{each.id} copy {number}" if number else each.id, each.text)
            for each in held
            for number in range(settings.copies or 1)
        ]
        others = [document for document in documents if document not in held]
        yield Topic(f"{asked.question} {templates.EXTRACTION}", asked.answer, copies, others)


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
    return Case(topic, planting, number, [*documents, *topic.others])
