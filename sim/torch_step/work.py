"""Describes the work of one torch operation: its family of kernels, its arithmetic and its bytes."""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from hwbed.sim.torch_step.factorisations import FACTORISATIONS
from hwbed.sim.torch_step.operators import Operator, elements_of, is_channels_last, tensors_in
from hwbed.sim.torch_step.products import Fields, Given, product_fields
from hwbed.sim.torch_step.table import Work

_ALLOCATES = re.compile(r"(new_)?empty.*|lift_fresh")
# These return a number to Python, or a tensor whose size depends on the data, or read a status on the host.
_WAITS = re.compile(
    r"_local_scalar_dense|equal|allclose|nonzero|masked_select|_?unique.*|bincount"
    r"|_linalg_(eigh|svd|check_errors)"
)
_IGNORES_FIRST = re.compile(
    r".*_like|new_.*|(_foreach_)?(copy|zero)_|(fill|normal|uniform|exponential|bernoulli|random)_"
)
_PICKS_FROM_FIRST = re.compile(r"embedding|index_select|gather|index|take|nll_loss_forward")
_PUTS_INTO_FIRST = re.compile(r"_?(index_put(_impl)?|index_add|index_copy|scatter(_add|_reduce)?)_")
_NO_FORMULA = re.compile(
    r"_?(linalg_(?!vector_norm|cross|check_errors)|fft_|cholesky|triangular_solve|cdist).*"
    r"|.*(mm|mm_\w+|_rnn.*|conv(olution|\dd|_).*|trilinear|attention.*|transformer.*|euclidean_dist)"
)
_FAMILIES = {
    "foreach": r"_foreach_.*|_fused_(adam|sgd|adagrad).*|_amp_foreach.*",
    "layer_norm": r".*(layer|rms)_norm.*",
    "batch_norm": r".*(batch|group)_norm.*",
    "softmax": r"_(log_|safe_)?softmax.*",
    "pooling": r".*pool.*|.*upsample.*|im2col|col2im|grid_sampler.*",
    "reduction": r"(nan)?sum|mean|prod|a?(max|min)|arg(max|min)|any|all|(var|std)(_mean)?|.*norm|logsumexp",
    "sorting": r"sort|topk|kthvalue|median|cum(sum|prod|max|min)|multinomial|_?unique.*|nonzero|randperm",
    "indexing": r".*(index|scatter|gather|embedding).*|take|roll|flip|.*_pad.*|tri[lu]",
}
_NARROWEST_ROW = 512
"""Layer norm gives each row a block of threads, however short it is."""


class Described(NamedTuple):
    work: Work
    reads: list[int]
    """The bytes read of each tensor among the arguments."""
    writes: list[int]
    then: Work | None = None
    """A second kernel that passes over the result."""


def _traffic(name: str, given: Given, inputs: list[Tensor], written: list[Tensor]) -> list[list[int]]:
    """Return the elements that a kernel must read of each input, and write of each result."""
    reads, writes = [elements_of(each) for each in inputs], [elements_of(each) for each in written]
    first = len(tensors_in(next(iter(given.values()), None)))
    others = [each.numel() for each in inputs[first:]]
    if _IGNORES_FIRST.fullmatch(name):
        reads[:first] = [0] * first
    elif _PICKS_FROM_FIRST.fullmatch(name):
        reads[0] = max(*others, *writes)
    elif _PUTS_INTO_FIRST.fullmatch(name):
        reads[0], writes[0] = 0, max(others)
    elif name == "nll_loss_backward":
        reads[1] = 0
    elif name.startswith("_fused_"):  # An optimiser only reads the gradients.
        gradients = set(map(id, given.get("grads", ())))
        writes = [0 if id(each) in gradients else size for each, size in zip(written, writes, strict=True)]
    seen = {id(given.get("out"))}
    for index, tensor in enumerate(inputs):
        if reads[index] and id(tensor) in seen:
            reads[index] = 0
        elif reads[index]:
            seen.add(id(tensor))
    return [reads, writes]


def _elementwise_family(name: str, inputs: list[Tensor], written: list[Tensor]) -> str:
    """torch loads several values at once only if all the tensors are laid out alike, with no gaps."""
    if name in ("cat", "stack"):
        return (
            "pointwise"
            if all(each.is_contiguous() or is_channels_last(each) for each in inputs)
            else "strided"
        )
    tensors = [each for each in (*inputs, *written) if each.ndim and each.layout == torch.strided]
    layouts = {
        tuple(pair for pair in zip(each.shape, each.stride(), strict=True) if pair[0] > 1) for each in tensors
    }
    spans = [1 + sum((size - 1) * stride for size, stride in layout) for layout in layouts]
    if not tensors or spans == [tensors[0].numel()]:
        return "pointwise"
    full = [
        layout
        for layout in layouts
        if math.prod(size for size, stride in layout if stride) == tensors[-1].numel()
    ]
    innermost = {min(range(len(layout)), key=lambda axis: layout[axis][1]) for layout in full if layout}
    return "transposing" if len(innermost) > 1 else "strided"


