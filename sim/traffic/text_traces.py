"""Counts the tokens of a trace that is text. Only the counts, and which prompts begin alike, are kept."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.sim.traffic.chats import Chat, Message, chats
from hwbed.sim.traffic.prefixes import Prefixes
from hwbed.sim.traffic.tokenizer import Tokenizer, Tokens, plain_text

UNKNOWN = 0
"""The output length of a request with no answer. An answer has at least the token that ends it."""
_BLOCK = 16
_WEIGHTS = np.random.default_rng(0).integers(2**63, size=_BLOCK + 1, dtype=np.uint64) * 2 + 1
_BATCH_RECORDS, _BATCH_CHARACTERS = 100, 4_000_000
_NOTES = {
    "plain": "{:,} of the trace's prompts are counted as plain text, since the tokenizer has no chat "
    "template that takes them. A server would add a few tokens to each message.",
    "media": "The trace's {:,} images, sounds and files are not counted, so its prompts are too short.",
    "empty": "{:,} of the trace's records are left out, since they have no message with an answer after it.",
}


class _Request(NamedTuple):
    chat: Chat
    record: int
    prompt: str
    is_plain: bool
    answer: str | None


@dataclass
class Counted:
    """A row for each request."""

    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    caps: list[int] = field(default_factory=list)
    """Its `max_tokens`, or 0."""
    records: list[int] = field(default_factory=list)
    """Requests of one record are the turns of a conversation."""
    lines: list[int] = field(default_factory=list)
    columns: dict[str, list[Any]] = field(default_factory=dict)
    blocks: list[NDArray[np.uint64]] = field(default_factory=list)
    tally: Counter[str] = field(default_factory=Counter)

    @property
    def notes(self) -> list[str]:
        return [_NOTES[kind].format(count) for kind, count in self.tally.items() if count]

    def prefixes(self) -> Prefixes | None:
        """Keep only the blocks that two prompts share, which are far fewer."""
        found, counts = np.unique(np.concatenate(self.blocks), return_counts=True)
        if not (counts > 1).any():
            return None
        shared = (own[counts[np.searchsorted(found, own)] > 1].tolist() for own in self.blocks)
        return Prefixes(shared, tokens_per_id=_BLOCK)


def _block_hashes(tokens: Tokens) -> NDArray[np.uint64]:
    """Return for each whole block a number that stands for it and for all that comes before it."""
    whole = tokens[: len(tokens) // _BLOCK * _BLOCK].astype(np.uint64).reshape(-1, _BLOCK)
    own = (whole + 1) @ _WEIGHTS[:_BLOCK] + np.arange(len(whole), dtype=np.uint64)
    for _ in range(2):  # Mixed, so that the same blocks in another order give another sum.
        own = (own ^ (own >> np.uint64(31))) * _WEIGHTS[_BLOCK]
    return np.cumsum(own, dtype=np.uint64)


def _exchanges(chat: Chat, *, are_transcripts: bool) -> Iterator[tuple[Sequence[Message], Message | None]]:
    """Yield the messages of each request in a record, and the answer to them."""
    messages = chat.messages
    is_open = bool(messages) and messages[-1]["role"] != "assistant"
    if chat.is_request or (is_open and (chat.cap or not are_transcripts)):
        yield messages, chat.answer
        return
    for at, (before, message) in enumerate(itertools.pairwise(messages), 1):
        if message["role"] == "assistant" and before["role"] in ("user", "tool"):
            run = itertools.takewhile(lambda each: each["role"] == "assistant", messages[at:])
            yield messages[:at], {"content": "\n".join(map(plain_text, run))}


def _requests(records: Iterator[Chat], tokenizer: Tokenizer, tally: Counter[str]) -> Iterator[_Request]:
    """Where most records end with an answer, one that does not is a conversation that was cut short."""
    first = list(itertools.islice(records, _BATCH_RECORDS))
    answered = sum(each.messages[-1]["role"] == "assistant" for each in first if each.messages)
    has_answers = any(message["role"] == "assistant" for each in first for message in each.messages)
    are_transcripts = 2 * answered >= len(first) or (first[0].is_sharegpt and has_answers)
    for record, chat in enumerate(itertools.chain(first, records)):
        tally.update(media=chat.media, empty=1)
        for turn, (messages, answer) in enumerate(_exchanges(chat, are_transcripts=are_transcripts)):
            prompt = None if chat.is_completion else tokenizer.prompt(messages, chat.tools)
            tally.update(empty=-int(turn == 0), plain=int(prompt is None and not chat.is_completion))
            text = "\n".join(map(plain_text, messages)) if prompt is None else prompt
            yield _Request(chat, record, text, prompt is None, plain_text(answer) if answer else None)


def _batches(requests: Iterable[_Request]) -> Iterator[list[_Request]]:
    batch, characters = [], 0
    for request in requests:
        batch.append(request)
        characters += len(request.prompt)
        if characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield batch


def count_text(path: Path, tokenizer: Tokenizer, columns: Sequence[str], most: int | None) -> Counted:
    """Count the first `most` requests, or all, and keep these `columns` of their records."""
    counted = Counted(columns={name: [] for name in columns})
    for batch in _batches(itertools.islice(_requests(chats(path), tokenizer, counted.tally), most)):
        prompts = tokenizer.encode([each.prompt for each in batch])
        answers = tokenizer.encode([each.answer or "" for each in batch])
        for request, prompt, answer in zip(batch, prompts, answers, strict=True):
            length = len(prompt) + (tokenizer.added_tokens if request.is_plain else 0)
            is_turn = counted.records[-1:] == [request.record]
            follows = is_turn and length >= counted.inputs[-1] + counted.outputs[-1]
            counted.blocks.append(_block_hashes(prompt[:0] if follows else prompt))  # It has its history's.
            counted.inputs.append(length)
            counted.outputs.append(UNKNOWN if request.answer is None else len(answer) + 1)
            counted.caps.append(request.chat.cap or 0)
            counted.records.append(request.record)
            counted.lines.append(request.chat.line)
            for name, values in counted.columns.items():
                values.append(request.chat.fields.get(name))
    if not counted.inputs:
        raise InputError(
            "no record has a request: a user's message, with any answer after it.", where=str(path)
        )
    return counted
