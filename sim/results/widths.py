"""How wide a result's bands are: wider for rare set-ups, short requests, long queues and stalled decodes.

`widths.json` holds the weights, which are fitted to the errors on families that were left out of the fit.
"""

import functools
import json
import math
from collections.abc import Mapping
from importlib import resources
from typing import Any, NamedTuple

from hwbed.core.hardware.calibration import Bands
from hwbed.sim.cost.attention import slowdown_kind
from hwbed.sim.cost.factors import measured_month, years_between
from hwbed.sim.cost.kernels import kernel_of
from hwbed.sim.deployment import Deployment
from hwbed.sim.stacks.stack import load_stack

_DRIFT_PER_YEAR = 0.2
"""Our estimate of how far an engine's speed moves in a year past its last measured release."""
_WIDEST = math.log(8)
"""The traits multiply, and at their extremes would pass nearly every error that was seen."""
_UNMEASURED_GPU = 0.15
"""What a datasheet alone adds. It is about the error on kernel tables with each GPU left out."""


class Traits(NamedTuple):
    """What a run's error grows with. Each is from 0 to 1."""

    pools: float
    """1 where prefill and decode run on different replicas."""
    short_outputs: float
    """0 from 1,000 output tokens a request, and 1 at four."""
    short_requests: float
    """0 from 2,000 tokens a request, and 1 at 125. The host's time counts for most in those."""
    waiting: float
    """Mean TTFT over mean end-to-end latency."""
    lockstep: float
    """1 for a closed loop of equal requests, whose waves a real server's small differences may break up."""
    stalled: float
    """The share of mean TPOT by which it passes a typical step. Most of that is spent behind prefills."""
    rarest: float = 0.0
    """1 / (1 + n), where n families ran the rarest of its kinds."""
    pipeline: float = 0.0
    """1 where the layers are split into stages, whose batches a real server may balance differently."""
    recurrent: float = 0.0
    """1 for a model with recurrent layers. In the public runs, their first prefills take many seconds."""
    unchecked: float = 0.0
    """1 under TensorRT-LLM, whose rules of admission and memory were not checked against its source."""

    def terms(self) -> "Traits":
        """Return what the weights multiply. Rules of admission matter only as far as requests wait."""
        return self._replace(unchecked=self.unchecked * self.waiting)


class Widths(NamedTuple):
    families: Mapping[str, int]
    """How many families of public runs had each kind."""
    weights: Mapping[str, list[float]]
    """By metric: the logarithm of log(1 + band) is the first, plus the others times the traits."""
    difference: Mapping[str, float]
    """By metric, what is left of log(1 + band) in the ratio of two options on one GPU."""
    gpus: list[str]
    """Those that the public runs were on."""
    reach: Mapping[str, Any]
    """The sizes and features that they cover, all together."""


@functools.cache
def shipped_widths() -> Widths:
    return Widths(**json.loads((resources.files("hwbed.sim.results") / "widths.json").read_text()))


def kinds_of(server: Deployment) -> set[str]:
    """Return the pairs of an architecture or an engine with the kernels and layouts that a server uses."""
    gpu, model, placement, engine = (
        server.gpu,
        server.model,
        server.placement,
        load_stack(server.stack).engine,
    )
    dense = (matrix for group in model.groups for matrix in group.layer.matrices)
    kernels = {f"dense.{kernel_of(gpu, matrix.precision).format}" for matrix in dense}
    kernels |= {f"experts.{kernel_of(gpu, each.matrices[0].precision).format}" for _, each in model.routed()}
    kernels |= {f"attention.{slowdown_kind(each)}" for _, each in model.attentions()}
    kernels |= {"recurrent" for group in model.groups if group.layer.recurrence}
    layouts = {"ranks": placement.data > 1, "pipeline": placement.stages > 1, "hosts": server.hosts > 1}
    layouts["speculation"] = server.limits.speculation.drafts > 0
    kinds = {f"{owner} {kernel}" for owner in (gpu.arch.name, engine) for kernel in kernels}
    return kinds | {f"{gpu.arch.name} {engine}"} | {name for name, used in layouts.items() if used}


def rarest(kinds: set[str], families: Mapping[str, int]) -> float:
    return 1 / (1 + min(families.get(kind, 0) for kind in kinds))


def server_traits(server: Deployment, families: Mapping[str, int]) -> dict[str, float]:
    """Return the traits that do not depend on the traffic."""
    return {
        "rarest": rarest(kinds_of(server), families),
        "pipeline": float(server.placement.stages > 1),
        "recurrent": float(any(group.layer.recurrence for group in server.model.groups)),
        "unchecked": float(load_stack(server.stack).engine == "trtllm"),
    }


def shortness(tokens: float, long: float, short: float) -> float:
    """Return where a length is between `long`, which is 0, and `short`, which is 1, on a log scale."""
    return math.log(long / min(max(tokens, short), long)) / math.log(long / short)


def log_width(weights: list[float], traits: Traits) -> float:
    added = sum(weight * trait for weight, trait in zip(weights[1:], traits.terms(), strict=True))
    return min(math.exp(weights[0] + added), _WIDEST)


def bands_of(server: Deployment, traits: Traits, *, is_datasheet: bool) -> tuple[Bands, Bands]:
    """Return the bands of a result, and those of its ratio to another on the same GPU."""
    widths, month = shipped_widths(), load_stack(server.stack).month
    drift = _DRIFT_PER_YEAR * years_between(measured_month(month), month)
    own = {name: log_width(weights, traits) for name, weights in widths.weights.items()}
    whole = {name: math.hypot(width, drift, _UNMEASURED_GPU * is_datasheet) for name, width in own.items()}
    return (
        Bands(**{name: round(math.expm1(width), 3) for name, width in whole.items()}),
        Bands(**{name: round(math.expm1(own[name] * widths.difference[name]), 3) for name in own}),
    )
