"""The models of a run, behind a store of their replies.

A reply is stored under the model's name, the pixels and the question. So nothing is asked twice, a stopped
run resumes, and a changed picture or model is asked afresh.
"""

import hashlib
import json
import math
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from PIL.Image import Image

from hwbed.core.errors import InputError
from hwbed.methods.detailmaster.boxes import Box, as_box, whole_pixels
from hwbed.methods.detailmaster.pictures import fingerprint
from hwbed.methods.detailmaster.protocols import Detector, Judge, Matcher

FORMAT_VERSION = 1
_APPLICATION = int.from_bytes(b"hwDM")


@dataclass(frozen=True)
class Panel:
    detector: Detector
    judge: Judge
    matcher: Matcher | None
    store: sqlite3.Connection
    _was_stored: dict[str, bool] = field(default_factory=dict)

    @property
    def reused(self) -> int:
        """The number of replies taken from other runs."""
        return sum(self._was_stored.values())

    def ask(self, image: Image | None, questions: Sequence[str], max_tokens: int) -> list[str]:
        def text(reply: Any) -> str:
            if not isinstance(reply, str):
                raise InputError(f"the judge must reply with text; got {reply!r}.")
            return reply

        return self._replies(
            "judge", image, questions, lambda new: self.judge.ask(image, new, max_tokens), text, max_tokens
        )

    def detect(self, image: Image, names: Sequence[str]) -> list[Box | None]:
        def box(reply: Any) -> Box | None:
            if reply is None:
                return None
            if max(found := as_box(reply)) <= 1:
                raise InputError(f"the detector must give boxes in pixels; got {reply!r}.")
            return whole_pixels(found, image.size)

        found = self._replies("detector", image, names, lambda new: self.detector.detect(image, new), box)
        return [each and tuple(each) for each in found]

    def match(self, image: Image, name: str) -> float:
        def number(reply: Any) -> float:
            if not isinstance(reply, Real) or not math.isfinite(reply):
                raise InputError(f"the matcher must reply with a finite number; got {reply!r}.")
            return float(reply)

        matcher: Any = self.matcher
        (similarity,) = self._replies("matcher", image, [name], lambda new: matcher.match(image, new), number)
        return float(similarity)

    def _replies(
        self,
        role: str,
        image: Image | None,
        texts: Sequence[str],
        call: Callable[[list[str]], Sequence[Any]],
        check: Callable[[Any], Any],
        max_tokens: int = 0,
    ) -> list[Any]:
        about = [role, str(getattr(getattr(self, role), "name", "")), fingerprint(image), max_tokens]
        keys = {text: hashlib.sha256(json.dumps([*about, text]).encode()).hexdigest() for text in texts}
        known = {
            text: json.loads(reply)
            for text, key in keys.items()
            for (reply,) in self.store.execute("SELECT reply FROM replies WHERE key = ?", (key,))
        }
        for text, key in keys.items():
            self._was_stored.setdefault(key, text in known)
        if new := [text for text in keys if text not in known]:
            replies = call(new)
            if isinstance(replies, str) or not hasattr(replies, "__len__") or len(replies) != len(new):
                raise InputError(f"the {role} must return a list of {len(new)} replies; got {replies!r}.")
            known |= zip(new, map(check, replies), strict=True)
            with self.store:
                rows = [(keys[text], json.dumps(known[text])) for text in new]
                self.store.executemany("INSERT OR REPLACE INTO replies VALUES (?, ?)", rows)
        return [known[text] for text in texts]


def require_model(role: str, model: object, *, named: bool) -> None:
    method = {"detector": "detect", "judge": "ask", "matcher": "match"}[role]
    if isinstance(model, type) or not callable(getattr(model, method, None)):
        raise InputError(f"the {role} must be an object with the method `{method}`; got {model!r}.")
    if named and not getattr(model, "name", None):
        raise InputError(f"to keep its replies in a cache, the {role} needs a `name`.")


@contextmanager
def opened_store(cache: str | Path | None) -> Iterator[sqlite3.Connection]:
    try:
        with closing(sqlite3.connect(":memory:" if cache is None else cache, timeout=60)) as store:
            with store:
                store.execute("BEGIN IMMEDIATE")
                if not store.execute("SELECT * FROM sqlite_master").fetchone():
                    store.execute(f"PRAGMA application_id = {_APPLICATION}")
                    store.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                    store.execute("CREATE TABLE replies (key TEXT PRIMARY KEY, reply TEXT)")
            marks = store.execute("SELECT * FROM pragma_application_id, pragma_user_version").fetchone()
            if marks != (_APPLICATION, FORMAT_VERSION):
                problem = f"this is not a cache of replies in format {FORMAT_VERSION}. Name another file."
                raise InputError(problem, where=str(cache))
            yield store
    except sqlite3.Error as error:
        raise InputError(f"cannot keep replies in {cache}: {error}.") from error


@contextmanager
def convened(
    detector: Detector, judge: Judge, matcher: Matcher | None, cache: str | Path | None
) -> Iterator[Panel]:
    require_model("detector", detector, named=cache is not None)
    require_model("judge", judge, named=cache is not None)
    if matcher is not None:
        require_model("matcher", matcher, named=cache is not None)
    with opened_store(cache) as store:
        yield Panel(detector, judge, matcher, store)
