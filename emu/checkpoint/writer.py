"""Writes a checkpoint's tensors, holding one layer in memory at a time."""

import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.emu.arrays import as_floats, require_finite
from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.plan import Layer
from hwbed.emu.checkpoint.readers import Contents
from hwbed.emu.checkpoint.shards import FLOATS, ShardWriter, Slot, Stored
from hwbed.emu.checkpoint.source import SINGLE, Source
from hwbed.emu.codec import Prepared, dequantize
from hwbed.emu.formats.qsnr import Energy, energy, pooled
from hwbed.emu.models.fused import fused_groups
from hwbed.emu.models.layers import kept_row, layer_report, quantized_row
from hwbed.emu.quantized import Quantized
from hwbed.emu.scaled import FP8, quantize_fp8

if TYPE_CHECKING:
    import pandas as pd

_VALUES_RESTORED_AT_ONCE = 1 << 21


class Writer:
    """Takes the layers that were rounded elsewhere, in any order, and rounds the rest to nearest."""

    def __init__(self, source: Source, contents: Contents, place: Callable[[str], Path]) -> None:
        self._source, self._contents, self._format = source, contents, contents.format
        self._packed: dict[str, list[Layer]] = {}
        for layer in contents.layers:
            if layer.format:
                self._packed.setdefault(layer.tensor.name, []).append(layer)
        scaled = {layer.name: layer for layer in contents.layers if layout.has_tensor_scale(layer)}
        groups = [(name,) for name in scaled] if contents.separate_scales else fused_groups(scaled)
        self._groups = {name: [scaled[each] for each in group] for group in groups for name in group}
        self._peak = functools.cache(lambda layer: self._prepared(layer, layer.read()).peak)
        self._tensor_scales: dict[str, float] = {}
        self._input_peaks: dict[str, float] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self._shards, count = ShardWriter(), len(source.shards)
        self.index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
        for number, shard in enumerate(source.shards, 1):
            file = SINGLE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            slots = dict(slot for tensor in shard for slot in self._slots(tensor))
            self._shards.start(place(file), slots)
            self.index["weight_map"] |= dict.fromkeys(slots, file)
            self.index["metadata"]["total_size"] += sum(slot.bytes for slot in slots.values())

    def _slots(self, tensor: Stored) -> Iterator[tuple[str, Slot]]:
        if tensor.name not in self._packed:
            yield tensor.name, tensor
        for layer in self._packed.get(tensor.name, ()):
            yield from layout.packed_slots(layer, self._contents.activations).items()

    def put(self, layer: Layer, q: Quantized, method: str) -> None:
        self._put_fp4(layer, layer.read(), q, self._format.scale_from(q.tensor_scale).divisor, method)

    def finish(self, input_peaks: Mapping[str, float], progress: Callable[[float], None]) -> None:
        """Write all that has not been put. `input_peaks` has each W4A4 layer's largest input."""
        total, done = sum(tensor.bytes for tensor in self._source.tensors.values()), 0
        for tensor in self._source.tensors.values():
            if tensor.name not in self._packed:
                self._shards.put(tensor.name, _checked_pieces(tensor))
            for layer in self._packed.get(tensor.name, ()):
                if layer.name not in self._rows:
                    self._round_to_nearest(layer)
            done += tensor.bytes
            progress(done / total)
        for name, (first, *others) in self._groups.items():
            if self._tensor_scales[name] != self._tensor_scales[first.name]:
                raise InputError(f"{name} and {first.name} must share a tensor scale. Use --method rtn.")
            if self._contents.activations:
                peak = self._input_peaks[name] = max(input_peaks[each.name] for each in (first, *others))
                divisor = layout.input_format(self._format).scale_for(peak).divisor
                self._shards.put(name + layout.INPUT_DIVISOR, [np.array(divisor, np.float32)])
        self._shards.finish()

    def _round_to_nearest(self, layer: Layer) -> None:
        if layer.format == FP8:
            weight = layer.read()
            scaled = quantize_fp8(weight, _place(layer))
            self._shards.put(layer.name + layout.WEIGHT, [scaled.codes])
            self._shards.put(layer.name + layout.SCALES, [scaled.scales])
            return self._record(layer, energy(weight, scaled.values()), 0.0, FP8, "rtn")
        group = self._groups.get(layer.name, [])
        shared_peak = max(map(self._peak, group)) if len(group) > 1 else 0.0
        weight = layer.read()
        prepared = self._prepared(layer, weight)
        scale = self._format.scale_for(max(prepared.peak, shared_peak))
        self._put_fp4(layer, weight, prepared.quantized(scale), scale.divisor, "rtn")

    def _prepared(self, layer: Layer, weight: NDArray[Any]) -> Prepared:
        return Prepared(as_floats(weight, _place(layer)), self._format, "numba", _place(layer))

    def _put_fp4(self, layer: Layer, weight: NDArray[Any], q: Quantized, divisor: Any, method: str) -> None:
        self._shards.put(layer.name + layout.PAYLOAD, [q.payload])
        self._shards.put(layer.name + layout.SCALES, [q.scales])
        if layout.has_tensor_scale(layer):
            self._shards.put(layer.name + layout.DIVISOR, [np.array(divisor, np.float32)])
        self._tensor_scales[layer.name] = float(q.tensor_scale)
        self._record(layer, _loss(weight, q), q.e1m2_share, self._format.name, method)

    def _record(self, layer: Layer, loss: Energy, e1m2_share: float, format: str, method: str) -> None:
        row = quantized_row(layer.name, layer.shape, loss, e1m2_share)
        self._rows[layer.name] = row | {"format": format, "method": method}

    def report(self) -> "pd.DataFrame":
        rows = {}
        for layer in self._contents.layers:
            if layer.format:
                rows[layer.name] = self._rows[layer.name] | {"input_peak": self._input_peaks.get(layer.name)}
            elif layer.stack:  # It was not cut, so it has one row.
                name = layer.tensor.name.removesuffix(layout.WEIGHT)
                rows[name] = kept_row(name, layer.tensor.shape, layer.kept_because)
            else:
                rows[layer.name] = kept_row(layer.name, layer.shape, layer.kept_because)
        more: dict[str, Any] = {
            key: [row.get(key) for row in rows.values()] for key in ("format", "method", "input_peak")
        }
        return layer_report(list(rows.values())).assign(**more).astype({"input_peak": float})

    def manifest(self) -> layout.Manifest:
        packed = [layer for layer in self._contents.layers if layer.format]
        return layout.Manifest(
            format_version=1,
            format=self._format.name,
            block_size=self._format.block_size,
            hadamard_seed=self._format.hadamard_seed,
            tensor_scales=self._tensor_scales,
            transposed=tuple(layer.name for layer in packed if layer.transposed and not layer.stack),
            fp8=tuple(layer.name for layer in packed if layer.format == FP8),
            stacks={layer.tensor.name: layer.stack for layer in packed if layer.stack},
            activations=self._contents.activations,
            input_peaks=self._input_peaks,
        )


def _place(layer: Layer) -> str:
    name = (
        layer.name + layout.WEIGHT if layer.stack else layer.tensor.name + (".T" if layer.transposed else "")
    )
    return f"{layer.tensor.path}, {name}"


def _checked_pieces(tensor: Stored) -> Iterator[NDArray[Any]]:
    """Yield a kept tensor. Masks may hold Inf, but no weight may."""
    for piece in tensor.pieces():
        if tensor.name.endswith(layout.WEIGHT) and tensor.dtype in FLOATS:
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
