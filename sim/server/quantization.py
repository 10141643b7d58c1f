"""What `engine.quantization` does to a model."""

import functools

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models import precision
from hwbed.core.models.layers import Precision
from hwbed.core.models.model import Model
from hwbed.sim.stacks.stack import Stack

_AWQ, _GPTQ = ("awq", "auto_awq", "awq_marlin"), ("gptq", "auto_gptq", "gptq_marlin")
_FP8 = ("fp8", "fp8_per_tensor", "fp8_per_channel", "fbgemm_fp8", "modelopt", "modelopt_fp8", "w8a8_fp8")
_LAYOUTS = ("compressed-tensors", "quark", "modelopt_mixed", "modelopt_int8", "w4afp8", "deepseek_v4_fp8")
QUANTIZATIONS: dict[str, Precision | None] = {
    **dict.fromkeys(_FP8, precision.FP8),
    "fp8_per_block": precision.FP8_BLOCK,
    **dict.fromkeys(("mxfp8", "modelopt_mxfp8"), precision.MXFP8),
    **dict.fromkeys(("fp4", "nvfp4", "modelopt_fp4"), precision.NVFP4),
    "mixfp4": precision.MIXFP4,
    **dict.fromkeys((*_AWQ, *_GPTQ, "marlin", "moe_wna16"), precision.INT4),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), precision.MXFP4),
    **dict.fromkeys(("int8", "w8a8_int8"), precision.INT8),
    "bitsandbytes": precision.NF4,
    **dict.fromkeys(_LAYOUTS, None),
}
"""What each makes of a 16-bit model. Those with None name a checkpoint's layout, and no one format."""
_ONLINE: dict[str, dict[str, str]] = {
    "vllm": {
        **{"fp8": "0.8", "bitsandbytes": "0.8", "mxfp8": "0.19", "fp8_per_tensor": "0.20"},
        **{"fp8_per_block": "0.20", "fp8_per_channel": "0.24", "mxfp4": "0.28"},
    },
    "sglang": {"fp8": "0.4"},
    "trtllm": {},
}
"""What each engine quantizes a 16-bit checkpoint to as it loads it, and from which release."""
_OTHER_NAMES = {
    "awq": (*_AWQ, "marlin", "moe_wna16"),
    "gptq": (*_GPTQ, "marlin", "moe_wna16"),
    "mxfp4": ("gpt_oss_mxfp4",),
    "fp8": ("deepseek_v4_fp8",),
    "modelopt": ("fp8",),
    "modelopt_mxfp8": ("mxfp8",),
    "compressed-tensors": ("w8a8_fp8", "w8a8_int8"),
}
"""For a checkpoint's method, the names under which the engines load it unchanged."""


def is_its_own(model: Model, name: str) -> bool:
    """Say whether the name only repeats the checkpoint's method."""
    if name in ("fp4", "nvfp4"):
        return any(matrix.precision.name == "nvfp4" for matrix in model.matrices())
    if name.startswith("modelopt") and model.quantization.startswith("modelopt"):
        return True  # The checkpoint's own config decides which of them it is.
    return name == model.quantization or name in _OTHER_NAMES.get(model.quantization, ())


def checkpoint_needed(gpu: Gpu, model: Model, stack: Stack, name: str | None) -> str:
    """Return the format of the checkpoint that a real server needs, or "" if it can load the model's own."""
    is_fp4 = name in ("fp4", "nvfp4", "modelopt_fp4")
    if gpu.arch.vendor == "amd" and (is_fp4 or is_its_own(model, "nvfp4")):
        return "MXFP4"  # AMD's FP4 arithmetic has no other format.
    if name is None or model.quantization:
        return ""
    since = _ONLINE[stack.engine].get(name)
    was_removed = name == "bitsandbytes" and stack.reaches("0.28")
    if since and stack.reaches(since) and not was_removed:
        return ""
    return "NVFP4" if is_fp4 else name


@functools.lru_cache(maxsize=64)
def _stored_as(model: Model, source: str, chosen: Precision) -> Model:
    """`source` is part of the key, since models that differ only in it are equal."""
    return precision.with_precision(model, chosen)


def served_model(model: Model, name: str | None) -> Model:
    if name is None or is_its_own(model, name):
        return model
    if model.quantization:
        raise InputError(
            f"{model.name} is already quantized with {model.quantization}, and cannot take a second "
            "quantization. Leave this out, or start from the 16-bit checkpoint.",
            key=("engine", "quantization"),
        )
    if (chosen := QUANTIZATIONS[name]) is None:
        raise InputError(
            f"{name} is a layout of checkpoints, and {model.name} is not quantized. Give such a checkpoint "
            "as the model, or name a format, such as fp8.",
            key=("engine", "quantization"),
        )
    return _stored_as(model, model.source, chosen)
