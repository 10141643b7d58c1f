"""Makes torch choose for meta and CPU tensors what it chooses for CUDA's: kernels, autocast and optimisers.

Those choices are made before autograd sees an operation, so a dispatch mode comes too late for them. They
are made here by kernels under a dispatch key that torch leaves unused, and that is on only while a step is
recorded. The key follows a backward pass, so a checkpoint's second forward pass makes the same choices.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from hwbed.sim.torch_step.operators import is_channels_last

aten = torch.ops.aten
_KEY = "TESTING_ONLY_GenericMode"
_HALVES = (torch.float16, torch.bfloat16)
_FLASH_WIDEST_HEAD = 256

# torch says which operations CUDA's autocast handles. Those not named here run in float32.
_IN_HALF = {
    *("_convolution", "convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "prelu"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("linear", "matmul", "einsum", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm"),
    *("linalg_vecdot", "chain_matmul", "linalg_multi_dot", "scaled_dot_product_attention"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
_INTO_FLOAT32 = {"softmax", "log_softmax", "sum", "prod", "cumsum", "cumprod", "linalg_vector_norm"}
_IN_THE_WIDEST = {
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot"),
    *("grid_sampler", "index_put", "tensordot", "scatter_add"),
}
_CUDA_ONLY = ("cudnn_", "_thnn_", "_scaled_dot_product_flash", "_cudnn", "miopen")

_weight_copies: ContextVar[dict[Tensor, Tensor]] = ContextVar("weight_copies")


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list | tuple):
        return [_cast(item, dtype) for item in value]
    if not isinstance(value, Tensor) or value.dtype not in (torch.float32, *_HALVES) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
    if not is_weight or not torch.is_autocast_cache_enabled() or not torch.is_grad_enabled():
        return value.to(dtype)
    copies = _weight_copies.get({})
    if value not in copies or copies[value].dtype != dtype:
        copies[value] = value.to(dtype)
    return copies[value]


def _autocast(name: str, args: Any, kwargs: dict[str, Any], half: torch.dtype) -> tuple[Any, dict[str, Any]]:
    if name in _INTO_FLOAT32:
        if args[0].dtype not in _HALVES or any(isinstance(each, torch.dtype) for each in args):
            return args, kwargs
        return args, kwargs | {"dtype": kwargs.get("dtype") or torch.float32}
    dtype = half if name in _IN_HALF else torch.float32
    if name in _IN_THE_WIDEST and not any(getattr(each, "dtype", None) == torch.float32 for each in args):
        dtype = half
    return _cast(args, dtype), {key: _cast(value, dtype) for key, value in kwargs.items()}


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """FlashAttention where it applies, or else the memory-efficient kernel, or else plain products."""
    if not query.is_meta or {query.ndim, key.ndim, value.ndim} != {4} or query.shape[0] != key.shape[0]:
        return NotImplemented
    width, same_heads = query.shape[-1], query.shape[1] == key.shape[1]
    if {each.stride(-1) for each in (query, key, value)} != {1} or not query.numel() or not key.numel():
        return NotImplemented
    if (
        torch.backends.cuda.flash_sdp_enabled()  # type: ignore[no-untyped-call]
        and query.dtype in _HALVES
        and attn_mask is None
        and width == value.shape[-1] <= _FLASH_WIDEST_HEAD
        and (same_heads or enable_gqa)
        and (not is_causal or query.shape[2] == key.shape[2])
    ):
        flash = aten._scaled_dot_product_flash_attention
        return flash(query, key, value, dropout_p, is_causal, scale=scale)[0]
    aligned = (width * query.itemsize) % 16 == 0 == (value.shape[-1] * query.itemsize) % 16
    efficient = torch.backends.cuda.mem_efficient_sdp_enabled()  # type: ignore[no-untyped-call]
    if not (efficient and aligned and same_heads and query.dtype != torch.float64):
        return NotImplemented
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_empty(()), query.new_empty(()))
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, learns, dropout_p, is_causal, scale=scale
    )[0]


def _dropout(values: Tensor, share: float, train: bool) -> Any:
    """One kernel, which keeps a mask of a byte for each value."""
    return aten.native_dropout(values, share, train)[0] if train and 0 < share < 1 else NotImplemented


def _rms_norm(values: Tensor, shape: list[int], weight: Tensor | None = None, eps: Any = None) -> Any:
    """CUDA runs it with layer norm's kernels."""
    return aten.layer_norm(values, shape, weight) if values.is_meta else NotImplemented


def _softmax(kernel: Any, values: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """From float16 to float32, the kernel converts as it goes."""
    converts = values.is_meta and values.dtype == torch.float16 and dtype == torch.float32
    return kernel(values, dim, True) if converts else NotImplemented


_CUDA_KERNELS: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "rms_norm": _rms_norm,
    "softmax.int": functools.partial(_softmax, aten._softmax),
    "log_softmax.int": functools.partial(_softmax, aten._log_softmax),
}


