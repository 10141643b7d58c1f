"""What `engine.quantization` does to a model."""

import functools

from hwbed.core.errors import InputError
from hwbed.core.models import precision
from hwbed.core.models.layers import Precision
from hwbed.core.models.model import Model

QUANTIZATIONS: dict[str, Precision | None] = {
    **dict.fromkeys(("fp8", "fp8_per_tensor", "fbgemm_fp8", "modelopt"), precision.FP8),
    "fp8_per_block": precision.FP8_BLOCK,
    **dict.fromkeys(("fp4", "nvfp4", "modelopt_fp4", "mixfp4"), precision.NVFP4),
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16"), precision.INT4),
    "mxfp4": precision.MXFP4,
    "int8": precision.INT8,
    "bitsandbytes": precision.NF4,
    **dict.fromkeys(("compressed-tensors", "quark", "modelopt_mixed"), None),
}
"""What each makes of a 16-bit model. Those with None name a checkpoint's layout, and no one format."""
ONLINE = ("fp8", "fp8_per_tensor", "fp8_per_block", "bitsandbytes")
"""The engines quantize a 16-bit checkpoint to these as they load it."""
_SAME_METHODS = (
    {"awq", "awq_marlin", "moe_wna16"},
    {"gptq", "gptq_marlin", "moe_wna16"},
    {"modelopt", "modelopt_fp4", "modelopt_mixed"},
)


def is_its_own(model: Model, name: str) -> bool:
    """Say whether the name only repeats the checkpoint's method."""
    if name in ("fp4", "nvfp4"):
        return any(matrix.precision.name == "nvfp4" for matrix in model.matrices())
    return name == model.quantization or any({name, model.quantization} <= same for same in _SAME_METHODS)


@functools.lru_cache(maxsize=64)
def _stored_as(model: Model, source: str, chosen: Precision) -> Model:
    """`source` is part of the key, since models that differ only in it are equal."""
    return precision.with_precision(model, chosen)


def served_model(model: Model, name: str | None) -> Model:
    if name is None or is_its_own(model, name):
        return model
    if model.quantization:
        raise InputError(
            f"{model.name} is already quantized with {model.quantization}, and the engines refuse a second "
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
