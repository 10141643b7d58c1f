"""The `frontier` study: a cell for each GPU, and their comparison."""

import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from hwbed.core.display.number_text import plain_number
from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.study import Cell, Chart, Context, Outcome, Result, Study, Summary, by_point, first_point_note
from hwbed.methods.shared.serving_notes import assumptions
from hwbed.serving.frontier.curve import PER_GPU, PER_USER, at_speed, best_points, curve
from hwbed.serving.frontier.settings import Frontier
from hwbed.sim import Traffic

_METHOD = (
    "Every layout serves 1, 2, 4 and more clients, until they queue. A GPU's frontier is the points that no "
    "other of its points beats on both axes. A user's speed is one over the mean TPOT, and leaves out the "
    "wait for the first token. Rates are of the steady state, without the first fill and the drain. "
    "At a given speed, a layout is interpolated between its two nearest numbers of clients."
)


def _lengths(settings: Frontier, context: Context) -> Traffic:
    traffic = settings.workload.traffic(context)
    inputs, outputs = traffic.input_tokens, traffic.output_tokens
    possible = (inputs > 0) & (outputs > 0) & (inputs + outputs <= settings.longest)
    if not (outputs[possible] > 1).any():
        problem = f"a frontier needs requests of 2 output tokens or more, within {settings.longest:,} in all."
        raise InputError(problem, key=("workload",))
    return Traffic(inputs[possible], outputs[possible])


def cells(settings: Frontier) -> list[Cell]:
    _lengths(settings, Context())
    causes = []
    for gpu in settings.gpus:
        try:
            settings.servers(gpu)
        except InputError as error:
            if error.key:
                raise
            causes.append(f"{gpu.name}: {error.message}")
        else:
            return [Cell((settings, each), {"gpu": each.name}) for each in settings.gpus]
    raise InputError(f"nothing can be deployed. On {' On '.join(causes)}", key=("gpus",))


def run(work: tuple[Frontier, Gpu], context: Context) -> Result:
    settings, gpu = work
    lengths, rows = _lengths(settings, context), list[dict[str, Any]]()
    try:
        servers = settings.servers(gpu)
    except InputError as error:
        return Result({"layouts": 0}, warnings=[f"{gpu.name} is left out: {error.message}"])
    for done, serving in enumerate(servers, start=1):
        rows += curve(serving, lengths)
        context.progress(done / len(servers))
    if not rows:
        return Result({"layouts": 0}, warnings=[f"{gpu.name} has no memory for the longest requests."])
    points, warnings = pd.DataFrame(rows), list(lengths.notes)
    if left_out := settings.workload.request_count() - len(lengths):
        warnings.append(f"{left_out:,} requests are left out, being empty or over the model's limit.")
    best = best_points(points)
    metrics = {f"most_{name}": best[name].max() for name in (PER_GPU, PER_USER)}
    tables = {"frontier": best.drop(columns="gpu"), "points": points.drop(columns=["gpu", "scenario"])}
    return Result({"layouts": len(servers), **metrics}, tables, warnings=warnings)


def _headline(points: pd.DataFrame, speed: float) -> str:
    pace = f"{plain_number(speed)} tokens a second"
    if not (ranked := at_speed(points, speed)):
        return f"No GPU gives a user {pace}: the fastest gives {plain_number(points[PER_USER].max())}."
    first, *others = ranked
    rate = f"{plain_number(first[PER_GPU])} tokens a second a GPU"
    if not others:
        return f"At {pace} a user, {first['gpu']} gives {rate}."
    band = max(each["throughput_band"] for each in ranked[:2])
    if first[PER_GPU] <= (1 + band) * others[0][PER_GPU]:
        return f"At {pace} a user, {first['gpu']} and {others[0]['gpu']} tie, at up to {rate}."
    return f"At {pace} a user, {first['gpu']} leads with {rate}."


def _table(points: pd.DataFrame, speeds: Sequence[float]) -> pd.DataFrame:
    rows = [
        {
            "at least, a user": speed,
            "deployment": row["deployment"],
            "clients": row["concurrency"],
            "tokens/s a user": row[PER_USER],
            "tokens/s a GPU": row[PER_GPU],
            "band %": math.ceil(100 * row["throughput_band"]),
            "mean TTFT ms": row["mean_ttft_ms"],
        }
        for speed in sorted(speeds)
        for row in at_speed(points, speed)
    ]
    return pd.DataFrame(rows)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.frontier.figure import CAPTION, frontier_figure

    swept = by_point(outcomes)
    drawn = [each for each in next(iter(swept.values())) if each.result.tables and not each.repeat]
    if not drawn:
        return Summary("The warnings give each GPU's cause.", headline="No GPU can serve these requests.")
    settings: Frontier = drawn[0].settings
    parts = (each.result.tables["points"].assign(**each.cell.labels) for each in drawn)
    points, speeds = pd.concat(parts, ignore_index=True), settings.tokens_per_s_per_user
    table = _table(points, speeds)
    return Summary(
        f"These are output tokens of {settings.model.name}, each GPU in its best layout. Two GPUs tie if "
        f"they are within the error band, and prices are not counted.{first_point_note(swept)}",
        headline=_headline(points, speeds[0]),
        charts=[Chart("frontier", CAPTION, frontier_figure(best_points(points)))],
        tables={"at_each_speed": table} if len(table) else {},
        assumptions=[
            _METHOD,
            *assumptions(
                (settings.servers(each.cell.work[1])[0].deployment() for each in drawn), list_servers=False
            ),
        ],
    )


STUDY = Study(settings=Frontier, cells=cells, run=run, summarize=summarize, basis="simulated")
