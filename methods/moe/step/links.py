"""What the transfers of a step take on idle links: all-to-alls, and those of the other parallelisms."""

import math

import numpy as np

from hwbed.methods.moe.step.job import Job
from hwbed.methods.moe.step.layouts import Layout, Sizes, for_each
from hwbed.sim.cost import collectives
from hwbed.sim.cost.kernels import Real


def host_gpus(job: Job) -> int:
    return job.gpu.link.gpus_per_node if job.gpu.link else 1


def _reached(experts: int, k: int, places: int) -> float:
    """Return how many of the equal places that divide the experts a token needs, if it chooses at random."""
    return places * (1 - math.comb(experts - experts // places, k) / math.comb(experts, k))


def all_to_all_seconds(job: Job, layout: Layout, k: int, token_bytes: Real) -> tuple[Real, Real]:
    """Return one all-to-all's time within hosts and between them, for a copy of a GPU's tokens this large."""
    given, count = job.recipe.deduplicate, job.model.expert_count
    deduplicates = job.framework.deduplicates if given is None else given

    def rates(gpus: int) -> tuple[float, float, float]:
        if gpus == 1:
            return 0, 0, 0
        near = min(gpus, host_gpus(job))
        hosts = math.ceil(gpus / near)
        latency_s = collectives.all_to_all(job.gpu, job.constants, gpus).latency_s
        link_s = collectives.all_to_all(job.gpu, job.constants, near).byte_s if near > 1 else 0.0
        network_s = collectives.send(job.gpu, job.constants, between_hosts=True).byte_s * (1 - 1 / hosts)
        if deduplicates:  # A token crosses the network once for a host, and is passed on within it.
            return latency_s, link_s * _reached(count, k, gpus), network_s * _reached(count, k, hosts)
        return latency_s, link_s * k / hosts, network_s * k

    latency_s, link_s, network_s = for_each(rates, layout.expert)
    return latency_s + token_bytes * link_s, token_bytes * network_s


def gather_seconds(job: Job, gpus: Sizes, stride: Sizes, whole_bytes: Real) -> Real:
    """Return the time of an all-gather or a reduce-scatter among GPUs that lie `stride` apart."""

    def rates(gpus: int, stride: int) -> tuple[float, float]:
        return collectives.all_gather(job.gpu, job.constants, gpus, stride) if gpus > 1 else (0, 0)

    latency_s, byte_s = for_each(rates, gpus, stride * np.ones_like(gpus))
    return latency_s + whole_bytes * byte_s


def send_seconds(job: Job, layout: Layout, sent_bytes: Real) -> Real:
    """Return the time of passing activations to the next stage, where that is slowest."""
    if job.gpus == 1:
        return 0.0 * sent_bytes
    latency_s, byte_s = collectives.send(job.gpu, job.constants, between_hosts=job.gpus > host_gpus(job))
    return (layout.pipeline > 1) * (latency_s + sent_bytes * byte_s)
