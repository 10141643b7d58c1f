"""Reads a quantized checkpoint: ours, or one from compressed-tensors, ModelOpt, an FP8 release or gpt-oss."""

import functools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document, read_json
from hwbed.core.models.hf_config import Config
from hwbed.core.settings import validate
from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.encodings import Encoded, Finder
from hwbed.emu.checkpoint.input_schemes import INPUT_PARTS, input_schemes
from hwbed.emu.checkpoint.layout import DIVISOR, PAYLOAD, SCALES, WEIGHT
from hwbed.emu.checkpoint.shards import Stored
from hwbed.emu.checkpoint.source import CONFIG, Source, open_source
from hwbed.emu.formats.block_formats import Format, get_format
from hwbed.emu.models.rounded import InputRounding
from hwbed.emu.quantized import Quantized, checked_tensor_scale

_MODELOPT_CONFIG = "hf_quant_config.json"
_METHODS = ("compressed-tensors", "fp8", "fbgemm_fp8", "mxfp8", "mxfp4", "modelopt")
_ENCODING = re.compile(r"weight_(scale|packed|global_scale)|_scale_inv$|\.(qweight|pre_quant_scale|bitmask)$")
_FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")


class Checkpoint(Mapping[str, NDArray[Any]]):
    """A checkpoint's tensors under their original names and shapes, each read when it is asked for.

    Quantized weights come as float32, and the others as they are stored.
    """

    def __init__(self, model: str | Path) -> None:
        self.source = source = open_source(model)
        self._config, self._manifest = _stated(source), None
        self.format: Format | None
        """The format of its 4-bit blocks, if it has any."""
        if (path := source.companion(layout.MANIFEST)) is not None and source.quantization:
            document = read_json(path, lines=False)
            self._manifest = found = validate(layout.Manifest, document)
            with document.blamed():
                self.format = get_format(
                    found.format, block_size=found.block_size, hadamard_seed=found.hadamard_seed
                )
            weights = list(_ours(source, self._config, found, self.format))
        else:
            weights = _theirs(source, self._config)
            self.format = next((each.format for each in weights if isinstance(each.format, Format)), None)
        self._weights = {each.name: each for each in weights}
        self._stacks = self._manifest.stacks if self._manifest else {}
        self._layers_of = {
            name: [layer + WEIGHT for expert in range(stack.experts) for layer in stack.layers(expert)]
            for name, stack in self._stacks.items()
        }
        cut = {layer for layers in self._layers_of.values() for layer in layers}
        if missing := cut - self._weights.keys():
            raise InputError(f"{min(missing)} is missing.", where=source.name)
        used = {part.name for each in weights for part in each.parts}
        used |= {each.layer + suffix for each in weights for suffix in INPUT_PARTS}
        self._plain = {name: tensor for name, tensor in source.tensors.items() if name not in used}
        for tensor in self._plain.values():
            _require_plain(tensor, source, ours=self._manifest is not None)
        whole = [name for name in self._weights if name not in cut]
        self._names = dict.fromkeys([*whole, *self._stacks, *self._plain])

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self._names:
            raise KeyError(name)
        if name in self._plain:
            return self._plain[name].read()
        if (stack := self._stacks.get(name)) is None:
            return self._weights[name].values()
        rows = np.concatenate([self._weights[layer].values() for layer in self._layers_of[name]])
        stacked = rows.reshape(stack.experts, -1, rows.shape[-1])
        return np.ascontiguousarray(stacked.swapaxes(1, 2)) if stack.transposed else stacked

    def packed(self, name: str) -> Quantized | None:
        """Return a weight's 4-bit blocks, as [outputs, inputs], or None if it is stored in another way.

        Of a stack of experts that hwbed packed, ask for one matrix, such as `experts.0.up_proj.weight`.
        """
        if name not in self._names and name not in self._weights:
            raise KeyError(name)
        weight = self._weights.get(name)
        found = weight.read() if weight is not None and isinstance(weight.format, Format) else None
        return found if isinstance(found, Quantized) else None

    @functools.cached_property
    def formats(self) -> dict[str, str]:
        """The format of each quantized tensor, such as nvfp4, fp8 or int4."""
        found = {name: self._weights[layers[0]].format for name, layers in self._layers_of.items()}
        found |= {name: each.format for name, each in self._weights.items() if name in self._names}
        return {name: each if isinstance(each, str) else each.name for name, each in found.items()}

    @functools.cached_property
    def inputs(self) -> dict[str, InputRounding]:
        """How a server rounds the input of each quantized tensor's layer. Weight-only layers are left out."""
        if self._manifest is None:
            by_layer = input_schemes(self.source, self._config, self._weights.values())
        elif self._manifest.activations:
            by_layer = {each.layer: self._our_input(each, self._manifest) for each in self._weights.values()}
        else:
            return {}
        layers = {name: self._layers_of.get(name, [name]) for name in self.formats}
        found = {name: by_layer.get(each[0].removesuffix(WEIGHT)) for name, each in layers.items()}
        return {name: rounding for name, rounding in found.items() if rounding is not None}

    def _our_input(self, weight: Encoded, manifest: layout.Manifest) -> InputRounding:
        if not isinstance(weight.format, Format):
            return InputRounding("fp8")
        if weight.layer not in manifest.input_peaks and not weight.format.power_of_two_scales:
            raise InputError(
                f"{layout.MANIFEST} has no input peak for {weight.layer}.", where=self.source.name
            )
        return InputRounding(layout.input_format(weight.format), manifest.input_peaks.get(weight.layer))

    @property
    def bits_per_weight(self) -> float:
        """The mean over the quantized weights and the other matrices of numbered layers, scales included."""
        kept = [t for t in self._plain.values() if len(t.shape) > 1 and re.search(r"\.\d+\.", f".{t.name}")]
        stored = [*kept, *(part for each in self._weights.values() for part in each.parts)]
        shapes = [*(t.shape for t in kept), *(each.shape for each in self._weights.values())]
        return 8 * sum(tensor.bytes for tensor in stored) / max(sum(map(math.prod, shapes)), 1)


