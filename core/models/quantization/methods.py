"""The quantization methods that give most matrices one format, and list the exceptions."""

from dataclasses import replace

from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import BF16, Precision
from hwbed.core.models.precision import (
    FP8,
    FP8_BLOCK,
    INT8,
    MXFP4,
    MXFP8,
    NF4,
    NVFP4,
    fp8_in_blocks,
    integers,
)
from hwbed.core.models.quantization import patterns
from hwbed.core.models.quantization.scheme import Module, Scheme, bit_width, block_shape, group_size


def _uniform(
    method: str, linear: Precision, experts: Precision, skipped: patterns.Matcher, *, head: bool = False
) -> Scheme:
    by_kind = {"linear": linear, "experts": experts, "head": linear if head else BF16}
    return Scheme(method, lambda module: BF16 if skipped(module) else by_kind[module.kind])


def _ignored(config: Config) -> patterns.Matcher:
    return patterns.exact(
        config, "ignored_layers" if config.get("ignored_layers") else "modules_to_not_convert"
    )


def fp8(config: Config) -> Scheme:
    """DeepSeek-V4 and others keep their experts in FP4 within an FP8 checkpoint."""
    blocks = config.get("weight_block_size") is not None
    linear = fp8_in_blocks(*block_shape(config, "weight_block_size")) if blocks else FP8
    if (config.text("store_dtype") or config.text("expert_dtype")) not in ("fp4", "mxfp4"):
        return _uniform("fp8", linear, linear, _ignored(config))
    published = _uniform("fp8", linear, replace(MXFP4, arithmetic="fp8"), _ignored(config))
    if config.text("moe_quant_algo").upper() != "NVFP4":
        return published
    converted = _uniform("fp8", linear, NVFP4, _ignored(config))
    return Scheme("fp8", lambda module: (published if module.in_mtp else converted).precision(module))


def fbgemm_fp8(config: Config) -> Scheme:
    return _uniform("fbgemm_fp8", FP8, BF16, _ignored(config))


def mxfp4(config: Config) -> Scheme:
    return _uniform("mxfp4", BF16, MXFP4, lambda module: False)


def mxfp8(config: Config) -> Scheme:
    return _uniform(
        "modelopt_mxfp8", MXFP8, MXFP8, patterns.substrings_or_wildcards(config, "ignored_layers")
    )


def w4afp8(config: Config) -> Scheme:
    return _uniform(
        "w4afp8", FP8_BLOCK, integers(4, 128, zero_points=False, arithmetic="fp8"), _ignored(config)
    )


def awq(config: Config) -> Scheme:
    group = group_size(config, "group_size", "q_group_size")
    precision = integers(bit_width(config, "bits", "w_bit"), group, zero_points=True)
    skipped = patterns.substrings(config, "modules_to_not_convert")
    return _uniform("awq", precision, precision, skipped, head=config.flag("lm_head"))


def _gptq_format(config: Config) -> Precision:
    bits = bit_width(config, "bits")
    return BF16 if bits == 16 else integers(bits, group_size(config, "group_size"), zero_points=True)


def gptq(config: Config) -> Scheme:
    """`dynamic` maps regular expressions to other settings, or with `-:` to none. The first match holds."""
    usual, head, dynamic = _gptq_format(config), config.flag("lm_head"), config.part("dynamic")
    patterns.check_count(config, "dynamic", len(dynamic.written()))
    budget = patterns.Budget()
    overrides = [
        (
            patterns.Regexes(config, "dynamic", [entry.removeprefix("-:").removeprefix("+:")], budget),
            BF16 if entry.startswith("-:") else _gptq_format(dynamic.part(entry, config.document.data)),
        )
        for entry in dynamic.written()
    ]
    key = "modules_in_block_to_quantize"
    only = [name for entry in config.items(key) for name in (entry if isinstance(entry, list) else [entry])]
    listed = patterns.substrings(config.fixing(**{key: only}), key)

    def precision(module: Module) -> Precision:
        if module.kind == "head" and not head:
            return BF16
        if only and not listed(module._replace(names=module.names + module.inner_names)):
            return BF16
        return next((other for regexes, other in overrides if regexes.match(module.names)), usual)

    return Scheme("gptq", precision)


def bitsandbytes(config: Config) -> Scheme:
    """vLLM expands doubly quantized scales as it loads them, so they save nothing."""
    if config.flag("load_in_8bit"):
        precision = INT8
    else:
        precision = NF4 if config.text("bnb_4bit_quant_type", "fp4") == "nf4" else replace(NF4, name="fp4")
    return _uniform(
        "bitsandbytes", precision, precision, patterns.components(config, "llm_int8_skip_modules")
    )
