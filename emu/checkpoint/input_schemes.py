"""How a checkpoint from another program says that a server should round each layer's input."""

import math
from collections.abc import Iterable

from hwbed.core.errors import InputError
from hwbed.core.models.hf_config import Config
from hwbed.core.models.quantization import patterns
from hwbed.core.models.quantization.scheme import Module, block_shape
from hwbed.emu.checkpoint.encodings import Encoded
from hwbed.emu.checkpoint.layout import INPUT_DIVISOR
from hwbed.emu.checkpoint.source import Source
from hwbed.emu.formats.block_formats import FORMATS
from hwbed.emu.models.rounded import InputRounding
from hwbed.emu.scaled import FP8_MAX

INPUT_SCALE = ".input_scale"
INPUT_PARTS = (INPUT_SCALE, INPUT_DIVISOR, ".input_zero_point")
_NVFP4 = FORMATS["nvfp4-vllm"]
_INT8_MAX = 127


def input_schemes(source: Source, config: Config, weights: Iterable[Encoded]) -> dict[str, InputRounding]:
    """Return the rounding of each layer that has any. A kind that hwbed cannot emulate is an error."""
    method = config.text("quant_method")
    if method == "compressed-tensors":
        rounding = _CompressedTensors(source, config).rounding
    elif method == "mxfp4":
        return {}
    else:
        rounding = _Fp8OrModelOpt(source, config).rounding
    return {weight.layer: found for weight in weights if (found := rounding(weight)) is not None}


def _number(source: Source, name: str) -> float:
    if name not in source.tensors:
        raise InputError(f"{name} is missing.", where=source.name)
    values = source.tensors[name].read().astype(float)
    if not values.size or not 0 < values.max() < math.inf:
        raise InputError(f"{name} must be positive and finite.", where=source.name)
    return float(values.max())


def _unknown(source: Source, layer: str, kind: str) -> InputError:
    return InputError(
        f"the input of {layer} is rounded as {kind}, which hwbed cannot emulate.", where=source.name
    )


class _CompressedTensors:
    def __init__(self, source: Source, config: Config) -> None:
        self._source = source
        listed, budget = config.part("config_groups"), patterns.Budget()
        groups = [listed.part(name) for name in listed.written()]
        self._named = [(patterns.names_or_regexes(group, "targets", budget), group) for group in groups]

    def _group(self, weight: Encoded) -> Config:
        """Targets are transformers' names, which need not be the files'. So the type decides first."""
        bits = int(weight.format[-1]) if isinstance(weight.format, str) else 4
        kind = "int" if str(weight.format).startswith("int") else "float"
        alike = [
            (matches, group)
            for matches, group in self._named
            if (group.part("weights").get("num_bits"), group.part("weights").text("type", "int"))
            == (bits, kind)
        ]
        module = Module("linear", (weight.layer,))
        found = [group for matches, group in alike if len(alike) == 1 or matches(module)]
        found += [group for _, group in alike if "Linear" in group.texts("targets")]
        if not found:
            raise InputError(f"no group of its config targets {weight.layer}.", where=self._source.name)
        return found[0]

    def rounding(self, weight: Encoded) -> InputRounding | None:
        inputs, layer = self._group(weight).section("input_activations"), weight.layer
        if inputs is None:
            return None
        kind = f"{'fp' if inputs.text('type') == 'float' else 'int'}{inputs.size('num_bits')}"
        strategy, group = inputs.text("strategy", "tensor"), inputs.get("group_size")
        if (kind, strategy, group) == ("fp4", "tensor_group", 16):
            return InputRounding(_NVFP4, _NVFP4.tensor_target / _number(self._source, layer + INPUT_DIVISOR))
        if (kind, strategy, group) == ("fp4", "group", 32):
            return InputRounding(FORMATS["mxfp4-even"])
        if inputs.get("symmetric") is False:
            raise _unknown(self._source, layer, f"asymmetric {kind}")
        if kind not in ("fp8", "int8") or inputs.text("scale_dtype") == "torch.uint8":
            raise _unknown(self._source, layer, f"{kind} with a scale for each {group or strategy}")
        if inputs.get("dynamic"):
            group = inputs.size("group_size") if strategy == "group" else 0 if strategy == "tensor" else None
            return InputRounding("fp8" if kind == "fp8" else "int8", group=group)
        scale = _number(self._source, layer + INPUT_SCALE)
        return (
            InputRounding("fp8", scale * FP8_MAX)
            if kind == "fp8"
            else InputRounding("int8", scale * _INT8_MAX)
        )


class _Fp8OrModelOpt:
    """Both store a static scale as a multiplier."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source, self._config, self._layers = source, config, config.part("quantized_layers")

    def rounding(self, weight: Encoded) -> InputRounding | None:
        layer, config = weight.layer, self._config
        container = "".join(layer.partition(".experts")[:2])
        listed = self._layers.section(layer) or self._layers.section(container) or config
        algorithm = listed.text("quant_algo").upper()
        if "A16" in algorithm:
            return None
        if algorithm == "MXFP8" or config.text("quant_method") == "mxfp8":
            raise _unknown(self._source, layer, "MXFP8")
        is_static = algorithm in ("FP8", "NVFP4") or config.text("activation_scheme") == "static"
        if is_static or layer + INPUT_SCALE in self._source.tensors:
            scale = _number(self._source, layer + INPUT_SCALE)
            if weight.format == FORMATS["nvfp4-modelopt"]:
                return InputRounding(_NVFP4, scale * _NVFP4.tensor_target)
            if weight.format == "fp8":
                return InputRounding("fp8", scale * FP8_MAX)
            raise _unknown(self._source, layer, algorithm or "integers")
        if config.get("weight_block_size"):
            return InputRounding("fp8", group=block_shape(config, "weight_block_size")[1])
        if weight.format != "fp8":
            return None
        return InputRounding("fp8", group=128 if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES") else None)
