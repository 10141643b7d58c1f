"""Reads the scenario's table and known graph."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, about, require_choice, suggest
from hwbed.core.io.files import read_text
from hwbed.methods.ifci.design import Design
from hwbed.methods.ifci.samples import split
from hwbed.methods.ifci.study.settings import Ifci
from hwbed.methods.shared.datasets import Data

_EDGE = re.compile(r"\s*(?:\d+\.\s+)?(.+?)\s*--?>\s*(.+?)\s*")


def _labels(data: Data, columns: Sequence[str]) -> NDArray[np.str_]:
    if len(columns) == 1:
        return data.labels(columns[0])
    flags = data.numbers(columns).to_numpy()
    if (wrong := np.argwhere((flags != 0) & (flags != 1))).size:
        row, column = wrong[0]
        problem = f"is {flags[row, column]:g}, but each of several `environment` columns must be 0 or 1."
        raise data.table.error(columns[column], row, problem)
    patterns, rows = np.unique(flags == 1, axis=0, return_inverse=True)
    return np.array(["+".join(np.array(columns)[each]) or "none" for each in patterns])[rows]


def table_arguments(data: Data, settings: Ifci) -> dict[str, Any]:
    """Return `discover`'s data, environment and targets, once they are known to be usable."""
    columns = settings.environment
    variables = settings.variables or [name for name in data.columns if name not in columns]
    if both := [name for name in variables if name in columns]:
        raise InputError(f"'{both[0]}' names the environments, so it is no variable.", key=("variables",))
    if not columns:
        if settings.targets or settings.leave_out:
            raise InputError("name the column that holds the environments.", key=("environment",))
        arguments: dict[str, Any] = {"data": data.numbers(variables), "environment": None, "targets": None}
    else:
        labels = _labels(data, columns)
        found = np.unique(labels).tolist()
        for key, names in (("targets", settings.targets), ("leave_out", settings.leave_out)):
            with about(key):
                for name in names:
                    require_choice("environment", name, found)
        targets = {name: own for name, own in settings.targets.items() if name not in settings.leave_out}
        if missing := [name for name in found if name not in (*targets, *settings.leave_out)]:
            remedy = "Give each its targets, [] for none, or list it in `leave_out`."
            raise InputError(f"the data also has {', '.join(missing[:12])}. {remedy}", key=("targets",))
        with about("targets"):
            Design.of(variables, targets.values())
        kept = np.isin(labels, list(targets))
        frame = Data(data.name, data.table.where(kept)).numbers(variables)
        frame[columns[0]] = labels[kept]
        frame = frame.set_axis(np.flatnonzero(kept))  # So that a warning counts the rows of the whole table.
        arguments = {"data": frame, "environment": columns[0], "targets": targets}
    with about("data"):
        split(**arguments, variables=None)
    return arguments


def known_edges(path: Path, variables: Sequence[str]) -> set[tuple[str, str]]:
    """Read the lines that hold an arrow. Others, such as Tetrad's headings, are passed over."""
    edges = set()
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if "->" not in line:
            continue
        where = f"{path}, line {number}"
        if not (match := _EDGE.fullmatch(line)):
            raise InputError(f"expected an edge such as A -> B; got '{line}'.", where=where)
        for name in match.groups():
            if name not in variables:
                raise InputError(f"'{name}' is not a variable. {suggest(name, variables)}", where=where)
        edges.add((match[1], match[2]))
    if not edges:
        raise InputError("there are no edges. Write one a line, as A -> B.", where=str(path))
    return edges
