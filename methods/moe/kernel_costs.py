"""The blocks of work in a training step, each timed alone by the serving simulator's kernel costs."""

import math
from typing import NamedTuple

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.methods.moe.experts import by_gpu, draw_visits
from hwbed.methods.moe.job import Job
from hwbed.sim.cost import collectives, kernels
from hwbed.sim.cost.attention import Reads, Shape, chunk_reads, mixed_seconds
from hwbed.sim.cost.constants import sustained
from hwbed.sim.cost.placement import Execution, Placement
from hwbed.sim.cost.pricing import pass_cost

_MEASURED_GPUS = 8  # in the largest all-reduce behind a profile
_ATTENTION_BACKWARD = 2.5  # FlashAttention's five products, for the forward's two
_UPDATE_BYTES = 28  # Adam reads a gradient and its 12 bytes of state, and writes those and a weight.


class Sweep(NamedTuple):
    """The seconds of one direction through the layers: [layers, GPUs], and [expert layers, ...]."""

    dense_s: Floats
    experts_s: Floats
    exchange_s: Floats
    """One all-to-all, at the pace of the GPU that sends or receives most."""


class Pass(NamedTuple):
    forward: Sweep
    head_s: Floats
    """The output head and the loss, there and back."""
    backward: Sweep


class Update(NamedTuple):
    dense_sync_s: float
    """The reduce-scatter of a layer's dense gradients."""
    expert_sync_s: float
    """The reduce-scatter of a layer's experts, between the groups that hold copies of them."""
    embedding_sync_s: float
    adam_s: float
    gather_s: float


def _crosses_hosts(job: Job, span: int) -> bool:
    """Without a network in the profile, all the GPUs are taken to share its link."""
    link = job.gpu.link
    return bool(link and link.between_nodes_gb_s and span > link.gpus_per_node)


def _moved_seconds(job: Job, gpus: int, buffer_bytes: kernels.Real, stride: int = 1) -> kernels.Real:
    """An all-to-all, a reduce-scatter and an all-gather each move half of what an all-reduce does."""
    gpu, link = job.gpu, job.gpu.link
    if gpus == 1 or link is None:
        return 0.0 * buffer_bytes
    if _crosses_hosts(job, gpus * stride):
        latency_s, byte_s = collectives.all_reduce(gpu, job.constants, gpus, stride)
    else:
        one_host = link.model_copy(update={"gpus_per_node": max(gpus, link.gpus_per_node)})
        latency_s, byte_s = collectives.all_reduce_rates(gpu.changed(link=one_host), job.constants, gpus)
        byte_s *= min(_MEASURED_GPUS / gpus, 1) ** job.constants.link_contention
    return latency_s + buffer_bytes * byte_s / 2


def _exchange_seconds(job: Job, buffer_bytes: kernels.Real) -> kernels.Real:
    if not _crosses_hosts(job, job.group):
        return _moved_seconds(job, job.group, buffer_bytes)
    latency_s, byte_s = collectives.all_to_all(job.gpu, job.constants, job.group)
    return latency_s + buffer_bytes * byte_s


def _attention_seconds(job: Job) -> tuple[float, float]:
    """Return the launches and the work of all layers' attention, in one forward pass."""
    sequences, tokens = job.recipe.micro_batch, job.recipe.sequence_tokens
    launches_s = work_s = 0.0
    for _, _, cost in job.attentions():
        keys, pairs = chunk_reads(cost, 0, tokens)
        reads = Reads(0, 0, sequences * keys, sequences * pairs, keys)
        work_s += mixed_seconds(cost, Shape(0, 0, sequences, job.pass_tokens, tokens), 1, reads)
        launches_s += cost.launch_s
    return launches_s, work_s


