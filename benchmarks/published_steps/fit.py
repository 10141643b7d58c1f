"""Fits the constants to the steps' times, and scores each source with constants fitted to the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hwbed.sim.torch_step.constants import PRIORS, Constants
from hwbed.sim.torch_step.estimate import band_name, peak_of, room_bytes
from hwbed.sim.torch_step.kernels import Device, Floats
from hwbed.sim.torch_step.parallel import Layout
from hwbed.sim.torch_step.timeline import Parts, Timeline
from published_steps.rows import Step

SPREADS = {
    "passes.product": 0.01,
    "share.product": 0.01,
    "bandwidth": 0.05,
    "products": 0.1,
    "passes": 0.15,
    "share": 0.25,
}
"""How far a constant may well lie from its prior, in the logarithm. Others get `WIDE`.
Plain products were calibrated on kernels timed alone, and only their rate under a long load is free."""
WIDE = 0.5
TYPICAL_MISS = 0.12
"""A row that misses by much more than this, in the logarithm, counts for less."""
ROWS_OF_A_SOURCE = 60
"""The rows of one source share their software and their host, so together they count as at most this many."""
BANDS = ("eager", "compiled", "host")
ALLOCATED = ("max allocated", "max active")
_PRIOR = np.log(list(PRIORS.values()))
_ROUNDS, _NUDGE = 5, 0.05


def constants_at(point: Floats) -> Constants:
    return dict(zip(PRIORS, np.exp(point).tolist(), strict=True))


class Case:
    """A step, ready to be timed many times."""

    def __init__(self, step: Step, devices: dict[str, Device]) -> None:
        options = dict(step.options)
        self.row, self.compiled = step.row, options.pop("compiled")
        self.layout = Layout(**options)
        self.timeline = Timeline.of(step.operations, compiled=self.compiled)
        if step.row["gpu"] not in devices:
            devices[step.row["gpu"]] = Device.of(step.gpu)
        self.device = devices[step.row["gpu"]]
        self.peak_bytes = sum(
            peak_of(step.operations, self.layout, bf16=False, compiled=self.compiled).values()
        )

    def parts(self, constants: Constants) -> Parts:
        return self.timeline.parts(self.device, self.layout, constants)

    def miss(self, constants: Constants) -> float:
        return float(np.log(1e3 * self.parts(constants).seconds / self.row["step_ms"]))

    def slopes(self, point: Floats) -> Floats:
        """Return the change in the miss for a change in each constant that the step uses."""
        used = _Watched(constants_at(point))
        here = self.miss(used)
        return np.array(
            [
                (self.miss({**used, name: value * np.exp(_NUDGE)}) - here) / _NUDGE
                if name in used.seen
                else 0
                for name, value in used.items()
            ]
        )


class _Watched(dict[str, float]):
    def __init__(self, constants: Constants) -> None:
        super().__init__(constants)
        self.seen: set[str] = set()

    def __getitem__(self, name: str) -> float:
        self.seen.add(name)
        return super().__getitem__(name)


def _is_fitted(row: dict[str, Any]) -> bool:
    """LLM Foundry's long sequences on A100 imply an attention kernel far slower than today's torch has.

    They are scored like any other rows, but they would teach the fit that kernel's rate.
    """
    return not (row["source"] == "llm-foundry" and row["gpu"].startswith("a100") and row["sequence"] > 2048)


def fit(cases: Sequence[Case], slopes: Floats) -> Floats:
    """Gauss-Newton from the priors, with Cauchy's loss. The slopes are kept as they are given."""
    sources = pd.Series([case.row["source"] for case in cases])
    shares = np.minimum(ROWS_OF_A_SOURCE / sources.map(sources.value_counts()).to_numpy(), 1)
    shares *= [_is_fitted(case.row) for case in cases]
    stiffness = (
        np.array([SPREADS.get(name) or SPREADS.get(name.split(".")[0], WIDE) for name in PRIORS]) ** -2.0
    )
    point = _PRIOR
    for _ in range(_ROUNDS):
        constants = constants_at(point)
        misses = np.array([case.miss(constants) for case in cases])
        weighted = slopes.T * shares / (TYPICAL_MISS**2 + misses**2 / 4)
        pull = weighted @ misses + stiffness * (point - _PRIOR)
        point = point - 0.8 * np.linalg.solve(weighted @ slopes + np.diag(stiffness), pull)
    return point


def _scored(case: Case, left_out: Constants, whole: Constants) -> dict[str, Any]:
    row, parts = case.row, case.parts(left_out)
    allocated = str(row["memory_kind"]).startswith(ALLOCATED)
    return {name: row[name] for name in ("source", "line", "gpu", "model", "task", "mode")} | {
        "band": band_name(parts, case.compiled),
        "error": 1e3 * parts.seconds / row["step_ms"] - 1,
        "fitted_error": float(np.expm1(case.miss(whole))),
        "prior_error": float(np.expm1(case.miss(PRIORS))),
        "memory_error": case.peak_bytes / 1e9 / row["peak_memory_gb"] - 1 if allocated else np.nan,
        "fits": case.peak_bytes <= room_bytes(case.device.gpu),
    }


def bands_of(errors: pd.DataFrame) -> dict[str, list[float]]:
    """Return the factors on an estimate between which nine in ten measurements lie.

    Some kinds of step have only a source or two, so no kind's band is narrower than that of all the rows.
    """
    misses = np.log1p(errors["error"]).abs()
    widths = (
        misses.groupby(errors["band"]).quantile(0.9).reindex(BANDS).fillna(0).clip(lower=misses.quantile(0.9))
    )
    return {name: np.exp([-width, width]).round(3).tolist() for name, width in widths.items()}


def fit_and_score(cases: Sequence[Case]) -> tuple[Constants, pd.DataFrame]:
    """Return the constants fitted to all, and each row's errors. `error` is with its source left out.

    So is `in_band`: the band that it is held to comes from the other sources' errors.
    """
    slopes = np.array([case.slopes(_PRIOR) for case in cases])  # No measurement enters these.
    whole, sources = constants_at(fit(cases, slopes)), np.array([case.row["source"] for case in cases])
    left_out = {
        source: constants_at(
            fit([case for case in cases if case.row["source"] != source], slopes[sources != source])
        )
        for source in set(sources)
    }
    errors = pd.DataFrame([_scored(case, left_out[case.row["source"]], whole) for case in cases])
    bands = {source: bands_of(errors[errors["source"] != source]) for source in left_out}
    ends = np.array([bands[row.source][row.band] for row in errors.itertuples()])
    errors["in_band"] = (1 / (1 + errors["error"])).between(*ends.T)
    return whole, errors
