"""Which factors a fit may find, and how far each is expected to be from its starting value.

A doubt is the standard deviation of a factor's logarithm. A wide row, such as all of an engine's experts,
costs the fit less than many narrow ones, so a kin with few measurements follows its relatives. The doubts of
the fit to whole runs were chosen by cross-validation over families.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from hwbed.core.hardware.calibration import FRONT_CONSTANTS, KERNEL_FORMATS
from hwbed.serving.accuracy.regression import Priors
from hwbed.sim.cost.factors import Effect, Kin

Doubts = dict[Effect, float]
_TERMS = {"read": 0.3, "rate": 0.7, "launch": 0.75}
_LINKS = ("all-reduce.latency", "all-reduce.bytes", "all-reduce.ramp", "exchange.latency", "exchange.bytes")
_HOST = ("step_overhead_ms", "request_overhead_us", "compiled_layer_us", "host.async", "launches.piecewise")
_SAME_EVERYWHERE = (
    "routing.skew",
    "recurrent.rate",
    "launches.experts",
    "host.streaming",
    "all-reduce.switch",
)
_PREFILL_ATTENTION = 0.15
"""The runs' prompts are mostly short, so with more doubt this rate would stand in for other causes."""
_MEASURED_WHOLE = ("hopper", "blackwell-rtx")
"""Architectures whose 16-bit products were timed inside whole steps, so that no factor may move them."""
_LARGEST_DOUBT = 0.8
_KERNEL_SHARE = 0.3
"""How much of a kernel table's factor carries over to whole runs, most of which are of older releases."""


def _kernel_patterns() -> Iterator[tuple[str, float]]:
    """Yield patterns from wide to narrow, each with how much it may vary."""
    for term, scale in _TERMS.items():
        yield f"dense.[!b]*.{term}", 0.1 * scale
        yield f"experts.*.{term}", 0.12 * scale
        yield f"attention.*.{term}", 0.55 * scale
        for name in KERNEL_FORMATS:
            yield f"dense.{name}.{term}", 0.15 * scale * (0.3 if name == "bf16" else 1)
            yield f"experts.{name}.{term}", 0.25 * scale * (0.5 if name == "bf16" else 1)
        for kernel in ("attention.latent", "attention.sparse", "recurrent"):
            yield f"{kernel}.{term}", 0.4 * scale
    yield from (
        (name, 0.25)
        for name in ("fp8-kv.read", "fp8-kv.rate", "norms.launch", "norms.bytes", "sampler.bytes")
    )
    yield from ((name, 0.08) for name in ("routing.bytes", "routing.foreign", "routing.tile"))
    yield from ((name, 0.2) for name in _LINKS)


def _kernel_doubts(kins: set[Kin], everywhere: float) -> Doubts:
    doubts = {}
    for pattern, doubt in _kernel_patterns():
        pair = 0.1 if "*" in pattern or pattern in _LINKS else 0.4
        doubts[Effect(pattern)] = everywhere * doubt
        for kin in kins:
            doubts[Effect(pattern, engine=kin.engine)] = 0.7 * doubt
            doubts[Effect(pattern, architecture=kin.architecture)] = 0.7 * doubt
            doubts[Effect(pattern, architecture=kin.architecture, engine=kin.engine)] = pair * doubt
    return doubts


def _priors(doubts: Doubts, means: Mapping[Effect, float]) -> Priors:
    effects = tuple(sorted(doubts.keys() | means.keys()))
    widths = np.minimum([doubts.get(each, 0.0) for each in effects], _LARGEST_DOUBT)
    return Priors(effects, np.array([means.get(each, 0.0) for each in effects]), widths)


def kernel_priors(kins: Iterable[Kin]) -> Priors:
    return _priors(
        {effect: 2 * doubt for effect, doubt in _kernel_doubts(set(kins), everywhere=1).items()}, {}
    )


def run_priors(kins: Iterable[Kin], from_kernels: Iterable[Effect]) -> Priors:
    kins = set(kins)
    doubts, engines = _kernel_doubts(kins, everywhere=0.25), {kin.engine for kin in kins}
    for pattern, doubt in _kernel_patterns():
        doubts[Effect(pattern, vendor="amd")] = 10 * doubt  # AMD has no kernel tables.
        for engine in engines if "*" in pattern or pattern in _LINKS else ():
            doubts[Effect(pattern, engine=engine, per_year=True)] = 1.4 * doubt
    for term, scale in _TERMS.items():
        doubts[Effect(f"*.{term}", vendor="amd")] = scale
        for kin in (kin for kin in kins if kin.architecture not in _MEASURED_WHOLE):
            doubts[Effect(f"*.{term}", architecture=kin.architecture)] = 0.1 * scale
    for name in (*_HOST, *FRONT_CONSTANTS):
        doubts[Effect(name)] = 0.15 if name in _HOST else 0.3
        doubts[Effect(name, vendor="amd")] = 0.3
        for engine in engines:
            doubts[Effect(name, engine=engine)] = 0.2 if name in _HOST else 0.25
            doubts[Effect(name, engine=engine, per_year=True)] = 0.3
    doubts |= {Effect(name, link="pcie"): 0.5 for name in _LINKS}
    doubts |= {Effect(name): _LARGEST_DOUBT for name in _SAME_EVERYWHERE}
    doubts |= {Effect("launches.recurrent"): 0.3, Effect("launches.recurrent", engine="vllm"): _LARGEST_DOUBT}
    for effect, doubt in doubts.items():
        if effect.constants == "attention.*.rate" and effect.vendor != "amd":
            doubts[effect] = min(doubt, _PREFILL_ATTENTION)
    return _priors(
        doubts, {each._replace(factor=1.0): _KERNEL_SHARE * np.log(each.factor) for each in from_kernels}
    )
