"""A layer's bytes on one GPU once it is loaded, which can be more than its share of the checkpoint."""

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Experts, Layer
from hwbed.sim.cost.placement import Placement
from hwbed.sim.stacks.stack import Stack

LATENT_EXPANSION = "kv_b_proj"
"""The matrix that expands a latent vector into every head's key and value."""
_MXFP4_SCALE_SHARE = 1 / 17  # A scale byte follows each 16 bytes of values.


def dense_bytes(layer: Layer, gpus: int) -> float:
    by_name = {matrix.name.rpartition(".")[2]: matrix for matrix in layer.matrices}
    held = sum(matrix.bytes / matrix.shards(gpus) for matrix in layer.matrices) + 2 * layer.small_parameters
    # Latent attention absorbs this matrix into a decode's queries and outputs, and needs it at 16 bits.
    if (expansion := by_name.get(LATENT_EXPANSION)) and expansion.precision.bits < 16:
        held += 2 * expansion.parameters / expansion.shards(gpus)
    # Where keys and values share their weights, the fused product still has a place for each.
    if (keys := by_name.get("k_proj")) and "v_proj" not in by_name:
        held += keys.bytes / keys.shards(gpus)
    return held


def _runs_triton_mxfp4(gpu: Gpu, experts: Experts) -> bool:
    """Hopper runs gpt-oss, whose experts have biases, on OpenAI's Triton kernels."""
    return experts.matrices[-1].precision.name == "mxfp4" and experts.biases > 0 and gpu.arch.name == "hopper"


def keeps_workspace(gpu: Gpu, experts: Experts) -> bool:
    """Say whether the experts' buffers outlive a layer. Those of Triton's and TensorRT-LLM's FP4 do not."""
    is_fp4 = experts.matrices[-1].precision.name in ("nvfp4", "mxfp4")
    return not (_runs_triton_mxfp4(gpu, experts) or (is_fp4 and gpu.arch.name == "blackwell"))


def _round_up(size: float, multiple: int) -> float:
    return -(-size // multiple) * multiple


def _mxfp4_growth(gpu: Gpu, stack: Stack, experts: Experts, width: float) -> float:
    """The kernels round the hidden size, and an expert's width on one GPU, up to their tiles."""
    hidden = experts.token_width
    if not _runs_triton_mxfp4(gpu, experts):
        width_tile = 256 if gpu.arch.vendor == "amd" and experts.biases else 128
        return _round_up(hidden, 256) * _round_up(width, width_tile) / (hidden * width)
    tile, first_products = stack.triton_input_tile, len(experts.matrices) - 1
    padded = first_products * _round_up(hidden, tile) * _round_up(width, 64) + _round_up(width, tile) * hidden
    copies = 1 + _MXFP4_SCALE_SHARE if stack.triton_keeps_scales else 1
    return copies * padded / (len(experts.matrices) * hidden * width)


def expert_bytes(gpu: Gpu, stack: Stack, experts: Experts, placement: Placement) -> float:
    gpus = placement.stage_gpus
    if placement.expert_parallel:
        held, width = experts.bytes / experts.count * -(-experts.count // gpus), float(experts.width)
    else:
        held, width = experts.bytes / gpus, experts.width / gpus
    is_mxfp4 = experts.matrices[-1].precision.name == "mxfp4"
    return held * _mxfp4_growth(gpu, stack, experts, width) if is_mxfp4 else held
