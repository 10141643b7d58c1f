"""The `calibration` study, which `hwbed calibrate` runs: one cell that fits, and its report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.display.headlines import over_sweep
from hwbed.core.errors import InputError
from hwbed.core.hardware.calibration import SLOWDOWNS
from hwbed.core.hardware.gpu import Gpu, profile_text
from hwbed.core.study import Context, Outcome, Result, Study, Summary, by_point, describe
from hwbed.serving.calibrate.readers import read_measurements
from hwbed.serving.calibrate.settings import Calibrate
from hwbed.sim.calibration.evidence import POOR_FIT
from hwbed.sim.calibration.fit import FOLDS, Fit, fit
from hwbed.sim.calibration.knobs import KNOBS, STACK_KNOBS
from hwbed.sim.calibration.profile import calibrated, stack_of, uncalibrated, with_timed_kernels
from hwbed.sim.calibration.samples import RUN, Samples
from hwbed.sim.cost.constants import Constants, constants, own_constants, same_release, shipped_peers
from hwbed.sim.stacks.stack import DEFAULT_STACK, load_stack


@dataclass(frozen=True)
class Calibrated:
    gpu: Gpu
    start: Constants
    found: Fit
    data: list[Samples]
    stack: str
    notes: list[str]
    neutral: bool


def peers_without(gpu: Gpu) -> list[Gpu]:
    return [peer for peer in shipped_peers() if peer.name != gpu.measured_on]


def calibrate(settings: Calibrate, context: Context, *, validate: bool = True) -> Calibrated:
    data, notes = read_measurements(settings.measurements, settings, settings.gpu)
    gpu = uncalibrated(settings.gpu) if settings.start == "datasheet" else settings.gpu
    stack = stack_of(data, gpu, settings.stack or DEFAULT_STACK)
    peers = peers_without(settings.gpu) if settings.start == "datasheet" else None
    neutral = settings.slowdowns == "neutral"
    start = constants(
        with_timed_kernels(gpu, data), load_stack(stack), peers, effects=() if neutral else None
    )
    found = fit(gpu, start, data, neutral=neutral, validate=validate, progress=context.progress)
    if not found.determined:
        raise InputError("these measurements determine no constant. Add more.", key=("measurements",))
    name = settings.name or f"{gpu.name.removesuffix('-calibrated')}-calibrated"
    profile = calibrated(gpu, name, stack, data, found, notes, neutral=neutral)
    return Calibrated(profile, start, found, data, stack, notes, neutral)


def run(settings: Calibrate, context: Context) -> Result:
    done = calibrate(settings, context)
    rows = []
    for part, held_out_s in zip(done.data, done.found.held_out_s, strict=True):
        times = {
            "measured_s": part.measured_s,
            "start_s": part.predict_s(done.gpu, done.start),
            "fitted_s": part.predict_s(done.gpu, done.found.constants),
            "held_out_s": held_out_s,
        }
        kinds = [f"{RUN.name}: {metric.replace('_', ' ')}" for metric in part.labels] or part.kind.name
        rows.append(pd.DataFrame({"kind": kinds, "file": part.file and str(part.file.path), **times}))
    residuals, table = pd.concat(rows, ignore_index=True), _constants(done)
    values = dict(done.gpu.calibration)
    limits = [
        f"{name} stopped at its limit of {values[name]:g}. Check the profile's datasheet figures, and the "
        "measurements' settings."
        for name in done.found.determined
        if "bandwidth" in name or name in ("matmul_efficiency", "sustained_clock")
        if values[name] >= KNOBS[name].most
    ]
    return Result(
        metrics={
            "rows": len(residuals),
            "determined": len(done.found.determined),
            "held_out_error": _error(residuals, "held_out_s").median(),
        },
        tables={"residuals": residuals, "constants": table},
        files={"profile.yaml": profile_text(done.gpu).encode()},
        warnings=[*done.notes, *limits, *_other_release(done)],
    )


def _other_release(done: Calibrated) -> list[str]:
    if not any(part.deployment for part in done.data) or same_release(DEFAULT_STACK, load_stack(done.stack)):
        return []
    return [f"The slowdowns and host times are for {done.stack}. Set `stack: {done.stack}` to use them."]


def _constants(done: Calibrated) -> pd.DataFrame:
    own, rows = own_constants(done.gpu, load_stack(done.stack)), []
    fits_the_gpu = done.neutral or any(part.deployment is None for part in done.data)
    for name in KNOBS:
        entangled = name in done.found.entangled
        start = done.start.value(name)
        if name not in STACK_KNOBS and not (fits_the_gpu or entangled or name in done.found.determined):
            continue
        if name in SLOWDOWNS and not entangled and name not in done.found.determined:
            continue  # There are dozens, for kernels that no measurement ran.
        why = "too weak or too like another" if entangled else "no measurement bears on it"
        kept = "the profile's" if name in own else "typical"
        if entangled and name in STACK_KNOBS:
            kept = f"stored for {done.stack}"
        status = "fitted" if name in done.found.determined else f"undetermined ({why}): {kept}"
        rows.append((name, start, own.get(name, start), status))
    return pd.DataFrame(rows, columns=["constant", "start", "value", "status"])


def _error(residuals: pd.DataFrame, column: str) -> "pd.Series[float]":
    return (residuals[column] / residuals["measured_s"] - 1).abs()


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.calibrate.figures import charts

    result = outcomes[0].result
    residuals, table = result.tables["residuals"], result.tables["constants"]
    columns = {"before %": "start_s", "fitted %": "fitted_s", "held out %": "held_out_s"}
    percent = pd.DataFrame({label: 100 * _error(residuals, column) for label, column in columns.items()})
    kinds = percent.groupby(residuals["kind"], sort=False)
    errors = kinds.median().round(1).assign(**{"held out, p90 %": kinds["held out %"].quantile(0.9).round(1)})
    errors.insert(0, "rows", kinds.size())
    undetermined = list(table["constant"][table["status"] != "fitted"])
    low, high = errors["held out %"].min(), errors["held out %"].max()
    span = f"{low:.1f}%" if np.isclose(low, high) else f"{low:.1f}% to {high:.1f}%, by kind of measurement"
    fits = len(outcomes)
    scope = f" This is the first of {fits} fits; files/ has each profile." if fits > 1 else ""
    headline = f"The fitted GPU profile is typically within {high:.1f}% of measurements that it has not seen."
    if pd.isna(high):
        headline = "The GPU profile is fitted, but the measurements are too few to test it."
    return Summary(
        headline=over_sweep({describe(outcomes[0].swept): headline}, len(by_point(outcomes))),
        conclusion=(
            f"{len(residuals):,} measurements of {outcomes[0].settings.gpu.name} determine "
            f"{len(table) - len(undetermined)} of {len(table)} constants. The median held-out error is "
            f"{span}.{scope}"
        ),
        charts=charts(residuals),
        tables={"median_errors": errors.reset_index(), "profile_constants": table},
        files=result.files,
        warnings=[
            *([f"The data could not determine: {', '.join(undetermined)}."] if undetermined else []),
            *(
                f"{kind}: the median held-out error is {error:.0f}%, so the model fits these poorly."
                for kind, error in errors["held out %"].items()
                if error > 100 * POOR_FIT
            ),
        ],
        assumptions=[
            "Use the result with `gpu: profile.yaml` in a scenario. An undetermined constant of the GPU "
            "keeps the starting profile's value, or is left out and takes the one typical of its generation.",
            "Slowdowns and host times that the steps and runs depend on are stored, for their stack only. "
            "Those that cannot be told apart share the miss.",
            f"Held-out errors come from {FOLDS} more fits, each blind to a third of the shapes, traces and "
            "workloads. The profile is fitted to all.",
            "Tables are cut to the shapes of real models where they have any, and to a fixed sample of "
            "1,500 rows of each kind.",
        ],
    )


STUDY = Study(settings=Calibrate, run=run, summarize=summarize, basis="simulated against measured")
