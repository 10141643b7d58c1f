"""Scenario files: the common keys, overrides, and the sweep's product."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.io.documents import SHORTHAND, Document, inline, parse_yaml
from hwbed.core.remedies import remedied
from hwbed.core.settings import (
    CallerText,
    Count,
    FormatVersion,
    Settings,
    Sources,
    Whole,
    settings_in,
    unknown_key,
    validate,
    why_unused,
)

MOST_POINTS = 100_000
MOST_CELLS = 1_000_000


class Common(Settings):
    """The keys that every scenario has."""

    format_version: FormatVersion = 1
    """The version of the scenario format."""
    study: str
    """The study to run; `hwbed list` names them."""
    seed: Whole = 0
    """Seeds every random stream."""
    repeats: Count = Field(default=1, le=10_000)
    """How many times each cell runs, on different random streams."""
    sweep: dict[str, Any] = Field(default_factory=dict)
    """Dotted keys, each with a list of values. Their product runs."""


@dataclass(frozen=True)
class Point:
    """One combination of the swept values."""

    swept: dict[str, Any]
    settings: Settings
    document: Document


def parse_override(text: str) -> tuple[str, Any]:
    """Split the `KEY=VALUE` of `--set`. The value is YAML."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise InputError("expected KEY=VALUE, such as workload.rate=30.", where=f"--set {text}")
    return key.strip(), parse_yaml(value, f"--set {text}").data


