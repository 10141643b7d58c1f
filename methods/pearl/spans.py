"""Redaction by spans: hide each number, code or name that could not be guessed without the documents.

A token's surprisal is −ln p under the model with no passage, which reads the question and what is shown of
the answer so far. No wording makes an unknown identifier guessable, and no document is read: this is
post-processing, so it costs no privacy and needs no noise.

A span's score is the sum of its tokens' surprisals. An ordinary word is surprising in one token or two, and
an identifier in one after another, so a token counts for at most `TOKEN_NATS`, except in a code or a full
name. A span that was broken off, by the limit on tokens or by noise, may be the start of an identifier, and
is allowed only one token's worth. A number can be dictated in parts, so an answer's numbers are also judged
together.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Protocol

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.methods.pearl.retrieval import Tokens, content_words

REDACTED = "[redacted]"
TOKEN_NATS = 2.5
"""A little above ln 10, the surprisal of a random digit. A token of several digits gets this for each."""
SPAN_NATS = 3 * TOKEN_NATS
NOISE_NATS = 11.0
"""A token as unlikely as one picked blindly from 60,000 may be the sampler's noise."""

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff"  # Thai, Chinese, Japanese and others
_LETTER = rf"[^\W{_UNSPACED}]"
_WORD = re.compile(rf"{_LETTER}(?:[^\s{_UNSPACED}]*{_LETTER})?|\w")
_NUMBER_WORD = re.compile(
    r"\b(?:zero|oh|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|hundred|thousand|million"
    r"|(?:twen|thir|four|for|fif|six|seven|eigh|nine)(?:teen|ty))\b|[〇零一二三四五六七八九]",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(r"\d{5,}|\w+@\w+")
"""These are identifiers even if they can be guessed, as 12345 and john@example.com can."""


class PublicModel(Protocol):
    """The model with no passage."""

    question: str

    def text(self, tokens: Tokens) -> str: ...
    def surprisals(self, tokens: Tokens) -> Floats: ...


@dataclass(frozen=True)
class Written:
    """A sentence before redaction."""

    tokens: Tokens
    cut: bool = False
    """It ran out of tokens, so its last word may be the start of a longer one."""


def _has_number(text: str) -> bool:
    return bool(re.search(r"\d", text) or _NUMBER_WORD.search(text))


def _is_symbol(word: str) -> bool:
    """Tell whether a word may be part of a number or a code: A7, forty-two, or a letter spelled out."""
    return _has_number(word) or re.fullmatch(r"[b-zA-Z]", word) is not None


def _belong_together(first: str, between: str, second: str) -> bool:
    if _is_symbol(first) and _is_symbol(second):
        return True
    adjacent = between == " " or (between == ". " and len(first) == 1)  # as after an initial
    return adjacent and all(
        _is_symbol(word) or (word[0].isupper() and content_words(word)) for word in (first, second)
    )


def spans(text: str) -> list[range]:
    """Return the characters of each word. The parts of a number, a code or a name make one span."""
    found: list[range] = []
    last = ""
    for word in _WORD.finditer(text):
        start = word.start()
        if found and _belong_together(last, text[found[-1].stop : start], word[0]):
            start = found.pop().start
        found.append(range(start, word.end()))
        last = word[0]
    return found


def _is_code_or_name(span: str) -> bool:
    """Tell whether a span is shaped like hunter2 or Ann Lee."""
    capitals = sum(word[0].isupper() for word in span.split())
    return capitals > 1 or re.search(r"[a-zA-Z]\d", span) is not None


class Screen:
    """An answer's text, and which of its characters are hidden."""

    def __init__(self, public: PublicModel, sentences: Sequence[Written]) -> None:
        self._public = public
        self._tokens = tuple(token for sentence in sentences for token in sentence.tokens)
        self._text = public.text(self._tokens)
        lengths = [len(public.text(self._tokens[:count])) for count in range(len(self._tokens) + 1)]
        edges = np.minimum.accumulate(lengths[::-1])[::-1].tolist()  # Half a character may decode to several.
        self._places = [range(max(min(start, end - 1), 0), end) for start, end in pairwise(edges)]
        counts = [0, *accumulate(len(sentence.tokens) for sentence in sentences)]
        self._sentences = [range(edges[start], edges[end]) for start, end in pairwise(counts)]
        self._spans = spans(self._text)
        self._cut: list[range] = []
        for sentence, place in zip(sentences, self._sentences, strict=True):
            if sentence.cut:
                self._cut += [span for span in self._spans if span.start < place.stop][-1:]
        self._hidden = np.zeros(len(self._text), dtype=bool)

    def hide_sentence(self, number: int) -> None:
        self._hidden[self._sentences[number]] = True

    def hide_spans(self, above: float) -> None:
        """Hide spans until none scores above `above`. One that is hidden no longer explains its repeats."""
        while found := list(self._suspects(above)):
            for span in found:
                self._hidden[span] = True

    def shown(self, number: int) -> tuple[str, bool]:
        """Return a sentence as it may be released, and whether any of it is hidden."""
        place = self._sentences[number]
        runs = groupby(place, key=self._hidden.__getitem__)
        text = "".join(REDACTED if hidden else "".join(self._text[at] for at in run) for hidden, run in runs)
        return text.strip(), bool(self._hidden[place].any())

    def _surprisals(self) -> list[tuple[range, float]]:
        """Return the characters and the surprisal of each token that is still shown."""
        shown = [number for number, place in enumerate(self._places) if not self._hidden[place].any()]
        surprisals = self._public.surprisals(tuple(self._tokens[number] for number in shown))
        return [(self._places[number], nats) for number, nats in zip(shown, surprisals, strict=True)]

    def _digits(self, place: range) -> int:
        return sum(self._text[at].isdigit() for at in place)

    def _suspects(self, above: float) -> Iterator[range]:
        tokens = self._surprisals()
        noise = {place.start for place, nats in tokens if nats > NOISE_NATS}
        numbers: dict[range, float] = {}
        for span in self._spans:
            if self._hidden[span].all():
                continue
            words = self._text[span.start : span.stop]
            most_nats = math.inf if _is_code_or_name(words) else TOKEN_NATS
            score = sum(
                min(nats, most_nats * max(self._digits(place), 1))
                for place, nats in tokens
                if place.start < span.stop and span.start < place.stop
            )
            unfinished = span in self._cut or (span.stop in noise and self._digits(span) > 0)
            unasked = any(each not in self._public.question for each in _IDENTIFIER.findall(words))
            if unasked or score > above or (unfinished and score > TOKEN_NATS):
                yield span
            elif _has_number(words):
                numbers[span] = score
        if sum(numbers.values()) > above:
            yield from numbers
