"""Proper scores of the mixture over draws. Each returns [rows], and higher is better."""

import math

import torch
from torch import Tensor

from hwbed.methods.pvi.model import Forecast

_MOST_PAIRED = 256


def log_score(log_likelihood: Tensor) -> Tensor:
    """With few draws this is biased low, and with one it is the expected log-likelihood."""
    return log_likelihood.logsumexp(0) - math.log(len(log_likelihood))


def _lengths(differences: Tensor) -> Tensor:
    return differences.abs() if differences.ndim == 2 else torch.linalg.vector_norm(differences, dim=2)


def crps(simulations: Tensor, y: Tensor) -> Tensor:
    """Return ½E|u − v| − E|u − y|, without bias. For vectors it is the energy score."""
    if y.ndim > 1:
        simulations, y = simulations.flatten(2), y.flatten(1)
    if simulations.shape[1] == 1:  # One row serves all, so more pairs are cheap.
        blocks = simulations.flatten(1).tensor_split(math.ceil(len(simulations) / _MOST_PAIRED))
        apart = torch.stack([torch.pdist(block).mean() for block in blocks]).mean()
    else:
        apart = _lengths(simulations - simulations.roll(1, 0)).mean(0)
    return apart / 2 - _lengths(simulations - y).mean(0)


def interval_score(simulations: Tensor, y: Tensor, alpha: float) -> Tensor:
    """Score the central 1 − alpha interval, summed over a vector's entries.

    Its ends are at rank (draws + 1)·alpha/2, which a new draw passes with probability alpha/2. The usual
    sample quantile is too narrow, and a fit would widen to make up for it.
    """
    rank, share = divmod(max((len(simulations) + 1) * alpha / 2, 1), 1)
    ends = (simulations.topk(int(rank) + 1, dim=0, largest=upper).values for upper in (False, True))
    low, high = (end[-2].lerp(end[-1], share) for end in ends)
    loss = high - low + 2 / alpha * ((low - y).relu() + (y - high).relu())
    return -loss.reshape(len(y), -1).sum(1)


def quadratic_score(observed: Tensor, possible: Tensor) -> Tensor:
    """Return 2p(y) − Σp(k)², without bias, from probabilities [draws, rows] and [values, draws, rows]."""
    draws = len(observed)
    squares = (possible.sum(1).square() - possible.square().sum(1)) / (draws * (draws - 1))
    return 2 * observed.mean(0) - squares.sum(0)


def score_of(forecast: Forecast, score: str, alpha: float) -> Tensor:
    if score == "log":
        return log_score(forecast.log_likelihood)
    if score == "crps":
        return crps(forecast.simulations, forecast.rows.y)
    if score == "interval":
        return interval_score(forecast.simulations, forecast.rows.y, alpha)
    possible = forecast.output.log_prob(forecast.output.enumerate_support(expand=False))
    return quadratic_score(forecast.log_likelihood.exp(), possible.exp())
