"""Which factors a fit may find, and how far each is expected to be from its starting value.

A doubt is the standard deviation of a factor's logarithm. A wide row, such as all of an engine's experts,
costs the fit less than many narrow ones, so a kin with few measurements follows its relatives. The doubts of
the fit to whole runs were chosen by cross-validation over families.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from hwbed.core.hardware.calibration import FRONT_CONSTANTS, KERNEL_FORMATS
from hwbed.serving.accuracy.regression import Priors
from hwbed.sim.cost.factors import MEASURED_MONTHS, Effect, Kin

Doubts = dict[Effect, float]
_TERMS = {"read": 0.3, "rate": 0.7, "launch": 0.75}
_LINKS = ("all-reduce.latency", "all-reduce.bytes", "all-reduce.ramp", "exchange.latency", "exchange.bytes")
_HOST = ("step_overhead_ms", "request_overhead_us", "compiled_layer_us", "host.async", "launches.piecewise")
_SAME_EVERYWHERE = {
    **dict.fromkeys(
        ("routing.skew", "launches.experts", "host.async", "host.streaming", "host.template"), 0.8
    ),
    **dict.fromkeys(("all-reduce.ramp", "all-reduce.switch", "exchange.latency", "sampler.bytes"), 0.4),
    **dict.fromkeys(("routing.bytes", "routing.tile"), 0.15),
    "launches.recurrent": 0.3,
}
"""Terms whose size is our estimate."""
_WELL_TIMED = {
    "all-reduce.bytes": 0.3,
    "attention.*.rate": 0.2,
    "attention.*.read": 0.5,
    "recurrent.rate": 0.3,
}
"""What is left of the doubts of terms that the kernel tables time well. With more, these would stand in for
other causes: a link at half its measured rate, say, or attention at the GPU's peak."""
_FP8_KV = "fp8-kv.read"
"""In the public runs of vLLM, FP8 KV saves a decode almost no time. In the kernel tables, which are of later
releases, it does. So the runs' factors end with the runs, and the tables' carry over whole."""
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


def _narrowed(effect: Effect, doubt: float) -> float:
    if effect.vendor or effect.link:  # AMD has no tables, and PCIe hosts differ from the one that was timed.
        return doubt
    if effect.architecture and effect.engine:  # Most such pairs have only a family or two.
        doubt /= 2
    return doubt * _WELL_TIMED.get(effect.constants, 1.0)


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
    doubts |= {Effect(name): doubt for name, doubt in _SAME_EVERYWHERE.items()}
    for effect in [each for each in doubts if each.constants == _FP8_KV and not each.vendor]:
        doubts[effect._replace(until=MEASURED_MONTHS[1])] = doubts.pop(effect)
    means = {}
    for each in from_kernels:
        share = 1.0 if each.constants == _FP8_KV else _KERNEL_SHARE
        means[each._replace(factor=1.0)] = share * np.log(each.factor)
    return _priors({effect: _narrowed(effect, doubt) for effect, doubt in doubts.items()}, means)
