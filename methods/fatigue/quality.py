"""Measures of a generated text that need no model."""

import re
import string
from collections import Counter
from collections.abc import Hashable, Sequence

from hwbed.core.errors import InputError


def repetition(text: str | Sequence[Hashable]) -> float:
    """Return 1 − distinct / all over trigrams: of a text's words, or of a list of tokens.

    It is 0 below three of them, so a text of nothing but line breaks does not repeat by its words.
    """
    items = text.split() if isinstance(text, str) else text.tolist() if hasattr(text, "tolist") else text
    if not isinstance(items, Sequence) or not all(isinstance(item, Hashable) for item in items):
        raise InputError("repetition takes one text, or one row of tokens.")
    trigrams = list(zip(items, items[1:], items[2:], strict=False))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0


def answer_f1(reply: str, answer: str) -> float:
    """Return SQuAD's word F1 between a reply's first line and the answer."""
    said, right = _words(reply.strip().partition("\n")[0]), _words(answer)
    shared = (said & right).total()
    return 2 * shared / (said.total() + right.total()) if shared else 0.0


def _words(text: str) -> Counter[str]:
    bare = text.lower().translate(str.maketrans("", "", string.punctuation))
    return Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())
