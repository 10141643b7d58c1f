"""Splits a user's table by environment, and refuses what the tests cannot use."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError, suggest
from hwbed.methods.ifci.graphs import names_of

_SINGULAR = 1e-10
"""The least eigenvalue of a correlation matrix that leaves partial correlations several good digits."""


def _columns(data: Any, environment: Hashable, variables: Any) -> tuple[pd.DataFrame, "pd.Series[Any]"]:
    """Return the variables under their names as text, and each row's environment."""
    if not isinstance(data, pd.DataFrame):
        raise InputError(f"data must be a pandas DataFrame; got {type(data).__name__}.")
    if not len(data):
        raise InputError("the data has no rows.")
    frame = data.set_axis([str(name) for name in data.columns], axis=1)
    label = () if environment is None else (str(environment),)
    names = [name for name in frame if name not in label] if variables is None else list(names_of(variables))
    for name in (*label, *names):
        if name not in frame:
            raise InputError(f"there is no column '{name}'. {suggest(name, frame.columns)}")
        if (frame.columns == name).sum() > 1:
            raise InputError(f"there are two columns named '{name}'. Keep one.")
        if (missing := frame[name].isna()).any():
            raise InputError(f"'{name}' is missing in row {missing.idxmax()}. Fill it in, or drop the row.")
    if set(label) & set(names):
        raise InputError(f"'{environment}' names the environments, so it cannot also be a variable.")
    if len(names) < 2:
        raise InputError(f"discovery needs at least two variables; got {len(names)}.")
    return frame[names], frame[label[0]] if label else pd.Series(0, index=frame.index)


def _require_gaussian_tests(frame: pd.DataFrame, place: str) -> None:
    for name, kind in frame.dtypes.items():
        if kind.kind not in "biuf":
            raise InputError(f"'{name}' holds {kind}, not numbers. Leave it out of `variables`.")
    values = frame.to_numpy(float)
    if (infinite := np.argwhere(np.isinf(values))).size:
        row, column = infinite[0]
        raise InputError(f"'{frame.columns[column]}' is infinite in row {frame.index[row]}.")
    if len(frame) < (least := frame.shape[1] + 3):
        raise InputError(f"{frame.shape[1]} variables need {least} rows or more{place}; got {len(frame)}.")
    if (constant := values.min(axis=0) == values.max(axis=0)).any():
        raise InputError(
            f"'{frame.columns[constant][0]}' is constant{place}. Leave out it or those rows: "
            "a soft intervention lets its target vary."
        )
    sizes, directions = np.linalg.eigh(np.corrcoef(values / np.abs(values).max(axis=0), rowvar=False))
    if sizes[0] < _SINGULAR:
        involved = frame.columns[np.abs(directions[:, sizes < _SINGULAR]).max(axis=1) > 1e-4]
        raise InputError(f"{', '.join(involved)} are collinear{place}. Leave one out of `variables`.")


def split(
    data: Any, environment: Hashable, targets: Any, variables: Any, *, own_tests: bool = False
) -> list[tuple[Hashable, pd.DataFrame, Any]]:
    """Return each environment's label, rows and targets. With `own_tests`, any values will do."""
    if (environment is None) != (targets is None):
        raise InputError("give both `environment` and `targets`, or neither for plain FCI.")
    if environment is None:
        targets = {0: ()}
    if not isinstance(targets, Mapping):
        raise InputError("targets must map each environment to its targets: {'control': [], 'drug': ['A']}.")
    frame, labels = _columns(data, environment, variables)
    codes, levels = pd.factorize(labels)
    found = {label: code for code, label in enumerate(levels.tolist())}
    if absent := [label for label in targets if label not in found]:
        known = ", ".join(map(repr, list(found)[:12]))
        raise InputError(f"no row is in the environment {absent[0]!r}. The data has {known}.")
    if unknown := [label for label in found if label not in targets]:
        raise InputError(f"`targets` lacks the environment {unknown[0]!r}. Give [] if it has no target.")
    parts = [(label, frame[codes == found[label]], own) for label, own in targets.items()]
    for label, rows, _ in () if own_tests else parts:
        _require_gaussian_tests(rows, "" if environment is None else f" in the environment {label!r}")
    return parts
