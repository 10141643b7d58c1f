"""A model's file: safetensors, with a versioned JSON header under the metadata key `hwbed.tft_dsg`."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.core.settings import FormatVersion2, Settings
from hwbed.methods.shared.tensor_files import read_tensors
from hwbed.methods.tft_dsg.options import Design

_KEY = "hwbed.tft_dsg"
FINGERPRINT = "text_fingerprint"
"""The tensor by which a wrong text encoder is noticed."""


class Header(Settings):
    format_version: FormatVersion2
    text_encoder: str
    design: Design
    """Version 1 has no `scale`, and its lengths are as given."""


def encode(header: Header, tensors: Mapping[str, Tensor]) -> bytes:
    plain = {name: value.cpu().contiguous() for name, value in tensors.items()}
    return safetensors.torch.save(plain, {_KEY: header.model_dump_json()})


def read(path: Path) -> tuple[Header, dict[str, Tensor]]:
    header, tensors = read_tensors(path, _KEY, Header, "a saved Grounder")
    if FINGERPRINT not in tensors or not all(each.isfinite().all() for each in tensors.values()):
        raise InputError("its weights are incomplete, or not finite.", where=str(path))
    return header, tensors
