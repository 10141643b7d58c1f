"""A user's training logs, as observations of the bound: a row for each K, seed, rate and step count."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.tables.number_column import DECIMAL_MARKS
from hwbed.core.io.tables.reader import Layout, Table, read_table

_RUN = ("seed", "rate")
_BY_STEP, _FINISHED = "a row for each logged step", "finished runs"
_LAYOUTS = (
    Layout(_FINISHED, ("k", "steps", "gradient"), ("loss", "experts", *_RUN)),
    *(
        Layout(_BY_STEP, ("k", step, "grad_norm"), ("loss", "experts", *_RUN))
        for step in ("step", "global_step", "steps")
    ),
    *(Layout(_BY_STEP, ("k", step, "loss"), ("experts", *_RUN)) for step in ("step", "global_step")),
    Layout(_FINISHED, ("k", "steps", "loss"), ("experts", *_RUN)),
)
_STRETCHES_PER_DOUBLING = 2
_WARM_UP = 0.1


def positive(table: Table, column: str, *, whole: bool = False) -> Any:
    values = table.counts(column).astype(int) if whole else table.numbers(column)
    if (wrong := values <= 0).any():
        raise table.error(column, int(wrong.argmax()), f"must be above 0; got {values[wrong][0]:g}.")
    return values


def _stretches(run: pd.DataFrame) -> pd.DataFrame:
    """Average one run after its warm-up over stretches even in log T, so that each has the same say."""
    run = run[run["steps"] > _WARM_UP * run["steps"].max()]
    stretch = np.floor(_STRETCHES_PER_DOUBLING * np.log2(run["steps"]))
    # The bound is linear in 1/√T, so that is what a stretch's steps are averaged in.
    run = run.assign(budget=stretch, steps=run["steps"] ** -0.5)
    keys = ["k", *_RUN, "budget"]
    if "gradient" in run:  # A mean of A/√T up to T has A/(2√t) at step t. The median passes over spikes.
        scale = (2 * run["gradient"] / run["steps"]).groupby(stretch).transform("median")
        run = run.assign(gradient=scale * run["steps"])
    means: pd.DataFrame = run.groupby(keys, as_index=False).mean()
    return means.assign(steps=means["steps"] ** -2)


def read_logs(path: str | Path, experts: int, *, decimal_mark: str | None = None) -> pd.DataFrame:
    """Read runs of a model with `experts` in a layer, as the columns that `fit_bound` takes.

    `gradient` is the mean of the squared gradient norm over a run's first `steps`. A run is a
    value of `k`, `seed` and `rate`, which is its nominal learning rate and not its schedule.
    """
    if decimal_mark is not None:
        require_choice("decimal mark", decimal_mark, DECIMAL_MARKS)
    table = read_table(Path(path), _LAYOUTS).with_mark(decimal_mark)
    by_step, step = table.layout.name == _BY_STEP, table.layout.required[1]
    if by_step:  # A trainer's evaluation rows have no loss and no gradient norm.
        measures = table.columns.keys() & {"loss", "grad_norm"}
        blank = [np.asarray(table.columns[name], str) == "" for name in measures]
        table = table.where(~np.all(blank, axis=0) | np.all(blank))
    columns = table.columns
    rows = pd.DataFrame({"k": positive(table, "k", whole=True)})
    if "experts" in columns and (wrong := table.counts("experts") != experts).any():
        found = columns["experts"][wrong.argmax()]
        problem = f"is {found}, but these logs are read as runs with {experts} experts."
        raise table.error("experts", int(wrong.argmax()), f"{problem} Set logs.experts to {found}.")
    if (wrong := (rows["k"] > experts).to_numpy()).any():
        problem = f"is {rows['k'][wrong].iloc[0]}, more than the {experts} experts of a layer (M)."
        raise table.error("k", int(wrong.argmax()), f"{problem} If these runs had more, set logs.experts.")
    rows["steps"] = table.counts(step) if by_step else positive(table, step, whole=True)
    rows["seed"] = table.numbers("seed") if "seed" in columns else 0
    rows["rate"] = positive(table, "rate") if "rate" in columns else 1.0
    for name in ("loss", "gradient"):
        if name in columns:
            rows[name] = positive(table, name)
    if "grad_norm" in columns:
        rows["gradient"] = positive(table, "grad_norm") ** 2
    if (wrong := rows.duplicated(["k", "steps", *_RUN]).to_numpy()).any():
        problem = "repeats an earlier row's, with the same k. Tell runs apart by a `seed` or `rate` column."
        raise table.error(step, int(wrong.argmax()), f"{problem} After a resumed run, delete the older rows.")
    if by_step:
        runs = rows.groupby(["k", *_RUN])
        if rows["rate"].nunique() > 1 and runs.size().median() == 1:
            problem = "rate changes from step to step. Give each run's peak rate, or delete the column."
            raise InputError(problem, where=str(path))
        rows = pd.concat(_stretches(run) for _, run in runs)
    if rows.empty:
        raise InputError("no run goes past step 0.", where=str(path))
    return rows.reset_index(drop=True)
