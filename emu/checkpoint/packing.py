"""Quantizes a safetensors checkpoint, holding one tensor in memory at a time."""

import functools
import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.io.csv_writer import csv_bytes
from hwbed.core.study import unwatched
from hwbed.emu.arrays import as_floats, require_finite
from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.plan import Layer, plan
from hwbed.emu.checkpoint.shards import FLOATS, Slot, Stored, shard_writer
from hwbed.emu.checkpoint.source import CONFIG, INDEX, SINGLE, open_source
from hwbed.emu.checkpoint.staging import new_checkpoint, require_empty
from hwbed.emu.codec import Prepared, dequantize
from hwbed.emu.formats.block_formats import Format, get_format
from hwbed.emu.formats.qsnr import Energy, energy, pooled
from hwbed.emu.models.layers import kept_row, layer_report, quantized_row
from hwbed.emu.quantized import Quantized

if TYPE_CHECKING:
    import pandas as pd

_VALUES_RESTORED_AT_ONCE = 1 << 21


def quantize_checkpoint(
    model: str | Path,
    format: str | Format,
    out: str | Path,
    *,
    keep: str | Iterable[str] = (),
    separate_scales: bool = False,
    progress: Callable[[float], None] = unwatched,
) -> "pd.DataFrame":
    """Write a packed checkpoint to the new or empty folder `out`, and return the report on its layers.

    `model` is a folder, an index, a .safetensors file or a Hugging Face id. Projections that vLLM
    joins share one tensor scale, unless `separate_scales`. `progress` gets the share of bytes done.
    """
    format, out = get_format(format), Path(out).expanduser()
    require_empty(out)
    source = open_source(model)
    if source.config.get("quantization_config") or any(
        name.endswith(layout.SCALES) for name in source.tensors
    ):
        raise InputError(f"{model} is quantized already. Start from its 16-bit checkpoint.")
    layers = plan(source, format, keep)
    packer = _Packer(layers, format, separate_scales)
    total, done, size = sum(tensor.bytes for tensor in source.tensors.values()), 0, 0
    count, files = len(source.shards), dict[str, str]()
    with new_checkpoint(out) as place:
        for number, shard in enumerate(source.shards, 1):
            file = SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            slots = {name: slot for tensor in shard for name, slot in packer.slots(tensor).items()}
            with shard_writer(place(file), slots) as put:
                for tensor in shard:
                    packer.write(tensor, put)
                    done += tensor.bytes
                    progress(done / total)
            files |= dict.fromkeys(slots, file)
            size += sum(slot.bytes for slot in slots.values())
        for companion in source.companions:
            if companion.name not in (CONFIG, layout.MANIFEST):
                shutil.copyfile(companion, place(companion.name))
        report = layer_report([packer.rows[name] for name in layers])
        place(layout.REPORT).write_bytes(csv_bytes(report))
        documents = {INDEX: {"metadata": {"total_size": size}, "weight_map": files}} if count > 1 else {}
        documents[layout.MANIFEST] = packer.manifest().model_dump()
        # Last, since readers take a folder with a config for a model.
        documents[CONFIG] = source.config | {
            "quantization_config": layout.quantization_config(format, layers.values())
        }
        for name, document in documents.items():
            place(name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    return report


class _Packer:
    def __init__(self, layers: Mapping[str, Layer], format: Format, separate_scales: bool) -> None:
        self._format, self._separate_scales = format, separate_scales or format.power_of_two_scales
        self._layers = {name: layer for name, layer in layers.items() if not layer.kept_because}
        self._fused: dict[str, list[Layer]] = {}
        for layer in self._layers.values():
            self._fused.setdefault(layer.fused_name, []).append(layer)
        self._peak = functools.cache(lambda layer: self._prepared(layer, layer.read()).peak)
        self._tensor_scales: dict[str, float] = {}
        self.rows = {
            name: kept_row(layer.name, layer.shape, layer.kept_because) for name, layer in layers.items()
        }

    def slots(self, tensor: Stored) -> Mapping[str, Slot]:
        layer = self._layers.get(tensor.name)
        return layout.packed_slots(layer, self._format) if layer else {tensor.name: tensor}

    def write(self, tensor: Stored, put: Callable[..., None]) -> None:
        if (layer := self._layers.get(tensor.name)) is None:
            return put(tensor.name, _checked_pieces(tensor))
        group = [] if self._separate_scales else self._fused[layer.fused_name]
        shared_peak = max(map(self._peak, group)) if len(group) > 1 else 0.0
        weight = layer.read()
        prepared = self._prepared(layer, weight)
        scale = self._format.scale_for(max(prepared.peak, shared_peak))
        q = prepared.quantized(scale)
        arrays = q.payload, q.scales, np.array(scale.divisor)  # MXFP4 has no slot for the divisor.
        for name, array in zip(self.slots(tensor), arrays, strict=False):
            put(name, [array])
        self._tensor_scales[layer.name] = float(q.tensor_scale)
        self.rows[tensor.name] = quantized_row(layer.name, layer.shape, _loss(weight, q), q.e1m2_share)

    def _prepared(self, layer: Layer, weight: NDArray[Any]) -> Prepared:
        name = f"{layer.tensor.path}, {layer.tensor.name}{'.T' if layer.transposed else ''}"
        return Prepared(as_floats(weight, name), self._format, "numba", name)

    def manifest(self) -> layout.Manifest:
        return layout.Manifest(
            format_version=1,
            format=self._format.name,
            block_size=self._format.block_size,
            hadamard_seed=self._format.hadamard_seed,
            tensor_scales=self._tensor_scales,
            transposed=tuple(layer.name for layer in self._layers.values() if layer.transposed),
        )


def _checked_pieces(tensor: Stored) -> Iterator[NDArray[Any]]:
    """Yield a kept tensor. Masks may hold Inf, but no weight may."""
    for piece in tensor.pieces():
        if tensor.name.endswith(".weight") and tensor.dtype in FLOATS:
            with np.errstate(invalid="ignore"):
                finite = np.isfinite(piece).all()
            if not finite:
                require_finite(tensor.read(), f"{tensor.path}, {tensor.name}")
        yield piece


def _loss(weight: NDArray[Any], q: Quantized) -> Energy:
    step = max(_VALUES_RESTORED_AT_ONCE // weight.shape[1], 1)
    return pooled(
        energy(weight[rows], dequantize(Quantized(q.payload[rows], q.scales[rows], q.tensor_scale, q.format)))
        for rows in (slice(start, start + step) for start in range(0, len(weight), step))
    )
