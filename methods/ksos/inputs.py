"""Checks what the estimator is given, and turns X into the numbers that the kernel sees."""

import math
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils.validation import check_array, column_or_1d

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.ksos.wild import far_values


def require_regressor(regressor: Any, *, prefit: bool) -> None:
    needed = ("predict",) if prefit else ("predict", "fit", "get_params")
    if isinstance(regressor, type) or not all(hasattr(regressor, name) for name in needed):
        raise InputError(f"the regressor must be an object with {', '.join(needed)}; got {regressor!r}.")


def require_finite(name: str, values: Floats, remedy: str = "") -> None:
    if len(bad := np.argwhere(~np.isfinite(values))):
        raise InputError(f"{name} has NaN or an infinity in row {bad[0, 0]}, counting from 0.{remedy}")


def vector(name: str, values: Any, rows: int) -> Floats:
    """Return one finite number for each row of X."""
    try:
        numbers: Floats = column_or_1d(values, warn=name == "y").astype(np.float64)
    except ValueError as error:
        raise InputError(f"{name} must be one number for each row of X: {error}") from error
    if len(numbers) != rows:
        raise InputError(f"X has {rows:,} rows, but {name} has {len(numbers):,}.")
    require_finite(name, numbers)
    return numbers


def _text_encoder(X: Any) -> Any:
    if not isinstance(X, pd.DataFrame):
        return None
    texts = [index for index, dtype in enumerate(X.infer_objects().dtypes) if dtype.kind == "O"]
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=50)
    return make_column_transformer((encoder, texts), remainder="passthrough") if texts else None


class BandInputs:
    """Standardises the transformer's columns and divides by √columns, so distances are about 1."""

    def __init__(self, transformer: Any, X: Any, y: Any, *, robust: bool = True) -> None:
        self.transformer = _text_encoder(X) if transformer is None else clone(transformer)
        if self.transformer is not None:
            self.transformer.fit(X, y)
        numbers = self._numbers(X)
        if robust:  # One far value would set its column's scale, and so hide the column. NaN is passed over.
            numbers = np.where(far_values(numbers), np.nan, numbers)
        self.scaler = StandardScaler().set_output(transform="default").fit(numbers)

    def _numbers(self, X: Any) -> Floats:
        if self.transformer is not None:
            X = self.transformer.transform(X)
            X = X.toarray() if hasattr(X, "toarray") else X
        try:
            numbers: Floats = check_array(X, dtype=np.float64, ensure_all_finite=False, input_name="X")
        except (ValueError, np.exceptions.DTypePromotionError) as error:  # The second is for dates.
            message = f"the bands need X as a table of numbers, or a `transformer`: {error}"
            raise InputError(message) from error
        require_finite("X", numbers, " If the regressor allows that, give an imputer as `transformer`.")
        return numbers

    def __call__(self, X: Any) -> Floats:
        scaled: Floats = self.scaler.transform(self._numbers(X))
        return scaled / math.sqrt(scaled.shape[1])
