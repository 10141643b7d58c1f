"""The blocks of work in a training step, each timed alone by the serving simulator's kernel costs."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.methods.moe.experts import by_gpu, draw_visits, expert_seconds
from hwbed.methods.moe.job import NODE_GPUS, Job
from hwbed.sim.cost import kernels
from hwbed.sim.cost.constants import sustained
from hwbed.sim.cost.step import Placement, step_cost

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


def _moved_seconds(job: Job, gpus: int, buffer_bytes: kernels.Real) -> kernels.Real:
    """An all-to-all, a reduce-scatter and an all-gather each move half of what an all-reduce does."""
    if gpus == 1:
        return 0.0 * buffer_bytes
    latency_s, byte_s = kernels.all_reduce_rates(job.gpu, job.constants, gpus)
    byte_s *= min(NODE_GPUS / gpus, 1) ** job.constants.link_contention  # It was measured in one node only.
    return latency_s + buffer_bytes * byte_s / 2


def _dense_seconds(job: Job) -> tuple[float, float, float]:
    """Return a layer without its experts, forward and backward, and the head there and back."""
    own = replace(job.constants, step_overhead_ms=0, request_overhead_us=0, expert_launch_us=0)
    cost, tokens = step_cost(job.gpu, job.model, own, Placement()), job.pass_tokens

    def products(read_s: float, token_s: float) -> tuple[float, float]:
        # Backward: the inputs' gradient reads the weights, and the weights' is read and written back.
        once, twice = (kernels.combined_seconds(n * read_s, tokens * token_s, cost.overlap) for n in (1, 2))
        return once, once + twice

    forward_s, backward_s = products(cost.dense_read_s, cost.dense_token_s)
    small_s = cost.fixed_s + kernels.combined_seconds(cost.small_launch_s, tokens * cost.small_token_s, 1.0)
    attention_s = kernels.mixed_attention_seconds(cost.attention, 0, 0, job.prefill)
    return (
        (forward_s + small_s + attention_s) / job.model.layers,
        (backward_s + 2 * small_s + _ATTENTION_BACKWARD * attention_s) / job.model.layers,
        sum(products(cost.head_read_s, cost.head_row_s)) + 2 * tokens * cost.request_s,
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
        expert_seconds(job.gpu, own, visits, n * touched, hidden=model.hidden_size, width=model.expert_width)
        for n in (1, 2)
    )
    copies = np.maximum(visits.max(-1), k * job.pass_tokens)
    if recipe.deduplicate:  # A token's K experts are taken to be spread at random over the GPUs.
        count = model.expert_count
        reached = group * (1 - math.comb(count - count // group, k) / math.comb(count, k))
        copies = np.minimum(copies * reached / k, group * job.pass_tokens)
    exchange_s = _moved_seconds(job, group, 2 * model.hidden_size * copies)
    forward_s, backward_s, head_s = _dense_seconds(job)
    sparse = slice(model.expert_layers)
    return Pass(
        Sweep(forward_s * pace[0], once_s * pace[1, sparse], exchange_s),
        head_s * pace[2, 0],
        Sweep(backward_s * pace[3], (once_s + twice_s) * pace[4, sparse], exchange_s),
    )


def update(job: Job) -> Update:
    model, copies = job.model, job.gpus // job.group
    expert_bytes = model.experts.bytes / job.group
    owned = (job.dense_parameters + model.experts.parameters) / job.gpus
    bytes_per_s = kernels.weight_bytes_per_s(job.gpu, job.constants)
    dense_gather_s = _moved_seconds(job, job.gpus, 2 * job.dense_parameters)
    return Update(
        dense_sync_s=_moved_seconds(job, job.gpus, model.dense.bytes / model.layers),
        expert_sync_s=_moved_seconds(job, copies, expert_bytes / model.expert_layers),
        embedding_sync_s=_moved_seconds(job, job.gpus, 2 * model.embedding_parameters),
        adam_s=job.recipe.straggler * _UPDATE_BYTES * owned / bytes_per_s,
        gather_s=dense_gather_s + _moved_seconds(job, copies, expert_bytes),
    )
