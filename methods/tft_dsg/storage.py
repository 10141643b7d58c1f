"""A model's file: safetensors, with a versioned JSON header under the metadata key `hwbed.tft_dsg`."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from hwbed.core.documents import Document
from hwbed.core.errors import InputError
from hwbed.core.files import unreadable
from hwbed.core.settings import FormatVersion, Settings, validate
from hwbed.methods.tft_dsg.options import Design

_KEY = "hwbed.tft_dsg"
FINGERPRINT = "text_fingerprint"
"""The tensor by which a wrong text encoder is noticed."""


class Header(Settings):
    format_version: FormatVersion
    text_encoder: str
    design: Design


def encode(header: Header, tensors: Mapping[str, Tensor]) -> bytes:
    plain = {name: value.cpu().contiguous() for name, value in tensors.items()}
    return safetensors.torch.save(plain, {_KEY: header.model_dump_json()})


def read(path: Path) -> tuple[Header, dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            document = Document(json.loads((file.metadata() or {})[_KEY]), {(): str(path)})
    except OSError as error:
        raise unreadable(path, error) from error
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError("this is not a saved Grounder, or it is cut short.", where=str(path)) from error
    header, tensors = validate(Header, document), safetensors.torch.load_file(path)
    if FINGERPRINT not in tensors or not all(each.isfinite().all() for each in tensors.values()):
        raise InputError("its weights are incomplete, or not finite.", where=str(path))
    return header, tensors