def laid_out_as_cudnn(name: str, given: Mapping[str, Any], output: Any) -> Any:
    """A convolution's results have their channels last if its image or its weights have. On meta, never."""
    if name not in ("convolution", "_convolution", "convolution_backward"):
        return output
    if not is_channels_last(given["input"]) and not is_channels_last(given["weight"]):
        return output

    def laid_out(tensor: Tensor | None) -> Tensor | None:
        if tensor is None or tensor.ndim < 4:
            return tensor
        layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
        return torch.empty_like(tensor, memory_format=layout)

    return laid_out(output) if isinstance(output, Tensor) else tuple(map(laid_out, output))


def _first_tensor(args: Any) -> Tensor | None:
    for each in args:
        found = _first_tensor(each) if isinstance(each, list | tuple) else each
        if isinstance(found, Tensor):
            return found
    return None


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """A script that falls back to the CPU's autocast where there is no GPU means CUDA's."""
    if torch.is_autocast_enabled("cuda"):
        return torch.get_autocast_dtype("cuda")
    return torch.get_autocast_dtype("cpu") if tensor.is_meta and torch.is_autocast_enabled("cpu") else None


def _kernel(full_name: str, casts: bool, keys: Any) -> Callable[..., Any]:
    name, _, overload = full_name.partition(".")
    operation, on_cuda = getattr(getattr(aten, name), overload or "default"), _CUDA_KERNELS.get(full_name)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            first = _first_tensor(args)
            if first is None or first.is_cuda:
                return operation(*args, **kwargs)
            if casts and (half := _autocast_dtype(first)):
                args, kwargs = _autocast(name, args, kwargs, half)
            output = on_cuda(*args, **kwargs) if on_cuda else NotImplemented
            return operation(*args, **kwargs) if output is NotImplemented else output

    return kernel


@functools.cache
def _registered() -> tuple[Any, list[torch.library.Library]]:
    """Return the key, and the libraries, whose kernels last only as long as they do."""
    dispatcher: Any = torch._C
    library: Any = torch.library.Library
    key = dispatcher._parse_dispatch_key(_KEY)
    others, ours = library("_", "IMPL", _KEY), library("aten", "IMPL", _KEY)
    others.fallback(torch.library.fallthrough_kernel)
    autocast = {
        name.removeprefix("aten::")
        for name in dispatcher._dispatch_get_all_op_names()
        if name.startswith("aten::")
        and dispatcher._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    }
    for name in autocast | _CUDA_KERNELS.keys():
        if not name.startswith(_CUDA_ONLY):
            ours.impl(name, _kernel(name, name in autocast, dispatcher.DispatchKeySet(key)))
    return key, [others, ours]


def _meta_as_cuda(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function whose first argument is a device's type."""

    def wrapped(device_type: str = "cuda", *args: Any, **kwargs: Any) -> Any:
        return function("cuda" if device_type == "meta" else device_type, *args, **kwargs)

    return wrapped


def _replacements(copies: dict[Tensor, Tensor]) -> Iterator[tuple[Any, str, Any]]:
    """Yield the places where torch's Python asks whether a device is CUDA."""
    start, clear = torch.autocast.__init__, torch.clear_autocast_cache
    as_text: Any = Tensor.__format__

    def start_autocast(self: torch.autocast, *args: Any, **kwargs: Any) -> None:
        _meta_as_cuda(functools.partial(start, self))(*args, **kwargs)

    def clear_copies() -> None:
        copies.clear()
        clear()

    def formatted(tensor: Tensor, spec: str) -> Any:
        return format(tensor.item(), spec) if tensor.is_meta and not tensor.ndim else as_text(tensor, spec)

    yield torch.autocast, "__init__", start_autocast
    yield torch, "clear_autocast_cache", clear_copies
    yield Tensor, "__format__", formatted
    yield torch, "is_autocast_enabled", _meta_as_cuda(torch.is_autocast_enabled)
    yield torch, "get_autocast_dtype", _meta_as_cuda(torch.get_autocast_dtype)
    yield torch.amp, "is_autocast_available", _meta_as_cuda(torch.amp.is_autocast_available)
    if not torch.cuda.is_available():
        yield torch.cuda.amp.common, "amp_definitely_not_available", lambda: False
        yield torch.cuda, "is_bf16_supported", lambda *_, **__: True
        yield torch.cuda, "synchronize", lambda *_, **__: torch.empty((), device="meta").item()
    for module in map(import_module, ("torch.optim.optimizer", "torch.utils._foreach_utils")):
        for name in ("_get_foreach_kernels_supported_devices", "_get_fused_kernels_supported_devices"):
            yield module, name, functools.partial(list, (*getattr(module, name)(), "meta", "cpu"))


@contextmanager
def choosing_as_cuda() -> Iterator[None]:
    """Within this block, torch treats tensors on the meta device and the CPU much as it does CUDA's."""
    copies: dict[Tensor, Tensor] = {}
    with ExitStack() as stack:
        stack.callback(copies.clear)
        stack.callback(_weight_copies.reset, _weight_copies.set(copies))
        for owner, name, replacement in list(_replacements(copies)):
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(torch._C._IncludeDispatchKeyGuard(_registered()[0]))
        yield
