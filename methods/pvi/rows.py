"""The user's observations, as checked tensors that can be cut by row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hwbed.core.errors import InputError

Inputs = Tensor | dict[Any, Tensor] | None
_CHUNK_SCORES = 2**17
_CHUNK_VALUES = 2**22


@dataclass(frozen=True)
class Rows:
    y: Tensor
    x: Inputs

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        if isinstance(self.x, dict):
            return Rows(self.y[index], {name: column[index] for name, column in self.x.items()})
        return Rows(self.y[index], None if self.x is None else self.x[index])

    def chunks(self, draws: int) -> Iterator["Rows"]:
        """Cut the rows so that this many draws' scores fit in the cache, and their inputs in memory."""
        width = sum(each[0].numel() for each in (self.y, *named(self.x).values()))
        size = max(min(_CHUNK_SCORES, _CHUNK_VALUES // width) // draws, 1)
        return (self[start : start + size] for start in range(0, len(self), size))


def named(x: Any) -> dict[str, Any]:
    """Return the inputs' parts, as messages call them."""
    if isinstance(x, Mapping | pd.DataFrame):
        return {f"x[{name!r}]": column for name, column in x.items()}
    return {} if x is None else {"x": x}


def _tensor(name: str, values: Any) -> Tensor:
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            if array.dtype.kind not in "biufO":
                raise TypeError(f"its type is {array.dtype}")
            values = torch.from_numpy(array.astype(np.int64 if array.dtype.kind in "iu" else np.float64))
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be an array of numbers, with no gaps: {error}.") from error
    tensor: Tensor = values.detach()
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise InputError(f"{name} must have a row for each observation; its shape is {list(tensor.shape)}.")
    if len(bad := (~tensor.isfinite()).nonzero()):
        raise InputError(f"{name} has NaN or an infinity in row {int(bad[0, 0])}, counting from 0.")
    return tensor


def _place(given: list[Any]) -> Tensor:
    """Return an empty tensor with the device and precision of those given: float64 if none is of floats."""
    tensors = [each for each in given if isinstance(each, Tensor)]
    floats = {each.dtype for each in tensors if each.is_floating_point()}
    dtype = torch.float32 if floats and torch.float64 not in floats else torch.float64
    device = next((each.device for each in tensors if each.device.type != "cpu"), "cpu")
    return torch.empty(0, dtype=dtype, device=device)


def read_inputs(x: Any, like: Tensor) -> Inputs:
    """Whole numbers stay whole, so that they can index."""
    if isinstance(x, pd.DataFrame) and x.columns.has_duplicates:
        raise InputError(f"x has two columns named {x.columns[x.columns.duplicated()][0]!r}.")
    parts = {name: _tensor(name, values) for name, values in named(x).items()}
    if len({len(each) for each in parts.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(each):,}" for name, each in parts.items())
        raise InputError(f"the inputs differ in their number of rows: {lengths}.")
    moved = [
        each.to(like) if each.is_floating_point() or each.dtype == torch.bool else each.to(like.device).long()
        for each in parts.values()
    ]
    if isinstance(x, Mapping | pd.DataFrame):
        return dict(zip(x, moved, strict=True)) or None
    return moved[0] if moved else None


def read_rows(y: Any, x: Any, like: Tensor | None = None) -> Rows:
    like = _place([y, *named(x).values()]) if like is None else like
    rows = Rows(_tensor("y", y).to(like), read_inputs(x, like))
    for name, part in named(rows.x).items():
        if len(part) != len(rows):
            raise InputError(f"y has {len(rows):,} rows, and {name} has {len(part):,}.")
    return rows
