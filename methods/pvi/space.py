"""Maps a model's named, constrained parameters to one unconstrained vector."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to
from torch.distributions.transforms import IndependentTransform, identity_transform

from hwbed.core.errors import InputError
from hwbed.methods.pvi.model import Theta

_PRIOR_DRAWS = 1000
_NORMAL_IQR = 1.349
_VAGUE_SPREAD = 5  # On a log or logit scale, a prior wider than this says nothing about where to start.


def _moved(value: Any, like: Tensor) -> Any:
    """Copy a distribution to the device and precision of `like`, which torch has no method for."""
    if isinstance(value, Tensor):
        return value.detach().to(like if value.is_floating_point() else like.device)
    if isinstance(value, list):
        return [_moved(each, like) for each in value]
    if not isinstance(value, Distribution | Transform):
        return value
    twin = copy.copy(value)
    vars(twin).update({name: _moved(each, like) for name, each in vars(twin).items()}, _validate_args=False)
    return twin


@dataclass(frozen=True)
class _Parameter:
    name: str
    prior: Distribution
    transform: Any
    """From real numbers onto the prior's support."""
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    columns: slice

    @property
    def labels(self) -> list[str]:
        return [f"{self.name}{list(index) if index else ''}" for index in np.ndindex(self.shape)]

    def free(self, vectors: Tensor) -> Tensor:
        return vectors[:, self.columns].reshape(-1, *self.free_shape)


class Space:
    def __init__(self, priors: Mapping[str, Distribution], like: Tensor) -> None:
        self.parameters: list[_Parameter] = []
        self.size = 0
        for name, given in priors.items():
            prior = _moved(given, like)
            try:
                transform = biject_to(prior.support)
            except NotImplementedError as error:
                problem = f"torch cannot map real numbers onto a {type(prior).__name__} prior"
                raise InputError(f"'{name}' must be continuous, and {problem}.") from error
            while isinstance(transform, IndependentTransform):
                transform = transform.base_transform
            shape = (*prior.batch_shape, *prior.event_shape)
            free_shape = tuple(transform.inverse_shape(shape))
            columns = slice(self.size, self.size + int(np.prod(free_shape)))
            self.parameters.append(_Parameter(name, prior, transform, shape, free_shape, columns))
            self.size = columns.stop

    def constrain(self, vectors: Tensor) -> Theta:
        """Take [draws, size], and return each parameter as [draws, *its shape]."""
        return {each.name: each.transform(each.free(vectors)) for each in self.parameters}

    def log_prior(self, vectors: Tensor, theta: Theta) -> Tensor:
        """Return the priors' density of the unconstrained vectors, as [draws]."""
        terms = [each.prior.log_prob(theta[each.name]) for each in self.parameters]
        terms += [
            each.transform.log_abs_det_jacobian(each.free(vectors), theta[each.name])
            for each in self.parameters
            if each.transform != identity_transform
        ]
        return torch.cat([term.reshape(len(vectors), -1) for term in terms], 1).sum(1)

    def prior_box(self) -> tuple[Tensor, Tensor]:
        """Return the priors' centre and spread, from their quartiles."""
        centres, spreads = [], []
        for each in self.parameters:
            free = each.transform.inv(each.prior.sample((_PRIOR_DRAWS,))).reshape(_PRIOR_DRAWS, -1)
            low, centre, high = free.quantile(free.new_tensor([0.25, 0.5, 0.75]), dim=0)
            spread = (high - low) / _NORMAL_IQR
            widest = torch.inf if each.transform == identity_transform else _VAGUE_SPREAD
            usable = (spread > 0) & (spread < widest)
            # The sampling error of a wide prior's median could overflow the user's function.
            centres.append(centre.where(usable & (centre.abs() > spread / 4), 0))
            spreads.append(spread.where(usable, 1))
        return torch.cat(centres), torch.cat(spreads)

    def parts(self) -> dict[str, slice]:
        """Return what can be held fixed alone: each number, but the whole of a simplex or a correlation."""
        found = {}
        for each in self.parameters:
            if each.shape != each.free_shape:
                found[each.name] = each.columns
                continue
            for column, label in enumerate(each.labels, each.columns.start):
                found[label] = slice(column, column + 1)
        return found
