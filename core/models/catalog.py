"""Finds a model: by shipped name, as a `config.json` or its folder, or on the Hugging Face Hub."""

import dataclasses
import functools
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, suggest
from hwbed.core.io.documents import Document, inline, read_json, read_yaml
from hwbed.core.io.files import PathText
from hwbed.core.models.from_config import model_from_config
from hwbed.core.models.hub import as_named, fetch_file, is_hub_id
from hwbed.core.models.model import Model
from hwbed.core.settings import Sources


@functools.cache
def _catalog() -> Document:
    return read_yaml(Path(str(resources.files("hwbed.core.models") / "models.yaml")))


def shipped_models() -> list[str]:
    return list(_catalog().data)


def shipped_config(name: str) -> dict[str, Any]:
    return dict(_catalog().data[name])


def load_model(model: str | Path) -> Model:
    """Return the model with this shipped name, `config.json`, folder or Hugging Face id."""
    return _find(str(model), Sources())


def _find(name: str, sources: Sources) -> Model:
    if name.lower() in _catalog().data:
        return dataclasses.replace(
            model_from_config(_catalog().part(name.lower()), name.lower()), source=name.lower()
        )
    path = sources.path(name)
    if path.is_dir():
        path /= "config.json"
    if path.exists() or path.suffix == ".json":
        label = path.resolve().parent.name if path.name == "config.json" else path.stem
        name = PathText(path.resolve())
    elif is_hub_id(name):
        path, label = fetch_file(name, "config.json"), as_named(name).name
    else:
        problem = f"'{name}' is not a shipped model, a file, a folder or a Hugging Face id (owner/name)."
        raise InputError(f"{problem} {suggest(name, shipped_models())}")
    sources.record(path)
    return dataclasses.replace(model_from_config(read_json(path), label), source=name)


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
