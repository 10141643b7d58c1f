"""YAML and JSON documents that remember the line of each value."""

import copy
import io
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError, ReusedAnchorWarning, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.scalarbool import ScalarBoolean

from hwbed.core.errors import InputError, Key
from hwbed.core.io.files import read_text
from hwbed.core.io.json_text import MOST_DEPTH, TOO_DEEP, json_value

SHORTHAND = "<shorthand>"
"""Where a bare value goes once a key is set inside it: `scheduler: eb`, then `scheduler.theta`."""

MOST_YAML_BYTES = 1_000_000
MOST_JSON_BYTES = 100_000_000
MOST_VALUES, MOST_CHARACTERS = 200_000, 10_000_000
"""Of a YAML document, once its aliases are expanded."""
_MOST_BYTES_FOR_LINES = 100_000


@dataclass(frozen=True)
class Document:
    """Plain data, and for each key the place that it came from."""

    data: Any
    places: Mapping[Key, str] = field(default_factory=dict)

    def place(self, key: Key) -> str:
        """Return where `key` was written, or else the nearest key around it."""
        for length in range(len(key), -1, -1):
            if key[:length] in self.places:
                return self.places[key[:length]]
        return ""

    def part(self, *key: str | int) -> Self:
        data = self.data
        for step in key:
            data = data[step]
        inside = {k[len(key) :]: place for k, place in self.places.items() if k[: len(key)] == key}
        return type(self)(data, {(): self.place(key), **inside})

    def without(self, *key: str) -> Self:
        data = copy.deepcopy(self.data)
        type(self)(data).part(*key[:-1]).data.pop(key[-1], None)
        return type(self)(data, self.places)

    def replacing(self, key: Key, value: Self) -> Self:
        """Return a copy with `value` at `key`. Numbers in `key` index lists."""
        places = dict(self.places)

        def put(node: Any, rest: Key, done: Key) -> Any:
            if not rest:
                for stale in [k for k in places if k[: len(done)] == done]:
                    del places[stale]
                places.update({(*done, *k): place for k, place in value.places.items()})
                return value.data
            step = rest[0]
            if isinstance(node, list):
                if not str(step).isdecimal() or int(step) >= len(node):
                    message = f"this is a list of {len(node)}, counted from 0, and has no item '{step}'."
                    raise InputError(message, where=value.place(()), key=done)
                index = int(step)
                return [*node[:index], put(node[index], rest[1:], (*done, index)), *node[index + 1 :]]
            if not isinstance(node, dict):
                node = {} if node is None else {SHORTHAND: node}
            places.setdefault((*done, step), value.place(()))
            return {**node, step: put(node.get(step), rest[1:], (*done, step))}

        return type(self)(put(self.data, key, ()), places)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give this document's file and line to input errors that have only a key."""
        try:
            yield
        except InputError as error:
            error.where = error.where or self.place(error.key)
            raise


def _text(path: Path, most_bytes: int) -> str:
    """A Markdown fence around the document is emptied, so that lines keep their numbers."""
    text = read_text(path, most_bytes=most_bytes)
    if text.lstrip().startswith("```"):
        text = re.sub(r"(?m)^```.*", "", text)
    if not text.strip():
        raise InputError("the file is empty.", where=str(path))
    return text


def read_yaml(path: Path, *, is_shipped: bool = False) -> Document:
    text = path.read_text(encoding="utf-8") if is_shipped else _text(path, MOST_YAML_BYTES)
    return _mapping(parse_yaml(text.replace("\u00a0", " "), str(path)), path)


def read_json(path: Path, *, lines: bool = True) -> Document:
    """Read a mapping. Knowing each key's line is slow, so large files do without."""
    text = _text(path, MOST_JSON_BYTES)
    data = json_value(path, text)
    places: Mapping[Key, str] = {(): str(path)}
    if lines and len(text) <= _MOST_BYTES_FOR_LINES:
        with suppress(InputError):  # JSON is YAML, nearly always, and only the YAML parser keeps lines.
            places = parse_yaml(text.replace("\t", " "), str(path)).places
    return _mapping(Document(data, places), path)


def _mapping(document: Document, path: Path) -> Document:
    if not isinstance(document.data, dict):
        raise InputError("expected a mapping of keys to values.", where=str(path))
    return document