def _dense_seconds(job: Job) -> tuple[float, float, float]:
    """Return a layer without its experts, forward and backward, and the head there and back."""
    cost = pass_cost(job.gpu, job.model, sustained(job.constants), Placement(), Execution())
    tokens = job.pass_tokens

    def products(read_s: float, token_s: float) -> tuple[float, float]:
        # Backward: the inputs' gradient reads the weights, and the weights' is read and written back.
        once, twice = (kernels.combined_seconds(n * read_s, tokens * token_s, cost.overlap) for n in (1, 2))
        return once, once + twice

    (matrices,) = cost.products  # All are BF16.
    forward_s, backward_s = products(matrices.read_s, matrices.token_s)
    launches_s, attention_s = _attention_seconds(job)
    small_s = kernels.combined_seconds(cost.small_launch_s, tokens * cost.small_token_s, 1.0)
    small_s += cost.product_launch_s + launches_s
    return (
        (forward_s + small_s + attention_s) / job.model.layers,
        (backward_s + 2 * small_s + _ATTENTION_BACKWARD * attention_s) / job.model.layers,
        sum(products(cost.head_read_s, cost.head_row_s)) + 2 * tokens * cost.sampler_row_s,
    )


def _lognormal(spread: float, shape: tuple[int, ...], rng: np.random.Generator) -> Floats:
    """Draw values whose mean is 1 and whose standard deviation is `spread`."""
    variance = math.log1p(spread**2)
    return rng.lognormal(-variance / 2, math.sqrt(variance), shape)


def draw_pass(job: Job, k: int, rng: np.random.Generator) -> Pass:
    """Route one micro-batch on each GPU of a group. A stream gives every K the same popularity and jitter."""
    model, recipe, group = job.model, job.recipe, job.group
    popularity = _lognormal(recipe.imbalance, (model.expert_layers, model.expert_count), rng)
    pace = _lognormal(recipe.jitter, (5, model.layers, group), rng)
    pace[..., 0] *= recipe.straggler
    visits, touched = by_gpu(draw_visits(popularity, k, group * job.pass_tokens, rng), group)

    own = sustained(job.constants)
    once_s, twice_s = (
        kernels.expert_layer_seconds(
            job.gpu, own, visits, n * touched, hidden=model.hidden_size, width=model.expert_width
        )
        for n in (1, 2)
    )
    copies = np.maximum(visits.max(-1), k * job.pass_tokens)
    if recipe.deduplicate:  # A token's K experts are taken to be spread at random over the GPUs.
        count = model.expert_count
        reached = group * (1 - math.comb(count - count // group, k) / math.comb(count, k))
        copies = np.minimum(copies * reached / k, group * job.pass_tokens)
    exchange_s = _exchange_seconds(job, 2 * model.hidden_size * copies)
    forward_s, backward_s, head_s = _dense_seconds(job)
    sparse = slice(model.expert_layers)
    return Pass(
        Sweep(forward_s * pace[0], once_s * pace[1, sparse], exchange_s),
        head_s * pace[2, 0],
        Sweep(backward_s * pace[3], (once_s + twice_s) * pace[4, sparse], exchange_s),
    )


def update(job: Job) -> Update:
    model, copies = job.model, job.gpus // job.group
    expert_bytes = 2 * model.expert_parameters / job.group
    owned = (job.dense_parameters + model.expert_parameters) / job.gpus
    bytes_per_s = kernels.weight_bytes_per_s(job.gpu, job.constants)
    dense_gather_s = _moved_seconds(job, job.gpus, 2 * job.dense_parameters)
    return Update(
        dense_sync_s=_moved_seconds(job, job.gpus, 2 * model.dense_parameters / model.layers),
        expert_sync_s=_moved_seconds(job, copies, expert_bytes / model.expert_layers, job.group),
        embedding_sync_s=_moved_seconds(job, job.gpus, 2 * model.embedding_parameters),
        adam_s=job.recipe.straggler * _UPDATE_BYTES * owned / bytes_per_s,
        gather_s=dense_gather_s + _moved_seconds(job, copies, expert_bytes, job.group),
    )
