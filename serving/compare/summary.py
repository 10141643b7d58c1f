"""The conclusion and tables of the `compare` study."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from hwbed.core.display.headings import column_heading
from hwbed.core.display.headlines import fitting, listed, qualified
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


def _headline(contests: Sequence[Contest], axis: str, rows: pd.DataFrame) -> str:
    leaders = [stretch.leaders for contest in contests for stretch in contest.stretches()]
    winners = list(dict.fromkeys(each[0] for each in leaders if len(each) == 1))
    measure = "throughput" if contests[0].metric.higher_is_better else "latency"
    if len({contest.metric.higher_is_better for contest in contests}) > 1:
        measure = "result"
    if not winners:
        sentences = [f"No option has a clearly better {measure} than all the others."]
    elif len(winners) > 1:
        cause = column_heading(axis.rpartition(".")[2]) if len(contests) == 1 else "settings"
        depends = f"The best option for {measure} depends on the {cause}"
        sentences = [f"{depends}: {listed(winners)} each win somewhere.", f"{depends}."]
        sentences.append("The best option depends on the settings.")
    else:
        if set(leaders) == {(winners[0],)}:
            verdict = f"has the best {measure} over the whole range tried"
        elif all(winners[0] in each for each in leaders):
            verdict = f"is best or tied for {measure} over the whole range tried"
        else:
            verdict = f"wins on {measure} in part of the range, and no other wins outright"
        sentences = [f"The option '{winners[0]}' {verdict}.", f"One option {verdict}."]
    faults = {
        "are overloaded": rows["overloaded"].any(),
        "miss your targets": "meets_targets" in rows and rows["meets_targets"].eq(False).any(),
        "drop requests": rows["failed"].any(),
    }
    found = [words for words, happens in faults.items() if happens]
    remark = f"; some runs {found[0]}" if found else ""
    return fitting(*(qualified(each, remark) for each in sentences))


def _faults(contests: Collection[Contest]) -> str:
    """Say which options are overloaded, and which miss the targets, at how many of the values run."""
    text = ""
    for words, tables in (
        ("Overloaded, and so behind any option that keeps up", [each.overloaded for each in contests]),
        ("Missing the targets", [each.missed for each in contests]),
    ):
        if known := [table for table in tables if table is not None]:
            flags = pd.concat(known)
            counts = flags.eq(True).sum()
            named = [f"{name} at {count:,}" for name, count in counts.items() if count]
            text += f" {words}: {listed(named)} of {len(flags):,} values." if named else ""
    return text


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
    results["band %"] = (100 * contest.bands).round(1)
    for name, flags in (("overloaded", contest.overloaded), ("misses targets", contest.missed)):
        if flags is not None and flags.any(axis=None):
            results[name] = [", ".join(flags.columns[row]) or None for row in flags.to_numpy(bool)]
    yield "results", swept, results.reset_index()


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
        return Summary(
            failure_sentence(rows) + problem, plotted=(), headline="The options could not be compared."
        )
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
    verdicts = _conclusion(contests, settings.axis.key) + _faults(contests.values())
    return Summary(
        headline=_headline(list(contests.values()), settings.axis.key, rows),
        conclusion=f"{failure_sentence(rows)}{verdicts} {trust}",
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
