"""What the recorder needs to know of torch's operators, and of their arguments."""

import functools
import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

_VIEWS = re.compile(r"_unsafe_view|_reshape_alias|_record_function.*|resize_|set_|unsafe_split.*|sym_.*")


class Operator(NamedTuple):
    name: str
    arguments: tuple[str, ...]
    changes: tuple[str, ...]
    """The arguments that it writes to."""
    is_view: bool
    is_composite: bool
    is_random: bool
    reads_values: bool
    """Its result is a Python number, or has a shape that depends on the data."""


@functools.cache
def operator_of(func: Any) -> Operator:
    name, arguments, tags = func.overloadpacket.__name__, func._schema.arguments, set(func.tags)
    is_view = func.is_view or torch.Tag.inplace_view in tags or _VIEWS.fullmatch(name) is not None

    def has_kernel(key: str) -> bool:
        """In C++. torch's decompositions in Python run other operations than a GPU would."""
        is_known = torch._C._dispatch_has_kernel(func.name())
        return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)

    return Operator(
        name,
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        is_view and name != "lift_fresh",  # That one brings in what `torch.tensor` has just made.
        has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU"),
        torch.Tag.nondeterministic_seeded in tags,
        bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
    )


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Return the tensor, or the indices and values of a sparse one."""
    if tensor.layout == torch.strided:
        return [tensor]
    return [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor.values()]


def elements_of(tensor: Tensor) -> int:
    """Count a broadcast axis once."""
    if tensor.layout != torch.strided:
        return dense_parts(tensor)[-1].numel()
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return math.prod(size for size, stride in sizes if stride or not size)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def storage_of(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views. A later tensor may get that of a freed one."""
    number: int = tensor.untyped_storage()._cdata
    return number


def signature(value: Any) -> Any:
    """Return all that an operator's cost and its result's shape can depend on, short of tensors' values."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided:
            return value.shape, value.layout, value.dtype, value.is_meta, elements_of(value)
        return value.shape, value.stride(), value.dtype, value.is_meta, value.is_cpu
    if isinstance(value, list | tuple):
        return tuple([signature(item) for item in value])
    if isinstance(value, int | float | complex):
        return type(value), value
    return value if isinstance(value, str | torch.dtype | torch.device | torch.memory_format) else type(value)