def _stated(source: Source) -> Config:
    """Return the checkpoint's account of its quantization. ModelOpt's own file is the fuller one."""
    path = source.companion(_MODELOPT_CONFIG)
    if path is not None and source.quantization.get("quant_method") != "compressed-tensors":
        whole = Config(read_json(path, lines=False))
        stated = whole.section("quantization") or whole
        return stated.fixing(
            **{key: value for key, value in source.quantization.items() if key not in stated.written()}
        )
    return Config(Document(source.quantization, {(): f"{source.name}, {CONFIG}"}))


def _ours(source: Source, config: Config, manifest: layout.Manifest, format: Format) -> Iterator[Encoded]:
    finder, transposed = Finder(source, config), set(manifest.transposed)
    suffixes = (PAYLOAD, SCALES) if format.power_of_two_scales else (PAYLOAD, SCALES, DIVISOR)
    for layer, tensor_scale in manifest.tensor_scales.items():
        stored = finder.fp4(layer, format, *suffixes)
        read = functools.partial(_with_exact_scale, stored, tensor_scale)
        yield replace(stored, read=read, transposed=layer in transposed)
    for layer in manifest.fp8:
        yield replace(finder.eight_bits(layer + WEIGHT), transposed=layer in transposed)


def _with_exact_scale(stored: Encoded, tensor_scale: float) -> Quantized:
    q = stored.read()
    assert isinstance(q, Quantized)
    exact = checked_tensor_scale(tensor_scale, q.format, q.name)
    divisor = q.format.scale_from(exact).divisor
    if not np.isclose(q.tensor_scale, divisor, rtol=2**-21, atol=0):
        problem = f"its divisor is {q.tensor_scale}, but {layout.MANIFEST} gives {divisor}. One was changed."
        raise InputError(problem, where=q.name)
    return replace(q, tensor_scale=exact)


def _theirs(source: Source, config: Config) -> list[Encoded]:
    method = config.text("quant_method")
    if method and not method.startswith(_METHODS):
        raise config.error("quant_method", f"hwbed cannot read '{method}'. It reads {', '.join(_METHODS)}.")
    groups = config.part("config_groups")
    named = {each.text("format") for each in (config, *map(groups.part, groups.written()))}
    unstated = not config.written() and any(name.endswith(PAYLOAD) for name in source.tensors)
    if unstated or named & {layout.MIXFP4, layout.OURS_ALONE}:  # The bytes do not tell these from NVFP4.
        problem = (
            f"this is no complete checkpoint: it needs its {CONFIG}, and {layout.MANIFEST} if hwbed wrote it."
        )
        raise InputError(problem, where=source.name)
    transforms = config.part("transform_config").part("config_groups")
    for name in transforms.written():
        applied = transforms.part(name).items("apply")
        if any(
            not isinstance(each, dict) or each.get("location") not in _FOLDED_INTO_WEIGHTS for each in applied
        ):
            raise config.error(
                "transform_config", "hwbed cannot read weights that need a transform at run time."
            )
    if not (weights := list(Finder(source, config).all())):
        for tensor in source.tensors.values():
            _require_plain(tensor, source, ours=False)
        raise InputError("it has no quantized weights that hwbed reads.", where=source.name)
    return weights


def _require_plain(tensor: Stored, source: Source, *, ours: bool) -> None:
    """Refuse a part of an encoding that was not recognised. We copy 8-bit tensors as they are."""
    is_codes = tensor.dtype.startswith("F8") or (
        tensor.dtype in ("U8", "I8") and tensor.name.endswith(WEIGHT)
    )
    if _ENCODING.search(tensor.name) or (is_codes and not ours):
        raise InputError(
            f"{tensor.name} is part of a quantized weight that is incomplete, or that hwbed cannot read.",
            where=source.name,
        )
