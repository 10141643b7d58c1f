"""NVIDIA's ModelOpt, in the layout of `hf_quant_config.json` or of `quantization_config`."""

from dataclasses import replace

from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import BF16, Precision
from hwbed.core.models.precision import FP8, FP8_BLOCK, MXFP8, NVFP4, integers
from hwbed.core.models.quantization import patterns
from hwbed.core.models.quantization.scheme import Module, Scheme

_ALGORITHMS = {
    "FP8": ("modelopt", FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": ("modelopt", FP8),
    "FP8_PB_WO": ("modelopt", FP8_BLOCK),
    "FP8_BLOCK_SCALES": ("modelopt", FP8_BLOCK),
    "W8A16_FP8": ("modelopt", replace(FP8, arithmetic="bf16")),
    "NVFP4": ("modelopt_fp4", NVFP4),
    "W4A16_NVFP4": ("modelopt_fp4", replace(NVFP4, arithmetic="bf16")),
    "MXFP8": ("modelopt_mxfp8", MXFP8),
    "INT8_PB_WO": ("modelopt_int8", integers(8, 128, zero_points=False)),
}
_MIXED = "MIXED_PRECISION"


def modelopt(whole: Config) -> Scheme:
    config = whole.section("quantization") or whole
    key = "ignore" if config.get("ignore") is not None else "exclude_modules"
    excluded = patterns.substrings_or_wildcards(config, key)
    if config.text("quant_algo").upper() == _MIXED:
        method, usual, listed = "modelopt_mixed", BF16, _listed(config)
    else:
        (method, usual), listed = _algorithm(config), {}
    # ModelOpt leaves the head alone by default, and its older releases write no list to say so.
    head = BF16 if config.get(key) is None else usual

    def precision(module: Module) -> Precision:
        if excluded(module):
            return BF16
        return next(
            (listed[name] for name in module.names if name in listed),
            head if module.kind == "head" else usual,
        )

    cache = _kv_format(config)
    notes: tuple[str, ...] = (
        () if cache in ("", "NONE", "FP8") else (f"The checkpoint's {cache} KV cache is not simulated.",)
    )
    if config.get(key) is None and not listed:
        notes += (
            "The checkpoint lists no modules that ModelOpt left out, so all but the head count as quantized.",
        )
    return Scheme(method, precision, cache == "FP8", notes)


def _algorithm(config: Config) -> tuple[str, Precision]:
    name = config.text("quant_algo")
    if name.upper() not in _ALGORITHMS:
        known = ", ".join([*_ALGORITHMS, _MIXED])
        raise config.error("quant_algo", f"cannot cost ModelOpt's quantization '{name}'. Known: {known}.")
    return _ALGORITHMS[name.upper()]


def _listed(config: Config) -> dict[str, Precision]:
    """Return the precision of each module that `quantized_layers` names. One expert stands for all."""
    layers = config.part("quantized_layers")
    if not layers.written():
        raise config.error("quantized_layers", f"{_MIXED} needs this, to say which modules are quantized.")
    listed: dict[str, Precision] = {}
    for name in layers.written():
        before, experts, _ = name.partition(".experts.")
        module = f"{before}.experts" if experts else name
        if module not in listed:
            listed[module] = _algorithm(layers.part(name))[1]
    return listed


def _kv_format(config: Config) -> str:
    if not isinstance(config.get("kv_cache_scheme"), dict):
        return (config.text("kv_cache_scheme") or config.text("kv_cache_quant_algo")).upper()
    scheme = config.part("kv_cache_scheme")
    return f"{'FP' if scheme.text('type') == 'float' else 'INT'}{scheme.size('num_bits')}"
