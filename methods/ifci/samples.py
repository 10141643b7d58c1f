"""Splits a user's table by environment, and refuses what the tests cannot use."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arrays import Mask
from hwbed.core.errors import InputError, suggest
from hwbed.methods.ifci.graphs import names_of

Part = tuple[Hashable, pd.DataFrame, Any]
_SINGULAR = 1e-10
"""The least eigenvalue of a correlation matrix that leaves partial correlations several good digits."""
_NORMAL_SPAN = 3.29  # The width of a Gaussian's middle 90%, in standard deviations
_LEAST_WILD = 8  # standard deviations
_MOST_WILD = 0.02  # A share of a column. More are a long tail, and not mistakes.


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


def wild_rows(frame: pd.DataFrame) -> Mask:
    """Mark the rows with a value so far out that it alone adds a quarter to its column's variance.

    Such a row decides every test on that column. The bar rises with the rows, so that an ordinary tail is
    not cut: selecting on a common effect would make its causes dependent.
    """
    values = frame.to_numpy(float)
    low = np.quantile(values, 0.05, axis=0, method="higher")
    high = np.quantile(values, 0.95, axis=0, method="lower")
    reach = max(_LEAST_WILD, math.sqrt(len(values)) / 2) * (high - low) / _NORMAL_SPAN
    far = (reach > 0) & (np.abs(values - np.median(values, axis=0)) > reach)
    return np.asarray(far[:, far.sum(0) <= max(_MOST_WILD * len(values), 2)].any(1))


def without_wild_rows(parts: list[Part]) -> tuple[list[Part], list[Hashable]]:
    """Return the environments' other rows, and the index labels of those left out."""
    kept, left_out = [], []
    for label, rows, own in parts:
        if (wild := wild_rows(rows)).any():
            place = f" once row {rows.index[wild][0]}, which is wild, is left out"
            _require_gaussian_tests(rows[~wild], place)
            left_out += rows.index[wild].tolist()
        kept.append((label, rows[~wild], own))
    return kept, left_out


def split(
    data: Any, environment: Hashable, targets: Any, variables: Any, *, own_tests: bool = False
) -> list[Part]:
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
