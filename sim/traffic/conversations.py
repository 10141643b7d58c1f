"""Conversations: requests that wait for the last answer, and begin with all that was said before."""

from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from hwbed.core.errors import InputError
from hwbed.core.settings import NonNegative, Settings
from hwbed.sim.traffic.lengths import Lengths
from hwbed.sim.traffic.requests import Traffic

_LONGEST_PAUSE_S = 1e6
_LONGEST_PROMPT = 1_000_000_000


class Pause(Settings):
    """Seconds, or `exponential` and their mean."""

    shorthand: ClassVar[str] = "fixed"

    fixed: NonNegative | None = Field(default=None, le=_LONGEST_PAUSE_S)
    """The same time after every answer."""
    exponential: NonNegative | None = Field(default=None, le=_LONGEST_PAUSE_S)
    """The mean of a time that is as likely to end at every moment."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.fixed is None) == (self.exponential is None):
            raise InputError("give a number of seconds, or {exponential: MEAN}.")
        return self

    def sample(self, count: int, rng: np.random.Generator) -> NDArray[np.float64]:
        if self.exponential is None:
            return np.full(count, self.fixed, float)
        return rng.exponential(self.exponential, count)


class Conversation(Settings):
    """Makes the requests turns of conversations, as in chat or an agent's loop."""

    turns: Lengths | None = None
    """How many requests a conversation has."""
    think_s: Pause | None = None
    """From the end of an answer to the next turn. By default none, or a trace's time between the two."""

    @model_validator(mode="after")
    def _has_a_turn(self) -> Self:
        if self.turns is not None and self.turns.fixed == 0:
            raise InputError("a conversation has at least one turn.", key=("turns",))
        return self


def drawn_conversations(turns: Lengths, sizes: Sequence[int], rng: np.random.Generator) -> NDArray[np.int32]:
    """Number each request's conversation. The last of each phase is cut short where the phase ends."""
    opens = np.zeros(sum(sizes), bool)
    for start, size in zip(np.cumsum(sizes) - sizes, sizes, strict=True):
        later = np.cumsum(turns.sample(size, rng), dtype=np.int64)
        opens[start] = True
        opens[start + later[later < size]] = True
    return np.cumsum(opens, dtype=np.int32) - 1


def first_turns(conversation: NDArray[np.int32]) -> NDArray[np.bool]:
    """Mark where each conversation starts, among requests that are grouped by conversation."""
    return np.asarray(np.diff(conversation, prepend=-1) != 0)


def whole_prompts(
    added: NDArray[np.int32], outputs: NDArray[np.int32], conversation: NDArray[np.int32], system_tokens: int
) -> NDArray[np.int32]:
    """Return each turn's prompt: the system prompt, the earlier turns and their answers, and what it adds."""
    said = added.astype(np.int64) + outputs
    before = np.cumsum(said) - said
    prompts = system_tokens + before - before[first_turns(conversation)][conversation] + added
    if prompts.max() > _LONGEST_PROMPT:
        message = f"a conversation grows past {_LONGEST_PROMPT:,} tokens. Give it fewer or shorter turns."
        raise InputError(message, key=("workload", "conversation"))
    return np.asarray(prompts, np.int32)


def recorded_conversations(trace: Traffic, labels: NDArray[np.int64], *, by_column: bool) -> Traffic:
    """Return a trace's requests grouped by conversation, in the order in which those start.

    A negative label is no conversation. A prompt too short to hold the last turn starts a new one.
    Unless the labels come `by_column`, they number a text's records, whose turns have no times of their own.
    """
    order = np.argsort(labels, kind="stable")
    inputs, outputs, labels = trace.input_tokens[order], trace.output_tokens[order], labels[order]
    follows = np.append(False, (labels[1:] == labels[:-1]) & (labels[1:] >= 0))
    shrinks = follows & (inputs < np.roll(inputs + outputs, 1))
    opens = ~follows | shrinks
    opener = order[opens][np.cumsum(opens) - 1]  # each turn's first request, as a row of the trace
    grouped = np.argsort(opener, kind="stable")
    notes, arrival_s, think_s = list(trace.notes), None, None
    if trace.arrival_s is not None:
        arrival_s = trace.arrival_s[opener[grouped]]
    if trace.arrival_s is not None and by_column:
        think_s = np.where(opens, 0.0, np.diff(trace.arrival_s[order], prepend=0.0))[grouped]
    if not follows.any() and by_column:
        notes.append(
            "No two of the trace's requests share an id in `conversation_column`, so none is a turn."
        )
    if shrinks.any():
        notes.append(
            f"{shrinks.sum():,} of the trace's {follows.sum():,} later turns are shorter than the last "
            "prompt and its answer. Each is taken to start a new conversation."
        )
    return Traffic(
        inputs[grouped],
        outputs[grouped],
        arrival_s=arrival_s,
        prefixes=trace.prefixes and trace.prefixes[order[grouped]],
        conversation=np.cumsum(opens[grouped]) - 1,
        think_s=think_s,
        notes=notes,
    )
