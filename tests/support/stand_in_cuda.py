"""Stands in for a CUDA device in torch: the values are the CPU's, and the rules of placement are CUDA's.

A tensor is on the device if its storage is marked. Mixing it with the CPU's tensors or generators raises, as
does handing it to numpy, and each wait for the host is counted by the line of hwbed that caused it.
It cannot show CUDA's numerics, autocast or memory, and it does not see inside a backward pass.
"""

import collections
import contextlib
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from checkout import FOLDERS, ROOT
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
SOURCE = tuple(f"{ROOT / folder}/" for folder in FOLDERS.values())
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "__contains__"}
# The size of their result depends on the data, or torch checks their status on the host.
WAITS = READS | {
    *("equal", "allclose", "is_nonzero", "nonzero", "argwhere", "masked_select", "bincount"),
    *("unique", "unique_consecutive", "linalg_cholesky", "linalg_inv", "linalg_solve", "linalg_eigh"),
    *("linalg_eigvalsh", "linalg_svd", "linalg_svdvals", "linalg_lstsq", "linalg_pinv"),
}
TAKE_ONLY_A_SHAPE = {"view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
TAKE_NO_HOST_SCALAR = {"cat", "stack", "hstack", "vstack", "concatenate"}
MOVES = {"to", "cuda", "cpu", "type_as"}
PASSED_OVER = {"device", "backward", "register_hook", "__hash__", "__len__", "size", "dim"}


def _holder(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def is_placed(tensor):
    return getattr(_holder(tensor), "on_the_stand_in", False)


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _place(result):
    for tensor in _tensors([result]):
        if not tensor.is_meta:
            _holder(tensor).on_the_stand_in = True
    return result


def _kind(device):
    return "cuda" if isinstance(device, int) else torch.device(device).type


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        made = super().__new__(cls)
        made.place = CUDA if _kind(device) == "cuda" else CPU
        return made

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return self.place


class StandIn(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits = collections.Counter()
        """By file and line: reads of the device's results."""
        self.operations = 0
        """How many ran on the device."""

    def _wait(self):
        frame = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(SOURCE):
            frame = frame.f_back
        where = frame and f"{Path(frame.f_code.co_filename).relative_to(ROOT).as_posix()}:{frame.f_lineno}"
        self.waits[where or "outside hwbed"] += 1

    def _attribute(self, func, tensor):
        name, value = getattr(func.__self__, "__name__", ""), func(tensor)
        if name in ("device", "is_cuda", "is_cpu"):
            return {"device": CUDA, "is_cuda": True, "is_cpu": False}[name] if is_placed(tensor) else value
        return _place(value) if isinstance(value, Tensor) and is_placed(tensor) else value

    def _move(self, name, tensor, args, kwargs):
        """Return None unless the call names a device."""
        target = {"cuda": CUDA, "cpu": CPU}.get(name, kwargs.get("device"))
        dtype = kwargs.get("dtype")
        for each in args:
            if isinstance(each, Tensor):
                target, dtype = CUDA if is_placed(each) else each.device, each.dtype
            elif isinstance(each, torch.dtype):
                dtype = each
            elif isinstance(each, str | torch.device):
                target = each
        if target is None or _kind(target) == "meta" or tensor.is_meta:
            return None
        placed, wanted = is_placed(tensor), _kind(target) == "cuda"
        if placed and not wanted:
            self._wait()
        layout = kwargs.get("memory_format", torch.preserve_format)
        moved = tensor.to(
            dtype=dtype, copy=placed != wanted or kwargs.get("copy", False), memory_format=layout
        )
        return _place(moved) if wanted else moved

    def _check(self, name, args, tensors, placed):
        """Raise where CUDA would. At least one of the tensors is on the device."""
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        on_host = [each for each, there in zip(tensors, placed, strict=True) if not there]
        if name in ("__getitem__", "__setitem__"):
            indices = list(_tensors([args[1]]))
            masks = [each for each in indices if each.dtype == torch.bool and is_placed(each)]
            fills = name == "__setitem__" and not isinstance(args[2], Tensor)
            if (masks and not fills) or any(is_placed(each) and not each.ndim for each in indices):
                self._wait()
            # The CPU's indices may pick from the device, and a slice may be copied either way.
            on_host = [] if placed[0] else [each for each in indices if each.ndim and is_placed(each)]
            if indices and name == "__setitem__" and isinstance(args[2], Tensor) and args[2].ndim:
                on_host += [args[2]] if is_placed(args[2]) != placed[0] else []
        elif name == "copy_" or name in TAKE_ONLY_A_SHAPE:
            on_host = []
        elif name not in TAKE_NO_HOST_SCALAR and (placed[0] or not name.endswith("_") or name.endswith("__")):
            on_host = [each for each in on_host if each.ndim]
        if on_host:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu"
            )
        repeats = name == "repeat_interleave" and len(tensors) > 1
        if (
            name in WAITS
            or repeats
            or (name == "where" and len(args) == 1)
            or (name == "copy_" and not placed[0])
        ):
            self._wait()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._attribute(func, args[0])
        if name == "_parse_to":  # as in `module.to(tensor)`
            device, *others = func(*args, **kwargs)
            return CUDA if any(map(is_placed, _tensors(args))) else device, *others
        if name in PASSED_OVER:
            return func(*args, **kwargs)
        if name in MOVES and (moved := self._move(name, args[0], args[1:], kwargs)) is not None:
            return moved
        tensors = [each for each in _tensors([*args, *kwargs.values()]) if not each.is_meta]
        placed = [is_placed(each) for each in tensors]
        on_device = any(placed)
        if kwargs.get("device") is not None:
            on_device = _kind(kwargs["device"]) == "cuda"
            kwargs = kwargs | ({"device": CPU} if on_device else {})
        elif on_device:
            self._check(name, args, tensors, placed)
            on_device = placed[0] or name not in (*TAKE_ONLY_A_SHAPE, "copy_", "__getitem__")
        generator = kwargs.get("generator")
        if generator is not None and (generator.device.type == "cuda") != on_device:
            raise RuntimeError(f"{name}: the generator is on {generator.device}, and the tensor is not")
        result = func(*args, **kwargs)
        if kwargs.get("device") is not None and name in ("as_tensor", "asarray"):
            result = result if tensors and placed[0] == on_device else result.clone()  # It may share memory.
        self.operations += on_device
        if not on_device:
            return result
        for tensor in _tensors(
            [result]
        ):  # `broadcast_tensors`, for one, returns views of the host's scalars.
            if not any(
                _holder(tensor) is _holder(each)
                for each, there in zip(tensors, placed, strict=True)
                if not there
            ):
                _place(tensor)
        return result


@contextlib.contextmanager
def stand_in_cuda():
    """Within this block torch has one CUDA device. It draws from the CPU's random stream."""
    group = torch._C._group_tensors_by_device_and_dtype

    def grouped(lists, *others):
        found = group(lists, *others).items()
        return {(each[0][0][0].device, dtype): each for (_, dtype), each in found}

    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: "a stand-in for a GPU",
        "is_bf16_supported": lambda *_, **__: True,
        "is_current_stream_capturing": lambda: False,
        "max_memory_allocated": lambda *_: 0,
        "synchronize": lambda *_: device._wait(),
        "empty_cache": lambda: None,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda *_: None,
        "default_generators": (torch.default_generator,),
    }
    with (
        patch.multiple(torch.cuda, **answers),
        patch.object(torch, "Generator", Generator),
        patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped),
        StandIn() as device,
    ):
        yield device
