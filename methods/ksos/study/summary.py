"""The `ksos-conformal` study's answer and tables."""

from collections.abc import Sequence

import pandas as pd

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
_WORDS = {
    "interval_score": ("scores better", "scores worse"),
    "worst_group_coverage": ("covers its worst group better", "covers its worst group worse"),
    "width": ("is narrower", "is wider"),
}
_ON_ONE = Finding("kSoS", "give", "better prediction ranges than its best rival on this problem")
_ON_MANY = Finding(
    "kSoS", "give", "better prediction ranges than simpler methods", "score than .*(constant|forest)$"
)


def _choices(fits: pd.DataFrame) -> pd.DataFrame:
    """Count the seeds in which each criterion chose each penalty."""
    chosen = fits[fits["arm"].isin(claims.CRITERIA)]
    counts = pd.crosstab([chosen["problem"], chosen["arm"]], chosen["penalty"])
    counts.columns = pd.Index([f"penalty_{penalty:g}" for penalty in counts.columns])
    return counts.reset_index()


def _sizes(problems: Sequence[Problem], alpha: float) -> str:
    parts = []
    for each in problems:
        count = calibration_rows(each.held_out_rows, alpha)
        parts.append(f"{each.name} {each.train_rows:,}, {count:,} and {each.held_out_rows - count:,}")
    return f"Rows to fit, calibrate and test: {'; '.join(parts)}."


def _of_one(problem: str, runs: pd.DataFrame, means: pd.DataFrame) -> tuple[str, str]:
    """Return the headline and the conclusion."""
    rows = {row["arm"]: row for row in means.to_dict("records")}
    rival = min((arm for arm in rows if arms.KSOS not in arm), key=lambda arm: rows[arm]["interval_score"])
    own, other = (
        f"{plain_number(row['width'])} wide, with a coverage of {row['coverage']:.1%} "
        f"({row['worst_group_coverage']:.1%} in the worst group)"
        for row in (rows[arms.KSOS], rows[rival])
    )
    judged = claims.against(problem, runs, "interval_score", rival)
    choices = {"holds": "use kSoS", "fails": f"use {rival}"}
    advice = choices.get(judged.verdict, "this run cannot tell them apart")
    return _ON_ONE.headline([judged]), (
        f"On {problem}, kSoS intervals are {own}. The best rival's ({rival}) are {other}. "
        f"By interval score, {advice}."
    )


def _differences(runs: pd.DataFrame, rival: str) -> str:
    clear = []
    for measure, (better, worse) in _WORDS.items():
        verdicts = [claims.against("", own, measure, rival).verdict for _, own in runs.groupby("problem")]
        counts = {better: verdicts.count("holds"), worse: verdicts.count("fails")}
        clear += [f"{words} on {count}" for words, count in counts.items() if count]
    return f"it {', '.join(clear)}" if clear else "no difference is clear"


def _of_many(runs: pd.DataFrame, means: pd.DataFrame, alpha: float) -> str:
    coverage = means.loc[means["arm"] == arms.KSOS, "coverage"]
    return (
        f"On {len(coverage)} problems kSoS covers {coverage.min():.1%} to {coverage.max():.1%}, for a "
        f"nominal {1 - alpha:.1%}. Against an asymmetric constant band {_differences(runs, arms.SHIFTED)}; "
        f"against a quantile forest {_differences(runs, arms.FOREST)}. Set `data` and `target` to choose "
        "for your own table."
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.ksos.study import figures

    alpha: float = outcomes[0].settings.alpha
    joined = labelled_tables(outcomes)
    judged = [claims.of_optima(joined["optima"])] if "optima" in joined else []
    judged += [claims.of_large(each.result.metrics) for each in of_part(outcomes, "large")]
    if "arms" not in joined:
        return Summary("No comparison finished.", judged)
    runs, fits = joined["arms"], joined["fits"]
    problems = {each.keys["problem"]: each.cell.work.problem for each in of_part(outcomes, "comparison")}
    judged.append(claims.of_fits(fits))
    for name, problem in problems.items():
        own = runs[runs["problem"] == name]
        judged += [claims.of_coverage(name, own, alpha), *claims.of_rivals(name, own)]
        if problem.table is None:
            judged += claims.of_choices(name, fits[fits["problem"] == name])
    means = runs.groupby(["problem", "arm"], sort=False)[list(MEASURES)].mean().reset_index()
    charts = [figures.comparison(runs, alpha)]
    if "examples" in joined:
        charts.append(figures.examples(joined["examples"]))
    if len(problems) > 1:
        headline, answer = _ON_MANY.headline(judged), _of_many(runs, means, alpha)
    else:
        headline, answer = _of_one(next(iter(problems)), runs, means)
    tables = {"comparison": means, "choices": _choices(fits)}
    assumptions = (_sizes(list(problems.values()), alpha), *_ASSUMPTIONS)
    return Summary(answer, judged, charts, tables, assumptions=assumptions, headline=headline)
