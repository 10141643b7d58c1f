"""The tables that the regressions are fitted to, and their models."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch.distributions import Bernoulli, Distribution, LogNormal, Normal, Poisson

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, about
from hwbed.core.io.code_setting import Code
from hwbed.core.settings import require_distinct
from hwbed.methods.pvi.model import Model, Theta
from hwbed.methods.pvi.rows import Rows, read_rows
from hwbed.methods.pvi.study.examples import FEATURES, varying_slopes
from hwbed.methods.pvi.study.settings import LEAST_ROWS, SLOPE_SDS, Pvi
from hwbed.methods.shared.datasets import read_data

_PRIOR_SD = 2.5


def regression(rows: Rows, likelihood: str) -> Model:
    """Return a linear model with weak priors on these rows' scales. Its intercept is at their mean x."""
    x = rows.y.new_zeros(len(rows), 0) if rows.x is None else rows.x
    assert not isinstance(x, dict)
    level, unit = (float(rows.y.mean()), float(rows.y.std()) or 1) if likelihood == "normal" else (0, 1)
    centre = x.mean(0)
    intercept = Normal(rows.y.new_tensor(level), rows.y.new_tensor(2 * _PRIOR_SD * unit))
    priors: dict[str, Distribution] = {"intercept": intercept}
    if rows.x is not None:
        priors["slopes"] = Normal(0, _PRIOR_SD * unit / x.std(0).where(x.std(0) > 0, 1))
    if likelihood == "normal":
        priors["noise"] = LogNormal(rows.y.new_tensor(unit).log(), 2)

    def outcome(theta: Theta, x: Any) -> Distribution:
        mean = theta["intercept"]
        if x is not None:
            mean = mean + theta["slopes"][:, 0] @ (x - centre).T
        if likelihood == "normal":
            return Normal(mean, theta["noise"])
        return Bernoulli(logits=mean) if likelihood == "bernoulli" else Poisson(mean.exp())

    return Model(priors, likelihood=outcome)


@dataclass(frozen=True, eq=False)
class Dataset:
    y: Floats
    x: pd.DataFrame
    model: Code | str
    """The user's model, or the name of the built-in regression's likelihood."""

    def rows(self, device: str) -> Rows:
        x = self.x if isinstance(self.model, Code) else self.x.to_numpy()
        like = torch.empty(0, dtype=torch.float64, device=device)
        return read_rows(self.y, x if self.x.shape[1] else None, like)

    def model_for(self, train: Rows) -> Model:
        return regression(train, self.model) if isinstance(self.model, str) else self.model.load()

    @property
    def labels(self) -> dict[str, str]:
        """The built-in slopes' names."""
        names = self.x.columns if isinstance(self.model, str) else ()
        return {f"slopes[{index}]": f"slope of {name}" for index, name in enumerate(names)}


def shipped(name: str, rows: int, rng: np.random.Generator) -> Dataset:
    if name == "diabetes":
        data = read_data("sklearn:diabetes")
        table = data.numbers(data.columns)
        return Dataset(table.pop("target").to_numpy(), table, "normal")
    x, mean = varying_slopes(rows, (SLOPE_SDS | {"varying-logit": 2}).get(name, 0), rng)
    features = pd.DataFrame(x, columns=FEATURES)
    if name == "varying-logit":
        return Dataset((rng.random(rows) < expit(mean)).astype(float), features, "bernoulli")
    if name == "counts":
        rates = np.exp(1 + mean / 2) * rng.gamma(2, 0.5, rows)
        return Dataset(rng.poisson(rates).astype(float), features, "poisson")
    noise = rng.standard_t(3, rows) if name == "heavy-tails" else rng.normal(size=rows)
    return Dataset(mean + noise * (np.exp(x[:, 1] / 2) if name == "uneven-noise" else 1), features, "normal")


def _built_in(y: Floats, likelihood: str | None) -> tuple[Floats, str]:
    values = np.unique(y)
    likelihood = likelihood or ("bernoulli" if len(values) == 2 else "normal")
    if likelihood == "bernoulli":
        if len(values) != 2:
            raise InputError(f"bernoulli needs two values, and the target has {len(values):,}.")
        return (y == values[1]).astype(float), likelihood
    if likelihood == "poisson" and len(bad := values[(values < 0) | (values % 1 != 0)]):
        raise InputError(f"poisson needs counts, and the target has {bad[0]:g}.")
    return y, likelihood


def users_table(settings: Pvi) -> Dataset:
    data, target = settings.data, settings.target
    assert data is not None and target is not None
    if len(data) < LEAST_ROWS:
        problem = f"the split needs {LEAST_ROWS} or more rows; got {len(data)}."
        raise InputError(f"{problem} The library's pvi.fit takes any number.", key=("data",))
    names = [name for name in data.columns if name not in target]
    names = names if settings.features is None else list(require_distinct(settings.features, "features"))
    if leaked := [name for name in names if name in target]:
        raise InputError(f"{leaked[0]} is the target. Leave it out.", key=("features",))
    y, x = data.features(target), data.features(names)
    if y.shape[1] < len(target) or (y.nunique() == 1).any():
        raise InputError("the target is constant, so there is nothing to predict.", key=("target",))
    if y.shape[1] > len(target):
        raise InputError("a target of text must have two values. Turn it into numbers.", key=("target",))
    outcomes = y.to_numpy(float) if len(target) > 1 else y.iloc[:, 0].to_numpy(float)
    if settings.model is not None:
        return Dataset(outcomes, x, settings.model)
    if len(target) > 1:
        raise InputError("the built-in regression predicts one column. Give a `model`.", key=("target",))
    if len(flat := x.columns[x.nunique() == 1]):
        raise InputError(f"{flat[0]} is constant. List the other columns in `features`.", key=("data",))
    with about("likelihood"):
        outcomes, likelihood = _built_in(outcomes, settings.likelihood)
    return Dataset(outcomes, x, likelihood)
