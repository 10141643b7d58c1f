"""Which factors the fit may find, and how far each is expected to be from 1.

A row's doubt is the standard deviation of its logarithm before any run is seen. Wide rows, such as all of an
engine's products, cost the fit less than many narrow ones, so a kin with few runs follows its relatives.
"""

from collections.abc import Iterable, Iterator

from hwbed.core.hardware.calibration import KERNEL_FORMATS
from hwbed.sim.cost.factors import FITTED, Effect, Kin

Prior = tuple[Effect, float]
_TERMS = ("read", "rate", "launch")
_HOST = ("step_overhead_ms", "request_overhead_us", "compiled_layer_us")
_FRONT = ("front_request_ms", "front_token_us", "front_latency_ms")
_LINKS = ("all-reduce.latency", "all-reduce.bytes", "exchange.latency", "exchange.bytes")


def _kernel_patterns() -> Iterator[tuple[str, float]]:
    """Yield patterns from wide to narrow, each with how much it may vary."""
    for term, scale in zip(_TERMS, (0.6, 1, 1.5), strict=True):
        yield f"*.{term}", 0.1 * scale
        yield f"dense.*.{term}", 0.1 * scale
        yield f"experts.*.{term}", 0.25 * scale
        yield f"attention.*.{term}", 0.2 * scale
        for name in KERNEL_FORMATS[1:]:
            yield f"dense.{name}.{term}", 0.15 * scale
            yield f"experts.{name}.{term}", 0.25 * scale
        for kernel in ("attention.latent", "attention.sparse", "recurrent"):
            yield f"{kernel}.{term}", 0.25 * scale
    yield from ((name, 0.2) for name in ("fp8-kv.read", "fp8-kv.rate", "norms.launch", "norms.bytes"))
    yield "routing.bytes", 0.3


def priors(kins: Iterable[Kin]) -> list[Prior]:
    kins = set(kins)
    engines, architectures = (
        sorted({getattr(kin, name) for kin in kins}) for name in ("engine", "architecture")
    )
    pairs = sorted({(kin.architecture, kin.engine) for kin in kins})
    found: dict[Effect, float] = {}
    for pattern, doubt in (*_kernel_patterns(), *((name, 0.3) for name in _LINKS)):
        found[Effect(pattern)] = doubt
        found[Effect(pattern, vendor="amd")] = 1.5 * doubt
        found |= {Effect(pattern, engine=name): 0.7 * doubt for name in engines}
        found |= {Effect(pattern, architecture=name): 0.7 * doubt for name in architectures}
        if "*" in pattern or pattern in _LINKS:
            found |= {Effect(pattern, architecture=one, engine=other): 0.4 * doubt for one, other in pairs}
            found |= {Effect(pattern, engine=name, per_year=True): 0.7 * doubt for name in engines}
    found |= {Effect(name, link="pcie"): 0.5 for name in _LINKS}
    for name in (*_HOST, *_FRONT, "host.async", "sampler.bytes", "launches.piecewise"):
        found[Effect(name)] = 0.6
        found[Effect(name, vendor="amd")] = 0.3
        found |= {Effect(name, engine=engine): 0.5 for engine in engines}
        found |= {Effect(name, engine=engine, per_year=True): 0.3 for engine in engines}
    found |= {Effect(name): 0.5 for name in FITTED if name.startswith(("launches.", "host.", "routing.skew"))}
    return list(found.items())
