"""Writes many seeded answers to one question at once, by the library's own `respond`.

An answer stops at the first prefix that the model has not read. All such prefixes are then read in one pass,
and each answer starts again, with the noise that it has drawn so far.
"""

import random
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from hwbed.core.arrays import Floats
from hwbed.methods.pearl.groups import Groups, tally
from hwbed.methods.pearl.mechanism import Answer, Plan, Readers, Step, Thresholds, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.retrieval import Tokens
from hwbed.methods.shared.language.decoding import Tree

_MOST_ROWS = 16
"""With more distinct passages one answer fills a batch, and a cache of all the answers would be large."""


class _UnreadError(Exception):
    """Its argument is the prefix that an answer needs next."""


class Attempt(Noise):
    """One seeded answer. It remembers its noise, so starting it again is quick."""

    def __init__(self, plan: Plan, thresholds: Thresholds, seed: int) -> None:
        super().__init__(plan.rho, random.Random(seed))
        self._plan, self._thresholds = plan, thresholds
        self._drawn: list[Any] = []
        self._used = 0

    def answer(self, groups: Readers) -> Answer:
        self._used = 0
        return respond(groups, self._plan, self._thresholds, self)

    def _remembered(self, draw: Callable[..., Any], *arguments: Any) -> Any:
        if self._used == len(self._drawn):
            self._drawn.append(draw(*arguments))
        self._used += 1
        return self._drawn[self._used - 1]

    def choose(self, utility: Floats, spread: float, rho: float) -> int:
        return int(self._remembered(super().choose, utility, spread, rho))

    def measure(self, values: Floats, sensitivity: float, rho: float) -> Floats:
        noisy: Floats = self._remembered(super().measure, values, sensitivity, rho)
        return noisy

    def order(self, count: int) -> list[int]:
        return list(self._remembered(super().order, count))


class BatchedGroups(Groups):
    _is_rehearsing = False

    def after(self, prefix: Tokens) -> Step:
        if self._is_rehearsing and prefix not in self._steps:
            raise _UnreadError(prefix)
        return super().after(prefix)

    def rehearse(self, attempts: Iterable[Attempt]) -> None:
        """Read every prefix that these answers need, if they can be batched. It changes no answer."""
        if len(self._rows) > _MOST_ROWS or not self._decoder.can_branch:
            return
        if self._path:
            self._start()
        tree, waiting = Tree(self._decoder), self._unread(attempts)
        while waiting:
            for prefix, logits in tree.grow(waiting.values()).items():
                if prefix not in self._steps:
                    self._steps[prefix] = tally(logits[:, : len(self._tokenizer)], self._counts)
            waiting = self._unread(waiting)

    def _unread(self, attempts: Iterable[Attempt]) -> dict[Attempt, Tokens]:
        waiting = {}
        self._is_rehearsing = True
        for attempt in attempts:
            with suppress(Exception):  # It is raised again when that answer is asked for, and stops no other.
                try:
                    attempt.answer(self)
                except _UnreadError as unread:
                    waiting[attempt] = unread.args[0]
        self._is_rehearsing = False
        return waiting
