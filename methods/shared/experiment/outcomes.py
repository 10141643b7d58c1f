"""Sorts an experiment's outcomes into parts, and joins their tables."""

from collections.abc import Iterable, Sequence

import pandas as pd

from hwbed.core.display.join_tables import joined_tables
from hwbed.core.study import Outcome


def of_part(outcomes: Iterable[Outcome], name: str) -> list[Outcome]:
    return [each for each in outcomes if each.cell.labels["part"] == name]


def by_part(outcomes: Sequence[Outcome], names: Iterable[str]) -> dict[str, list[Outcome]]:
    """Return the parts that have outcomes, in the order of `names`."""
    return {name: own for name in names if (own := of_part(outcomes, name))}


def stacked(outcomes: Iterable[Outcome], name: str) -> pd.DataFrame:
    """Join the tables of this name as they are. If no outcome has one, the result is empty."""
    tables = [each.result.tables[name] for each in outcomes if name in each.result.tables]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def labelled_tables(outcomes: Iterable[Outcome], only: str = "") -> dict[str, pd.DataFrame]:
    """Join the tables of each name, with their cells' labels and repeats as the first columns."""
    return joined_tables(
        (name, {**each.cell.labels, "repeat": each.repeat}, table)
        for each in outcomes
        for name, table in each.result.tables.items()
        if only in ("", name)
    )


def labelled(outcomes: Iterable[Outcome], name: str) -> pd.DataFrame:
    return labelled_tables(outcomes, name)[name]


def over_seeds(runs: pd.DataFrame, *keys: str, statistic: str = "mean") -> pd.DataFrame:
    """Return a row for each value of the keys, with the statistic of every numeric column."""
    groups = runs.drop(columns="repeat").groupby(list(keys), sort=False)
    return groups.agg(statistic, numeric_only=True).reset_index()
