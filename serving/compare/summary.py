"""The conclusion and tables of the `compare` study."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from hwbed.core.display.join_tables import joined_tables
from hwbed.core.study import Outcome, Summary, by_point, metrics_table
from hwbed.methods.shared.serving_notes import assumptions, failure_sentence, trust_sentence
from hwbed.serving.compare.contest import Contest, Stretch

_MOST_STATED = 6
_SLIVER = 0.02  # A stretch of less of the axis is only in the table.


def _rounded(value: float) -> str:
    return f"{float(f'{value:.2g}'):,.10g}"


def _stretch_text(stretch: Stretch, *, is_first: bool, is_last: bool) -> str:
    *others, last = stretch.leaders
    verdict = f"{', '.join(others)} and {last} tie" if others else f"{last} wins"
    if is_last:
        return f"{verdict} {'throughout' if is_first else 'above that'}"
    return f"{verdict} up to {_rounded(stretch.end)}"


def answer(contest: Contest) -> str:
    """Say who wins where, and then where the simulated lines cross."""
    first, *later = contest.stretches()
    shown = [first, *(each for each in later if each.share > _SLIVER or each is later[-1])]
    verdicts = ", ".join(
        _stretch_text(each, is_first=each is first, is_last=each is shown[-1]) for each in shown
    )
    remarks = [f"{each.after} moves ahead at about {_rounded(each.at)}" for each in contest.crossings()]
    if any(len(each.leaders) > 1 for each in shown) and len(ahead := contest.never_passed()) == 1:
        remarks = [f"{ahead[0]} stays ahead"]
    return f"{verdicts} ({'; '.join(remarks)})" if remarks else verdicts


def _titles(points: Sequence[Mapping[str, Any]]) -> list[str]:
    """Name each point of the sweep, by the last part of each key unless two keys share it."""
    last = {key: key.rpartition(".")[2] for key in points[0]}
    names = last if len(set(last.values())) == len(last) else {key: key for key in last}
    return [", ".join(f"{names[key]} = {value}" for key, value in point.items()) for point in points]


def _conclusion(contests: Mapping[str, Contest], axis: str) -> str:
    first = next(iter(contests.values()))
    low, high = first.results.index[[0, -1]]
    opening = f"by {first.metric.name}, as {axis} goes from {low:,.10g} to {high:,.10g}"
    if "" in contests:
        return f"Judged {opening}, {answer(first)}."
    stated = [f"With {title}: {answer(each)}." for title, each in list(contests.items())[:_MOST_STATED]]
    if len(contests) > _MOST_STATED:
        stated.append(f"The table of winners has the other {len(contests) - _MOST_STATED:,}.")
    return f"The options are judged {opening}. {' '.join(stated)}"


def _tables(
    contest: Contest, swept: Mapping[str, Any]
) -> Iterator[tuple[str, Mapping[str, Any], pd.DataFrame]]:
    stretches = [
        (float(f"{each.start:.4g}"), float(f"{each.end:.4g}"), " = ".join(each.leaders))
        for each in contest.stretches()
    ]
    yield "winners", swept, pd.DataFrame(stretches, columns=["from", "to", "best"])
    if crossings := contest.crossings():
        yield (
            "crossings",
            swept,
            pd.DataFrame([(float(f"{it.at:.4g}"), it.after) for it in crossings], columns=["at", "ahead"]),
        )
    results = contest.results.add_suffix(f": {contest.metric.name}").rename_axis(columns=None)
    yield "results", swept, results.assign(**{"band %": (100 * contest.bands).round(1)}).reset_index()


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.compare.figures import charts

    groups, rows, warnings = list(by_point(outcomes).values()), metrics_table(outcomes), []
    settings, contests = outcomes[0].settings, {}
    tables: list[tuple[str, Mapping[str, Any], pd.DataFrame]] = []
    for title, group in zip(_titles([group[0].swept for group in groups]), groups, strict=True):
        contest = Contest.of(group)
        if len(contest.results) < len(group[0].settings.axis.values):
            warnings.append(f"Values at which an option has no {contest.metric.name} are left out.")
        if len(contest.results) > 1:
            contests[title] = contest
            tables += _tables(contest, group[0].swept)
    if not contests:
        problem = f"Nothing can be compared: fewer than two values have {settings.metric} for every option."
        return Summary(failure_sentence(rows) + problem, plotted=())
    sizes = rows.groupby([*outcomes[0].swept, "value"])
    uneven = [own for _, own in sizes if own["gpus"].nunique() > 1]
    if uneven:
        gpus = dict(zip(uneven[0]["option"], uneven[0]["gpus"], strict=True))
        counts = ", ".join(f"{option} {count:,}" for option, count in gpus.items())
        warnings.append(
            f"The options differ in their number of GPUs ({counts}), and results are not per GPU."
        )
    metric = next(iter(contests.values())).metric
    trust = trust_sentence(rows, {metric.band.removesuffix("_band"): metric.name})
    return Summary(
        conclusion=f"{failure_sentence(rows)}{_conclusion(contests, settings.axis.key)} {trust}",
        charts=charts(contests, settings.axis.key),
        tables=joined_tables(tables),
        warnings=list(dict.fromkeys(warnings)),
        assumptions=[
            "The options serve the same requests. One wins where it leads by more than the error band. "
            "Lines cross inside a tie, so the real crossing may lie anywhere in that tie.",
            *assumptions(
                each.settings.deployment()
                for group in groups
                for each in group[0].settings.variants
                if each.value == min(group[0].settings.axis.values)
            ),
        ],
        plotted=(),
    )
