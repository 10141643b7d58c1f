"""A fit as a safetensors file. It holds the fitted distribution, but no code and none of the rows."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from hwbed.core.errors import InputError, require_packages
from hwbed.core.settings import Count, FormatVersion, Settings
from hwbed.methods.pvi.families import Family
from hwbed.methods.pvi.model import Model, isolated
from hwbed.methods.pvi.plan import Plan
from hwbed.methods.pvi.rows import Inputs, Rows
from hwbed.methods.pvi.space import Space
from hwbed.methods.pvi.start import Start
from hwbed.methods.pvi.training import History, Problem
from hwbed.methods.shared.tensor_files import read_tensors

_KEY = "hwbed.pvi"
_START = ("centre", "factor", "widths")
_WEIGHTS = "family."


class _Description(Settings):
    format_version: FormatVersion
    plan: Plan
    passed_over: Plan | None = None
    converged: bool
    parameters: tuple[tuple[str, tuple[Count, ...]], ...]
    """Each one's name and shape."""
    inputs: Literal["none", "array", "columns"]
    columns: tuple[str | int, ...]


def _parameters(space: Space) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((each.name, each.shape) for each in space.parameters)


def _constraints(space: Space, like: Tensor) -> Tensor:
    """Return the parameters at two fixed points, which tell one prior's support from another's."""
    points = like.new_tensor([[-0.5], [1.0]]).expand(2, space.size)
    return torch.cat([each.flatten() for each in space.constrain(points).values()])


def to_bytes(problem: Problem, family: Family, history: History, passed_over: Plan | None) -> bytes:
    require_packages("saving a fit needs safetensors", "safetensors")
    from safetensors.torch import save

    y, x = problem.rows.y, problem.rows.x
    columns = list(x) if isinstance(x, dict) else []
    if odd := [name for name in columns if not isinstance(name, str | int)]:
        raise InputError(f"a saved fit's columns must be named by text or whole numbers; got {odd[0]!r}.")
    described = {
        "format_version": 1,
        "plan": asdict(problem.plan),
        "passed_over": None if passed_over is None else asdict(passed_over),
        "converged": history.converged,
        "parameters": _parameters(problem.space),
        "inputs": "none" if x is None else "columns" if columns else "array",
        "columns": columns,
    }
    inputs = [] if x is None else x.values() if isinstance(x, dict) else [x]
    tensors = {
        "outcome": torch.zeros_like(y[:1]),  # One blank row gives the shapes and the precision.
        **{f"input.{index}": torch.zeros_like(each[:1]) for index, each in enumerate(inputs)},
        "constraints": _constraints(problem.space, y),
        "objective": torch.tensor(history.objective, dtype=torch.float64),
        **{name: getattr(family, name) for name in _START},
        **{_WEIGHTS + name: weight for name, weight in family.state_dict().items()},
    }
    copies = {name: each.cpu().contiguous().clone() for name, each in tensors.items()}
    return save(copies, {_KEY: json.dumps(described, default=lambda number: number.item())})


def _inputs(described: _Description, tensors: dict[str, Tensor]) -> Inputs:
    if described.inputs == "columns":
        return {name: tensors[f"input.{index}"] for index, name in enumerate(described.columns)}
    return tensors["input.0"] if described.inputs == "array" else None


def _family(name: str, size: int, tensors: dict[str, Tensor]) -> Family:
    like, start = tensors["outcome"], Start(*(tensors[each] for each in _START))
    if (start.centre.shape, start.factor.shape, start.widths.shape) != ((size,), (size, size), (size,)):
        raise ValueError("the start has another size")
    with isolated(0, like.device):
        family = Family(name, start, 1, like)
    family.load_state_dict(
        {key.removeprefix(_WEIGHTS): each for key, each in tensors.items() if key.startswith(_WEIGHTS)}
    )
    if not all(each.isfinite().all() for each in (*family.parameters(), *vars(start).values())):
        raise ValueError("a weight is not finite")
    return family


def read(path: Path, model: Model, device: torch.device) -> tuple[Problem, Family, History, Plan | None]:
    described, stored = read_tensors(path, _KEY, _Description, "a saved PVI fit")
    tensors = {name: each.to(device) for name, each in stored.items()}
    try:
        rows = Rows(tensors["outcome"], _inputs(described, tensors))
        space = Space(model.priors, rows.y)
        if _parameters(space) != described.parameters:
            saved, given = dict(described.parameters), dict(_parameters(space))
            raise InputError(f"it was fitted with the parameters {saved}, and this model has {given}.")
        if not _constraints(space, rows.y).allclose(tensors["constraints"]):
            raise InputError("it was fitted with priors of other supports than this model's.")
        family = _family(described.plan.family, space.size, tensors)
        history = History(tensors["objective"].tolist(), described.converged)
    except InputError as error:
        raise InputError(error.message, where=str(path)) from error
    except (KeyError, RuntimeError, ValueError) as error:
        message = "its weights do not match its description, or are not finite."
        raise InputError(message, where=str(path)) from error
    return Problem(model, space, rows, described.plan), family, history, described.passed_over