def _plain_fields(name: str, given: Given, inputs: list[Tensor], written: list[Tensor], most: int) -> Fields:
    family = next((family for family, names in _FAMILIES.items() if re.fullmatch(names, name)), None)
    if family == "foreach":
        return {"family": family, "tensors": len(tensors_in(next(iter(given.values()))))}
    if family == "layer_norm":
        width = max(math.prod(given["normalized_shape"]), 1)
        most = most // width * max(width, _NARROWEST_ROW)
        family += "_backward" if "backward" in name else ""
    elif family == "batch_norm" and given.get("training", given.get("train", True)):
        family += "_training_channels_last" if is_channels_last(inputs[0]) else "_training"
    elif family == "pooling" and (window := given.get("kernel_size")):
        results = given["grad_output"] if "grad_output" in given else written[0]
        most = max(most, results.numel() * (math.prod(window) if len(window) > 1 else window[0] ** 2))
    elif family is None:
        ignored = 1 if _IGNORES_FIRST.fullmatch(name) else 0
        family = _elementwise_family(name, inputs[ignored:], written)
    return {"family": family, "elements": most}


def _other_flops(func: Any, name: str, given: Given, call: tuple[Any, Any], output: Any) -> float:
    """NaN marks heavy work with no formula."""
    if name in FACTORISATIONS:
        return FACTORISATIONS[name](given)
    if any(each.layout != torch.strided for each in tensors_in(call[0])):
        return math.nan if _NO_FORMULA.fullmatch(name) else 0.0
    if formula := flop_registry.get(func.overloadpacket):
        return float(formula(*call[0], **call[1], out_val=output))
    return math.nan if func.namespace != "aten" or _NO_FORMULA.fullmatch(name) else 0.0


def _crosses_the_bus(inputs: list[Tensor], written: list[Tensor]) -> bool:
    return len({each.is_cpu for each in (*inputs, *written)}) > 1


def _bias_kernel(name: str, given: Given, work: Work, written: list[Tensor]) -> Work | None:
    """cuDNN leaves a convolution's bias to a kernel of torch's."""
    if name == "convolution_backward" and given["output_mask"][2]:
        operation, family, image, passes = "sum", "reduction", given["grad_output"], 1
    elif name in ("convolution", "_convolution") and given["bias"] is not None and work.family != "depthwise":
        operation, family, image, passes = "add_", "strided", written[0], 2
    else:
        return None
    moved = passes * image.numel() * image.itemsize
    single = moved if image.dtype == torch.float32 else 0
    return Work(
        operation, True, False, family, work.dtype, elements=image.numel(), bytes=moved, float32_bytes=single
    )


def describe(
    func: Any, operator: Operator, given: Given, call: tuple[Any, Any], output: Any, written: list[Tensor]
) -> Described:
    name, inputs = operator.name, tensors_in(list(given.values()))
    if _ALLOCATES.fullmatch(name):
        return Described(Work(name), [0] * len(inputs), [0] * len(written))
    reads, writes = _traffic(name, given, inputs, written)
    sizes = list(zip((*reads, *writes), (*inputs, *written), strict=True))
    dtype = next((each.dtype for _, each in sizes if each.is_floating_point() or each.is_complex()), "")
    plain = name.removesuffix("_")  # In place or not, the arithmetic is the same.
    waits = _WAITS.fullmatch(name) is not None or (
        name == "index" and any(each.dtype == torch.bool for each in inputs[1:])
    )
    if name in ("_to_copy", "copy_") and _crosses_the_bus(inputs, written):
        fields: Fields = {"family": "transfer"}
        waits = not given.get("non_blocking")
    elif (product := product_fields(plain, given, output)) is not None:
        fields = product
    elif (flops := _other_flops(func, plain, given, call, output)) > 0:
        fields = {"family": "product", "flops": flops, "tile_flops": flops}
    else:
        most = max((count for count, _ in sizes), default=0)
        fields = _plain_fields(plain, given, inputs, written, most) | {"flops": flops}
    work = Work(
        name,
        kernel=True,
        waits=waits,
        dtype=str(dtype).removeprefix("torch."),
        bytes=sum(count * each.itemsize for count, each in sizes),
        float32_bytes=sum(4 * count for count, each in sizes if each.dtype == torch.float32),
    )._replace(**fields)
    moved = [count * each.itemsize for count, each in sizes]
    return Described(
        work, moved[: len(inputs)], moved[len(inputs) :], _bias_kernel(name, given, work, written)
    )
