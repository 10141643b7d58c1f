"""The experiments of Zhang et al., "Threshold-Based Exclusive Batching for LLM Inference", ICML 2026.

Settings and figures are from the paper's code and raw runs. The lengths of its real data sets are
not published, so `STAND_IN` takes their place: the 512/256 workload of its other experiments.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hwbed.methods.batching.schedulers import Scheduler
from hwbed.sim.traffic.workload import Workload

H200, RTX, L40S = "h200-sxm", "rtx-pro-6000-server", "l40s"
STAND_IN = (512, 256)
CLIENTS = 2048

DEARER_SHARES = {H200: 0.8, RTX: 0.2}
"""The first decode share at which a mixed token costs more than a pure decode."""

_GRID = tuple(itertools.product((6144, 8192, 10240, 14336, 16384), (512, 1024, 1536, 2048)))
_SHIFT_ENGINE = ((18432, 2048),)
_EB, _EB_PLUS = Scheduler(name="eb", theta=0.8), Scheduler(name="eb+", theta_min=0.7)


@dataclass(frozen=True)
class Experiment:
    name: str
    gpu: str
    workload: Workload
    published_gain: float
    """The rival's throughput over MB's, less 1."""
    traffic: str = "as published"
    model: str = "qwen3-8b"
    rival: Scheduler = _EB
    engines: tuple[tuple[int, int], ...] = _GRID
    """Token budgets with slot counts. Each scheduler runs at its best."""

    @property
    def label(self) -> str:
        return f"{self.gpu}, {self.model}, {self.name}"


def _around(mean: int, spread: float) -> dict[str, Any]:
    return {"uniform": [round(mean * (1 - spread)), round(mean * (1 + spread))]}


def _steady(inputs: int, outputs: int) -> Workload:
    lengths = {"input_tokens": _around(inputs, 0.5), "output_tokens": _around(outputs, 0.5)}
    return Workload.model_validate({"requests": 4000, "concurrency": CLIENTS, **lengths})


def _shifting(*phases: tuple[int, int, int]) -> Workload:
    keys = [
        {"input_tokens": inputs, "output_tokens": _around(outputs, 0.25), "concurrency": clients}
        for inputs, outputs, clients in phases
    ]
    return Workload.model_validate({"requests": 2000, "phases": keys})


def experiments() -> Iterator[Experiment]:
    for gpu, inputs, outputs, mb_per_s, eb_per_s in (
        (RTX, 128, 1024, 4.56, 6.02),
        (RTX, 512, 512, 6.21, 9.29),
        (RTX, 1024, 128, 10.29, 14.55),
        (H200, 128, 1024, 13.85, 13.58),
        (H200, 512, 512, 20.26, 20.41),
        (H200, 1024, 128, 28.55, 28.72),
    ):
        yield Experiment(f"{inputs}/{outputs}", gpu, _steady(inputs, outputs), eb_per_s / mb_per_s - 1)
    for gpu, model, gain in (
        (L40S, "qwen3-8b", 0.419),
        (RTX, "qwen3-8b", 0.079),
        (RTX, "qwen3-30b-a3b", 0.014),
        (H200, "qwen3-8b", 0.015),
        (H200, "qwen3-30b-a3b", -0.029),
    ):
        yield Experiment("real data sets", gpu, _steady(*STAND_IN), gain, "stand-in lengths", model)
    lengths = _shifting((1024, 128, CLIENTS), (512, 512, CLIENTS), (128, 1024, CLIENTS))
    loads = _shifting(*((*STAND_IN, clients) for clients in (32, 512, 1024, 256, 2048)))
    hybrid: dict[str, Any] = {"rival": _EB_PLUS, "engines": _SHIFT_ENGINE}
    yield Experiment("distribution shift", RTX, lengths, 0.364, **hybrid)
    yield Experiment("concurrency shift", RTX, loads, 0.226, "assumed phase sizes", **hybrid)
