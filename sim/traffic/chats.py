"""The requests in a file of text: ShareGPT, chat `messages`, and OpenAI's batches and logs.

No message here repeats any of that text.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hwbed.core.errors import InputError
from hwbed.core.io.files import NOT_UTF8, OTHER_ENCODING, TextFile
from hwbed.core.io.json_text import is_json, json_records
from hwbed.core.io.tables.binary import is_parquet, opened_parquet
from hwbed.core.io.tables.reader import MOST_ROWS

Message = dict[str, Any]
Record = Mapping[str, Any]

_MESSAGES = ("messages", "conversations", "conversation", "input", "prompt")
_WRAPPERS = ("body", "request", "payload", "params")
_ANSWERS = ("response", "body", "choices", "message", "output", "completion", "chosen")
_CAPS = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_MARK = re.compile(rf'"({"|".join(_MESSAGES)})"\s*:')
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "ipython"), "tool"),
    "function_call": "assistant",
}
_MEDIA = ("image", "audio", "video", "file", "document")


class Chat(NamedTuple):
    """One record of the file."""

    line: int
    messages: list[Message]
    """Each has a role and its content as one string, and may have reasoning or tool calls."""
    tools: list[Any] | None
    answer: Message | None
    """What a log gives beside the request."""
    cap: int | None
    is_request: bool
    """It is one request, with its history. Otherwise it may be a whole conversation."""
    is_sharegpt: bool
    is_completion: bool
    """Its prompt is sent as it is, without the chat template."""
    media: int
    """How many images, sounds and files it has."""
    fields: dict[str, Any]
    """The record's single values, by dotted name, among which a time or an id may be."""


def _decoded(value: Any) -> Any:
    """Logs and tables often keep a list or an object as a string of JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def _is_a_count(key: str, value: str) -> bool:
    """A log of lengths may have a column named `input`, and quote its numbers."""
    return key == "input" and re.fullmatch(r"[\d\s.,]+", value) is not None


def _request_in(record: Record) -> tuple[Record, str] | None:
    """Return the part of a record that has the messages, and their key."""
    for key in _MESSAGES:
        value = record.get(key)
        if isinstance(value, list) or (isinstance(value, str) and not _is_a_count(key, value)):
            return record, key
    inner = (_decoded(record.get(key)) for key in _WRAPPERS)
    return next(filter(None, (_request_in(each) for each in inner if isinstance(each, dict))), None)


def _call(call: Any) -> Message:
    """Servers give a template the arguments as an object."""
    if not isinstance(call, dict):
        raise InputError("a tool call must be an object.")
    function = call["function"] if isinstance(call.get("function"), dict) else call
    arguments = _decoded(function.get("arguments") or function.get("input") or {})
    own = {"name": str(function.get("name", "")), "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": own}


def _parts(content: Any) -> Iterator[tuple[str, Any]]:
    """Yield each part of a message's content, after its kind: text, reasoning, call or media."""
    if isinstance(content, list):
        for part in content:
            yield from _parts(part)
    elif isinstance(content, dict):
        kind = str(content.get("type", ""))
        if any(name in kind or name in content for name in _MEDIA) and not content.get("text"):
            yield "media", 1
        elif kind in ("tool_use", "function_call"):
            yield "call", _call(content)
        elif kind in ("thinking", "reasoning"):
            yield "reasoning", str(content.get("thinking") or content.get("text") or "")
        elif key := next((key for key in ("text", "content", "refusal") if key in content), None):
            yield from _parts(content[key])
        else:
            yield "text", json.dumps(content, ensure_ascii=False, default=str)
    elif content is not None:
        yield "text", str(content)


def _message(item: Any, role: str = "") -> Message:
    """`role` is that of an item that names none."""
    if not isinstance(item, dict):
        raise InputError("each message must be an object, with `role` and `content`, or `from` and `value`.")
    if item.get("type") in ("function_call", "reasoning"):  # the Responses API's items
        item = {"role": "assistant", "content": item}
    elif item.get("type") == "function_call_output":
        item = {"role": "tool", "content": item.get("output")}
    role = str(item.get("role") or item.get("from") or role).strip().lower()
    key = next((key for key in ("content", "value", "text") if item.get(key) is not None), None)
    calls = item.get("tool_calls") or ([item["function_call"]] if item.get("function_call") else [])
    if role not in _ROLES:
        raise InputError("a message's role is missing, or is none of system, user, assistant and tool.")
    if not (calls or item.keys() & {"content", "value", "text"}) or not isinstance(calls, list):
        raise InputError("a message needs `content` or `value`, or a list of `tool_calls`.")
    parts = list(_parts(item[key] if key else None))
    found = {
        kind: [part for own, part in parts if own == kind] for kind in ("text", "reasoning", "call", "media")
    }
    reasoning = item.get("reasoning_content") or item.get("reasoning") or "\n".join(found["reasoning"])
    more = {
        "reasoning_content": str(reasoning),
        "tool_calls": [*map(_call, calls), *found["call"]],
        "media": len(found["media"]),
        **{name: item.get(name) for name in ("name", "tool_call_id")},
    }
    message = {"role": _ROLES[role], "content": "\n".join(found["text"])}
    return message | {name: value for name, value in more.items() if value}


