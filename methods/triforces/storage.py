"""A model's file: safetensors, with a versioned JSON header under the metadata key `hwbed.triforces`."""

import json
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from hwbed.core.documents import Document
from hwbed.core.errors import InputError
from hwbed.core.files import unreadable
from hwbed.core.settings import FormatVersion, Settings, validate
from hwbed.methods.triforces.options import Architecture

_KEY = "hwbed.triforces"


class Header(Settings):
    format_version: FormatVersion
    network: str
    streams: tuple[str, ...]
    architecture: Architecture


def encode(header: Header, tensors: Mapping[str, Tensor]) -> bytes:
    copies = {name: value.cpu().contiguous().clone() for name, value in tensors.items()}  # Some may be tied.
    return save(copies, {_KEY: header.model_dump_json()})


def read(path: Path) -> tuple[Header, dict[str, Tensor]]:
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[_KEY])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not iterable)
    except OSError as error:
        raise unreadable(path, error) from error
    except (SafetensorError, KeyError, ValueError) as error:
        raise InputError("this is not a TriForces model, or it is cut short.", where=str(path)) from error
    header = validate(Header, Document(fields, {(): str(path)}))
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("its weights are not finite.", where=str(path))
    return header, tensors
