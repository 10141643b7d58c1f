"""The `ksos-conformal` study's answer and tables."""

from collections.abc import Sequence

import pandas as pd

from hwbed.core.claims import mean_of
from hwbed.core.display.headlines import Finding
from hwbed.core.display.number_text import plain_number
from hwbed.core.study import Outcome, Summary
from hwbed.methods.ksos.study import arms, claims
from hwbed.methods.ksos.study.measures import MEASURES, calibration_rows
from hwbed.methods.ksos.study.problems import Problem
from hwbed.methods.shared.experiment.outcomes import labelled_tables, of_part

_ASSUMPTIONS = (
    "Every arm is fitted and tuned on the same rows. One conformal step calibrates and tests them all, on "
    "the same splits of the rest. The forest and the GPs make their own predictions; the others wrap the "
    "regressor.",
    "With `robust`, that regressor and the kSoS bands leave out wild fitting rows, and calibration shrinks "
    "those bands in proportion. The forest and the GPs are fitted to every row.",
    "Rows are taken to be exchangeable. Rows that are ordered in time, or come in clusters, are not.",
    "A group is a fifth of a column's values, or of the predictions. The worst is found on half of the test "
    "rows and measured on the other half, so perfect intervals score the nominal coverage. With few rows "
    "the worst group is often not found, and this figure is then too kind.",
    "The interval score is the width plus 2/α times any miss. Lower is better.",
    "On a table, seeds reshuffle the same rows. Their intervals do not cover a fresh sample's variation.",
)
_FINDING = Finding("kSoS", "give", "better prediction ranges than its symmetric form")


def _choices(fits: pd.DataFrame) -> pd.DataFrame:
    """Count the seeds in which kSoS chose each penalty and each width weight."""
    own = fits[fits["arm"].isin([arms.KSOS, arms.HSIC])]
    counts = [
        pd.crosstab([own["problem"], own["arm"]], own[name]).rename(columns=f"{name}_{{:g}}".format)
        for name in ("penalty", "width_weight")
    ]
    return pd.concat(counts, axis=1).rename_axis(columns=None).reset_index()


def _comparison(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's means, and kSoS's lead over it in interval score."""
    rows = []
    for (problem, arm), own in runs.groupby(["problem", "arm"], sort=False):
        row = {"problem": problem, "arm": arm, **{name: own[name].mean() for name in MEASURES}}
        if arm != arms.KSOS:
            gain = mean_of(claims.gains(runs[runs["problem"] == problem], str(arm)))
            row |= {"ksos_gain": gain.value, "gain_low": gain.low, "gain_high": gain.high}
        rows.append(row)
    return pd.DataFrame(rows, columns=["problem", "arm", *MEASURES, "ksos_gain", "gain_low", "gain_high"])


def _sizes(problems: Sequence[Problem], alpha: float) -> str:
    parts = []
    for each in problems:
        count = calibration_rows(each.held_out_rows, alpha)
        parts.append(f"{each.name} {each.train_rows:,}, {count:,} and {each.held_out_rows - count:,}")
    return f"Rows to fit, calibrate and test: {'; '.join(parts)}."


def _described(row: pd.Series) -> str:
    return (
        f"{plain_number(row['width'])} wide, with a coverage of {row['coverage']:.1%} "
        f"({row['worst_group_coverage']:.1%} in the worst group)"
    )


def _conclusion(problem: str, table: pd.DataFrame) -> str:
    """Set kSoS against the best other kind of interval."""
    rows = table[table["problem"] == problem]
    own, others = rows[rows["arm"] == arms.KSOS], rows[~rows["arm"].str.contains(arms.KSOS)]
    if own.empty:
        return f"On {problem}, kSoS did not finish: see the warnings."
    text = f"On {problem}, kSoS intervals are {_described(own.iloc[0])}."
    if others.empty:
        return text
    best, advice = others.nsmallest(1, "interval_score").iloc[0], "this run cannot tell them apart"
    if best["gain_low"] > 0:
        advice = "use kSoS"
    elif best["gain_high"] < 0:
        advice = f"use {best['arm']}"
    return f"{text} The best rival's ({best['arm']}) are {_described(best)}. By interval score, {advice}."


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.ksos.study import figures

    alpha: float = outcomes[0].settings.alpha
    joined = labelled_tables(outcomes)
    judged = [claims.of_optima(joined["optima"])] if "optima" in joined else []
    judged += [claims.of_large(each.result.metrics) for each in of_part(outcomes, "large")]
    if "arms" not in joined:
        return Summary("No comparison finished.", judged)
    runs, settings = joined["arms"], outcomes[0].settings
    works = {each.keys["problem"]: each.cell.work for each in of_part(outcomes, "comparison")}
    table = _comparison(runs)
    tables = {"comparison": table}
    if "fits" in joined:
        judged.append(claims.of_fits(joined["fits"]))
    if "candidates" in joined:
        tables["choices"] = _choices(joined["fits"])
    for name, work in works.items():
        own = runs[runs["problem"] == name]
        if work.has_control:
            judged += claims.of_headline(name, own, settings.control_rows)
            usual = [arm for arm in (arms.CONSTANT, arms.FOREST) if (own["arm"] == arm).any()]
            judged += [claims.against(name, own, arm) for arm in usual]
        judged.append(claims.of_coverage(name, own, alpha))
    charts = [figures.comparison(table)]
    if "examples" in joined:
        charts.append(figures.examples(joined["examples"]))
    answer = _conclusion(next(iter(works)), table)
    if settings.data is None:
        answer += " Set `data` and `target` to choose for your own table."
    assumptions = (_sizes([work.problem for work in works.values()], alpha), *_ASSUMPTIONS)
    headline = _FINDING.headline(each for each in judged if each.role == "headline")
    return Summary(answer, judged, charts, tables, assumptions=assumptions, headline=headline)
