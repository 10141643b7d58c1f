"""The `plan` study's one cell: the search, and then its finalists."""

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.io.documents import parse_yaml
from hwbed.core.scenario import expand, read_common
from hwbed.core.settings import Sources
from hwbed.core.study import Cell, Context, Metric, Result, Study
from hwbed.serving.commands import launch_script
from hwbed.serving.plan import finalists, winner
from hwbed.serving.plan.search import search
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.summary import summarize
from hwbed.serving.plan.trials import Trials
from hwbed.serving.simulate.settings import Serving
from hwbed.serving.simulate.targets import reached
from hwbed.sim import Run
from hwbed.sim.results.load import judge_load

_SEARCH_SHARE = 0.9
_FEWEST_REQUESTS = 1000


def _trials(settings: Plan, context: Context) -> Trials:
    traffic = settings.workload.traffic(context)
    if traffic.arrival_s is None or not np.ptp(traffic.arrival_s):
        message = "a plan needs arrival times. Give `rate`, or a trace that has them."
        raise InputError(message, key=("workload",))
    inputs, outputs = traffic.input_tokens, traffic.output_tokens
    possible = (inputs > 0) & (outputs > 0) & (inputs + outputs <= settings.longest)
    if len(set(traffic.arrival_s[possible])) < 2:
        message = f"nearly every request is empty, or over the model's limit of {settings.longest:,} tokens."
        raise InputError(message, key=("workload",))
    return Trials(traffic, traffic[possible])


def cells(settings: Plan) -> list[Cell]:
    _trials(settings, Context())
    shapes, left_out = settings.shapes()
    if not shapes:
        causes = " On ".join(f"{name}: {cause}" for name, cause in left_out.items())
        raise InputError(f"nothing can be deployed. On {causes}", key=("gpus",))
    return [Cell(settings)]


def _reproduces(text: str, run: Run, context: Context) -> bool:
    document = parse_yaml(text, "winner.yaml")
    (point,) = expand(document, read_common(document), Serving, Sources())
    assert isinstance(point.settings, Serving)
    return point.settings.serve(point.settings.workload.traffic(context)).requests().equals(run.requests())


def run(settings: Plan, context: Context) -> Result:
    trials, (shapes, left_out) = _trials(settings, context), settings.shapes()
    search(shapes, trials, settings.search, lambda done: context.progress(_SEARCH_SHARE * done))
    chosen = finalists.choose(list(trials.made.values()), settings.search.finalists)
    examined = [finalists.examine(trial, trials) for trial in chosen]
    best, traffic = examined[0], trials.traffic
    serving, trust = best.trial.shape.at(best.trial.replicas), best.run.trust()
    load = judge_load(best.run, serving.scheduler.policy(), "numba", trust.bands.throughput)
    files, checks = {}, dict(trials.invariants)
    if best.trial.meets:
        text = winner.scenario_text(serving, context.seed)
        same = _reproduces(text, best.run, context)
        checks["winner.yaml gives every request the times that the plan found"] = same
        if not context.repeat:  # The scenario draws the first repeat's traffic.
            longest = int((trials.possible.input_tokens + trials.possible.output_tokens).max())
            script = launch_script(serving, longest)
            files = {"winner.yaml": text.encode(), f"{serving.rules.engine}-serve.sh": script.encode()}
    warnings = [f"{name} is left out: {cause}" for name, cause in left_out.items()]
    if len(traffic) < _FEWEST_REQUESTS:
        warnings.append(f"With {len(traffic):,} requests, a high percentile rests on a handful. Give more.")
    if settings.workload.has_prefixes() and not settings.caches:
        warnings.append("Some prompts begin alike, but the plan has engine.enable_prefix_caching off.")
    sizes = {
        "offered_rate": trials.offered_rate,
        "requests": len(traffic),
        "requests_left_out": len(traffic) - len(trials.possible),
        "configurations": len(shapes),
        "candidates_simulated": len(trials.made),
        "candidates_stopped_early": len(trials.stopped),
    }
    ranked = sorted(trials.made.values(), key=lambda trial: trial.rank)
    tables = {
        "finalist_details": pd.DataFrame([each.row() for each in examined]),
        "candidates": pd.DataFrame([trial.row() for trial in ranked]),
    }
    warnings += [*best.run.warnings(), *load.warnings, *trust.warnings]
    as_served = reached(best.run, serving.targets)  # These columns mean what the `serving` study's do.
    return Result(best.row() | as_served | sizes, tables, files, checks, warnings)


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
