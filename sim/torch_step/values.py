"""Stand-in values for meta tensors, so that a step can branch on a mask, read its loss or route tokens.

A small tensor has true values where it was made from true values while recording. Any other reads as ones,
which is a mask with no padding, and a finite loss. Choices among unknown values, such as `topk`'s, are
spread evenly.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from hwbed.core.errors import InputError
from hwbed.sim.torch_step.operators import Operator, storage_of, tensors_in

_MOST_INTEGERS, _MOST_FLOATS = 2**20, 2**10
_MOST_GUESSES = 10_000
_CHOICES = {"argmax", "argmin", "max", "min", "topk", "sort", "multinomial", "kthvalue", "median"}

_known: dict[int, tuple[Tensor, weakref.ref[Any]]] = {}
"""By storage: its bytes on the CPU, and the reference whose callback forgets them when it is freed."""


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _is_small(tensor: Tensor) -> bool:
    if tensor.layout != torch.strided:
        return False
    held = max(tensor.untyped_storage().nbytes() // tensor.itemsize, tensor.numel())
    return held <= (_MOST_FLOATS if _is_real(tensor) else _MOST_INTEGERS)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


class Values:
    def __init__(self) -> None:
        self._guesses = 0

    def _knows(self, tensor: Tensor) -> bool:
        return not tensor.is_meta or (tensor.layout == torch.strided and storage_of(tensor) in _known)

    def _of(self, value: Any) -> Any:
        """Return an argument as the CPU would have it."""
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor) or not value.is_meta:
            return value
        if not self._knows(value):
            return torch.ones((), dtype=value.dtype, device="cpu").expand(value.shape)
        held = _known[storage_of(value)][0].view(value.dtype)
        return held.as_strided(value.shape, value.stride(), value.storage_offset())

    def _keep(self, tensor: Tensor, values: Tensor) -> None:
        if not _is_small(tensor) or not tensor.numel():
            return
        storage, key = tensor.untyped_storage(), storage_of(tensor)
        if key not in _known:
            held = torch.ones(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype, device="cpu")
            _known[key] = held.view(torch.uint8), weakref.ref(storage, lambda _: _known.pop(key, None))
        self._of(tensor).copy_(values)

    def _on_meta(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        made = torch.empty(value.shape, dtype=value.dtype, device="meta")
        self._keep(made, value)
        return made

    def _nonzero(self, mask: Tensor) -> Tensor:
        if not self._knows(mask) and mask.numel() > _MOST_INTEGERS:
            return torch.empty(mask.numel(), mask.ndim, dtype=torch.long, device="meta")
        found: Tensor = self._on_meta(self._of(mask).nonzero())
        return found

    def _guessing(self, tensors: list[Tensor]) -> None:
        self._guesses += not all(self._knows(each) for each in tensors if _is_real(each))
        if self._guesses > _MOST_GUESSES:
            raise InputError(
                f"the step has read {_MOST_GUESSES:,} values of meta tensors, which have none. If it loops "
                "until something converges, give it a fixed number of rounds, or record it on the CPU."
            )

    def read(self, func: Any, operator: Operator, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Run an operator that needs the values of meta tensors. For any other, return NotImplemented."""
        name = operator.name
        if name == "_to_copy" and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self._guessing([args[0]])
            values = self._of(args[0])
            if not self._knows(args[0]) and values.numel() > _MOST_INTEGERS:  # It takes no memory.
                return torch.ones((), dtype=kwargs.get("dtype") or values.dtype).expand(values.shape)
            return values.to(kwargs.get("dtype") or values.dtype, copy=True).contiguous()
        if name == "copy_" and args[0].is_cpu and args[1].is_meta:
            return args[0].copy_(self._of(args[1]))
        if not operator.reads_values or kwargs.get("output_size") is not None:
            return NotImplemented
        if name == "index":
            if not any(map(_is_mask, args[1])):
                return NotImplemented
            axes = [self._nonzero(each).unbind(1) if _is_mask(each) else [each] for each in args[1]]
            return func(args[0], [axis for each in axes for axis in each])
        if name == "masked_select":
            return args[0].new_empty(len(self._nonzero(args[1].expand((args[0] * args[1]).shape))))
        if name == "nonzero":
            return self._nonzero(args[0])
        self._guessing(tensors_in(args))
        return tree_map(self._on_meta, func(*tree_map(self._of, args), **tree_map(self._of, kwargs)))

    def follow(
        self,
        func: Any,
        operator: Operator,
        call: tuple[Any, Any],
        inputs: list[Tensor],
        written: list[Tensor],
    ) -> None:
        """Work out the values of what an operator wrote, where that is cheap."""
        known = all(map(self._knows, inputs)) and not operator.is_random
        if "empty" in operator.name or (not known and all(map(_is_real, written))):
            self._forget(written)
        elif not known and (operator.is_random or operator.name in _CHOICES) and self._spread(*call, written):
            pass
        elif operator.is_random or not all(map(_is_small, written)) or not self._ran(func, call, written):
            self._forget(written)
        elif not known and written[0].numel() == 1:
            self._guessing(inputs)

    def _forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if _known and tensor.is_meta and tensor.layout == torch.strided:
                _known.pop(storage_of(tensor), None)

    def _spread(self, args: Any, kwargs: Mapping[str, Any], written: list[Tensor]) -> bool:
        """Fill a choice's indices with 0, 1, 2 and so on, round and round."""
        chosen = written[-1]
        if chosen.dtype != torch.long or not _is_small(chosen):
            return False
        if isinstance(args[0], Tensor):
            source = args[0]
            if len(written) == 1 and not _is_real(source) and not chosen.ndim:  # the largest of integers
                return False
            sizes = zip(source.shape, (*chosen.shape, 0), strict=False)
            low, high = 0, next((size for size, kept in sizes if size != kept), (1, *source.shape)[-1])
        else:  # randint and randperm
            *_, low, high = 0, *(each for each in args if isinstance(each, int))
        order = torch.arange(chosen.numel(), device="cpu").view(chosen.shape)
        self._keep(chosen, low + order % max(high - low, 1))
        return True

    def _ran(self, func: Any, call: tuple[Any, Any], written: list[Tensor]) -> bool:
        if any(each.numel() > _MOST_INTEGERS for each in tensors_in(call[0])):
            return False

        def own(value: Any) -> Any:  # The operator may write to it.
            return self._of(value).clone() if isinstance(value, Tensor) else self._of(value)

        try:
            results = tensors_in(func(*tree_map(own, call[0]), **tree_map(own, call[1])))
            for tensor, values in zip(written, results, strict=True):
                if tensor.is_meta:
                    self._keep(tensor, values)
        except (RuntimeError, IndexError, ValueError):  # A made-up index is out of range, or the like.
            return False
        return True