def caller_document(value: Any, place: str) -> Document:
    """Wrap a caller's value, so that its paths start at the working folder."""

    def marked(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {str(key): marked(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple | range):
            return [marked(inner) for inner in item]
        if hasattr(item, "tolist"):
            return marked(item.tolist())
        return CallerText(item) if isinstance(item, str | Path) else item

    return Document(marked(value), {(): place})


def overridden(document: Document, overrides: Mapping[str, Any]) -> Document:
    """Apply overrides, which win over the sweep.

    One that sets a swept key takes that key out of the sweep. One that sets a key inside a swept
    key joins the sweep with a single value, and so applies at every point.
    """
    for name, value in overrides.items():
        key = tuple(name.split(".", 1) if name.startswith("sweep.") else name.split("."))
        sweep = document.data.get("sweep")
        swept = [axis for axis in sweep if sweep[axis] is not None] if isinstance(sweep, dict) else []
        override = caller_document(value, f"--set {name}")
        for axis in swept:
            inner = tuple(axis.split("."))
            if axis == name or (inner[: len(key)] == key and _given(override, inner[len(key) :])):
                document = document.without("sweep", axis)
        if any(name.startswith(f"{axis}.") for axis in swept):
            key, override = ("sweep", name), caller_document([value], f"--set {name}")
        document = document.replacing(key, override)
    return document


def shadowed(document: Document, common: Common) -> list[str]:
    """Warn of mappings that the sweep replaces whole, since their keys look as if they applied."""
    return [
        f"{document.place(key)}: the sweep replaces `{name}` whole, so the keys under it here have no "
        f"effect. To keep one, sweep it too, as in `{name}.KEY: [VALUE]`."
        for name, values in common.sweep.items()
        if values
        and _given(document, key := tuple(name.split(".")))
        and isinstance(document.part(*key).data, dict)
    ]


def read_common(document: Document) -> Common:
    data = {key: value for key, value in document.data.items() if key in Common.model_fields}
    if "study" not in data:
        for key in document.data:
            if suggest(key, ["study"]).startswith("Did"):
                data[key] = document.data[key]  # Report the misspelling, which is the cause.
    return validate(Common, Document(data, document.places))


def expand(document: Document, common: Common, model: type[Settings], sources: Sources) -> list[Point]:
    """Validate every point of the sweep against a study's settings model."""
    base = Document(
        {key: value for key, value in document.data.items() if key not in Common.model_fields},
        {key: place for key, place in document.places.items() if key[:1] != ("sweep",)},
    )
    with document.blamed():
        for key in base.data:
            if key not in model.model_fields:
                unknown = unknown_key(key, [*model.model_fields, *Common.model_fields])
                raise InputError(remedied(unknown, base.data, model, common.study), key=unknown.key)
        axes = {name: _axis(document, name) for name, values in common.sweep.items() if values is not None}
        if (size := math.prod(map(len, axes.values()))) > MOST_POINTS:
            raise InputError(f"{size:,} combinations; the limit is {MOST_POINTS:,}.", key=("sweep",))
        require_few_cells(size * common.repeats)
    documents: dict[tuple[int, ...], Document] = {(): base}  # by the index of each value so far
    order = sorted(axes, key=lambda name: name.count("."))  # `gpu` first, then `gpu.memory_gb`
    for name in order:
        documents = {
            (*chosen, index): point.replacing(tuple(name.split(".")), value)
            for chosen, point in documents.items()
            for index, value in enumerate(axes[name])
        }
    labels = {name: [_label(value.data) for value in values] for name, values in axes.items()}
    points = []
    for indices in itertools.product(*(range(len(values)) for values in axes.values())):
        chosen = dict(zip(axes, indices, strict=True))
        point = documents[tuple(chosen[name] for name in order)]
        swept = {name: labels[name][index] for name, index in chosen.items()}
        try:
            points.append(Point(swept, validate(model, point, sources), point))
        except InputError as error:
            error.message = remedied(error, point.data, model, common.study)
            raise
    _refuse_unused(points)
    return points


def count_points(common: Common) -> int:
    return math.prod(len(values) for values in common.sweep.values() if isinstance(values, list))


def require_few_cells(count: int) -> None:
    if count > MOST_CELLS:
        message = (
            f"with their repeats, {count:,} cells or more; the limit is {MOST_CELLS:,}. Split the sweep."
        )
        raise InputError(message, key=("sweep",))


def as_written(data: Any, model: type[Settings] | None) -> Any:
    """Return overridden data as a user would write it, with each shorthand under its key."""
    if isinstance(data, list):
        return [as_written(item, model) for item in data]
    if not isinstance(data, dict) or model is None:
        return data
    inner = {name: settings_in(field.annotation) for name, field in model.model_fields.items()}
    return {model.shorthand if k == SHORTHAND else k: as_written(v, inner.get(k)) for k, v in data.items()}


def _axis(document: Document, name: str) -> list[Document]:
    key = ("sweep", name)
    values = document.part(*key).data
    if name in Common.model_fields:
        raise InputError("this key cannot be swept. For several seeds, set `repeats`.", key=key)
    if not isinstance(values, list) or not values:
        remedy = "Write nested keys with dots, as in `workload.rate: [10, 20]`."
        raise InputError(f"expected a list of values, got {inline(values)}. {remedy}", key=key)
    labels = [_label(value) for value in values]
    if len(set(labels)) < len(labels):
        twice = next(label for label, count in Counter(labels).items() if count > 1)
        raise InputError(f"{twice} is listed twice. To run it again, set `repeats`.", key=key)
    axis = document.part(*key)
    return [axis.part(index) for index in range(len(values))]


def _label(value: Any) -> Any:
    return value if isinstance(value, int | float) and not isinstance(value, bool) else inline(value)


def _given(document: Document, key: Key) -> bool:
    try:
        return document.part(*key).data is not None
    except (KeyError, IndexError, TypeError):
        return False


def _refuse_unused(points: Sequence[Point]) -> None:
    """Refuse a key that is ignored at every point that gives it."""

    @functools.cache
    def ignored(index: int) -> dict[Key, str]:
        return dict(points[index].settings.unused())

    first_giving: dict[Key, int] = {}
    used: set[Key] = set()
    for index, point in enumerate(points):  # Once every key is known to be used, a point needs no asking.
        for key in _keys(point.document.data):
            if key not in used:
                first_giving.setdefault(key, index)
                if key not in ignored(index):
                    used.add(key)
    for key, index in first_giving.items():
        if key not in used:
            key = next(each for each in ignored(index) if each in first_giving and each not in used)
            message = f"no cell uses this setting: {why_unused(ignored(index)[key])}"
            raise InputError(message, where=points[first_giving[key]].document.place(key), key=key)


def _keys(data: Any, around: Key = ()) -> Iterator[Key]:
    for step, value in data.items() if isinstance(data, dict) else enumerate(data):
        if value is not None:
            yield (key := (*around, step))
            if isinstance(value, dict | list):
                yield from _keys(value, key)
