"""From a step's work to its seconds, by constants that are fitted to published steps.

Each constant belongs to a kind of kernel, a format, an architecture or a framework, and none to a model.
"""

import functools
import json
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from hwbed.methods.moe.step.work import Work
from hwbed.sim.cost.kernels import Real

PARTS = (
    *("dense", "experts", "all_to_all", "tensor_sync", "host"),
    *("waiting", "pipeline", "gradient_sync", "optimiser"),
)
_FORWARD = 1 / 3
_SELECTIVE_PASSES = 1.0  # About half of what a layer keeps is read and written again.
_SHARPNESS = 3  # The host runs ahead only between its waits for the GPU, so neither hides the other wholly.


class Tuning(NamedTuple):
    """The defaults are what we expected before fitting, and the fit is drawn towards them."""

    products: float = 1.0
    """A factor on the time of dense products."""
    fp8_products: float = 1.0
    """A further one on all products in FP8."""
    attention: float = 0.5
    softmax: float = 0.5
    sink_attention: float = 1.0
    recurrence: float = 2.0
    experts: float = 1.2
    """On the experts' products, over dense ones of their size."""
    blackwell_experts: float = 1.0
    fused_experts: float = 0.8
    activation_passes: float = 4.0
    """How often norms, rotations, activations and sums move what a layer keeps."""
    routed_passes: float = 4.0
    """The same for the experts, with the sorting of tokens."""
    bias_passes: float = 10.0
    """Megatron adds an expert's bias outside its product, in float32, and joins the results."""
    quantize_passes: float = 1.0
    fused_passes: float = 0.5
    """A factor on those two where the experts' kernels are fused."""
    automodel_passes: float = 1.0
    """A factor on all passes in AutoModel."""
    ultra: float = 1.0
    """On all kernels of Blackwell Ultra."""
    link: float = 1.0
    """On an all-to-all's time within a host."""
    network: float = 1.0
    exposed: float = 0.4
    """The share of an overlapped transfer that still delays the arithmetic."""
    sync: float = 1.0
    """On the time of gathering weights and scattering gradients."""
    step_ms: float = 50.0
    """The host's time for a step: the gradient's norm, the update's launches, and logging."""
    block_ms: float = 1.5
    """The host's time to launch a block, forward and backward."""
    router_ms: float = 3.0
    """The same for routing, dispatch and the experts."""
    expert_ms: float = 0.05
    """And for each expert on the GPU."""
    fp8_host: float = 1.3
    graph_host: float = 0.6
    """A factor on the host's time with partial CUDA graphs."""
    automodel_host: float = 1.0


@functools.cache
def fitted() -> dict[str, Any]:
    """Return what `python3 run.py reference moe-steps` wrote: the constants, and their errors."""
    text = (resources.files("hwbed.methods.moe.step") / "fitted.json").read_text(encoding="utf-8")
    return dict(json.loads(text))


def shipped_tuning() -> Tuning:
    return Tuning(**fitted()["tuning"])


def _host_seconds(work: Work, tuning: Tuning) -> Real:
    host_ms = work.blocks * tuning.block_ms + work.routers * tuning.router_ms
    host_ms = host_ms + work.local_experts * tuning.expert_ms
    kind = tuning.fp8_host**work.fp8 * tuning.graph_host**work.partial_graphs
    return 1e-3 * host_ms * kind * tuning.automodel_host**work.automodel * (1 - work.fused)


def _exposed(transfer_s: Real, beside_s: Real, tuning: Tuning) -> Real:
    return transfer_s - (1 - min(tuning.exposed, 1)) * np.minimum(transfer_s, beside_s)


def _layer_parts(work: Work, tuning: Tuning) -> dict[str, Real]:
    """Return the mean layer's seconds for one micro-batch."""
    again = 1 + _FORWARD * work.repeated
    fp8, passes = tuning.fp8_products**work.fp8, tuning.automodel_passes**work.automodel
    selective = _SELECTIVE_PASSES * work.selective * (1 - work.repeated)
    fused = tuning.fused_passes**work.fused
    attention_s = work.attention_s * tuning.attention + work.softmax_s * tuning.softmax
    pace = again * tuning.ultra**work.ultra
    dense_s = pace * (
        work.products_s * tuning.products * fp8
        + attention_s * tuning.sink_attention**work.sinks
        + work.recurrent_s * tuning.recurrence
        + work.activations_s * (tuning.activation_passes * passes + selective)
        + work.quantize_s * tuning.quantize_passes * fused
    )
    kernel = tuning.experts * tuning.blackwell_experts**work.blackwell * tuning.fused_experts**work.fused
    routed_s = work.routed_s * (tuning.routed_passes * passes * fused + selective / 2)
    routed_s = routed_s + work.bias_s * tuning.bias_passes * passes * fused
    routed_s = routed_s + work.quantize_routed_s * tuning.quantize_passes * fused
    experts_s = pace * (work.experts_s * kernel * fp8 + routed_s)
    waiting_s = (dense_s + experts_s * work.busiest) * work.slowest - dense_s - experts_s
    busy_s = dense_s + experts_s + waiting_s

    exchange_s = np.maximum(work.link_s * tuning.link, work.network_s * tuning.network)
    exchange_s = exchange_s * work.busiest * (1 + work.repeated / 2)
    # The first forward pass and the last backward pass have no partner.
    exchange_s = _exposed(exchange_s, work.overlaps * busy_s * (1 - 1 / work.passes), tuning)
    parts = {"dense": dense_s, "experts": experts_s, "waiting": waiting_s, "all_to_all": exchange_s}
    parts["tensor_sync"] = work.tensor_s * (1 + work.repeated / 2)
    parts["gradient_sync"] = work.unpack_s + _exposed(work.regather_s * tuning.sync, busy_s, tuning)
    gpu_s, host_s = sum(parts.values()), again * _host_seconds(work, tuning)
    parts["host"] = np.maximum((gpu_s**_SHARPNESS + host_s**_SHARPNESS) ** (1 / _SHARPNESS) - gpu_s, 0)
    return parts


def step_parts(work: Work, tuning: Tuning) -> dict[str, Real]:
    """Return a step's seconds by part, as the mean over the stages."""
    layer = _layer_parts(work, tuning)
    layer_s, head_s = sum(layer.values()), work.head_s * tuning.products * work.slowest
    parts = {name: work.passes * work.mean_layers * seconds for name, seconds in layer.items()}
    parts["dense"] += work.passes * head_s / work.stages / work.slowest
    parts["waiting"] += work.passes * head_s / work.stages * (1 - 1 / work.slowest)
    full_s = work.layers * layer_s
    slowest_s = np.maximum(full_s, work.last_layers * layer_s + head_s)
    idle_s = np.maximum(slowest_s - work.mean_layers * layer_s - head_s / work.stages, 0)
    parts["pipeline"] = work.passes * (idle_s + work.send_s) + work.bubbles * (full_s + work.send_s)
    # Gradients leave during the last backward pass, and weights return during the next forward one.
    parts["gradient_sync"] += _exposed(work.scatter_s * tuning.sync, (1 - _FORWARD) * full_s, tuning)
    gather_s = _exposed(work.gather_s * tuning.sync, _FORWARD * full_s, tuning)
    parts["optimiser"] = 1e-3 * tuning.step_ms + work.adam_s * work.slowest + gather_s
    return {name: parts[name] for name in PARTS}
