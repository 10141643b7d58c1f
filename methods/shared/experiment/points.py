"""Summarizes each point of a sweep alone, and puts the summaries together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from hwbed.core.display.headlines import over_sweep, tally
from hwbed.core.display.join_tables import joined_tables
from hwbed.core.study import Outcome, Summary, by_point, first_point_note


def under_swept(
    parts: Iterable[tuple[Mapping[str, Any], Mapping[str, pd.DataFrame]]],
) -> dict[str, pd.DataFrame]:
    """Take each point's swept values and tables, and join the tables of one name under those values."""
    return joined_tables(
        (name, {key: swept[key] for key in swept if key not in table}, table)
        for swept, tables in parts
        for name, table in tables.items()
    )


def over_points(summarize: Callable[[Sequence[Outcome]], Summary], outcomes: Sequence[Outcome]) -> Summary:
    """Claims, tables and warnings cover every point. The conclusion, figures and files are the first's."""
    points = by_point(outcomes)
    each = {name: summarize(own) for name, own in points.items()}
    first = next(iter(each.values()))

    def labelled(text: str, name: str) -> str:
        return f"{text} [{name}]" if name else text

    return replace(
        first,
        headline=over_sweep({name: own.headline or tally(own.claims) for name, own in each.items()}),
        conclusion=first.conclusion + first_point_note(points),
        claims=[
            replace(claim, statement=labelled(claim.statement, name))
            for name, summary in each.items()
            for claim in summary.claims
        ],
        tables=under_swept((points[name][0].swept, summary.tables) for name, summary in each.items()),
        warnings=[labelled(text, name) for name, summary in each.items() for text in summary.warnings],
        bases={name: basis for summary in each.values() for name, basis in summary.bases.items()},
        plotted=[outcome for name, summary in each.items() for outcome in summary.plotted or points[name]],
    )
