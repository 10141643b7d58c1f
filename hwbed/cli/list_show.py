"""The text of `hwbed list` and `hwbed show`."""

import ast
import functools
import inspect
import itertools
import json
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hwbed import catalog
from hwbed.cli.layout import WIDTH, labelled_lines, wrap
from hwbed.core.errors import InputError, suggest
from hwbed.core.hardware.gpu import load_gpu, shipped_gpus
from hwbed.core.io.documents import inline
from hwbed.core.models.catalog import load_model, shipped_config, shipped_models
from hwbed.core.scenario import Common
from hwbed.core.settings import Settings, settings_in


def listing() -> dict[str, dict[str, str]]:
    """Return each kind of name, with a line on each."""
    from hwbed.emu.formats.block_formats import FORMATS

    gpus, models = {}, {}
    for name in shipped_gpus():
        gpu = load_gpu(name)
        gpus[name] = (
            f"{gpu.memory_gb:g} GB, {gpu.memory_bandwidth_gb_s:,g} GB/s, {gpu.tflops.bf16:,g} BF16 TFLOP/s"
        )
    for name in shipped_models():
        model = load_model(name)
        active = f" ({model.active_parameters / 1e9:.1f} B active)" if model.expert_count else ""
        models[name] = (
            f"{model.parameters / 1e9:.1f} B parameters{active}, {model.kv_bytes():,} KV bytes a token"
        )
    return {
        "Scenarios": {name: _about(path) for name, path in catalog.shipped_scenarios().items()},
        "Studies": {
            name: f"from {entry.dist.name}" if entry.dist else "" for name, entry in catalog.studies().items()
        },
        "GPUs": gpus,
        "Models": models,
        "Formats": {name: each.about for name, each in FORMATS.items()},
    }


def _about(scenario: Path) -> str:
    """Return the whole sentences in the file's first line, or else its first sentence."""
    lines = scenario.read_text(encoding="utf-8").splitlines()
    comments = [line.lstrip("# ") for line in itertools.takewhile(lambda line: line.startswith("#"), lines)]
    text = " ".join(comments)
    ends = [found.end() for found in re.finditer(r"[.?](?= |$)", text)] or [len(text)]
    return text[: max((end for end in ends if end <= len(comments[0])), default=ends[0])] if text else ""


def show(name: str, width: int = WIDTH) -> str:
    """Return a shipped scenario, profile or config as it is. A study's settings come as YAML comments."""
    files, studies = catalog.shipped_scenarios() | shipped_gpus(), catalog.studies()
    if name in shipped_models():
        return json.dumps(shipped_config(name), indent=2) + "\n"
    if name not in files and name not in studies:
        raise InputError(
            f"no scenario, study, GPU or model is named '{name}'. {suggest(name, {**files, **studies})}"
        )
    parts = [files[name].read_text(encoding="utf-8")] if name in files else []
    if name in studies:
        settings, seen = catalog.load_study(name).settings, dict[type, str]()
        opening = f"The settings of the {name} study, with their defaults. {_first_line(settings.__doc__)}"
        entries = [*_settings(Common, "", seen), *_settings(settings, "", seen)]
        lines = [*wrap(opening, width - 2), "", *map("".join, labelled_lines(entries, width - 2))]
        parts.append("".join(f"# {line}".rstrip() + "\n" for line in lines))
    return "\n".join(parts)


def field_docs(model: type[Settings]) -> dict[str, str]:
    """Return the docstring under each field. Pydantic can read them too, but then every command waits."""
    own = (_own_docs(each) for each in reversed(model.__mro__) if issubclass(each, Settings))
    return {name: text for docs in own for name, text in docs.items()}


@functools.cache
def _own_docs(model: type) -> dict[str, str]:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(model))).body
    except (OSError, TypeError, SyntaxError):  # A plug-in may come without its source.
        return {}
    docs = {}
    for statement, following in itertools.pairwise([*ast.iter_child_nodes(definition), None]):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docs[name] = inspect.cleandoc(text)
    return docs


def _first_line(text: str | None) -> str:
    return inspect.cleandoc(text or "").partition("\n")[0]


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.model_dump(exclude_defaults=True, exclude_unset=True)
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _one_line(value: Any) -> str:
    return json.dumps(value) if isinstance(value, str) and "\n" in value else inline(value)


def _settings(model: type[Settings], prefix: str, seen: dict[type, str]) -> Iterator[tuple[str, str]]:
    """Yield each key with its default, and its description."""
    indent, docs = "  " * prefix.count("."), field_docs(model)
    for name, field in model.model_fields.items():
        inner = settings_in(field.annotation)
        default = None if field.is_required() else _plain(field.get_default(call_default_factory=True))
        value = (
            " (required)"
            if field.is_required()
            else ""
            if default in (None, {}, [])
            else f" {_one_line(default)}"
        )
        about = (
            field.description or docs.get(name) or (_first_line(inner.__doc__) if inner else "")
        ).replace("\n", " ")
        if inner and typing.get_origin(field.annotation) is tuple:
            about = f"A list. {about}"
        if inner in seen:
            about = f"{about} Keys as under {seen[inner]}."
        yield f"{indent}{name}:{value}", about.strip()
        if inner and inner not in seen:
            seen[inner] = prefix + name
            yield from _settings(inner, f"{prefix}{name}.", seen)
