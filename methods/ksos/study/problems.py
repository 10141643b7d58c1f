"""The regression problems that the study compares intervals on."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, about
from hwbed.methods.ksos.conformal import fewest_points
from hwbed.methods.ksos.study.settings import KsosConformal, RealData
from hwbed.methods.shared.datasets import read_data

_FEWEST_TRAINING_ROWS = 20
_FEWEST_TEST_ROWS = 10


@dataclass(frozen=True)
class Rows:
    x: pd.DataFrame
    y: Floats

    def __getitem__(self, index: slice | list[int]) -> "Rows":
        return Rows(self.x.iloc[index], self.y[index])


@dataclass(frozen=True)
class Problem:
    """Without a `table` it is generated, and its name is its noise."""

    name: str
    train_rows: int
    held_out_rows: int
    table: Rows | None = None

    def draw(self, rng: np.random.Generator) -> tuple[Rows, Rows]:
        """Return the training rows and the held-out rows."""
        count = self.train_rows + self.held_out_rows
        if self.table is None:
            x = rng.uniform(-1, 1, count)
            noise = rng.exponential(size=count) - 1 if self.name == "skewed" else rng.normal(size=count)
            rows = Rows(pd.DataFrame({"x": x}), np.sin(3 * x) + (0.2 + np.abs(x)) * noise)
        else:
            rows = self.table[rng.permutation(len(self.table.y))[:count].tolist()]
        return rows[: self.train_rows], rows[self.train_rows :]


def _fewest_rows(settings: KsosConformal) -> tuple[int, int]:
    """Return the fewest to train on, and to hold out."""
    calibrating = max(fewest_points(settings.alpha), _FEWEST_TEST_ROWS)
    return max(_FEWEST_TRAINING_ROWS, 2 * settings.folds), 2 * calibrating


def generated(noise: str, rows_key: str, settings: KsosConformal) -> Problem:
    sizes = {key: getattr(settings.benchmark, key) for key in (rows_key, "held_out_rows")}
    for (key, size), least in zip(sizes.items(), _fewest_rows(settings), strict=True):
        if size < least:
            advice = f"with this alpha and these folds, give {least:,} or more."
            raise InputError(advice, key=("benchmark", key))
    return Problem(noise, *sizes.values())


def _of_table(real: RealData, settings: KsosConformal) -> Problem:
    data, target = real.data, real.target
    y = data.numbers([target])[target].to_numpy()
    if target in (real.columns or ()):
        raise InputError(f"{target} is the target, so it cannot be predicted from.", key=("columns",))
    x = data.features(real.columns or [column for column in data.columns if column != target])
    count, least = min(len(y), settings.most_rows), 2 * max(_fewest_rows(settings))
    if count < least:
        need = f"alpha = {settings.alpha:g} and {settings.folds} folds need at least {least:,} rows"
        given = f"it has {len(y):,}, and most_rows is {settings.most_rows:,}"
        raise InputError(f"{need}; {given}.", where=data.name)
    if not np.ptp(y):
        raise InputError(f"{target} is the same in every row, so it needs no interval.", where=data.name)
    if not (x.nunique() > 1).any():
        problem = f"no other column varies, so there is nothing to predict {target} from."
        raise InputError(problem, where=data.name)
    return Problem(Path(data.name).name.removeprefix("sklearn:"), count // 2, count - count // 2, Rows(x, y))


def problems_of(settings: KsosConformal) -> list[Problem]:
    if settings.data is not None and settings.target is not None:
        own = RealData(data=settings.data, target=settings.target, columns=settings.columns)
        return [_of_table(own, settings)]
    tables = settings.benchmark.tables
    if tables is None:
        tables = (RealData(data=read_data("sklearn:diabetes"), target="target"),)
    found = [generated(noise, "train_rows", settings) for noise in settings.benchmark.noises]
    for index, real in enumerate(tables):
        with about("benchmark", "tables", index):
            found.append(problem := _of_table(real, settings))
            if [each.name for each in found].count(problem.name) > 1:
                raise InputError(f"two tables are named {problem.name}. Rename one, or run them apart.")
    if not found:
        raise InputError("there is nothing to compare on. Give `noises` or `tables`.", key=("benchmark",))
    return found
