"""Watches each layer's inputs on a text, for the scales that W4A4 stores and for GPTQ."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.emu.calibrated.gptq import gptq, rotated, rotation
from hwbed.emu.calibrated.walk import Device, Stage, Walk
from hwbed.emu.formats.block_formats import Format
from hwbed.emu.models.matrices import Matrix
from hwbed.emu.models.nearest import Int4, WeightFormat, nearest, peak_of, restored, shared_peaks
from hwbed.emu.models.rounded import Rounded
from hwbed.emu.models.taps import Tap, tapped
from hwbed.emu.quantized import Quantized
from hwbed.emu.scaled import Scaled

HESSIAN_BYTES = 4 << 30
"""A block whose Hessians take more than this is run several times, for some of them each time."""

Formats = Mapping[str, WeightFormat | None]
_Part = tuple[str, int | None]
"""A layer's name, and an expert's number if the layer is a stack."""


def input_peaks(
    model: nn.Module,
    windows: Any,
    formats: Formats,
    *,
    device: Device = None,
    progress: Callable[[float], None] = unwatched,
) -> dict[str, float]:
    """Return the largest magnitude in each layer's input, after any rotation, with nothing rounded.

    A layer's experts all get the largest of theirs. A layer that the text never reaches is left out.
    """
    walk = Walk(model, windows, [name for name, format in formats.items() if format], device)
    peaks: dict[str, float] = {}
    for stage in walk.stages():
        watchers = [_Watcher(each, formats[name], None) for name, each in stage.matrices.items()]
        with tapped((each.matrix, each) for each in watchers):
            stage.advance()
        peaks |= _peaks(watchers)
        del watchers
        progress(stage.share_done)
    return peaks


def gptq_layers(
    model: nn.Module,
    windows: Any,
    formats: Formats,
    *,
    separate_scales: bool = False,
    peaks: dict[str, float] | None = None,
    device: Device = None,
    progress: Callable[[float], None] = unwatched,
) -> Iterator[Rounded]:
    """Yield every 4-bit layer that the text reaches, rounded by GPTQ. The model is left as it is.

    Each block is calibrated on the outputs of the rounded blocks before it. An expert is calibrated on the
    tokens that are routed to it, and rounded to nearest if there are none. `peaks` is filled with what
    `input_peaks` would give on those same inputs.
    """
    walk = Walk(model, windows, [name for name, format in formats.items() if format], device)
    for stage in walk.stages():
        originals = {name: walk.matrices[name] for name in stage.matrices}
        shared = {} if separate_scales else shared_peaks(originals.values(), formats)
        rounder = _StageRounder(stage, originals, formats, shared, walk.device)
        yield from rounder.rounded({} if peaks is None else peaks)
        if stage.is_copy:
            stage.advance()
        progress(stage.share_done)


@dataclass
class _Hessian:
    total: Tensor
    parts: list[_Part]
    """Those that take this input, as q, k and v do. The first one's calls are counted."""
    tokens: int = 0


class _Hessians:
    """Sums x·xᵀ for as many of the wanted parts as fit in memory, in the order that they are called."""

    def __init__(self, wanted: set[_Part], device: torch.device) -> None:
        self._wanted, self._device, self._room = wanted, device, HESSIAN_BYTES
        self._latest: tuple[Tensor, int, _Hessian] | None = None
        self._by_part: dict[_Part, _Hessian] = {}
        self.found: list[_Hessian] = []
        self.are_all_here = True

    def add(self, part: _Part, x: Tensor) -> None:
        if part not in self._wanted or (hessian := self._by_part.get(part) or self._new(part, x)) is None:
            return
        if part == hessian.parts[0]:
            rows = x.reshape(-1, x.shape[-1]).to(self._device, torch.float32)
            hessian.total.addmm_(rows.T, rows)
            hessian.tokens += len(rows)
            self._latest = x, _version(x), hessian

    def _new(self, part: _Part, x: Tensor) -> _Hessian | None:
        width = x.shape[-1]
        if self._latest is not None and self._latest[0] is x and self._latest[1] == _version(x):
            hessian = self._latest[2]
        elif self.found and 4 * width**2 > self._room:
            self.are_all_here = False
            return None
        else:
            self._room -= 4 * width**2
            hessian = _Hessian(torch.zeros(width, width, dtype=torch.float32, device=self._device), [])
            self.found.append(hessian)
        hessian.parts.append(part)
        self._by_part[part] = hessian
        return hessian


def _version(x: Tensor) -> int:
    """Return a count that grows when the tensor is changed in place."""
    return 0 if x.is_inference() else x._version


