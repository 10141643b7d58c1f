"""Which splits of a model over GPUs the engines start."""

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Matrix, Precision
from hwbed.core.models.model import Model
from hwbed.sim.cost.placement import Placement
from hwbed.sim.stacks.stack import Stack

_TENSOR = ("engine", "tensor_parallel_size")
_DATA = ("engine", "data_parallel_size")
_STAGES = ("engine", "pipeline_parallel_size")
_MOST_ON_A_MACHINE, _ON_A_TRAY = 16, 4
_FINEST_BLOCK = 32
"""The experts' kernels can repeat a block's scale over narrower blocks, down to this width."""


def require_splittable(gpu: Gpu, model: Model, stack: Stack, placement: Placement) -> None:
    require_even_heads(model, placement.tensor)
    if placement.data > 1 and not model.expert_count:
        problem = f"{model.name} has no experts, so its ranks are separate servers. Set `replicas` instead."
        raise InputError(problem, key=_DATA)
    if placement.expert_parallel and 0 < model.expert_count < placement.stage_gpus:
        problem = f"{model.name} has {model.expert_count} experts, too few for {placement.stage_gpus} GPUs."
        raise InputError(problem, key=("engine", "enable_expert_parallel"))
    if placement.stages > model.layers:
        raise InputError(f"{model.name} has only {model.layers} layers. Use fewer stages.", key=_STAGES)
    _require_whole_blocks(model, stack, placement)
    _require_links(gpu, placement)
    _require_even_hosts(gpu, stack, placement)


def require_even_heads(model: Model, gpus: int) -> None:
    for _, each in model.attentions():
        is_uneven = each.query_heads % gpus or (each.kv_heads % gpus and gpus % each.kv_heads)
        if is_uneven and each.kind != "indexer":
            heads = f"{each.query_heads} attention heads and {each.kv_heads} KV heads"
            remedy = "Choose a size that divides them, or add GPUs by `replicas`."
            problem = f"{model.name}'s {heads} do not split evenly over {gpus} GPUs. {remedy}"
            raise InputError(problem, key=_TENSOR)
    for group in model.groups:
        if (own := group.layer.recurrence) and own.heads % gpus:
            problem = f"{model.name}'s {own.heads} recurrent heads do not split evenly over {gpus} GPUs."
            raise InputError(problem, key=_TENSOR)


def _has_those_groups(model: Model, precision: Precision) -> bool:
    """Groups that do not divide every whole matrix cannot be a real checkpoint's, so its own are unknown."""
    return all(
        each.inputs % precision.block[1] == 0 for each in model.matrices() if each.precision == precision
    )


def _cut_block(model: Model, matrix: Matrix, gpus: int, *, refined: bool = False) -> str:
    """Describe how the split cuts an FP8 block or a group of integers, if it does."""
    shards, precision = matrix.shards(gpus), matrix.precision
    (outputs, inputs), is_integer = precision.block, precision.name.startswith("int")
    size, width = (matrix.outputs, outputs) if matrix.split == "outputs" else (matrix.inputs, inputs)
    least = min(width, _FINEST_BLOCK) if refined else width
    if shards == 1 or least == 1 or size % (shards * least) == 0:
        return ""
    if outputs == 1 and not (is_integer and _has_those_groups(model, precision)):  # Others are padded.
        return ""
    kind = f"{precision.name.upper()} {'groups' if is_integer else 'blocks'}"
    return f"{matrix.name} leaves {size / shards:g} of its {size:,} to each, and its {kind} are {width} wide"


def cut_expert_block(model: Model, gpus: int, *, refined: bool = False) -> str:
    """Describe how slicing every expert over `gpus` cuts its blocks, if it does."""
    for _, experts in model.routed():
        last = experts.matrices[-1]
        if cut := _cut_block(model, last, gpus, refined=refined or last.precision.name.startswith("int")):
            return cut
    return ""


def _require_whole_blocks(model: Model, stack: Stack, placement: Placement) -> None:
    for group in model.groups:
        # vLLM lets the matrices of a fused product end within a block.
        for matrix in (each for each in group.layer.matrices if not each.fused):
            if cut := _cut_block(model, matrix, placement.tensor):
                problem = f"{model.name} does not split over {placement.tensor} GPUs: {cut}. Use fewer."
                raise InputError(problem, key=_TENSOR)
    cut = cut_expert_block(model, placement.stage_gpus, refined=stack.refines_expert_blocks)
    if cut and not placement.expert_parallel:
        raise InputError(
            f"{stack.title} does not split {model.name}'s experts over {placement.stage_gpus} GPUs: "
            f"{cut}. Set engine.enable_expert_parallel, or use fewer GPUs.",
            key=_TENSOR if placement.tensor > 1 else _DATA,
        )


def machines(gpu: Gpu, gpus: int) -> int:
    """Return how many computers hold these GPUs. A rack with one link is made of trays of four."""
    linked = gpu.link.gpus_per_node if gpu.link else gpus
    return -(-gpus // (linked if linked <= _MOST_ON_A_MACHINE else _ON_A_TRAY))


def _require_even_hosts(gpu: Gpu, stack: Stack, placement: Placement) -> None:
    hosts = machines(gpu, placement.gpus)
    if hosts == 1 or stack.engine == "trtllm":  # MPI starts a process for each GPU, wherever it is.
        return
    # vLLM deals whole ranks out to the hosts, or whole hosts to the ranks. SGLang does so with stages.
    parts, name = (placement.data, "ranks") if stack.engine == "vllm" else (placement.stages, "stages")
    if placement.gpus % hosts or max(parts, hosts) % min(parts, hosts):
        what = f"{placement.gpus} GPUs" if placement.gpus % hosts else f"{parts} {name}"
        raise InputError(
            f"{stack.title} gives every host an equal share, and {what} do not divide among {hosts} hosts. "
            "Choose a split that fills whole hosts.",
            key=_STAGES if placement.stages > 1 else _DATA if placement.data > 1 else _TENSOR,
        )


def _require_links(gpu: Gpu, placement: Placement) -> None:
    key = _TENSOR if placement.tensor > 1 else _DATA if placement.data > 1 else _STAGES
    if placement.gpus == 1:
        return
    if gpu.link is None:
        raise InputError(f"{gpu.name} has no link. Add `link: {{bandwidth_gb_s: ...}}` to it.", key=key)
    if placement.gpus > gpu.link.gpus_per_node and gpu.link.between_nodes_gb_s is None:
        raise InputError(
            f"{placement.gpus} GPUs need several hosts of {gpu.link.gpus_per_node}, and {gpu.name} has no "
            "network. Set gpu.link.between_nodes_gb_s, or gpu.link.gpus_per_node.",
            key=key,
        )
