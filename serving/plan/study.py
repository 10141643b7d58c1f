"""The `plan` study's one cell: the search, and then what goes with its answer."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.io.documents import parse_yaml
from hwbed.core.scenario import expand, read_common
from hwbed.core.settings import Sources
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.methods.shared.serving_notes import assumptions
from hwbed.serving.frontier.curve import best_points, curve
from hwbed.serving.plan import hours
from hwbed.serving.plan.decision import Change, Decision, changes, decide
from hwbed.serving.plan.draws import Draw, draws_of, given_draw
from hwbed.serving.plan.files import WINNER, plan_files, scenario_text, script_path
from hwbed.serving.plan.finalists import Finalist, candidate_row, examine
from hwbed.serving.plan.search import Enumerator, Searcher
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.space import Shape, Space, space_of
from hwbed.serving.plan.summary import summarize
from hwbed.serving.plan.trials import Trials
from hwbed.serving.search.labels import described
from hwbed.serving.simulate.settings import FleetScheduler, Serving
from hwbed.serving.simulate.targets import reached
from hwbed.sim import Run
from hwbed.sim.results.load import judge_load

_FEWEST_REQUESTS = 1000
_TYPICAL_SIMULATIONS = 1000


def _any_shape(space: Space) -> Shape:
    for shape in (shape for layout in space.layouts for shape in layout.shapes):
        if shape.server and shape.most >= shape.fewest:
            return shape
    causes = " On ".join(f"{name}: {cause}" for name, cause in space.left_out.items())
    problem = f"On {causes}" if causes else "No scheduler, budget and slots of the search start together."
    raise InputError(f"nothing can be deployed. {problem}", key=("gpus",))


def cells(settings: Plan) -> list[Cell]:
    given_draw(settings, Context())
    _any_shape(space_of(settings))
    return [Cell(settings)]


def _ticker(progress: Callable[[float], None]) -> Callable[[], None]:
    """Nobody knows beforehand how many simulations a search takes, so the bar slows as it fills."""
    counter = itertools.count(1)
    return lambda: progress(1 - _TYPICAL_SIMULATIONS / (_TYPICAL_SIMULATIONS + next(counter)))


def _reproduces(text: str, run: Run, context: Context) -> bool:
    document = parse_yaml(text, WINNER)
    (point,) = expand(document, read_common(document), Serving, Sources())
    assert isinstance(point.settings, Serving)
    return point.settings.serve(point.settings.workload.traffic(context)).requests().equals(run.requests())


def _change_row(change: Change, decision: Decision, searcher: Searcher) -> dict[str, Any]:
    below = decision.first.cost if decision.has_winner else math.inf
    found = searcher.cheapest(change.space.layouts, decision.level, below)
    return {
        "change": change.title,
        "deployment": described(found.serving) if found else "",
        "cost_per_hour": found.cost if found else math.nan,
        "saving": 1 - found.cost / below if found and decision.has_winner else math.nan,
        "search": change.setting,
    }


def _frontier(finalists: Sequence[Finalist], draw: Draw) -> pd.DataFrame:
    rows: list[dict[str, Any]] = []
    for shape in {each.candidate.shape.layout: each.candidate.shape for each in reversed(finalists)}.values():
        scheduler = FleetScheduler() if shape.has_pools else shape.tuning.scheduler
        rows[:0] = curve(
            shape.serving.model_copy(update={"replicas": 1, "scheduler": scheduler}), draw.possible
        )
    return best_points(pd.DataFrame(rows)) if rows else pd.DataFrame()


def _candidates(trials: Trials, asked: Sequence[Change]) -> pd.DataFrame:
    titles = {layout: change.title for change in asked for layout in change.space.layouts}
    rows = [
        candidate_row(each, trials) | {"change": titles.get(each.shape.layout, "")}
        for each in trials.tried.values()
    ]
    return pd.DataFrame(rows).sort_values(["change", "cost_per_hour", "strain"], ignore_index=True)


def _warnings(settings: Plan, space: Space, best: Finalist) -> list[str]:
    warnings = [f"{name} is left out: {cause}" for name, cause in space.left_out.items()]
    if (count := len(best.run.traffic)) < _FEWEST_REQUESTS:
        warnings.append(f"With {count:,} requests, a high percentile rests on a handful. Give more.")
    if settings.workload.has_prefixes() and settings.cachings == (False,):
        warnings.append("Some prompts begin alike, but the plan has prefix caching off.")
    trust, policy = best.run.trust(), best.candidate.shape.tuning.scheduler.policy()
    load = judge_load(
        best.run, policy, "numba", 0.0
    )  # The chance already counts an overload within the band.
    return [*warnings, *best.run.warnings(), *load.warnings, *trust.warnings]


def run(settings: Plan, context: Context) -> Result:
    draws, space = draws_of(settings, context), space_of(settings)
    trials = Trials(draws, settings.targets, settings.confidence, _ticker(context.progress))
    searcher = Searcher(trials, _any_shape(space))
    decision = decide(
        settings, space, Enumerator(trials, _any_shape(space)) if settings.search.exhaustive else searcher
    )
    finalists = [examine(candidate, role, trials) for candidate, role in decision.roles.items()]
    best, asked = finalists[0], list(changes(settings, space))
    tables = {
        "finalist_details": pd.DataFrame([each.row for each in finalists]),
        "changes": pd.DataFrame([_change_row(change, decision, searcher) for change in asked]),
        "candidates": _candidates(trials, asked),
        "frontier": _frontier(finalists, draws[0]),
    }
    files, checks, hourly = {}, dict(trials.invariants), None
    if decision.has_winner:
        same = _reproduces(scenario_text(best.candidate.serving, context.seed), best.run, context)
        checks["winner.yaml gives every request the times that the plan found"] = same
        if not context.repeat:  # The scenario draws the first repeat's traffic.
            files = plan_files(finalists, context.seed)
            scripts = [script_path(place, each.candidate.serving) for place, each in enumerate(finalists, 1)]
            tables["finalist_details"]["script"] = scripts
        if (hourly := hours.by_hour(settings, best.candidate, trials, decision.level)) is not None:
            tables["hour_details"] = hourly
    metrics = best.run.metrics()
    more = {
        "hourly_saving": hours.saving(hourly, best.candidate.cost),
        "tokens_per_s_per_gpu": metrics["output_throughput"] / best.candidate.gpus,
        "tokens_per_s_per_user": 1e3 / metrics["mean_tpot_ms"] if metrics["mean_tpot_ms"] else math.nan,
        "offered_rate": draws[0].rate,
        "requests": len(draws[0].traffic),
        "requests_left_out": len(draws[0].traffic) - len(draws[0].possible),
        "draws": len(draws),
        "configurations": sum(each.configurations for each in (space, *(change.space for change in asked))),
        "candidates_simulated": len(trials.tried),
        "candidates_stopped_early": len(searcher.screen.stopped - trials.tried.keys()),
    }
    as_served = reached(best.run, settings.targets)  # These columns mean what the `serving` study's do.
    row = {name: value for name, value in best.row.items() if name != "scenario"} | as_served | more
    tables = {name: table for name, table in tables.items() if len(table)}
    servers = [each.run.deployment for each in finalists]
    details = {"assumptions": assumptions(servers, list_servers=False)}
    return Result(row, tables, files, checks, _warnings(settings, space, best), details)


STUDY = Study(
    settings=Plan,
    cells=cells,
    run=run,
    summarize=summarize,
    basis="simulated",
    metrics=(
        Metric("cost_per_hour", "Cost per hour", higher_is_better=False),
        Metric("cost_per_million_tokens", "Cost per million tokens", higher_is_better=False),
    ),
)
