"""The switching-aware fluid oracle, and the best that one configuration can do."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.errors import InputError, require_choice
from hwbed.methods.admission.inputs import positive, reals
from hwbed.methods.admission.saddle import Plan, Problem, Reals, Samples, solve

_TOLERANCE = 1e-6


class Certificate(NamedTuple):
    """Evidence that an oracle is optimal, from the requests and its plan alone. Values are per period."""

    lower: float
    """What the plan earns."""
    upper: float
    """p·b + max g(p), which no policy beats in expectation."""
    overspent: float
    """The largest excess of a resource's use, as a share of its budget."""
    unspent: float
    """p·(b − use): a resource that has a price must be used up."""
    off_best: float
    """The surplus lost to configurations in the mixture that are not the best at these prices."""

    @property
    def holds(self) -> bool:
        """Whether the plan is a saddle point, to one part in a million."""
        residual = max(abs(self.upper - self.lower), abs(self.unspent), self.off_best)
        return self.overspent <= _TOLERANCE and residual <= _TOLERANCE * self.upper


def certify(samples: Sequence[Samples], budget: Reals, plan: Plan) -> Certificate:
    earned, used, prices = 0.0, np.zeros(len(budget)), np.array(plan.prices)
    for index, threshold, weight in plan.columns:
        reward, consumption = samples[index].admitted(threshold)
        earned, used = earned + weight * reward, used + weight * consumption
    surpluses = np.array([each.surplus(prices) for each in samples])
    return Certificate(
        lower=earned,
        upper=float(prices @ budget + surpluses.max()),
        overspent=float(max((used / budget).max() - 1, 0)),
        unspent=float(prices @ (budget - used)),
        off_best=float(plan.mixture(len(samples)) @ (surpluses.max() - surpluses)),
    )


@dataclass(frozen=True, eq=False)
class Oracle:
    """The best mixture of configurations, with its value and prices. Made by `fluid_oracle`."""

    value: float
    """The most reward a period that any policy can expect."""
    mixture: dict[str, float]
    """How often to choose each configuration."""
    prices: tuple[float, ...]
    """Of a unit of each resource. A request is worth admitting if it pays more than it costs at these."""
    certificate: Certificate
    plan: Plan = field(repr=False)
    _samples: Mapping[str, Samples] = field(repr=False)
    _budget: Reals = field(repr=False)

    def alone(self, configuration: str) -> "Oracle":
        """Return the oracle of one configuration, with the whole budget."""
        require_choice("configuration", configuration, self._samples)
        return solved({configuration: self._samples[configuration]}, self._budget)

    @functools.cached_property
    def fixed(self) -> "dict[str, Oracle]":
        """Each configuration's own oracle, by name."""
        return {name: self.alone(name) for name in self._samples}

    @property
    def best_fixed(self) -> str:
        """The configuration that earns the most alone."""
        return max(self.fixed, key=lambda name: self.fixed[name].value)


def solved(samples: Mapping[str, Samples], budget: Reals, plan: Plan | None = None) -> Oracle:
    plan = plan or solve(Problem(list(samples.values()), budget)).plan
    certificate = certify(list(samples.values()), budget, plan)
    mixture = dict(zip(samples, plan.mixture(len(samples)).tolist(), strict=True))
    return Oracle(certificate.lower, mixture, plan.prices, certificate, plan, samples, budget)


def fluid_oracle(
    requests: Mapping[str, tuple[ArrayLike, ArrayLike]], budget: Sequence[float] | Reals
) -> Oracle:
    """Solve max over mixtures w of min over prices p of p·b + Σ w·E[(r − p·a)₊].

    `requests` gives each configuration's rewards [n] and consumption [n, resources], as equally
    likely samples. `budget` is what each resource may lose in one period, on average.
    """
    per_period, samples = positive(budget, "budget"), {}
    pairs = requests.values() if isinstance(requests, Mapping) else ()
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        problem = "give at least one configuration, as {name: (rewards, consumption)}."
        raise InputError(problem, where="requests")
    for name, (rewards, consumption) in requests.items():
        paid = reals(rewards, f"rewards of {name}", signed=True)
        used = reals(consumption, f"consumption of {name}")
        used = used[:, None] if used.ndim == 1 else used
        if paid.ndim != 1 or not paid.size or used.shape != (len(paid), len(per_period)):
            expected = f"expected rewards [n] and consumption [n, {len(per_period)}]"
            raise InputError(f"{expected}; got {list(paid.shape)} and {list(used.shape)}.", where=name)
        samples[name] = Samples(paid, used)
    return solved(samples, per_period)