def _check_nodes(root: Node, text: str, name: str) -> None:
    """Refuse what would be misread, or too large once expanded, before any of it is built."""
    values = characters = 0
    waiting = [(root, 1)]
    while waiting:
        node, depth = waiting.pop()
        values, problem = values + 1, ""
        if isinstance(node, ScalarNode):
            characters += len(node.value)
            start = node.start_mark.index
            if re.fullmatch(r"0\d\d", node.value) and re.fullmatch(r"\d,", text[max(start - 2, 0) : start]):
                problem = f"',{node.value}' starts a new item here. Write numbers without thousands marks."
        elif depth > MOST_DEPTH:
            problem = f"{TOO_DEEP} Does an alias hold itself?"
        elif isinstance(node, MappingNode):
            if not all(isinstance(key, ScalarNode) for key, _ in node.value):
                problem = "a key must be a word or a number, not a list or a mapping."
            characters += sum(len(key.value) for key, _ in node.value)
            waiting += [(value, depth + 1) for _, value in node.value]
        else:
            waiting += [(item, depth + 1) for item in node.value]
        if problem:
            raise InputError(problem, where=f"{name}, line {node.start_mark.line + 1}")
        if values + len(waiting) > MOST_VALUES or characters > MOST_CHARACTERS:
            size = (
                f"{MOST_CHARACTERS:,} characters"
                if characters > MOST_CHARACTERS
                else f"{MOST_VALUES:,} values"
            )
            raise InputError(f"more than {size} once aliases are expanded.", where=name)


def _load(text: str, name: str) -> Any:
    if text.count(",") + text.count("\n") > MOST_VALUES:  # Parsing that many would take seconds.
        raise InputError(f"more than {MOST_VALUES:,} values or lines.", where=name)
    yaml = YAML()
    yaml.max_depth = MOST_DEPTH + 1  # It counts the innermost value. Before 0.19, it runs out of stack.
    try:
        with warnings.catch_warnings(action="ignore", category=ReusedAnchorWarning):  # YAML allows it.
            root = yaml.compose(text)
    except RecursionError:
        raise InputError(TOO_DEEP, where=name) from None
    if root is None:
        return None
    _check_nodes(root, text, name)
    try:
        return yaml.constructor.construct_document(root)
    except (AssertionError, AttributeError, LookupError, TypeError):  # as from `!!int` before no number
        raise InputError(
            "a YAML tag or merge does not fit its value. Write a plain value.", where=name
        ) from None


def parse_yaml(text: str, name: str) -> Document:
    places: dict[Key, str] = {(): name}

    def plain(node: Any, key: Key) -> Any:
        if isinstance(node, dict | list):
            lines = getattr(getattr(node, "lc", None), "data", None) or {}
            items = {}
            for step, value in node.items() if isinstance(node, dict) else enumerate(node):
                inner = (*key, str(step) if isinstance(node, dict) else step)
                places[inner] = f"{name}, line {lines[step][0] + 1}" if step in lines else places[key]
                if inner[-1] in items:  # as 1 and "1" are
                    raise InputError(f'found duplicate key "{step}"; keep one.', where=places[inner])
                items[inner[-1]] = plain(value, inner)
            return items if isinstance(node, dict) else list(items.values())
        if isinstance(node, bool | ScalarBoolean):
            return bool(node)
        if node is not None and not isinstance(node, int | float | str) and hasattr(node, "tag"):
            raise InputError("YAML tags are not supported. Write a plain value.", where=places[key], key=key)
        kind = next((kind for kind in (int, float) if isinstance(node, kind)), str)
        return None if node is None else kind(node)

    try:
        return Document(plain(_load(text, name), ()), places)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem)
        if isinstance(error, DuplicateKeyError):
            problem = problem.split(" with value")[0] + "; keep one"
        elif "max_depth" in problem:
            raise InputError(TOO_DEEP, where=f"{name}, line {mark.line + 1}") from None
        elif "\\t" in problem:
            problem = "found a tab; indent with spaces"
        elif error.context and error.context_mark:
            problem += f" ({error.context} from line {error.context_mark.line + 1})"
        raise InputError(f"not valid YAML: {problem}.", where=f"{name}, line {mark.line + 1}") from error
    except InputError:
        raise
    except (YAMLError, ValueError) as error:
        raise InputError(f"not valid YAML: {error}.", where=name) from error


def yaml_text(data: Mapping[str, Any]) -> str:
    """Write a document, with lists and mappings of up to three numbers on one line."""

    def styled(node: Any) -> Any:
        if not isinstance(node, dict | list):
            return node
        made = (
            CommentedMap({k: styled(v) for k, v in node.items()})
            if isinstance(node, dict)
            else CommentedSeq(map(styled, node))
        )
        if len(node) <= 3 and all(
            isinstance(item, int | float) for item in (node.values() if isinstance(node, dict) else node)
        ):
            made.fa.set_flow_style()
        return made

    writer, stream = YAML(), io.StringIO()
    writer.width = 10_000
    writer.dump(styled(dict(data)), stream)
    return stream.getvalue()


def inline(value: Any) -> str:
    """Write a value on one line, the way a scenario would."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(inline(item) for item in value) + "]"
    return json.dumps(value) if value is None or isinstance(value, bool) else str(value)
