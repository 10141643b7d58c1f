"""The `aes` study's answer and tables."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim, claim_above, mean_of
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary
from hwbed.methods.aes.study import claims
from hwbed.methods.aes.study.arms import ARMS, AUTOMATIC, DEFAULT, FIXED, PAPER, TUNED, WINDOWED, YARDSTICK
from hwbed.methods.aes.study.measures import after_changes, at_best_value
from hwbed.methods.aes.study.settings import LEARNERS, Aes
from hwbed.methods.shared.experiment.comparison import lead
from hwbed.methods.shared.experiment.outcomes import labelled

_MEANS = [
    *("area", "late_area", "frozen_area", "drop", "recovery", "frozen_recovery", "unrecovered"),
    *("temperature", "at_minimum", "at_maximum"),
]
_MOSTLY = 0.9
_VERDICTS = {"holds": "beats", "fails": "loses to", "inconclusive": "cannot be told from"}
_BEATS_A_RIVAL = "(default|the paper's|tuned) AES has more area than"
_FINDINGS = (
    Finding("AES", "learn", "a changing task better than the usual methods", f"^Under .*, {_BEATS_A_RIVAL}"),
    Finding("AES", "learn", "an unchanging task better than the usual methods", f", {_BEATS_A_RIVAL}"),
)


def _runs(trained: Sequence[Outcome], yardsticks: pd.DataFrame, tolerance: float) -> pd.DataFrame:
    weak = yardsticks[yardsticks["policy"] != "near-optimal"]
    floors, rows = weak.groupby(["drift", "repeat", "step"])["return"].max(), []
    for each in trained:
        drift = each.cell.labels["drift"]
        row = {**each.cell.labels, "repeat": each.repeat, **each.result.metrics}
        if drift in (*claims.JUMPING, "steady"):
            curves, floor = each.result.tables["curves"], floors.xs((drift, each.repeat)).to_numpy()
            row |= after_changes(curves["return"].to_numpy(), floor, tolerance)
            frozen = after_changes(curves["frozen_return"].to_numpy(), floor, tolerance)
            row["frozen_recovery"] = frozen["recovery"]
        rows.append(row)
    table = pd.DataFrame(rows).reindex(columns=["drift", "arm", "value", "repeat", *_MEANS])
    return table.astype({"value": float})


def _arm_rows(chosen: pd.DataFrame, yardsticks: pd.DataFrame) -> Iterator[dict[Any, Any]]:
    played = yardsticks.groupby(["policy", "repeat"], sort=False)["return"].mean().reset_index()
    every = pd.concat([chosen, played.rename(columns={"policy": "arm", "return": "area"})])
    for arm, own in every.groupby("arm", sort=False):
        area = mean_of(own["area"])
        columns = ["value", "area", "area_margin", "held_out_area", *_MEANS[1:]]
        yield {"arm": arm} | own.assign(area_margin=area.value - area.low)[columns].mean().to_dict()


def _warnings(settings: Aes, chosen: pd.DataFrame, against_random: Sequence[Claim]) -> Iterator[str]:
    learner = settings.learner
    if any(each.verdict != "holds" for each in against_random):
        yield "Not every run clearly beats a random policy, so the comparison may mean little."
    if len(learner.fixed_grid) != len(learner.kappa_grid):
        yield "learner.temperatures and learner.kappas differ in length, so one side has had more tuning."
    grids = {"temperatures": learner.fixed_grid, "kappas": learner.kappa_grid}
    for arm, key in ((FIXED, "temperatures"), (TUNED, "kappas"), (WINDOWED, "kappas")):
        grid, best = grids[key], chosen[chosen["arm"] == arm].groupby("drift", sort=False)["value"].first()
        ends = [f"{v:g} ({d})" for d, v in best.items() if v and v in (min(grid), max(grid))]
        if ends and len(grid) > 1:
            yield f"For '{arm}' the best value is at an end of learner.{key}: {', '.join(ends)}."


def _capitalised(arm: str) -> str:
    return arm[0].upper() + arm[1:]


def _conclusion(settings: Aes, drift: str, chosen: pd.DataFrame, table: pd.DataFrame) -> str:
    rows = table[table["drift"] == drift].set_index("arm")
    named = rows["area"].rename({FIXED: f"best {FIXED}"})
    areas = ", ".join(f"{arm} {area:,.1f}" for arm, area in named.items())
    text = (
        f"{claims.under(drift)} on {settings.task.label}, with {LEARNERS[settings.learner.name]}, the mean "
        f"returns over training are: {areas}."
    )
    for arm, rival in ((TUNED, FIXED), (DEFAULT, AUTOMATIC)):
        if len(leads := lead(chosen[chosen["drift"] == drift], "area", arm, rival)):
            judged = claim_above(arm, leads, 0, "+,.1f")
            words = f"{_VERDICTS[judged.verdict]} {claims.NAMES[rival]}"
            text += f" {_capitalised(arm)} {words}: its lead is {judged.measured}."
    for arm in (DEFAULT, PAPER):
        if (share := rows["at_maximum"].get(arm, 0)) > _MOSTLY:
            text += f" {_capitalised(arm)} is at its upper limit in {share:.0%} of updates."
    return text


def _assumptions(settings: Aes) -> list[str]:
    return [
        "Area is the mean return over all checkpoints, with the best action at each step. `area_margin` is "
        "half of its 95% interval over seeds. `late_area` leaves out the first fifth of training.",
        "Drop is the mean return in the quarter of a phase before a change, less the lowest in the quarter "
        "after. Recovery is the share of training until the return is short of its best level before any "
        f"change by at most {settings.evaluation.tolerance:.0%} of that level's size. A change with no "
        "recovery counts as the whole phase, 20%, and `unrecovered` is the share of those. With no drift the "
        "same moments are measured, to show the noise.",
        "`frozen_area` and `frozen_recovery` are what each run's policy would score, had it stopped learning "
        "just before the first change. Only their gaps to `late_area` and `recovery` come from learning.",
        "`value` is the fixed temperature, or κ, with the best mean area. That hindsight flatters every "
        "tuned arm. For `held_out_area`, each seed takes the value that is best on the others.",
        "Default AES is the relative rule, which is ours, and its limits are ¼ and 4 times its base. The "
        f"paper's has κ = 1 and the upper limit {settings.learner.paper_maximum:g}. Tuned and windowed AES "
        f"have {settings.learner.tuned_maximum:g}. `at_minimum` and `at_maximum` are shares of updates.",
        "Intervals are over seeds, with no allowance for the number of comparisons.",
    ]


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.aes.study import figures

    settings: Aes = outcomes[0].settings
    played = [each for each in outcomes if each.cell.labels["arm"] == YARDSTICK]
    ready = {(each.cell.labels["drift"], each.repeat) for each in played}
    finished = [each for each in outcomes if math.isfinite(each.result.metrics.get("area", math.nan))]
    trained = [each for each in finished if (each.cell.labels["drift"], each.repeat) in ready]
    if not trained:
        return Summary("No run finished: see the warnings. tables/curves.csv has what they reached.")
    yardsticks = labelled(played, "yardsticks").drop(columns=["arm", "value"])
    runs = _runs(trained, yardsticks, settings.evaluation.tolerance)
    chosen = pd.concat(at_best_value(own) for _, own in runs.groupby(["drift", "arm"], sort=False))
    chosen = chosen.sort_values("arm", key=lambda arms: arms.map(ARMS.index), kind="stable")
    drifts = [drift for drift in settings.drifts if drift in set(runs["drift"])]
    judged, against_random, rows = list(claims.of_scheduler()), [], []
    for drift in drifts:
        own, own_runs, own_yardsticks = (each[each["drift"] == drift] for each in (chosen, runs, yardsticks))
        floors = [claims.over_yardstick(own_runs, own_yardsticks, drift, p) for p in ("random", "do-nothing")]
        against_random.append(floors[0])
        judged += [*floors, *claims.of_arms(own, drift)]
        if drift != "steady":
            judged.append(claims.over_frozen(own, drift))
            judged += claims.of_control(own, chosen[chosen["drift"] == "steady"], drift)
        rows += [{"drift": drift} | row for row in _arm_rows(own, own_yardsticks)]
    table = pd.DataFrame(rows)
    tuning = runs.groupby(["drift", "arm", "value"], sort=False, dropna=False)[_MEANS].mean().reset_index()
    curves = labelled(trained, "curves").astype({"value": float})
    curves = curves.merge(chosen[["drift", "arm", "value", "repeat"]])
    conclusion = _conclusion(settings, drifts[0], chosen, table)
    if stopped := len(outcomes) - len(played) - len(trained):
        conclusion += f" Runs that stopped early are left out ({stopped}), which flatters their arms."
    return Summary(
        conclusion,
        judged,
        [figures.training(curves, yardsticks, drifts), figures.tuning(runs, drifts)],
        {"arms": table, "tuning": tuning},
        headline=first_finding(judged, _FINDINGS),
        warnings=list(_warnings(settings, chosen, against_random)),
        assumptions=_assumptions(settings),
    )
