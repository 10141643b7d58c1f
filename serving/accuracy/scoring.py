"""Replays real runs, and predicts kernel tables with each GPU left out."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.io.documents import Document
from hwbed.core.settings import validate
from hwbed.methods.batching.study.paper.slopes import slopes_by_share
from hwbed.serving.accuracy.real_runs import Published
from hwbed.serving.calibrate.readers import open_table, read_measurements
from hwbed.serving.calibrate.runs import RealRun
from hwbed.serving.calibrate.settings import Calibrate
from hwbed.serving.calibrate.study import peers_without
from hwbed.sim.calibration.profile import uncalibrated
from hwbed.sim.calibration.published import kernel_tables, step_grid
from hwbed.sim.calibration.steps import grid_steps
from hwbed.sim.cost.constants import MEASURED_UNDER, constants
from hwbed.sim.results.run import Run
from hwbed.sim.stacks.stack import load_stack

METRICS = {
    "throughput": "request_throughput",
    "mean_tpot": "mean_tpot_ms",
    "mean_ttft": "mean_ttft_ms",
    "mean_e2el": "mean_e2el_ms",
    "p99_tpot": "p99_tpot_ms",
    "p99_ttft": "p99_ttft_ms",
}
"""Each band's name, with its metric's."""


def _fitting(gpu: str, measurements: list[dict[str, Any]]) -> Calibrate:
    return validate(Calibrate, Document({"gpu": gpu, "measurements": measurements, "start": "datasheet"}))


def score(run: RealRun, replayed: Run) -> dict[str, Any]:
    metrics, extent = replayed.metrics(), replayed.extent()
    row: dict[str, Any] = {"run": run.label, "basis": replayed.trust().basis}
    for name, key in METRICS.items():
        row |= {f"measured_{name}": run.measured.get(key, np.nan), f"simulated_{name}": metrics[key]}
    return row | asdict(extent) | {"features": " ".join(sorted(extent.features))}


def score_published(runs: Iterable[Published]) -> pd.DataFrame:
    names = ("family", "fitted", "setting", "scheduler")
    return pd.DataFrame(
        {name: getattr(each, name) for name in names} | score(each.run, each.run.replay()) for each in runs
    )


def kernel_errors(name: str, data: Path) -> pd.DataFrame:
    """Return a GPU's median errors on its kernel tables: as fitted, and as left out of all fitting."""
    settings, stack = _fitting(name, kernel_tables(data)), load_stack(MEASURED_UNDER)
    gpu, errors = settings.gpu, {}
    parts = read_measurements(settings.measurements, settings, gpu)[0]
    blind = constants(uncalibrated(gpu), stack, peers_without(gpu))
    for label, known in (("fitted", constants(gpu, stack)), ("left out", blind)):
        errors[label] = np.concatenate(
            [abs(part.predict_s(gpu, known) / part.measured_s - 1) for part in parts]
        )
    kinds = pd.Index([part.kind.name for part in parts for _ in part.measured_s], name="kind")
    return pd.DataFrame(errors, kinds).groupby("kind", sort=False).median().reset_index().assign(gpu=name)


def grid_slopes(name: str, data: Path) -> pd.DataFrame:
    """Return the slope of step time against tokens at each decode share, on the step grid's own points."""
    settings = _fitting(name, [step_grid(data, name)])
    gpu, steps = settings.gpu, grid_steps(open_table(settings.measurements[0], settings, settings.gpu))
    (part,) = read_measurements(settings.measurements, settings, gpu)[0]
    simulated_s = part.predict_s(gpu, constants(gpu, load_stack(MEASURED_UNDER)))
    slopes = {
        "measured_us": slopes_by_share(steps["decodes"], steps["tokens"], part.measured_s),
        "simulated_us": slopes_by_share(steps["decodes"], steps["tokens"], simulated_s),
    }
    return pd.DataFrame(slopes).reset_index(names="share").assign(gpu=name)