class _Watcher(Tap):
    def __init__(self, matrix: Matrix, format: WeightFormat | None, hessians: _Hessians | None) -> None:
        self.matrix, self._hessians = matrix, hessians
        self._mixing = rotation(format, matrix.weight.device) if isinstance(format, Format) else None
        self.peak: Tensor | None = None

    def before(self, x: Tensor, expert: int | None) -> Tensor:
        if x.numel():
            peak = rotated(x.float(), self._mixing).abs().max()
            self.peak = peak if self.peak is None else torch.maximum(self.peak, peak)
            if self._hessians is not None:
                self._hessians.add((self.matrix.name, expert), x)
        return x


def _peaks(watchers: list[_Watcher]) -> dict[str, float]:
    """Experts that are modules of their own share their peak, as those of a stack do."""
    keys = {each.matrix.name: re.sub(r"experts\.\d+\.", "experts.", each.matrix.name) for each in watchers}
    found: dict[str, float] = {}
    for each in watchers:
        if each.peak is not None:
            name, peak = each.matrix.name, float(each.peak)
            if not math.isfinite(peak):
                raise InputError(
                    f"the input of {name} is {peak} on the calibration text. "
                    "Check the weights before it for NaN and Inf."
                )
            found[keys[name]] = max(found.get(keys[name], 0.0), peak)
    return {name: found[key] for name, key in keys.items() if key in found}


@dataclass
class _StageRounder:
    stage: Stage
    originals: Mapping[str, Matrix]
    formats: Formats
    shared: Mapping[str, float]
    device: torch.device

    def rounded(self, peaks: dict[str, float]) -> Iterator[Rounded]:
        parts = [(name, expert) for name, each in self.originals.items() for expert in each.experts]
        left = {part for part in parts if isinstance(self.formats[part[0]], Format | Int4)}
        for name, expert in parts:
            if (name, expert) not in left:
                self._to_nearest(name, expert)
        reached: dict[str, float] | None = None
        while True:
            hessians = _Hessians(left, self.device)
            watchers = [
                _Watcher(each, self.formats[name], hessians) for name, each in self.stage.matrices.items()
            ]
            with tapped((each.matrix, each) for each in watchers):
                self.stage.run()
            reached = _peaks(watchers) if reached is None else reached
            for hessian in hessians.found:
                yield from self._by_gptq(hessian)
                left -= set(hessian.parts)
                hessian.total = torch.empty(0)
            if hessians.are_all_here:
                break
        peaks |= reached
        for name, expert in parts:
            if (name, expert) in left and name in reached:
                yield self._to_nearest(name, expert)

    def _by_gptq(self, hessian: _Hessian) -> Iterator[Rounded]:
        """Layers with the same input, format and tensor scale are rounded as one matrix, which is faster."""
        if not hessian.total.isfinite().all():
            raise InputError(f"the inputs of {hessian.parts[0][0]} are too large for GPTQ in float32.")
        for (format, peak), alike in itertools.groupby(hessian.parts, self._format_and_peak):
            parts = list(alike)
            weights = [self.originals[name].part(expert) for name, expert in parts]
            whole, start = gptq(torch.cat(weights), hessian.total, hessian.tokens, format, peak), 0
            for (name, expert), weight in zip(parts, weights, strict=True):
                yield self._applied(Rounded(name, _rows(whole, slice(start, start + len(weight))), expert))
                start += len(weight)

    def _format_and_peak(self, part: _Part) -> tuple[Any, float]:
        name, expert = part
        format, matrix = self.formats[name], self.originals[name]
        if name in self.shared:
            return format, self.shared[name]
        if isinstance(format, Format):
            return format, peak_of(matrix.part(expert), format, matrix.part_name(expert))
        return format, 0.0

    def _to_nearest(self, name: str, expert: int | None) -> Rounded:
        matrix, format = self.originals[name], self.formats[name]
        assert format is not None
        weight = nearest(matrix.part(expert), format, self.shared.get(name), matrix.part_name(expert))
        return self._applied(Rounded(name, weight, expert))

    def _applied(self, rounded: Rounded) -> Rounded:
        if self.stage.is_copy:
            values = torch.as_tensor(restored(rounded.weight))
            self.stage.matrices[rounded.layer].part(rounded.expert).copy_(values)
        return rounded


def _rows(whole: Quantized | Scaled, rows: slice) -> Quantized | Scaled:
    if isinstance(whole, Scaled):
        return replace(whole, codes=whole.codes[rows], scales=whole.scales[rows])
    return replace(whole, payload=whole.payload[rows], scales=whole.scales[rows])
