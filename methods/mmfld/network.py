"""A two-layer classifier whose neurons are particles in the unit ball."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hwbed.core.arguments import require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.mmfld.balls import Ball
from hwbed.methods.mmfld.domain import finite_tensor


def _rows(features: Tensor | ArrayLike) -> Tensor:
    rows = finite_tensor("features", features)
    if rows.ndim != 2:
        raise InputError(f"features must have the shape [rows, columns]; got {list(rows.shape)}.")
    return rows


class TwoLayerNetwork:
    """The cross-entropy on `features` and `labels`, as a functional to `minimize` over `domain`.

    A particle is a neuron (w, b, a), with an entry of a for each class. The logits at z are `scale` times the
    mean of a · relu(w·z + b). Each feature is standardised by the mean and spread that it has here.
    """

    def __init__(
        self, features: Tensor | ArrayLike, labels: Tensor | ArrayLike, *, scale: float = 20.0
    ) -> None:
        require_number("scale", scale)
        rows = _rows(features).cpu()
        names = np.asarray(labels.detach().cpu() if isinstance(labels, Tensor) else labels)
        if names.shape != (len(rows),):
            raise InputError(f"labels must have the shape [{len(rows)}], one a row; got {list(names.shape)}.")
        codes, classes = pd.factorize(names, sort=True)
        if (codes < 0).any():
            raise InputError(f"labels has a missing value, first at index {codes.argmin()}.")
        if not 2 <= len(classes) <= max(len(rows) // 2, 2):
            raise InputError(
                f"a classifier needs two or more classes, with several rows each. These {len(rows):,} "
                f"labels have {len(classes):,} different values."
            )
        varies = (rows != rows[0]).any(0)
        if not varies.any():
            raise InputError("every feature is constant, so there is nothing to learn from.")
        self.classes: NDArray[np.generic] = np.asarray(classes)
        """The labels in order, as the columns of `predict_proba` have them."""
        self.domain = Ball(rows.shape[1] + 1 + len(classes))
        self._columns = list(features.columns) if isinstance(features, pd.DataFrame) else None
        self._scale, self._mean = float(scale), rows.mean(0)
        self._spread = torch.where(varies, rows.std(0), torch.inf)
        self._inputs, self._codes = self._standardized(rows), torch.from_numpy(codes)

    def _standardized(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.pad((rows - self._mean) / self._spread, (0, 1), value=1.0)

    def _logits(self, particles: Tensor, inputs: Tensor) -> Tensor:
        if particles.shape[1:] != self.domain.shape:
            raise InputError(
                f"this network's neurons lie in {self.domain}, its `domain`; got the shape "
                f"{list(particles.shape)}."
            )
        width = inputs.shape[1]
        hidden = (inputs @ particles[:, :width].T).relu_()  # [rows, neurons]
        return hidden @ particles[:, width:] * (self._scale / len(particles))

    def __call__(self, particles: Tensor) -> Tensor:
        """Return the mean cross-entropy of the network that has these neurons."""
        self._inputs, self._codes = self._inputs.to(particles), self._codes.to(particles.device)
        return torch.nn.functional.cross_entropy(self._logits(particles, self._inputs), self._codes)

    def predict_proba(self, particles: Tensor, features: Tensor | ArrayLike) -> Floats:
        """Return each class's probability, as [rows, classes]."""
        rows = _rows(features).cpu()
        if rows.shape[1] != len(self._mean):
            raise InputError(f"the network takes {len(self._mean)} features; got {rows.shape[1]}.")
        if self._columns and isinstance(features, pd.DataFrame) and list(features.columns) != self._columns:
            raise InputError(f"the columns must be {self._columns}, in order; got {list(features.columns)}.")
        neurons = finite_tensor("particles", particles)
        return self._logits(neurons, self._standardized(rows).to(neurons)).softmax(1).cpu().numpy()

    def predict(self, particles: Tensor, features: Tensor | ArrayLike) -> NDArray[np.generic]:
        """Return each row's likeliest label."""
        return np.asarray(self.classes[self.predict_proba(particles, features).argmax(1)])
