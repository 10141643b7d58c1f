"""Lays out the first block or value that is wrong."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hwbed import emu
from hwbed.emu.formats.block_formats import TYPE_BIT
from hwbed.emu.quantized import block_scales, nibbles_of
from hwbed.methods.kernels.bound import ErrorBound, exact_values
from hwbed.methods.kernels.judging import Trial, made_by
from hwbed.methods.kernels.task import Case, Task

_SHOWN = 16


@np.errstate(all="ignore")
def first_mismatch(task: Task, trial: Trial) -> str:
    if not trial.wrong.any():
        return f"Case {trial.case.name}: {trial.stale:,} bytes that pad the swizzled scales are not zero."
    return _first_block(task, trial) if task.operation == "quantize" else _first_value(task, trial)


def _row(case: Case, row: int) -> str:
    family = f" ({case.mixture[row % len(case.mixture)]})" if case.mixture else ""
    return f"Case {case.name}: row {row}{family}"


def _number(value: Any) -> str:
    """Write the fewest digits that tell a float32 from its neighbours."""
    return str(np.float32(value)).removesuffix(".0")


def _scale(q: emu.Quantized, index: tuple[int, ...]) -> str:
    byte = q.scales[index]
    kind = ", integers" if q.format.has_integers and byte & TYPE_BIT else ""
    return f"0x{byte:02X} ({_number(block_scales(byte, q.format))}{kind})"


def _codes(q: emu.Quantized, row: int, columns: slice) -> list[str]:
    return [f"{code:X}" for code in nibbles_of(q.payload[row])[columns]]


def _report(title: str, facts: Iterable[str], columns: Mapping[str, Iterable[Any]], marks: Any) -> str:
    cells = [[name, *map(str, values)] for name, values in columns.items()]
    widths = [max(map(len, column)) for column in cells]
    rows = ("  ".join(map(str.rjust, row, widths)) for row in zip(*cells, strict=True))
    table = [f"{row}  <" if mark else row for row, mark in zip(rows, [False, *marks], strict=True)]
    return "\n".join([title, *(f"  {line}" for line in (*facts, *table))])


def _first_block(task: Task, trial: Trial) -> str:
    case, made, size = trial.case, made_by(task, trial.case, trial.got), task.format.block_size
    x, right = case.operands
    row, block = map(int, np.argwhere(trial.wrong)[0])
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
    differs = nibbles_of(made.payload[row])[shown] != nibbles_of(right.payload[row])[shown]
    return _report(f"{_row(case, row)}, block {block}", facts, columns, differs)


def _first_value(task: Task, trial: Trial) -> str:
    case, first = trial.case, trial.case.operands[0]
    expected, got, wrong = np.atleast_2d(case.expected["out"], trial.got["out"], trial.wrong)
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
        bound = ErrorBound(case.operands, task)
        columns["expected"] = map(_number, bound.exact[row, shown].astype(got.dtype))
        columns["bound"] = [f"{each:.2g}" for each in bound.allowed[row, shown]]
    return _report(f"{_row(case, row)}, column {column}", facts, columns, wrong[row, shown])
