"""Scenario files: the common keys, overrides, and the sweep's product."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field

from hwbed.core.documents import SHORTHAND, Document, inline, parse_yaml
from hwbed.core.errors import InputError, Key, suggest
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
    base = Document({k: v for k, v in document.data.items() if k not in Common.model_fields}, document.places)
    with document.blamed():
        for key in base.data:
            if key not in model.model_fields:
                raise unknown_key(key, [*model.model_fields, *Common.model_fields])
        axes = {name: _axis(document, name) for name, values in common.sweep.items() if values is not None}
        if (size := math.prod(map(len, axes.values()))) > MOST_POINTS:
            raise InputError(f"{size:,} combinations; the limit is {MOST_POINTS:,}.", key=("sweep",))
        require_few_cells(size * common.repeats)
    points = []
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        point = base
        for name in sorted(chosen, key=lambda name: name.count(".")):  # `gpu` first, then `gpu.memory_gb`
            point = point.replacing(tuple(name.split(".")), chosen[name])
        swept = {name: _label(value.data) for name, value in chosen.items()}
        points.append(Point(swept, validate(model, point, sources), point))
    _refuse_unused(points)
    return points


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
    ignored = [dict(point.settings.unused()) for point in points]
    for key in dict.fromkeys(itertools.chain(*ignored)):
        giving = [index for index, point in enumerate(points) if _given(point.document, key)]
        if giving and all(key in ignored[index] for index in giving):
            message = f"no cell uses this setting: {ignored[giving[0]][key]}. Remove it."
            raise InputError(message, where=points[giving[0]].document.place(key), key=key)
