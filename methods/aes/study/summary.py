"""The `aes` study's answer and tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim, mean_of
from hwbed.core.display.headlines import Finding
from hwbed.core.study import Outcome, Summary
from hwbed.methods.aes.study import claims
from hwbed.methods.aes.study.arms import ARMS, DEFAULT, FIXED, PAPER, TUNED, WINDOWED, control_of
from hwbed.methods.aes.study.measures import MEANS, WORLD, held_out, scored, table_of_runs, tuned
from hwbed.methods.aes.study.settings import LEARNERS, Aes
from hwbed.methods.shared.experiment.comparison import lead
from hwbed.methods.shared.experiment.outcomes import labelled_tables

_MOSTLY = 0.9


def _at_size(table: pd.DataFrame, size: float | None) -> pd.DataFrame:
    return table if size is None else table[table["size"] == size]


def _arm_rows(chosen: pd.DataFrame, yardsticks: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    columns = {"policy": "arm", "return": "area", "late_return": "late_area"}
    played = yardsticks.rename(columns=columns).groupby(["drift", "arm", "repeat"], sort=False)
    every = pd.concat([chosen, played[["area", "late_area"]].mean().reset_index()])
    for drift, of_drift in every.groupby("drift", sort=False):
        for arm, own in of_drift.groupby("arm", sort=False):
            area = mean_of(own["area"])
            shown = ["value", "score", "area", "area_margin", "held_out_area", *MEANS[1:]]
            yield {"drift": drift, "arm": arm} | own.assign(area_margin=area.value - area.low)[
                shown
            ].mean().to_dict()


def _crossover(runs: pd.DataFrame, chosen: pd.DataFrame, main_size: float | None) -> pd.DataFrame:
    """Return a row for each size of one drift. `kept_lead` has the values that were tuned at `main_size`."""
    rows = []
    for size, own in chosen.groupby("size"):
        fixed, here = own[own["arm"] == FIXED], runs[runs["size"] == size]
        kept = pd.concat(
            held_out(each, _at_size(runs[runs["arm"] == arm], main_size)) for arm, each in here.groupby("arm")
        )
        span = own["span"].iloc[0]
        samples = {
            "lead": lead(own, "score", TUNED, FIXED),
            "kept_lead": lead(kept, "late_area", TUNED, FIXED) / span,
            "frozen_loss": (fixed["late_area"] - fixed["frozen_area"]) / span,
        }
        values = own.groupby("arm")["value"].first()
        row = {"size": size, "temperature": values.get(FIXED), "kappa": values.get(TUNED)}
        for name, each in samples.items():
            row |= dict(zip((name, f"{name}_low", f"{name}_high"), mean_of(each), strict=False))
        rows.append(row)
    return pd.DataFrame(rows)


def _warnings(settings: Aes, chosen: pd.DataFrame) -> Iterator[str]:
    learner = settings.learner
    if len(learner.fixed_grid) != len(learner.kappa_grid):
        yield "learner.temperatures and learner.kappas differ in length, so one side has had more tuning."
    grids = {"temperatures": learner.fixed_grid, "kappas": learner.kappa_grid}
    for arm, key in ((FIXED, "temperatures"), (TUNED, "kappas"), (WINDOWED, "kappas")):
        grid, best = grids[key], chosen[chosen["arm"] == arm].groupby("drift", sort=False)["value"].first()
        ends = [f"{v:g} ({d})" for d, v in best.items() if v and v in (min(grid), max(grid))]
        if ends and len(grid) > 1:
            yield f"For '{arm}' the best value is at an end of learner.{key}: {', '.join(ends)}."


def _conclusion(settings: Aes, table: pd.DataFrame, judged: Sequence[Claim]) -> str:
    drift = settings.main_drift if settings.main_drift in set(table["drift"]) else table["drift"].iloc[0]
    rows = table[table["drift"] == drift].set_index("arm")
    named = rows["late_area"].rename({FIXED: f"best {FIXED}"})
    areas = "; ".join(f"{arm} {area:,.1f}" for arm, area in named.items())
    text = (
        f"{claims.under(drift)} on {settings.task.label}, with {LEARNERS[settings.learner.name]}, the mean "
        f"returns after the first fifth of training are: {areas}."
    )
    leads = {"headline": "Tuned AES's lead in score over the best fixed", "control": "The control's lead"}
    text += "".join(f" {leads[each.role]} is {each.measured}." for each in judged if each.role in leads)
    if FIXED in rows.index and rows["score"].isna().all():
        text += " No fixed temperature beats the random policy, so there is no score. Train for longer."
    for arm in (DEFAULT, PAPER):
        if (share := rows["at_maximum"].get(arm, 0)) > _MOSTLY:
            text += f" {arm[0].upper()}{arm[1:]} is at its upper limit in {share:.0%} of updates."
    return text


def _assumptions(settings: Aes) -> list[str]:
    learner = settings.learner
    return [
        f"Area is the mean return over all checkpoints, with {settings.evaluation.actions} actions. "
        "`area_margin` is half of its 95% interval over seeds. `late_area` leaves out the first fifth "
        "of training. `frozen_area` is the late area of the policy from just before the first change.",
        "`value` is the fixed temperature, or κ, with the best mean late area, which is hindsight. "
        "`held_out_area` has none: it is the late area when each half of the seeds takes the other half's "
        "best value. `score` is that, from the random policy's 0 to the best fixed temperature's 1.",
        "Drop is the mean return in the quarter of a phase before a change, less the lowest in the quarter "
        "after. Recovery is the share of training until the return is short of its best level before any "
        f"change by at most {settings.evaluation.tolerance:.0%} of that level's size. A change with no "
        "recovery counts as the whole phase, 20%, and `unrecovered` is the share of those.",
        f"Tuned AES is the paper's rule, up to {learner.tuned_maximum:g}. Default AES is the relative rule, "
        "which is ours. `at_minimum` and `at_maximum` are shares of updates at a schedule's limits.",
        "The told arms have a fixed temperature, and know when the jumps come. One forgets its replay "
        f"buffer. The other explores, at {learner.told_factor:g} times its temperature for "
        f"{learner.told_share:.1%} of a phase.",
    ]


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.aes.study import figures

    settings: Aes = outcomes[0].settings
    size, main = settings.task.drift_size, settings.main_drift
    tables = {name: each.astype({"size": float}) for name, each in labelled_tables(outcomes).items()}
    unfinished = Summary("No run finished: see the warnings. tables/curves.csv has what they reached.")
    if "curves" not in tables or "yardsticks" not in tables:
        return unfinished
    curves, yardsticks = tables["curves"].astype({"value": float}), tables["yardsticks"].drop(columns="arm")
    runs, stopped = table_of_runs(settings, curves, yardsticks)
    if _at_size(runs, size).empty:
        return unfinished
    late = yardsticks["step"] >= settings.checkpoints[settings.first_late] * settings.learner.copies
    yardsticks = yardsticks.assign(late_return=yardsticks["return"].where(late))
    every_size = pd.concat(tuned(own) for _, own in runs.groupby([*WORLD, "arm"], sort=False, dropna=False))
    every_size = every_size.sort_values("arm", key=lambda arms: arms.map(ARMS.index), kind="stable")
    every_size = scored(every_size, yardsticks)
    chosen, yardsticks = _at_size(every_size, size), _at_size(yardsticks, size)
    drifts = [drift for drift in settings.drifts if drift in set(chosen["drift"])]
    judged = list(claims.of_scheduler())
    for drift in drifts:
        own = chosen[chosen["drift"] == drift]
        if drift == main:
            judged += claims.of_main_drift(own, drift, control_of(settings.learner))
        else:
            judged += claims.of_other_drift(own, drift)
        judged += claims.of_task(own, drift)
    table = pd.DataFrame(_arm_rows(chosen, yardsticks))
    tuning = runs.groupby([*WORLD, "arm", "value"], sort=False, dropna=False)[MEANS].mean().reset_index()
    overview = {"arms": table, "tuning": tuning}
    charts = [
        figures.training(curves.merge(chosen[[*WORLD, "arm", "value", "repeat"]]), yardsticks, drifts),
        figures.tuning(_at_size(runs, size), drifts),
    ]
    if (sized := every_size[every_size["drift"] == main])["size"].nunique() > 1:
        overview["drift_size"] = _crossover(runs[runs["drift"] == main], sized, size)
        charts.insert(0, figures.crossover(overview["drift_size"]))
    conclusion = _conclusion(settings, table, judged)
    if stopped:
        conclusion += f" Runs that stopped early are left out ({stopped}), which flatters their arms."
    task = "an unchanging task" if main == "steady" else "a changing task"
    finding = Finding("AES", "learn", f"{task} better than a well-tuned fixed temperature", claims.HEADLINE)
    deciding = [each for each in judged if each.role == "headline"]
    return Summary(
        conclusion,
        judged,
        charts,
        overview,
        headline=finding.headline(deciding) or f"This run cannot tell whether AES learns {finding.rest}.",
        warnings=list(_warnings(settings, chosen)),
        assumptions=_assumptions(settings),
    )
