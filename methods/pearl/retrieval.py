"""Sharded retrieval: adding or removing a document changes what at most one shard retrieves.

That rests on three things. A document's shard depends on its own id alone. A passage's score depends on
it and the question alone. Ties are broken by content, never by position in the corpus.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.language.records import Record

Documents = Mapping[Any, str] | Iterable[str | Record]
Score = Callable[[str, str], float]
Tokens = tuple[int, ...]

_COMMON = frozenset(
    re.findall(
        r"\w+",
        "a also an and are as at be by did do does for from has have how in is it its of on or that the "
        "this to was were what when where which who why with",
    )
)


def content_words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.casefold())) - _COMMON


def shared_words(question: str, passage: str) -> float:
    """Count the question's words in the passage; the shorter wins a tie. BM25 would read the corpus."""
    words = content_words(passage)
    shared = len(words & content_words(question))
    return shared + shared / (len(words) + 1)


def _keyed(documents: Any) -> list[tuple[Any, Any]] | None:
    """Return the items of a mapping, or of a pandas Series with an index of its own."""
    if not hasattr(documents, "items") or isinstance(getattr(documents, "index", None), pd.RangeIndex):
        return None
    items = list(documents.items())
    if len(items) > 1 and {key for key, _ in items} == set(range(len(items))):
        raise InputError(
            "the ids 0, 1, 2, … look like positions, which shift when a document goes and so void the "
            "guarantee. Give a list of the texts; or, if these ids last, give them as strings."
        )
    return items


def identified(documents: Documents) -> Iterator[tuple[str, str]]:
    """Yield ids and texts. The text is the id wherever there is none that outlasts a change to the corpus."""
    if isinstance(documents, str | bytes) or not isinstance(documents, Iterable):
        raise InputError("documents must be a list of texts or records, or a mapping from ids to texts.")
    if hasattr(documents, "columns"):  # Iterating over a table would give its header.
        raise InputError("documents is a table. Give its column of texts, or a mapping from ids to texts.")
    keyed = _keyed(documents)
    asked: dict[str, str] = {}
    for key, item in enumerate(documents) if keyed is None else keyed:
        text = item.text if isinstance(item, Record) else item
        if not isinstance(text, str) or not text.strip():
            fault = "is empty" if isinstance(text, str) else f"is a {type(text).__name__}, not text"
            raise InputError(f"document {item.id if isinstance(item, Record) else key!r} {fault}.")
        if keyed is not None:
            yield str(key), text
        elif not isinstance(item, Record) or re.fullmatch(r"(line|row) \d+|", item.id):  # Line numbers shift.
            yield text, text
        elif not item.question:
            yield item.id, text
        elif asked.setdefault(item.id, text) == text:  # A question's id is not its passage's.
            yield text, text
        else:
            raise InputError(
                f"'{item.id}' is the id of several texts, but an id beside a question is taken for the "
                "question's. To protect them as one, give the documents without their questions."
            )


def shard_of(name: str, shards: int) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8]) % shards


class Index:
    """Documents cut into overlapping passages of at most `passage_tokens`, each in its document's shard."""

    def __init__(
        self,
        tokenizer: Any,
        documents: Documents,
        shards: int,
        passage_tokens: int,
        score: Score = shared_words,
    ) -> None:
        require_count("shards", shards)
        require_count("passage_tokens", passage_tokens)
        self.passage_tokens, self._score = passage_tokens, score
        self._shards: list[dict[Tokens, str]] = [{} for _ in range(shards)]
        passages = cache(lambda text: dict(self._passages(tokenizer, text)))
        for name, text in identified(documents):
            self._shards[shard_of(name, shards)].update(passages(text))
        if not any(self._shards):
            raise InputError("there are no documents.")

    def _passages(self, tokenizer: Any, text: str) -> Iterator[tuple[Tokens, str]]:
        tokens, size = plain_tokens(tokenizer, text), self.passage_tokens
        last = max(len(tokens) - size, 0)
        for start in (*range(0, last, max(size // 2, 1)), last):
            passage = tokens[start : start + size]
            yield passage, tokenizer.decode(list(passage))

    def _matches(self, question: str, shard: dict[Tokens, str]) -> Iterator[tuple[float, Tokens]]:
        scored = ((float(self._score(question, text)), tokens) for tokens, text in shard.items())
        return (match for match in scored if match[0] > 0)  # which NaN is not

    def retrieve(self, question: str) -> list[Tokens]:
        """Return each shard's best passage, which is empty if none scores above 0."""
        return [max(self._matches(question, shard), default=(0, ()))[1] for shard in self._shards]

    def best(self, question: str) -> Tokens:
        """Return the best passage of all, as retrieval without privacy would."""
        matches = (match for shard in self._shards for match in self._matches(question, shard))
        return max(matches, default=(0, ()))[1]


def plain_tokens(tokenizer: Any, text: str) -> Tokens:
    """Tokenize text so that it cannot spell the chat template's own markers."""
    text = text.encode(errors="replace").decode()
    found = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    return tuple(found["input_ids"])
