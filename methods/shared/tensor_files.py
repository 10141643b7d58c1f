"""Reads a model's safetensors file, which describes itself in JSON under one metadata key."""

import json
from pathlib import Path
from typing import TypeVar

import torch

from hwbed.core.errors import InputError, require_packages
from hwbed.core.io.documents import Document
from hwbed.core.io.files import unreadable
from hwbed.core.settings import Settings, validate

Header = TypeVar("Header", bound=Settings)


def read_tensors(
    path: Path, key: str, header: type[Header], what: str
) -> tuple[Header, dict[str, torch.Tensor]]:
    """`what` names the kind of file for errors, as in "a saved ACE sampler"."""
    require_packages(f"loading {what} needs safetensors", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            data = json.loads((file.metadata() or {})[key])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
    except OSError as error:
        raise unreadable(path, error) from error
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError(f"this is not {what}, or it is cut short.", where=str(path)) from error
    return validate(header, Document(data, {(): str(path)})), tensors
