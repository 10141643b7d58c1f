"""Methods with several formats, each for the modules that it targets: compressed-tensors and Quark."""

import re
from dataclasses import replace

from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import BF16, Arithmetic, Precision
from hwbed.core.models.precision import FP8, MXFP4, MXFP8, NVFP4, fp8_in_blocks, integers
from hwbed.core.models.quantization import patterns
from hwbed.core.models.quantization.scheme import Module, Scheme, bit_width, block_shape, group_size

_ARITHMETIC: dict[tuple[bool, int], Arithmetic] = {(True, 8): "fp8", (True, 4): "fp4", (False, 8): "int8"}
"""By the activations' format: whether it is floating, and its bits."""


def _floats(bits: int, group: int, arithmetic: Arithmetic) -> Precision:
    known = {(8, 0): FP8, (8, 32): MXFP8, (4, 16): NVFP4, (4, 32): MXFP4}
    other = Precision(f"fp{bits}", bits + (8 / group if group else 0), block=(1, group or 1))
    return replace(known.get((bits, group), other), arithmetic=arithmetic)


def _compressed_format(group: Config) -> Precision:
    weights, activations = group.section("weights"), group.section("input_activations")
    if weights is None:
        return BF16
    arithmetic: Arithmetic = "bf16"
    if activations is not None:
        floating = activations.text("type", weights.text("type")) == "float"
        arithmetic = _ARITHMETIC.get((floating, activations.size("num_bits")), "bf16")
    bits, inputs = bit_width(weights, "num_bits"), group_size(weights, "group_size")
    if weights.text("type") != "float":
        return integers(bits, inputs, zero_points=weights.get("symmetric") is False, arithmetic=arithmetic)
    if bits == 8 and weights.get("block_structure") is not None:
        return replace(fp8_in_blocks(*block_shape(weights, "block_structure")), arithmetic=arithmetic)
    return _floats(bits, inputs, arithmetic)


def compressed_tensors(config: Config) -> Scheme:
    """A target that names a module goes before `Linear`, which covers the experts too, and never the head."""
    groups, budget = config.part("config_groups"), patterns.Budget()
    patterns.check_count(config, "config_groups", len(groups.written()))
    ignored = patterns.names_or_regexes(config, "ignore", budget)
    by_kind = {"linear": BF16, "experts": BF16, "head": BF16}
    by_name = []
    for name in groups.written():
        group = groups.part(name, {"targets": ["Linear"]})
        stored = _compressed_format(group)
        by_name.append((patterns.names_or_regexes(group, "targets", budget), stored))
        if "Linear" in group.texts("targets"):
            by_kind |= {"linear": stored, "experts": stored}
        elif {"FusedMoE", "RoutedExperts"} & set(group.texts("targets")):
            by_name.append((lambda module: module.kind == "experts", stored))

    def precision(module: Module) -> Precision:
        if ignored(module):
            return BF16
        return next((stored for targeted, stored in by_name if targeted(module)), by_kind[module.kind])

    notes = ("The checkpoint's sparse weights are costed as dense.",) if config.get("sparsity_config") else ()
    return Scheme("compressed-tensors", precision, config.get("kv_cache_scheme") is not None, notes)


def _quark_type(tensor: Config) -> tuple[bool, int]:
    """Return whether the type is floating, and its bits."""
    found = re.fullmatch(r"(fp|u?int)([2-8])(_e\dm\d)?", tensor.text("dtype"))
    if not found:
        raise tensor.error("dtype", f"cannot cost Quark's type '{tensor.text('dtype')}'.")
    return found[1] == "fp", int(found[2])


def _quark_tensor(config: Config, key: str) -> Config | None:
    """Quantization in stages is a list. Weights are stored as its last, and activations as its first."""
    stages = config.get(key)
    if not isinstance(stages, list) or not stages:
        return config.section(key)
    values = [
        stage for stage in stages if not (isinstance(stage, dict) and stage.get("is_scale_quant"))
    ] or stages
    return config.fixing(**{key: values[-1 if key == "weight" else 0]}).section(key)


def _quark_format(config: Config) -> Precision:
    weights, activations = _quark_tensor(config, "weight"), _quark_tensor(config, "input_tensors")
    if weights is None:
        return BF16
    arithmetic = _ARITHMETIC.get(_quark_type(activations), "bf16") if activations else "bf16"
    (floating, bits), inputs = _quark_type(weights), group_size(weights, "group_size")
    if not floating:
        return integers(bits, inputs, zero_points=weights.get("symmetric") is False, arithmetic=arithmetic)
    if bits == 8 and weights.text("qscheme") == "per_block":
        return replace(fp8_in_blocks(*block_shape(weights, "block_size")), arithmetic=arithmetic)
    return _floats(bits, inputs, arithmetic)


def quark(config: Config) -> Scheme:
    usual, layers = _quark_format(config.part("global_quant_config")), config.part("layer_quant_config")
    excluded = patterns.names_or_regexes(config, "exclude", patterns.Budget())
    listed: dict[Precision, list[str]] = {}
    for name in layers.written():
        listed.setdefault(_quark_format(layers.part(name)), []).append(name)
    overrides = [
        (
            patterns.substrings_or_wildcards(config.fixing(layer_quant_config=names), "layer_quant_config"),
            stored,
        )
        for stored, names in listed.items()
    ]

    def precision(module: Module) -> Precision:
        if module.kind == "head" or excluded(module):
            return BF16
        return next((stored for targeted, stored in overrides if targeted(module)), usual)

    return Scheme("quark", precision)
