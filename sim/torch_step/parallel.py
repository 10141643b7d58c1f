"""Data-parallel and sharded training: what the GPUs exchange in a step, and what each one holds."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import pandas as pd

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, require_choice
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost.collectives import all_gather
from hwbed.sim.torch_step.constants import Constants
from hwbed.sim.torch_step.kernels import Device, Floats
from hwbed.sim.torch_step.table import MEMORY_KINDS, Parameters

Sharding = Literal["none", "optimizer", "gradients", "full"]
"""What is divided among the GPUs. Each includes those before it, as ZeRO's stages 1 to 3 do."""

_ATTENTION = ("flash_attention_backward", "efficient_attention_backward")
_BUCKET_BYTES = 25 * 2**20  # DistributedDataParallel's


@dataclass(frozen=True)
class Layout:
    gpus: int = 1
    sharding: Sharding = "none"
    accumulation: int = 1

    def __post_init__(self) -> None:
        require_count("gpus", self.gpus)
        require_count("accumulation", self.accumulation)
        require_choice("sharding", self.sharding, get_args(Sharding))

    def share(self, stage: Sharding) -> float:
        """Return one GPU's share of what this stage divides."""
        stages = get_args(Sharding)
        return 1 / self.gpus if stages.index(self.sharding) >= stages.index(stage) else 1.0

    def require_links(self, gpu: Gpu) -> None:
        if self.gpus > 1 and gpu.link is None:
            raise InputError(f"{gpu.name} has no `link` in its profile, which {self.gpus} GPUs need.")
        if gpu.link and self.gpus > gpu.link.gpus_per_node and gpu.link.between_nodes_gb_s is None:
            raise InputError(
                f"{self.gpus} GPUs are more than a node's {gpu.link.gpus_per_node}, and the profile of "
                f"{gpu.name} has no `link.between_nodes_gb_s`. Give it, or use fewer GPUs."
            )


def exposed_seconds(
    layout: Layout,
    held: Parameters,
    device: Device,
    constants: Constants,
    forward_s: float,
    backward_s: float,
) -> float:
    """Return what the collectives add to a step. The passes' times are those of one micro-batch."""
    if layout.gpus == 1:
        return 0.0
    ring = all_gather(device.gpu, device.calibrated, layout.gpus)

    def seconds(size: float, piece: float) -> float:
        """Of an all-gather or a reduce-scatter. An all-reduce is one of each."""
        messages = np.ceil(size / max(piece, _BUCKET_BYTES))
        return float(messages * ring.latency_s + size * ring.byte_s / constants["links.speedup"])

    def beside(compute_s: float, exchange_s: float, unhidden_s: float) -> float:
        """Nothing runs beside the first weights' gathering, or the last gradients' reduction."""
        hidden_s = min(compute_s, exchange_s - unhidden_s)
        return exchange_s - hidden_s * (1 - constants["links.contention"])

    reduce_s = seconds(held.gradient_bytes, held.largest_gradient_bytes)
    last_s = seconds(held.largest_gradient_bytes, held.largest_gradient_bytes)
    if layout.sharding == "none":
        return beside(backward_s, 2 * reduce_s, 2 * last_s)
    if layout.sharding == "optimizer":  # Each GPU then sends the weights that it has updated.
        return beside(backward_s, 2 * reduce_s, 2 * last_s) + reduce_s
    gather_s = seconds(held.gathered_bytes, held.largest_gathered_bytes)
    first_s = seconds(held.largest_gathered_bytes, held.largest_gathered_bytes)
    again_s = gather_s if layout.sharding == "full" and backward_s else 0.0
    each_s = beside(forward_s, gather_s, first_s) + beside(backward_s, again_s + reduce_s, last_s)
    return layout.accumulation * each_s


def held_bytes(operations: pd.DataFrame, layout: Layout, *, bf16: bool, compiled: bool) -> dict[str, Floats]:
    """Return what one GPU holds during each operation, by kind."""
    live = {kind: operations[f"live_{kind}"].to_numpy(float) for kind in MEMORY_KINDS}
    held, passes = Parameters.of(operations), (operations["phase"] != "optimizer").to_numpy()
    weights, copies, gradients = live["weights"], live["weight_copies"], live["gradients"]
    if layout.accumulation > 1:  # Those of the earlier micro-batches are there throughout.
        gradients = np.maximum(gradients, held.gradient_bytes * passes)
    if layout.gpus > 1 and layout.sharding in ("none", "optimizer"):  # the all-reduce's buckets
        gradients = gradients + held.gradient_bytes
    elif layout.gpus > 1:  # Two layers are whole at a time: the one that runs, and the next.
        whole = 2 * held.largest_gathered_bytes if layout.sharding == "full" else held.gathered_bytes
        weights, copies = weights / layout.gpus, min(whole, held.gathered_bytes) * passes
        gradients = gradients / layout.gpus + held.largest_gradient_bytes * passes
    parts = {
        "weights": weights + copies,
        "gradients": gradients,
        "optimizer": live["optimizer"] * layout.share("optimizer"),
        "activations": live["activations"]
        - (operations["live_fused_away"].to_numpy(float) if compiled else 0),
    }
    # cuDNN does without its scratch where memory is short, but attention cannot.
    parts["activations"] += (
        operations["scratch_bytes"].to_numpy(float) * operations["family"].isin(_ATTENTION).to_numpy()
    )
    if bf16:
        kept = 1 - operations["live_float32"].to_numpy(float) / np.maximum(2 * sum(live.values()), 1)
        parts = {kind: sizes * kept for kind, sizes in parts.items()}
    return parts
