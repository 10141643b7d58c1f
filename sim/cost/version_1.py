"""What a calibration in a version 1 profile took for granted.

Those profiles have no slowdowns and no front end: their GPU constants carry the whole fit.
"""

from hwbed.core.hardware.calibration import FRONT_CONSTANTS, SLOWDOWNS, Coverage
from hwbed.core.hardware.gpu import Gpu

_HOST_TIMES = {"hopper": (1.19, 3.98), "blackwell": (1.695, 6.0), "cpu": (1.695, 6.0)}
"""Per step and per request, as version 1 took them from the two GPUs that had any."""
_OTHER_HOST_TIMES = (2.2, 8.02)
_LATER_TERMS = ("routing.skew", "routing.tile", "all-reduce.ramp", "all-reduce.switch", "host.template")


def implied_constants(gpu: Gpu, coverage: Coverage) -> dict[str, float]:
    """Return the slowdowns and host times under which the coverage's constants were fitted."""
    has = coverage.features
    matrices = "" if "quantized" in has else "bf16."
    touched = [f"dense.{matrices}", "attention.grouped.", "norms.", "sampler.", "launches.", "host."]
    touched += [f"experts.{matrices}", "routing."] if "moe" in has else []
    touched += ["attention.latent."] if "mla" in has else []
    touched += ["fp8-kv."] if "fp8-kv" in has else []
    touched += ["all-reduce.", "exchange."] if coverage.gpus > 1 else []
    implied = {name: float(name not in _LATER_TERMS) for name in SLOWDOWNS if name.startswith(tuple(touched))}
    step_ms, request_us, eager_us = (*_HOST_TIMES.get(gpu.arch.name, _OTHER_HOST_TIMES), 286.0)
    if coverage.stack == "vllm-0.19":
        step_ms, request_us, eager_us = 0.0, 0.0, 250.0
    implied |= {"step_overhead_ms": step_ms, "request_overhead_us": request_us, "eager_layer_us": eager_us}
    # The host times were all that a step waited for, so none of the host's work is hidden behind it.
    return implied | dict.fromkeys(("compiled_layer_us", *FRONT_CONSTANTS), 0.0) | {"host.async": 4.0}
