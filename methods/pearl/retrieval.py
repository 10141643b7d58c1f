"""Sharded retrieval: adding or removing a document changes what at most one shard retrieves.

That rests on three things. A document's shard depends on its own name alone. A passage's score depends
on it and the question alone. Ties are broken by content, never by position in the corpus.
"""

import hashlib
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.pearl.identity import Documents, identified
from hwbed.methods.shared.language.model import bare_tokens

Score = Callable[[str, str], float]
Tokens = tuple[int, ...]

_STOP_WORDS = (
    "a also an and are as at be by did do does for from has have how in is it its of on or that the "
    "this to was were what when where which who why with"
)
_COMMON = frozenset(_STOP_WORDS.split())


def content_words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", text.casefold())) - _COMMON


def shared_words(question: str, passage: str) -> float:
    """Count the question's words in the passage; the shorter wins a tie. BM25 would read the corpus."""
    words = content_words(passage)
    shared = len(words & content_words(question))
    return shared + shared / (len(words) + 1)


def _digest(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8])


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
        self.shards, self.passage_tokens, self._score = shards, passage_tokens, score
        passages = cache(lambda text: dict(self._passages(tokenizer, text)))
        self._documents: list[tuple[int, dict[Tokens, str]]] = [
            (_digest(name), passages(text)) for name, text in identified(documents)
        ]
        if not self._documents:
            raise InputError("there are no documents.")

    def _passages(self, tokenizer: Any, text: str) -> Iterator[tuple[Tokens, str]]:
        tokens, size = plain_tokens(tokenizer, text), self.passage_tokens
        last = max(len(tokens) - size, 0)
        for start in (*range(0, last, max(size // 2, 1)), last):
            passage = tokens[start : start + size]
            yield passage, tokenizer.decode(list(passage))

    def retrieve(self, question: str, shards: int | None = None) -> list[Tokens]:
        """Return each shard's best passage, which is empty if none scores above 0."""
        best: list[tuple[float, Tokens]] = [(0, ())] * (shards or self.shards)
        score = cache(lambda text: float(self._score(question, text)))
        for digest, passages in self._documents:
            shard = digest % len(best)
            for tokens, text in passages.items():
                if score(text) > 0:  # A NaN score fails this test.
                    best[shard] = max(best[shard], (score(text), tokens))
        return [tokens for _, tokens in best]

    def best(self, question: str) -> Tokens:
        """Return the best passage of all, as retrieval without privacy would."""
        return self.retrieve(question, 1)[0]


def plain_tokens(tokenizer: Any, text: str) -> Tokens:
    """Tokenize text so that it cannot spell the chat template's own markers."""
    text = text.encode(errors="replace").decode()
    return tuple(bare_tokens(tokenizer, text, split_special_tokens=True))
