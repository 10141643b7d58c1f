"""Finds a model: by shipped name, as a `config.json` or its folder, or on the Hugging Face Hub."""

import functools
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, suggest
from hwbed.core.io.documents import Document, inline, read_json, read_yaml
from hwbed.core.io.files import PathText
from hwbed.core.models.from_config import model_from_config
from hwbed.core.models.hub import as_named, fetch_file, fetch_if_present, is_hub_id
from hwbed.core.models.model import Model
from hwbed.core.settings import Sources

SIDECAR = "hf_quant_config.json"
"""Where ModelOpt states the precision of a checkpoint whose config does not."""


@functools.cache
def _catalog() -> Document:
    return read_yaml(Path(str(resources.files("hwbed.core.models") / "models.yaml")), is_shipped=True)


def shipped_models() -> list[str]:
    return list(_catalog().data)


def shipped_config(name: str) -> dict[str, Any]:
    return dict(_catalog().data[name])


def load_model(model: str | Path) -> Model:
    """Return the model with this shipped name, `config.json`, folder or Hugging Face id."""
    return _find(str(model), Sources())


def _find(name: str, sources: Sources) -> Model:
    if name.lower() in _catalog().data:
        return replace(model_from_config(_catalog().part(name.lower()), name.lower()), source=name.lower())
    path = sources.path(name)
    if path.is_dir():
        path /= "config.json"
    if path.exists() or path.suffix == ".json":
        path = path.parent.resolve() / path.name  # In the Hub's cache, the file is a link out of its folder.
        label = path.parent.name if path.name == "config.json" else path.stem
        return replace(_read(path, _sidecar_beside(path), label, sources), source=PathText(path))
    if not is_hub_id(name):
        problem = f"'{name}' is not a shipped model, a file, a folder or a Hugging Face id (owner/name)."
        raise InputError(f"{problem} {suggest(name, shipped_models())}")
    path, sidecar = fetch_file(name, "config.json"), fetch_if_present(name, SIDECAR)
    model = _read(path, sidecar.path, as_named(name).name, sources)
    if sidecar.certain or model.quantization:
        return replace(model, source=name)
    note = f"Hugging Face could not be asked whether {name} has an {SIDECAR}, so its weights count as 16-bit."
    return replace(model, source=name, notes=(*model.notes, note))


def _sidecar_beside(path: Path) -> Path | None:
    """`NAME_config.json` goes with `NAME_hf_quant_config.json`, so that one folder can hold many models."""
    sidecar = path.with_name(path.name.removesuffix("config.json") + SIDECAR)
    return sidecar if sidecar.exists() else None


def _read(config: Path, sidecar: Path | None, label: str, sources: Sources) -> Model:
    def described(lines: bool) -> Model:
        beside = read_json(sidecar, lines=lines) if sidecar else None
        return model_from_config(read_json(config, lines=lines), label, beside)

    for path in filter(None, (config, sidecar)):
        sources.record(path)
    with suppress(InputError):  # Finding each key's line is slow, and only an error needs it.
        return described(lines=False)
    return described(lines=True)


def _setting(value: Any, info: ValidationInfo) -> Model:
    if isinstance(value, Model):
        return value
    if not isinstance(value, str | Path):
        raise InputError("expected a model's name, path or id, with no keys inside it.")
    name, sources = value if isinstance(value, str) else inline(value), Sources.of(info)
    return sources.once("model", name, lambda: _find(name, sources))


def _summary(model: Model) -> dict[str, Any]:
    """What a run records of a model. The digest changes with any part of the description."""
    return {
        "name": model.name,
        "source": model.source,
        "layers": model.layers,
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "weight_bytes": model.weight_bytes,
        "quantization": model.quantization,
        "digest": model.digest,
    }


ModelSetting = Annotated[Model, PlainValidator(_setting), PlainSerializer(_summary)]