def _answer(value: Any) -> Message | None:
    """Find the answer in a response of any of these APIs."""
    if isinstance(value, str) and not isinstance(_decoded(value), dict):
        return {"role": "assistant", "content": value}
    value = _decoded(value)
    if isinstance(value, list):
        is_choices = any(isinstance(each, dict) and "type" not in each for each in value[:1])
        return _answer(value[0]) if is_choices else _message({"content": value}, "assistant")
    if not isinstance(value, dict):
        return None
    for key in _ANSWERS:
        if value.get(key):
            return _answer(value[key])
    is_message = any(value.get(key) is not None for key in ("content", "text", "tool_calls"))
    if is_message:
        return _message(value, "assistant")
    return _answer("") if any(value.get(key) == "" for key in _ANSWERS) else None


def single_values(record: Record, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from single_values(value, f"{prefix}{key}.")
        elif not isinstance(value, list) and key not in (*_MESSAGES, *_ANSWERS, "system", "instructions"):
            yield f"{prefix}{key}", value


def _chat(line: int, record: Record) -> Chat:
    if not (found := _request_in(record)):
        raise InputError("this record has no `messages`, `conversations` or `prompt`, as the first has.")
    request, key = found
    items = request[key] if key in ("prompt", "input") else _decoded(request[key])
    if isinstance(items, str) and key not in ("prompt", "input"):
        raise InputError(f"`{key}` must be a list of messages.")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    system = request.get("system") or request.get("instructions") or request.get("instruction")
    messages = [
        _message(item) for item in [*([{"role": "system", "content": system}] if system else []), *items]
    ]
    answer = _answer({name: record.get(name) for name in _ANSWERS if name != "body"})
    cap = next((request[name] for name in _CAPS if request.get(name) is not None), None)
    if cap is not None and not re.fullmatch(r"[1-9]\d{0,8}(\.0+)?", str(cap).strip()):
        raise InputError("`max_tokens` must be a whole number from 1 to 999,999,999.")
    is_open = bool(messages) and messages[-1]["role"] != "assistant"
    tools = _decoded(request.get("tools") or request.get("functions"))
    return Chat(
        line,
        messages,
        tools if isinstance(tools, list) and tools else None,
        answer,
        None if cap is None else int(float(cap)),
        is_request=is_open and (request is not record or answer is not None or key in ("prompt", "input")),
        is_sharegpt=key.startswith("conversation"),
        is_completion=key == "prompt" and isinstance(request[key], str),
        media=sum(message.pop("media", 0) for message in messages),
        fields=dict(single_values(record)),
    )


def _records(path: Path) -> Iterator[tuple[int, Record]]:
    if is_parquet(path):
        with opened_parquet(path) as table:
            rows = (row for batch in table.iter_batches(256) for row in batch.to_pylist())
            yield from enumerate(rows, 1)
        return
    file = TextFile.at(path, most_lines=MOST_ROWS)
    if file.encoding == OTHER_ENCODING:
        raise InputError(NOT_UTF8, where=str(path))
    with file.text() as stream:
        for line, record in json_records(path, iter(lambda: stream.read(1 << 20) + stream.readline(), "")):
            lists = [value for value in record.values() if isinstance(value, list)]
            is_envelope = len(lists) == 1 and not _request_in(record)  # as in {"data": [...]}
            if is_envelope and all(isinstance(each, dict) for each in lists[0]):
                yield from ((line, each) for each in lists[0])
            else:
                yield line, record


def first_fields(path: Path) -> dict[str, Any] | None:
    """Return the single values of a file's first record, if that has text to count."""
    if path.is_dir():
        return None
    if not is_parquet(path):
        # A glance spares other traces a pass.
        with TextFile(path, OTHER_ENCODING, False, 0).text() as stream:
            start = stream.read(1 << 20).replace("\0", "").lstrip("\xff\xfe\xef\xbb\xbf")
        if not (is_json(start) and _MARK.search(start.replace('\\"', '"'))):
            return None
    for _, record in itertools.islice(_records(path), 1):
        return dict(single_values(record)) if _request_in(record) else None
    return None


def chats(path: Path) -> Iterator[Chat]:
    for number, (line, record) in enumerate(_records(path), 1):
        try:
            yield _chat(line, record)
        except InputError as error:
            place = f"record {number}" if is_parquet(path) else f"line {line}, record {number}"
            raise InputError(error.message, where=f"{path}, {place}") from None
