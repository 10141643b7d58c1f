"""Records the torch operations of a step, with their FLOPs and bytes."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pandas as pd
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from hwbed.core.errors import InputError
from hwbed.sim.torch_step.estimate import COLUMNS
from hwbed.sim.torch_step.factorisations import FACTORISATIONS

_NO_KERNEL = re.compile(r"(new_)?empty.*|_unsafe_view|_reshape_alias|_record_function.*|resize_|set_")
# These return a number to Python, or a tensor whose size depends on the data, or read a status on the host.
_WAITS = re.compile(r"_local_scalar_dense|equal|nonzero|masked_select|_?unique.*|bincount|_linalg_(eigh|svd)")
_IGNORES_FIRST = re.compile(
    r".*_like|new_.*|(_foreach_)?(copy|zero)_|(fill|normal|uniform|exponential|bernoulli|random)_"
)
_PICKS_FROM_FIRST = re.compile(r"embedding|index_select|gather|index|take|nll_loss_forward")
_PUTS_INTO_FIRST = re.compile(r"_?(index_put(_impl)?|index_add|index_copy|scatter(_add|_reduce)?)_")
_NO_FORMULA = re.compile(
    r"_?(linalg_(?!vector_norm|cross|check_errors)|fft_|cholesky|triangular_solve|cdist).*"
    r"|.*(mm|mm_\w+|_rnn.*|conv(olution|\dd|_).*|trilinear|attention.*|transformer.*|euclidean_dist)"
)


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _elements(tensor: torch.Tensor) -> int:
    """Count a broadcast axis once."""
    if tensor.layout != torch.strided:
        return int(tensor.values().numel() if tensor.layout != torch.sparse_coo else tensor._values().numel())
    return math.prod(
        size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not size
    )


def _sizes(tensors: Iterable[torch.Tensor]) -> list[tuple[int, torch.dtype]]:
    return [(_elements(tensor), tensor.dtype) for tensor in {id(each): each for each in tensors}.values()]


def _traffic(
    name: str, given: Mapping[str, Any], written: list[torch.Tensor]
) -> list[tuple[int, torch.dtype]]:
    """Return the elements that a kernel must read and write, by dtype."""
    first, *others = [_tensors(value) for key, value in given.items() if key != "out"] or [[]]
    rest = [tensor for group in others for tensor in group]
    if _IGNORES_FIRST.fullmatch(name):
        return _sizes(rest) + _sizes(written)
    if _PICKS_FROM_FIRST.fullmatch(name):
        picked = max(tensor.numel() for tensor in (*rest, *written))
        return [(picked, first[0].dtype), *_sizes(rest), *_sizes(written)]
    if _PUTS_INTO_FIRST.fullmatch(name):
        return [(max(tensor.numel() for tensor in rest), first[0].dtype), *_sizes(rest)]
    return _sizes([*first, *rest]) + _sizes(written)


def _flops(func: Any, given: Mapping[str, Any], call: tuple[Any, Any], output: Any) -> float:
    """Count products, convolutions, attention and factorisations. NaN marks heavy work with no formula."""
    name = func.overloadpacket.__name__.removesuffix("_")  # In place or not, the arithmetic is the same.
    if name.startswith("_scaled_dot_product"):
        query, keys, value = given["query"], given["key"].shape[-2], given["value"]
        rows, width, value_width = query.shape[-2], query.shape[-1], value.shape[-1]
        near = min(rows, keys)
        pairs = near * (near + 1) // 2 + (rows - near) * keys if given.get("is_causal") else rows * keys
        # The backward pass computes the scores again, and then four gradients.
        per_pair = 3 * width + 2 * value_width if "backward" in name else width + value_width
        return float(2 * math.prod(query.shape[:-2]) * pairs * per_pair)
    if name in ("mv", "addmv", "dot", "vdot"):
        return float(2 * given.get("mat", given["self"]).numel())
    if name == "_grouped_mm":  # Each row of the first operand meets one group's matrix.
        return float(2 * given["self"].numel() * given["mat2"].shape[-1])
    if name in FACTORISATIONS:
        return FACTORISATIONS[name](given)
    if formula := flop_registry.get(getattr(torch.ops.aten, name, None)):
        return float(formula(*call[0], **call[1], out_val=output))
    return math.nan if func.namespace != "aten" or _NO_FORMULA.fullmatch(name) else 0.0


def _storages(tensors: Iterable[torch.Tensor]) -> set[StorageWeakRef]:
    """An address would not do, since a new tensor may get that of one that was freed."""
    dense = (each for each in tensors if each.layout == torch.strided)
    return {StorageWeakRef(each.untyped_storage()) for each in dense}  # type: ignore[no-untyped-call]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rows: list[tuple[Any, ...]] = []
        self._computed: set[StorageWeakRef] = set()
        """The storages that kernels wrote. Other scalars, such as Adam's step count, stay on the host."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # In inference mode, `linear` and its like arrive whole.
            if (output := func.decompose(*args, **kwargs)) is not NotImplemented:
                return output
        output = func(*args, **kwargs)
        name, arguments = func.overloadpacket.__name__, func._schema.arguments
        given = dict(zip((each.name for each in arguments), args, strict=False)) | kwargs
        changed = [given.get(each.name) for each in arguments if each.alias_info and each.alias_info.is_write]
        inputs, written = _tensors(list(given.values())), _tensors([output, changed])
        scalars = not any(each.ndim for each in (*inputs, *written))
        on_host = scalars and self._computed.isdisjoint(_storages(inputs))
        view = func.is_view or torch.Tag.inplace_view in func.tags or _NO_KERNEL.fullmatch(name)
        if on_host or view:
            if not view:
                self._computed -= _storages(written)
            self.rows.append((name, False, False, "", 0.0, 0, 0))
            return output
        self._computed |= _storages(written)
        moved = _traffic(name, given, written)
        masked = name == "index" and any(each.dtype == torch.bool for each in inputs[1:])
        dtypes = [each.dtype for each in (*inputs, *written) if each.is_floating_point()]
        self.rows.append(
            (
                name,
                True,
                masked or _WAITS.fullmatch(name) is not None,
                str(dtypes[0]).removeprefix("torch.") if dtypes else "",
                _flops(func, given, (args, kwargs), output),
                sum(count * dtype.itemsize for count, dtype in moved),
                sum(count * 4 for count, dtype in moved if dtype == torch.float32),
            )
        )
        return output


def record_operations(step: Callable[[], object]) -> pd.DataFrame:
    """Call `step` once, and return a row for each torch operation that it ran, backward passes included.

    The columns are `operation`, `kernel` (false for views and the host's scalars), `waits` (Python needs
    its result), `dtype`, `flops`, `bytes`, and how many of those are `float32_bytes`. Work outside torch is
    not seen.
    """
    if not callable(step):
        raise InputError(f"expected a function that runs one step; got {type(step).__name__}.")
    fused = torch.backends.mha.get_fastpath_enabled()  # It would hide a whole encoder layer in one operation.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with _Recorder() as recorder:
            step()
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
    return pd.DataFrame(recorder.rows, columns=list(COLUMNS)).astype(COLUMNS)
