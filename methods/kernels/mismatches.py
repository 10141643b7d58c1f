"""Compares a kernel's outputs with a case's, and lays out the first block that differs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.formats.block_formats import TYPE_BIT
from hwbed.emu.quantized import block_scales, nibbles_of
from hwbed.emu.reference.tensor_core import TensorCore
from hwbed.methods.kernels import causes
from hwbed.methods.kernels.bound import ErrorBound, exact_values
from hwbed.methods.kernels.task import Arrays, Case, Task

_SHOWN = 16


class Comparison(NamedTuple):
    compared: int
    """Blocks for a quantizer, and values otherwise."""
    mismatches: int
    explain: Callable[[], str] = str
    """Lays out the first mismatch. Finding its cause is slow, so it is done only when asked."""


@np.errstate(all="ignore")
def compare(task: Task, case: Case, got: Arrays, core: TensorCore) -> Comparison:
    if task.operation == "quantize":
        return _bytes(task, case, got)
    wrong = differing(task, case.operands, case.expected["out"], got["out"])
    return Comparison(wrong.size, int(wrong.sum()), lambda: _first_value(task, case, got["out"], wrong, core))


def _number(value: Any) -> str:
    """Write the fewest digits that tell a float32 from its neighbours."""
    return str(np.float32(value)).removesuffix(".0")


def _scale(q: emu.Quantized, index: tuple[int, ...]) -> str:
    byte = q.scales[index]
    kind = ", integers" if q.format.has_integers and byte & TYPE_BIT else ""
    return f"0x{byte:02X} ({_number(block_scales(byte, q.format))}{kind})"


def _codes(q: emu.Quantized, row: int, columns: slice) -> list[str]:
    return [f"{code:X}" for code in nibbles_of(q.payload[row])[columns]]


def _report(
    title: str, facts: Iterable[str], columns: Mapping[str, Iterable[Any]], marks: Any, cause: str
) -> str:
    cells = [[name, *map(str, values)] for name, values in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    rows = ("  ".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True))
    table = [f"{row}  <" if mark else row for row, mark in zip(rows, [False, *marks], strict=True)]
    return "\n".join([title, *(f"  {line}" for line in (*facts, *table)), f"Likely cause: {cause}."])


def _bytes(task: Task, case: Case, got: Arrays) -> Comparison:
    right = case.operands[1]
    scales = emu.unswizzle_scales(got["scales"], right.scales.shape) if task.swizzled else got["scales"]
    made = emu.Quantized(got["payload"], scales, right.tensor_scale, task.format)
    differs = nibbles_of(made.payload) != nibbles_of(right.payload)
    wrong = differs.reshape(*scales.shape, task.format.block_size).any(axis=-1) | (scales != right.scales)
    if not wrong.any():
        stale = int(np.count_nonzero(got["scales"] != case.expected["scales"]))
        first = f"Case {case.name}: {stale:,} bytes that pad the swizzled scales are not zero."
        return Comparison(wrong.size, stale, lambda: f"{first}\nLikely cause: {causes.PADDING}.")
    return Comparison(wrong.size, int(wrong.sum()), lambda: _first_block(case, made, differs, wrong))


@np.errstate(all="ignore")
def _first_block(case: Case, made: emu.Quantized, differs: NDArray[np.bool], wrong: NDArray[np.bool]) -> str:
    (x, right), size = case.operands, made.format.block_size
    row, block = map(int, np.argwhere(wrong)[0])
    shown = slice(block * size, (block + 1) * size)
    facts = [
        f"tensor scale {_number(right.tensor_scale)}",
        f"block scale: expected {_scale(right, (row, block))}, got {_scale(made, (row, block))}",
    ]
    columns = {
        "column": range(shown.start, shown.stop),
        "input": map(_number, x[row, shown]),
        "expected": _codes(right, row, shown),
        "got": _codes(made, row, shown),
    }
    cause = causes.of_bytes(case, made, (row, block))
    return _report(f"Case {case.name}: row {row}, block {block}", facts, columns, differs[row, shown], cause)


def differing(
    task: Task, operands: tuple[Any, ...], expected: NDArray[Any], got: NDArray[Any]
) -> NDArray[np.bool]:
    if task.is_bounded:
        return ErrorBound(operands, task).exceeded_by(got)
    return np.asarray(got.view(f"u{got.itemsize}") != expected.view(f"u{got.itemsize}"))


@np.errstate(all="ignore")
def _first_value(task: Task, case: Case, got: NDArray[Any], wrong: NDArray[np.bool], core: TensorCore) -> str:
    expected, first = case.expected["out"], case.operands[0]
    cause = causes.of_values(task, case, got, wrong, core)
    expected, got, wrong = np.atleast_2d(expected, got, wrong)
    row, column = map(int, np.argwhere(wrong)[0])
    start = column // _SHOWN * _SHOWN
    shown = slice(start, min(start + _SHOWN, wrong.shape[1]))
    columns: dict[str, Iterable[Any]] = {"column": range(shown.start, shown.stop)}
    facts = [f"{name.replace('_', ' ')} {_number(value)}" for name, value in case.numbers.items()]
    if task.operation == "max":
        place = np.unravel_index(np.abs(first.astype(np.float32)).argmax(), first.shape)
        facts.append(f"the largest input is x{list(map(int, place))} = {_number(first[place])}")
    elif task.operation == "dequantize":
        facts.append(f"block scale {_scale(first, (row, column // task.format.block_size))}")
        columns["code"] = _codes(first, row, shown)
    else:
        for name, operand, index in zip("AB", case.operands, (row, column), strict=True):
            values = " ".join(f"{value:.4g}" for value in exact_values(operand)[index, :_SHOWN])
            facts.append(f"row {index} of {name} starts {values}")
    columns |= {"expected": map(_number, expected[row, shown]), "got": map(_number, got[row, shown])}
    if task.is_bounded:
        columns["bound"] = [f"{each:.2g}" for each in ErrorBound(case.operands, task).allowed[row, shown]]
    title = f"Case {case.name}: row {row}, column {column}"
    return _report(title, facts, columns, wrong[row, shown], cause)
