"""The synthetic environments, and a user's table. `fleet.py` has the third kind."""

import functools
import unicodedata
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, Field

from hwbed.core.errors import InputError
from hwbed.core.io.files import InputFile
from hwbed.core.io.tables.reader import DecimalMark, Layout, plain_name, read_table
from hwbed.core.settings import Count, FileSetting, NonNegative, Positive, Settings
from hwbed.core.study import Context
from hwbed.methods.admission.saddle import Reals, Samples
from hwbed.methods.admission.study.episode import Market
from hwbed.sim.traffic.requests import Traffic

Horizon = Annotated[Count, Field(le=2_000_000)]
_GRID = 20_000
_NOISE_DRAWS = 8


class Orthogonal(Settings):
    """Rewards are uniform on (0, 2). Configuration k uses one unit of resource k, and none of the others."""

    budget: tuple[Positive, ...] = Field(default=(0.1, 0.3), min_length=1, max_length=16)
    """Of each resource, for a period."""
    worse_configurations: int = Field(default=0, ge=0, le=64)
    """Further ones, which take the resources in turn and pay evenly from 50% to 100% as much."""
    horizon: Horizon = 5000
    """Periods."""

    def market(self, context: Context) -> Market:
        count, worse = len(self.budget), self.worse_configurations
        tops = 2 * np.append(np.ones(count), 0.5 + 0.5 * (np.arange(worse) + 0.5) / max(worse, 1))
        uses, grid = np.eye(count)[np.arange(len(tops)) % count], (np.arange(_GRID) + 0.5) / _GRID
        return Market(
            {f"c{k + 1}": Samples(top * grid, np.tile(uses[k], (_GRID, 1))) for k, top in enumerate(tops)},
            {f"resource {index + 1}": amount for index, amount in enumerate(self.budget)},
            tops[:, None] * context.rng("rewards").random((len(tops), self.horizon)),
            np.broadcast_to(uses[:, None], (len(tops), self.horizon, count)),
        )


class Linear(Settings):
    """The paper's trace experiment, on `workload`: a reward is a weighted sum of use, plus noise."""

    weights: tuple[tuple[NonNegative, NonNegative], ...] = Field(
        default=((2, 0.5), (0.5, 2), (1.2, 1.2)), min_length=1
    )
    """For each configuration, what input and output pay."""
    unit_tokens: tuple[Positive, Positive] = (2048, 512)
    """The input and output tokens that use one unit. Use is kept between 0.01 and 1."""
    noise: NonNegative = 0.1
    """The standard deviation of a reward."""
    budget_share: Positive = 0.35
    """Of what all the requests would use."""

    def market(self, traffic: Traffic, context: Context) -> Market:
        lengths = np.stack([traffic.input_tokens, traffic.output_tokens], axis=1)
        used = np.clip(lengths / self.unit_tokens, 0.01, 1)
        means, draws = np.array(self.weights) @ used.T, _NOISE_DRAWS if self.noise else 1

        def paid(purpose: str, times: int) -> Reals:
            tiled = np.tile(means, times)
            noise = self.noise * context.rng(purpose).standard_normal(tiled.shape)
            return np.asarray(np.maximum(tiled + noise, 0.01))

        population = paid("population", draws)
        return Market(
            {f"c{k + 1}": Samples(each, np.tile(used, (draws, 1))) for k, each in enumerate(population)},
            dict(zip(("input", "output"), (self.budget_share * used.mean(axis=0)).tolist(), strict=True)),
            paid("rewards", 1),
            np.broadcast_to(used, (len(means), *used.shape)),
        )


def _resource_names(budget: dict[str, float]) -> dict[str, float]:
    names = [plain_name(name) for name in ("configuration", "reward", *budget)]
    if len(set(names)) < len(names):
        raise InputError("each resource needs a name of its own, other than configuration and reward.")
    return budget


@functools.lru_cache(maxsize=4)
def _read(file: InputFile, resources: tuple[str, ...], mark: str | None) -> dict[str, Samples]:
    layout = Layout("the resources are the keys of `budget`", ("configuration", "reward", *resources))
    table = read_table(file.path, [layout]).with_mark(mark)
    names, rewards = np.asarray(table.columns["configuration"], str), table.numbers("reward")
    used = np.stack([table.numbers(name) for name in resources], axis=1)
    if (blank := np.isin(names, ("", "None", "nan"))).any():
        raise table.error("configuration", int(blank.argmax()), "is empty.")
    for row, column in np.argwhere(used < 0)[:1]:
        raise table.error(resources[column], row, f"cannot be negative; got {used[row, column]:g}.")
    if rewards.max() <= 0:
        raise InputError("no reward is above zero, so nothing is worth admitting.", where=str(file.path))
    if len(distinct := dict.fromkeys(names.tolist())) > 64:
        problem = f"there are {len(distinct):,} configurations; the limit is 64."
        raise InputError(problem, where=str(file.path))
    spellings: dict[str, str] = {}
    for name in distinct:
        first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name:
            problem = f"is '{name}', and '{first}' above. Spell them alike, or tell them further apart."
            raise table.error("configuration", int((names == name).argmax()), problem)
    return {name: Samples(rewards[names == name], used[names == name]) for name in distinct}


class RequestTable(Settings):
    """Your own requests. Each period draws one row of the chosen configuration at random."""

    file: FileSetting
    """A table with the columns configuration, reward, and one for each resource."""
    budget: Annotated[dict[str, Positive], Field(min_length=1), AfterValidator(_resource_names)]
    """By column name, what a resource may lose in a period, on average."""
    horizon: Horizon = 5000
    """Periods."""
    decimal_mark: DecimalMark | None = None
    """For numbers such as 1.234, where the table does not settle it: point or comma."""

    def population(self) -> dict[str, Samples]:
        return _read(self.file, tuple(self.budget), self.decimal_mark)

    def market(self, context: Context) -> Market:
        context.path(self.file)
        population, rng = self.population(), context.rng("rows")
        drawn = [(each, rng.integers(len(each.rewards), size=self.horizon)) for each in population.values()]
        rewards, consumption = (np.stack([each[part][rows] for each, rows in drawn]) for part in range(2))
        return Market(population, self.budget, rewards, consumption)
