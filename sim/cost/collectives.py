"""The time of moving tensors between GPUs, over the link within a host or rack and the network beyond."""

import math
from typing import NamedTuple

from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost.constants import Constants, has_fabric
from hwbed.sim.cost.kernels import Real

_NETWORK_LATENCY_S = 15e-6  # Our estimate, for one RDMA hop of a collective.
_NETWORK_EFFICIENCY = 0.8
# NCCL's all-gather, reduce-scatter and all-to-all, and TensorRT-LLM's dispatch, in aiconfigurator's tables.
_EXCHANGE_LATENCY_S = 12e-6
# vLLM's all-reduce in the same tables. On eight H200, a large message crosses the link 1.2 times, not 1.75.
_IN_SWITCH_PASSES = 1.2
RAMP_BYTES = 2 * 2**20


class Transfer(NamedTuple):
    latency_s: Real
    byte_s: Real


def all_reduce_rates(gpu: Gpu, constants: Constants, gpus: Real) -> Transfer:
    """Return the cost of a ring all-reduce within a host, for each byte of its message."""
    assert gpu.link is not None
    latency_s = (constants.link_latency_us + (gpus - 2) * constants.link_hop_us) * 1e-6
    bytes_per_s = _link_bytes_per_s(gpu, constants, gpus)
    return Transfer(latency_s, 2 * (gpus - 1) / gpus / bytes_per_s * (gpus / 2) ** constants.link_contention)


def _link_bytes_per_s(gpu: Gpu, constants: Constants, gpus: Real) -> Real:
    """In a mesh, each pair has a wire of its own, so a small group uses only some of a GPU's wires."""
    assert gpu.link is not None
    wires = (gpus - 1) / max(gpu.link.gpus_per_node - 1, 1) if gpu.arch.mesh else 1
    return gpu.link.bandwidth_gb_s * 1e9 * constants.link_efficiency * wires


def _network_bytes_per_s(gpu: Gpu) -> float:
    assert gpu.link is not None
    assert gpu.link.between_nodes_gb_s is not None
    return gpu.link.between_nodes_gb_s * 1e9 * _NETWORK_EFFICIENCY


def _within_a_host(gpu: Gpu, gpus: int, stride: int) -> int:
    """Return how many of a group's GPUs share a host, when they are `stride` apart."""
    assert gpu.link is not None
    return min(gpus, max(gpu.link.gpus_per_node // stride, 1))


def all_reduce(gpu: Gpu, constants: Constants, gpus: int, stride: int = 1) -> Transfer:
    """Each host reduces its own, and then each of its GPUs reduces a share of that with the other hosts."""
    near = _within_a_host(gpu, gpus, stride)
    latency_s, byte_s = all_reduce_rates(gpu, constants, near) if near > 1 else (0.0, 0.0)
    if (hosts := math.ceil(gpus / near)) > 1:
        latency_s += 2 * math.log2(hosts) * _NETWORK_LATENCY_S
        byte_s += 2 * (hosts - 1) / hosts / near / _network_bytes_per_s(gpu)
    return Transfer(latency_s, byte_s)


def in_switch_share(gpu: Gpu, constants: Constants, gpus: int) -> float:
    """Return what is left of a large all-reduce's time where NVSwitch adds the values up itself.

    The switch is within a host, so it saves nothing on the network.
    """
    near = _within_a_host(gpu, gpus, 1)
    if near == 1 or gpu.arch.name not in ("hopper", "blackwell") or not has_fabric(gpu):
        return 1.0
    saved = max(1 - _IN_SWITCH_PASSES / (2 * (near - 1) / near), 0)
    on_link: float = all_reduce_rates(gpu, constants, near).byte_s / all_reduce(gpu, constants, gpus).byte_s
    return 1 - on_link * saved * min(constants.slowdown("all-reduce.switch"), 1.5)


def ramp_seconds(gpu: Gpu, constants: Constants, gpus: int) -> float:
    """Return the most that one all-reduce loses because its first bytes do not fill the link."""
    near = _within_a_host(gpu, gpus, 1)
    if near == 1:
        return 0.0
    byte_s: float = all_reduce_rates(gpu, constants, near).byte_s
    return RAMP_BYTES * byte_s * constants.slowdown("all-reduce.ramp") * (1 - 1 / (near - 1))


def all_gather(gpu: Gpu, constants: Constants, gpus: int, stride: int = 1) -> Transfer:
    """For each byte of the whole result. A reduce-scatter costs the same, and the two make an all-reduce."""
    whole = all_reduce(gpu, constants, gpus, stride)
    return Transfer(max(whole.latency_s / 2, _EXCHANGE_LATENCY_S), whole.byte_s / 2)


def all_to_all(gpu: Gpu, constants: Constants, gpus: int) -> Transfer:
    """For each byte that a GPU sends, to all alike. The link and the network work at the same time."""
    near = _within_a_host(gpu, gpus, 1)
    byte_s = all_reduce_rates(gpu, constants, near).byte_s / 2 * near / gpus if near > 1 else 0.0
    if near == gpus:
        return Transfer(_EXCHANGE_LATENCY_S, byte_s)
    far_s = (gpus - near) / gpus / _network_bytes_per_s(gpu)
    return Transfer(_EXCHANGE_LATENCY_S + _NETWORK_LATENCY_S, max(byte_s, far_s))


def send(gpu: Gpu, constants: Constants, *, between_hosts: bool) -> Transfer:
    if between_hosts:
        return Transfer(_EXCHANGE_LATENCY_S + _NETWORK_LATENCY_S, 1 / _network_bytes_per_s(gpu))
    return Transfer(_EXCHANGE_LATENCY_S, 1 / _link_bytes_per_s(gpu, constants, 2))
