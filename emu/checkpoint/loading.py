"""Reads a packed checkpoint: ours, or an NVFP4 or MXFP4 one from compressed-tensors or ModelOpt."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.io.documents import read_json
from hwbed.core.settings import validate
from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.layout import DIVISOR, PAYLOAD, SCALES
from hwbed.emu.checkpoint.source import open_source
from hwbed.emu.codec import dequantize
from hwbed.emu.formats.block_formats import FORMATS, get_format
from hwbed.emu.quantized import Quantized, checked_tensor_scale, require_valid_scales

_MODELOPT = (".weight", SCALES, ".weight_scale_2")
_FOREIGN = {layout.NVFP4: "nvfp4-compressed-tensors", layout.MXFP4: "mxfp4"}


class Checkpoint(Mapping[str, NDArray[Any]]):
    """A checkpoint's tensors under their original names and shapes, each read when it is asked for.

    Packed weights come as float32, and the others as they are stored.
    """

    def __init__(self, model: str | Path) -> None:
        source = open_source(model)
        self._model, self._tensors = str(model), source.tensors
        self._manifest: layout.Manifest | None = None
        self._suffixes: tuple[str, ...] = (PAYLOAD, SCALES, DIVISOR)
        config = source.config.get("quantization_config")
        stated = str(config.get("format")) if isinstance(config, dict) else None
        manifest = next((file for file in source.companions if file.name == layout.MANIFEST), None)
        if manifest is not None and stated is not None:
            document = read_json(manifest, lines=False)
            self._manifest = found = validate(layout.Manifest, document)
            with document.blamed():
                self.format = get_format(
                    found.format, block_size=found.block_size, hadamard_seed=found.hadamard_seed
                )
        elif stated in _FOREIGN:
            self.format = FORMATS[_FOREIGN[stated]]
        elif any(name.endswith(_MODELOPT[2]) for name in self._tensors):
            self.format, self._suffixes = FORMATS["nvfp4-modelopt"], _MODELOPT
        else:
            raise InputError(
                f"this is no complete checkpoint of `hwbed quantize`, which has config.json and "
                f"{layout.MANIFEST}, nor an NVFP4 or MXFP4 one of compressed-tensors or ModelOpt.",
                where=self._model,
            )
        marker = _MODELOPT[2] if self._suffixes == _MODELOPT else PAYLOAD
        self._suffixes = self._suffixes[: 2 if self.format.power_of_two_scales else 3]
        layers = [name.removesuffix(marker) for name in self._tensors if name.endswith(marker)]
        parts = {layer + suffix for layer in layers for suffix in self._suffixes}
        listed = {layer + PAYLOAD for layer in self._manifest.tensor_scales} if self._manifest else set()
        if missing := (parts | listed) - self._tensors.keys():
            raise InputError(f"{min(missing)} is missing.", where=self._model)
        self._packed = {f"{layer}.weight": layer for layer in layers}
        self._names = dict.fromkeys([*self._packed, *(name for name in self._tensors if name not in parts)])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> NDArray[Any]:
        if (q := self.packed(name)) is None:
            return self._tensors[name].read()
        transposed = self._manifest is not None and self._packed[name] in self._manifest.transposed
        return np.ascontiguousarray(dequantize(q).T) if transposed else dequantize(q)

    def packed(self, name: str) -> Quantized | None:
        """Return a weight's bytes, as [outputs, inputs], or None if it is not quantized."""
        if name not in self._names:
            raise KeyError(name)
        if (layer := self._packed.get(name)) is None:
            return None
        payload, scales, *rest = (self._tensors[layer + suffix].read() for suffix in self._suffixes)
        where = f"{self._model}, {name}"
        tensor_scale = stored = checked_tensor_scale(rest[0] if rest else 1, self.format, where)
        if self._manifest is not None:
            tensor_scale = checked_tensor_scale(
                self._manifest.tensor_scales.get(layer, []), self.format, where
            )
            divisor = self.format.scale_from(tensor_scale).divisor
            if not np.isclose(stored, divisor, rtol=2**-21, atol=0):
                raise InputError(
                    f"its divisor is {stored}, but {layout.MANIFEST} gives {divisor}. One was changed.",
                    where=where,
                )
        q = Quantized(payload, scales, tensor_scale, self.format, where)
        require_valid_scales(q)
        return q
