"""A lower and an upper kSoS band around given residuals, at one length scale and one symmetry penalty."""

import math
import warnings
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.ksos.dual import Dual, Weights, solve
from hwbed.methods.ksos.inputs import require_finite
from hwbed.methods.ksos.kernel import FeatureMap


def heights(features: Tensor, matrices: Tensor) -> Tensor:
    """Take [..., n, rank] and [..., sides, rank, rank]. Return both bands, [..., n, 2]."""
    features = features[..., None, :, :]
    return ((features @ matrices) * features).sum(-1).clamp(min=0)[..., [0, -1], :].mT


@dataclass(frozen=True, eq=False)
class Bands:
    """Two nonnegative functions of x, between which lies every residual that they were fitted to."""

    length_scale: float
    penalty: float
    primal: float
    """The objective at these bands, which are feasible: the optimum lies between `dual` and this."""
    dual: float
    gap: float
    """(primal − dual) / primal."""
    violation: float
    """By how much the dual's own bands missed a residual. These bands were raised by that much."""
    iterations: int
    converged: bool
    _features: FeatureMap = field(repr=False)
    _matrices: Tensor = field(repr=False)

    def __call__(self, x: ArrayLike, *, device: str = "cpu") -> Floats:
        """Return [rows, 2]: how far the bands reach below zero, and above."""
        rows, columns = _points(x, device), self._features.landmarks.shape[1]
        if rows.shape[1] != columns:
            raise InputError(f"x has {rows.shape[1]} columns, and the bands were fitted on {columns}.")
        return heights(self._features(rows), self._matrices.to(rows)).cpu().numpy()


def require_device(device: str) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise InputError(f"device '{device}' cannot hold float64 tensors here: {error}") from error


def require_penalty(penalty: float) -> None:
    if penalty != math.inf:
        require_number("penalty, unless it is inf,", penalty, zero=True)


def checked_weights(width_weight: float, trace_weight: float, frobenius_weight: float) -> Weights:
    require_number("width_weight", width_weight, zero=True)
    require_number("trace_weight", trace_weight, zero=True)
    require_number("frobenius_weight", frobenius_weight)
    return Weights(width_weight, trace_weight, frobenius_weight)


def _finite(name: str, values: ArrayLike, device: str) -> Tensor:
    require_device(device)
    try:
        array = np.array(values, dtype=np.float64, order="C", ndmin=1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if not array.size:
        raise InputError(f"{name} is empty.")
    require_finite(name, array)
    return torch.as_tensor(array, device=device)


def _points(x: ArrayLike, device: str) -> Tensor:
    rows = _finite("x", x, device)
    if rows.ndim > 2:
        raise InputError(f"x must be [rows] or [rows, columns]; got the shape {tuple(rows.shape)}.")
    return rows.reshape(len(rows), -1)


def fit_bands(
    x: ArrayLike,
    residuals: ArrayLike,
    *,
    length_scale: float,
    penalty: float,
    rank: int = 20,
    width_weight: float = 10.0,
    trace_weight: float = 1.0,
    frobenius_weight: float = 1.0,
    tol: float = 1e-6,
    max_iter: int = 100,
    device: str = "cpu",
    random_state: int = 0,
) -> Bands:
    """Solve the paper's problem on `x` and `residuals` as they are: nothing is scaled, tuned or calibrated.

    A `penalty` of inf gives symmetric bands. A `rank` of at least the number of rows is exact. Above
    max(256, 4·rank) rows, the kernel's eigenvectors come from that many, drawn by `random_state`. It warns if
    the relative duality gap is still above `tol` after `max_iter` steps.
    """
    weights = checked_weights(width_weight, trace_weight, frobenius_weight)
    require_number("length_scale", length_scale)
    require_penalty(penalty)
    require_count("rank", rank)
    require_number("tol", tol)
    require_count("max_iter", max_iter)
    require_count("random_state", random_state, least=0)
    rows, errors = _points(x, device), _finite("residuals", residuals, device)
    if errors.shape != (len(rows),):
        raise InputError(f"x has {len(rows)} rows, but residuals has the shape {tuple(errors.shape)}.")
    if not errors.any():
        raise InputError("every residual is 0, so there is nothing to enclose.")
    features = FeatureMap.of(rows, length_scale, rank, np.random.default_rng(random_state))
    penalties = None if penalty == math.inf else errors.new_tensor([penalty])
    found = solve(Dual(features(rows)[None], errors[None], penalties, weights), tol=tol, max_iter=max_iter)
    gap, violation = float(found.gap), float(found.violation)
    if not gap < tol:
        warnings.warn(
            f"The bands did not converge in {max_iter} steps: the relative duality gap is {gap:.2g} and the "
            f"constraint violation {violation:.2g}. Calibration still gives coverage, but intervals may be "
            "wide. Raise max_iter or tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return Bands(
        length_scale=float(length_scale),
        penalty=float(penalty),
        primal=float(found.primal),
        dual=float(found.dual),
        gap=gap,
        violation=violation,
        iterations=found.iterations,
        converged=gap < tol,
        _features=features,
        _matrices=found.matrices[0].cpu(),
    )
