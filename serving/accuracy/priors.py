"""Which factors a fit may find, and how far each is expected to be from its starting value.

A doubt is the standard deviation of a factor's logarithm. A wide row, such as all of an engine's products,
costs the fit less than many narrow ones, so a kin with few measurements follows its relatives.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from hwbed.core.hardware.calibration import FRONT_CONSTANTS, KERNEL_FORMATS
from hwbed.serving.accuracy.regression import Priors
from hwbed.sim.cost.factors import Effect, Kin

_LINKS = ("all-reduce.latency", "all-reduce.bytes", "all-reduce.ramp", "exchange.latency", "exchange.bytes")
_HOST = ("step_overhead_ms", "request_overhead_us", "compiled_layer_us", "host.async", "launches.piecewise")
_EVERYWHERE = ("routing.skew", "launches.experts", "launches.recurrent", "host.streaming", "all-reduce.switch")
H = dict(read=0.6, rate=1, launch=1.5, all=.1, dense=.1, experts=.25, attention=.2, dense_format=.15, expert_format=.25, special=.25, small=.2, routing=.3, links=.3,
 everyone=1, amd=1.5, engine=.7, architecture=.7, pair=.4, format_pair=.4, trend=.7, pcie=.5, host=.6, host_engine=.5, host_trend=.3, host_amd=.3, front=.6, front_engine=.5, misc=.5, all_engine=.5, mean=.7, mean_launch=.4, mean_links=.7, mean_attention=.7, mean_dense=.7)


def _kernel_patterns() -> Iterator[tuple[str, float]]:
    """Yield patterns from wide to narrow, each with how much it may vary."""
    for term in ("read", "rate", "launch"):
        scale = H[term]
        yield f"*.{term}", H["all"] * scale
        yield f"dense.*.{term}", H["dense"] * scale
        yield f"experts.*.{term}", H["experts"] * scale
        yield f"attention.*.{term}", H["attention"] * scale
        for name in KERNEL_FORMATS:
            yield f"dense.{name}.{term}", H["dense_format"] * scale * (0.3 if name == "bf16" else 1)
            yield f"experts.{name}.{term}", H["expert_format"] * scale * (0.5 if name == "bf16" else 1)
        for kernel in ("attention.latent", "attention.sparse", "recurrent"):
            yield f"{kernel}.{term}", H["special"] * scale
    yield from ((name, H["small"]) for name in ("fp8-kv.read", "fp8-kv.rate", "norms.launch", "norms.bytes", "sampler.bytes"))
    yield from ((name, H["routing"]) for name in ("routing.bytes", "routing.foreign", "routing.tile"))
    yield from ((name, H["links"]) for name in _LINKS)


def priors(kins: Iterable[Kin], start: Iterable[Effect] = ()) -> Priors:
    kins = set(kins)
    engines, architectures = (sorted({getattr(kin, name) for kin in kins}) for name in ("engine", "architecture"))
    pairs = sorted({(kin.architecture, kin.engine) for kin in kins})
    found: dict[Effect, float] = {}
    for pattern, doubt in _kernel_patterns():
        pattern = pattern.replace("dense.*.", "dense.[!b]*.")
        if pattern.startswith("*."):
            found |= {Effect(pattern, architecture=name): doubt for name in architectures if name not in ("hopper", "blackwell-rtx")}
            found[Effect(pattern, vendor="amd")] = H["amd"] * doubt
            found |= {Effect(pattern, engine=name): H["all_engine"] * doubt for name in engines if name != "vllm"}
            continue
        found[Effect(pattern)] = H["everyone"] * doubt
        found[Effect(pattern, vendor="amd")] = H["amd"] * doubt
        found |= {Effect(pattern, engine=name): H["engine"] * doubt for name in engines}
        found |= {Effect(pattern, architecture=name): H["architecture"] * doubt for name in architectures}
        wide = "*" in pattern or pattern in _LINKS
        found |= {Effect(pattern, architecture=one, engine=other): H["pair" if wide else "format_pair"] * doubt for one, other in pairs}
        if wide:
            found |= {Effect(pattern, engine=name, per_year=True): H["trend"] * doubt for name in engines}
    found |= {Effect(name, link="pcie"): H["pcie"] for name in _LINKS}
    for name in (*_HOST, *FRONT_CONSTANTS):
        kind = "host" if name in _HOST else "front"
        found[Effect(name)] = H[kind]
        found[Effect(name, vendor="amd")] = H["host_amd"]
        found |= {Effect(name, engine=engine): H[f"{kind}_engine"] for engine in engines}
        found |= {Effect(name, engine=engine, per_year=True): H["host_trend"] for engine in engines}
    found |= {Effect(name): H["misc"] for name in _EVERYWHERE}
    found[Effect("recurrent.rate")] = found[Effect("launches.recurrent")] = 0.8
    means = {effect._replace(factor=1.0): H["mean_launch" if "launch" in effect.constants else "mean_links" if "all-red" in effect.constants else "mean_attention" if effect.constants.startswith(("att","fp8-kv")) else "mean_dense" if effect.constants.startswith("dense") else "mean"] * np.log(effect.factor) for effect in start}
    effects = tuple(found | dict.fromkeys(means.keys() - found.keys()))
    return Priors(effects, *(np.array([each.get(it, 0.0) for it in effects]) for each in (means, found)))
