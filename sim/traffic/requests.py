"""Requests as arrays: the one form of traffic that the engines take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.core.errors import InputError
from hwbed.sim.traffic.prefixes import Prefixes

LATEST_S = 1e9
"""The engines count whole nanoseconds in 64 bits. This limit, 31 years, is well inside that."""


@dataclass(frozen=True, init=False, eq=False)
class Traffic:
    """Requests in the order of sending.

    Open loop: give `arrival_s`, in order. Closed loop: give `concurrency`, one number or one per
    request; a request is sent once fewer than that many are in flight. With neither, every
    request is sent at time 0. `prefixes` says which prompts begin alike. `notes` say what was assumed in
    reading a trace, and join a run's warnings.

    Requests with the same number under `conversation` are its turns. Each is sent `think_s` after the answer
    to the last, whatever its `arrival_s`, and its prompt begins with the last one's prompt and answer.
    `concurrency` then counts conversations.
    """

    input_tokens: NDArray[np.int32]
    output_tokens: NDArray[np.int32]
    arrival_s: NDArray[np.float64] | None
    concurrency: NDArray[np.int32] | None
    prefixes: Prefixes | None
    conversation: NDArray[np.int32] | None
    think_s: NDArray[np.float64] | None
    notes: tuple[str, ...]

    def __init__(
        self,
        input_tokens: ArrayLike,
        output_tokens: ArrayLike,
        *,
        arrival_s: ArrayLike | None = None,
        concurrency: ArrayLike | None = None,
        prefixes: Prefixes | None = None,
        conversation: ArrayLike | None = None,
        think_s: ArrayLike | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        if np.ndim(input_tokens) != 1 or not (count := int(np.size(input_tokens))):
            raise InputError("expected a list with a length for each request.", key=("input_tokens",))
        if arrival_s is not None and concurrency is not None:
            raise InputError("give arrival_s or concurrency, not both.")
        times = None
        if arrival_s is not None:
            times = _column("arrival_s", arrival_s, count, 0).astype(float, copy=False)
        if times is not None and (times[1:] < times[:-1]).any():
            raise InputError("the times must be in order.", key=("arrival_s",))
        if prefixes is not None and not (isinstance(prefixes, Prefixes) and len(prefixes) == count):
            raise InputError(f"expected Prefixes, with ids for all {count:,} requests.", key=("prefixes",))
        if think_s is not None and conversation is None:
            raise InputError("it applies only with `conversation`.", key=("think_s",))
        vars(self).update(
            conversation=None if conversation is None else _counts("conversation", conversation, count, 0),
            think_s=None if think_s is None else _column("think_s", think_s, count, 0).astype(float),
            prefixes=prefixes,
            notes=tuple(notes),
            input_tokens=_counts("input_tokens", input_tokens, count, 0),
            output_tokens=_counts("output_tokens", output_tokens, count, 0),
            arrival_s=times,
            concurrency=None if concurrency is None else _counts("concurrency", concurrency, count, 1),
        )
        if conversation is not None:
            self._require_growing_prompts()

    def previous_turns(self) -> NDArray[np.int32]:
        """Return for each request the one whose answer it waits for, or -1."""
        previous = np.full(len(self), -1, np.int32)
        if self.conversation is not None:
            order = np.argsort(self.conversation, kind="stable")
            follows = np.diff(self.conversation[order]) == 0
            previous[order[1:][follows]] = order[:-1][follows]
        return previous

    def _require_growing_prompts(self) -> None:
        previous = self.previous_turns()
        history = np.where(previous < 0, 0, (self.input_tokens + self.output_tokens)[previous])
        if (short := self.input_tokens < history).any():
            row = int(short.argmax())
            raise InputError(
                f"a turn's prompt holds the last prompt and its answer. Request {row} has "
                f"{self.input_tokens[row]:,} tokens, and those were {history[row]:,}.",
                key=("input_tokens",),
            )

    def __len__(self) -> int:
        return len(self.input_tokens)

    def __getitem__(self, chosen: slice | NDArray[np.bool]) -> Self:
        return type(self)(
            self.input_tokens[chosen],
            self.output_tokens[chosen],
            arrival_s=None if self.arrival_s is None else self.arrival_s[chosen],
            concurrency=None if self.concurrency is None else self.concurrency[chosen],
            prefixes=None if self.prefixes is None else self.prefixes[chosen],
            conversation=None if self.conversation is None else self.conversation[chosen],
            think_s=None if self.think_s is None else self.think_s[chosen],
            notes=self.notes,
        )


def _column(name: str, values: ArrayLike, count: int, least: int) -> NDArray[np.float64]:
    column = np.asarray(values)
    if column.shape not in ((), (count,)) or column.dtype.kind not in "iuf":
        raise InputError(f"expected one number, or one for each of the {count:,} requests.", key=(name,))
    column = np.require(np.full(count, column) if column.ndim == 0 else column, requirements=["C", "W"])
    if not (column.min() >= least and column.max() <= 1e9):
        row = int(np.argmin((column >= least) & (column <= 1e9)))
        raise InputError(f"must be from {least} to 1e9; request {row} has {column[row]}.", key=(name,))
    return column


def _counts(name: str, values: ArrayLike, count: int, least: int) -> NDArray[np.int32]:
    column = _column(name, values, count, least)
    if column.dtype.kind == "f" and (fractional := column % 1 != 0).any():
        row = int(fractional.argmax())
        raise InputError(f"must be whole numbers; request {row} has {column[row]}.", key=(name,))
    return column.astype(np.int32, copy=False)
