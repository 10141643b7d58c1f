"""The `quantization_config` that we write, so that each reader runs a checkpoint as meant or refuses it.

vLLM 0.36 picks a scheme from a group's `weights` and, for FP4, never reads `format`. transformers 5.27
checks every group against compressed-tensors' schema. So there are three ways to be refused:

- By both: a key inside `weights` that the schema lacks.
- By vLLM alone: a group with a target and no `weights`.
- By transformers alone: a group with no target, and a `format` that the schema lacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hwbed.emu.checkpoint import layout
from hwbed.emu.checkpoint.plan import Layer
from hwbed.emu.checkpoint.targets import Aliases, anywhere, targets
from hwbed.emu.formats.block_formats import FORMATS, Format
from hwbed.emu.models.fused import fused_groups
from hwbed.emu.models.layers import LANGUAGE_HEADS
from hwbed.emu.scaled import FP8

VLLM, TRANSFORMERS = "vLLM", "transformers"
_MARKS: dict[str, dict[str, Any]] = {
    VLLM: {"not_for_vllm": {"targets": ["not_for_vllm"], "weights": None}},
    TRANSFORMERS: {"not_for_transformers": {"targets": [], "format": "experts-that-transformers-misreads"}},
}
_EXPERTS_AS_MODULES = ("llama4", "llama4_text")
"""Families for which transformers builds a module for each expert of a compressed-tensors checkpoint."""


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds, as far as its readers care."""

    layers: Sequence[Layer]
    format: Format
    activations: bool
    separate_scales: bool
    model_type: str

    def having(self, format: object) -> list[Layer]:
        return [layer for layer in self.layers if layer.format == format]

    @property
    def experts(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.unit != layer.name]

    @property
    def has_conv1d(self) -> bool:
        return any(layer.format and layer.transposed and not layer.stack for layer in self.layers)

    @property
    def layout(self) -> str:
        """The name of the 4-bit layers' layout."""
        format = self.format
        if format != FORMATS[format.name] or format.in_sevenths or self.has_conv1d:
            return layout.OURS_ALONE
        if format.power_of_two_scales:
            return layout.MXFP4
        return layout.MIXFP4 if format.has_integers else layout.NVFP4

    @property
    def ours_alone(self) -> str:
        """Why no other program can decode it, if none can."""
        if self.has_conv1d:
            return "it has packed Conv1D layers"
        if self.layout in (layout.NVFP4, layout.MXFP4) or not self.having(self.format):
            return ""
        if self.format.hadamard_seed is not None:
            return "its weights are rotated"
        if self.format != FORMATS[self.format.name]:
            return f"its blocks have {self.format.block_size} values"
        return f"no released server decodes {self.format.name}"


def refusals(contents: Contents) -> dict[str, str]:
    """Return the readers that will refuse the checkpoint, each with the reason."""
    if contents.ours_alone:
        return dict.fromkeys((VLLM, TRANSFORMERS), contents.ours_alone)
    reasons = {VLLM: _against_vllm(contents), TRANSFORMERS: _against_transformers(contents)}
    return {reader: reason for reader, reason in reasons.items() if reason}


def _against_vllm(contents: Contents) -> str:
    if any(layer.format and layer.stack and not layer.stack.servable for layer in contents.layers):
        return "it reads this family's experts only in their own layout. For vLLM, use --keep experts"
    if contents.separate_scales:
        packed = {layer.name for layer in contents.layers if layer.format}
        groups = fused_groups(layer.name for layer in contents.layers)
        if any(len(group) > 1 and not packed.isdisjoint(group) for group in groups):
            return "it keeps one tensor scale for the layers that it joins. For vLLM, drop --separate-scales"
    if contents.activations:
        return ""
    if any(layer.format == FP8 for layer in contents.experts):
        return "it runs FP8 experts only with rounded inputs. For vLLM, add --activations"
    dense = [layer for layer in contents.having(contents.format) if layer.unit == layer.name]
    if dense and contents.layout == layout.MXFP4:
        return "on Blackwell it would round the inputs too. For vLLM, add --activations, or use nvfp4"
    return ""


def _against_transformers(contents: Contents) -> str:
    """It stacks experts as it loads them, under one group's scheme and with no tensor scales."""
    experts = contents.experts
    if contents.model_type in _EXPERTS_AS_MODULES:
        is_whole = any(layer.stack and not layer.format for layer in experts)
        return "it reads this family's stacked experts only if they are packed" if is_whole else ""
    if any(layer.format and layer.stack for layer in experts):
        return "it cannot be relied on to stack packed experts again"
    if any(layout.has_tensor_scale(layer) for layer in experts):
        return "it ignores the tensor scales of experts"
    formats = {layer.format for layer in experts if not layer.stack}
    if len(formats) > 1 or None in formats:
        return "it expects all experts to be packed alike"
    return ""


def quantization_config(contents: Contents, aliases: Aliases) -> dict[str, Any]:
    layers, groups = contents.layers, []
    four_bits, fp8 = contents.having(contents.format), contents.having(FP8)
    if four_bits:
        groups.append({"targets": ["Linear"], **_fp4_group(contents)})
    if fp8:
        named = targets(fp8, [layer for layer in layers if layer.format != FP8], aliases)
        groups.append({"targets": named if four_bits else ["Linear"], **_fp8_group(contents.activations)})
    config_groups = {f"group_{number}": group for number, group in enumerate(groups)}
    if contents.ours_alone:
        groups[0]["weights"]["only_hwbed_reads_this"] = contents.ours_alone
    else:
        for reader in refusals(contents):
            config_groups |= _MARKS[reader]
    kept = targets(contents.having(None), four_bits + fp8, aliases)
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len(groups) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": config_groups,
        # A tied head has no tensor of its own.
        "ignore": list(dict.fromkeys(["lm_head", *kept, *map(anywhere, LANGUAGE_HEADS)])),
    }


def _fp4_group(contents: Contents) -> dict[str, Any]:
    mx = contents.format.power_of_two_scales
    weights = {
        "num_bits": 4,
        "type": "float",
        "symmetric": True,
        "dynamic": False,
        "group_size": contents.format.block_size,
        "strategy": "group" if mx else "tensor_group",
        "scale_dtype": "torch.uint8" if mx else "torch.float8_e4m3fn",
    }
    inputs = {"input_activations": weights | {"dynamic": True if mx else "local"}}
    return {"weights": weights, **(inputs if contents.activations else {}), "format": contents.layout}


def _fp8_group(activations: bool) -> dict[str, Any]:
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False, "strategy": "channel"}
    inputs = {"input_activations": weights | {"dynamic": True, "strategy": "token"}}
    return {"weights": weights, **(inputs if activations else {}), "format": "float-quantized"}
