"""What a fit may change, and how far it trusts each starting value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.hardware.calibration import HOST_CONSTANTS, SLOWDOWNS


class Knob(NamedTuple):
    unit: float
    doubt: float
    """How far the starting value may be off, on the fit's scale."""
    least: float = 0.0
    most: float = 1e9


_EFFICIENCY = Knob(0.01, 0.2, 0.001, 1.0)
_MICROSECONDS = Knob(1.0, 0.7)
GPU_KNOBS = {
    "weight_bandwidth_efficiency": _EFFICIENCY,
    "matmul_efficiency": _EFFICIENCY,
    "fp8_efficiency": _EFFICIENCY,
    "fp4_efficiency": _EFFICIENCY,
    "matmul_overlap": Knob(1.0, 0.3, 0.0, 1.0),
    "matmul_launch_us": _MICROSECONDS,
    "quantize_launch_us": _MICROSECONDS,
    "small_kernel_us": _MICROSECONDS,
    "expert_efficiency": _EFFICIENCY,
    "expert_launch_us": _MICROSECONDS,
    "sustained_clock": Knob(0.01, 0.1, 0.3, 1.5),
    "kv_bandwidth_efficiency": _EFFICIENCY,
    "attention_efficiency": _EFFICIENCY,
    "attention_launch_us": _MICROSECONDS,
    "prefill_setup_keys": Knob(30.0, 0.7),
    "decode_setup_ns": Knob(5.0, 0.7),
    "uneven_context_cost": Knob(0.1, 0.5, 0.0, 1.0),
    "mixed_tile_rows": Knob(1.0, 0.4, 1.0),
    "mixed_setup_keys": Knob(30.0, 0.7),
    "mixed_padding_ns": Knob(0.02, 1.0),
    "resident_tiles": Knob(1.0, 0.4, 1.0),
    "link_latency_us": _MICROSECONDS,
    "link_hop_us": Knob(1.0, 1.5),
    "link_efficiency": Knob(0.01, 0.5, 0.001, 1.0),
    "link_contention": Knob(0.5, 1.0),
}
_HOST_KNOBS = {
    "step_overhead_ms": Knob(1.0, 1.0),
    "request_overhead_us": Knob(5.0, 1.0),
    "eager_layer_us": Knob(10.0, 0.5),
    "compiled_layer_us": Knob(10.0, 0.5),
    "front_request_ms": Knob(1.0, 0.7),
    "front_token_us": Knob(1.0, 0.7),
    "front_latency_ms": Knob(5.0, 1.0),
}
_SLOWDOWN_DOUBTS = {"read": 0.2, "rate": 0.3}  # Other terms are known less well than these.
STACK_KNOBS = {name: _HOST_KNOBS[name] for name in HOST_CONSTANTS} | {
    name: Knob(0.05, _SLOWDOWN_DOUBTS.get(name.rpartition(".")[2], 0.6), 0.0, 1e3) for name in SLOWDOWNS
}
"""A profile holds these for each stack."""
KNOBS = GPU_KNOBS | STACK_KNOBS

_SHARED_DOUBT = 0.3
"""How far all the slowdowns may be off together. A few runs move them alike, before any moves alone."""


def spread(names: Sequence[str]) -> Floats:
    """Return the covariance of the starting values' errors, on the fit's scale."""
    shared = _SHARED_DOUBT * np.array([name in SLOWDOWNS for name in names])
    return np.asarray(np.diag([KNOBS[name].doubt ** 2 for name in names]) + np.outer(shared, shared))
