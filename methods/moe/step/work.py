"""The work of a step, timed by the serving simulator's kernel costs and links. No constant here is fitted."""

import functools
from typing import NamedTuple

import numpy as np

from hwbed.core.models.layers import Matrix
from hwbed.methods.moe.experts import busiest_load, expected_maximum
from hwbed.methods.moe.step import links
from hwbed.methods.moe.step.job import Job
from hwbed.methods.moe.step.layouts import Layout, for_each
from hwbed.methods.moe.step.memory import (
    WEIGHT_BYTES,
    Memory,
    dense_kept,
    layer_parameters,
    over_layers,
    product_inputs,
    visit_kept,
)
from hwbed.methods.moe.step.recipe import GRADIENT_BYTES
from hwbed.sim.cost import kernels
from hwbed.sim.cost.attention import Reads, Shape, chunk_reads, mixed_seconds
from hwbed.sim.cost.constants import sustained
from hwbed.sim.cost.kernels import Real

_ATTENTION_PASSES = 3.5  # FlashAttention's two products forward, and five backward
_USUAL_HEAD_FLOPS = 4 * 128  # for a pair of tokens
_ULTRA = 10.3  # The compute capability of B300 and GB300, which have twice the softmax units and more power.


class Work(NamedTuple):
    """Seconds and counts for one GPU. Each field is an array, with a value for each layout or job."""

    # The mean layer, forward and backward, for one micro-batch:
    products_s: Real
    attention_s: Real
    softmax_s: Real
    """What attention would take with heads of the usual size. Its softmax does not shrink with a head."""
    recurrent_s: Real
    activations_s: Real
    """One pass through memory of what the layer keeps outside its experts."""
    experts_s: Real
    routed_s: Real
    """The same for what the experts keep."""
    bias_s: Real
    """The same for what the experts' biases are added to."""
    quantize_s: Real
    """One pass over what goes in and out of its FP8 products."""
    quantize_routed_s: Real
    link_s: Real
    network_s: Real
    """Its four all-to-alls, within hosts and between them."""
    tensor_s: Real
    regather_s: Real
    """Gathering sharded weights twice, and scattering their gradients."""
    unpack_s: Real
    """Copying those into and out of the transfers' buffers."""
    blocks: Real
    """Of attention, recurrence or a dense feed-forward network, which the host must launch."""
    routers: Real
    local_experts: Real
    busiest: Real
    """The load of the busiest GPU of an expert group, over the mean."""
    repeated: Real
    """The share of layers whose forward pass runs twice."""
    selective: Real
    # One micro-batch:
    head_s: Real
    send_s: Real
    # The step:
    scatter_s: Real
    gather_s: Real
    adam_s: Real
    passes: Real
    layers: Real
    last_layers: Real
    """Those of a full stage, and of the last."""
    mean_layers: Real
    stages: Real
    bubbles: Real
    """The micro-batches' worth of time in which the pipeline fills and drains."""
    slowest: Real
    """The time of the slowest GPU that the others wait for, over the mean."""
    # The kind of job, as 0 or 1:
    overlaps: Real
    fp8: Real
    blackwell: Real
    ultra: Real
    sinks: Real
    fused: Real
    partial_graphs: Real
    automodel: Real


def _product_seconds(job: Job, read_s: Real, compute_s: Real, weight_bytes: float) -> Real:
    """Forward, and the inputs' gradient, read the weights. The weights' gradient is read and written back."""
    sums = 2 * GRADIENT_BYTES[job.recipe.gradient_precision] / weight_bytes
    once, summed = (
        kernels.combined_seconds(n * read_s, compute_s, job.constants.matmul_overlap) for n in (1, sums)
    )
    return 2 * once + summed


def _dense_seconds(job: Job, tensor: int, sequences: int) -> tuple[float, float, float, float]:
    """Return the mean layer's products, attention and recurrence, and then the head with the loss."""
    cost = job.forward_cost(tensor)
    own, length = cost.target, job.recipe.sequence_tokens
    tokens, weight_bytes = sequences * length, 1 if job.is_fp8 else 2
    products_s = 3 * own.product_launch_s
    products_s += sum(
        _product_seconds(job, it.read_s, tokens * it.token_s, weight_bytes) for it in own.products
    )
    attention_s = 0.0
    for each in cost.attention:
        keys, pairs = chunk_reads(each, 0, length)
        reads = Reads(0, 0, sequences * keys, sequences * pairs, keys)
        attention_s += each.launch_s + mixed_seconds(each, Shape(0, 0, sequences, tokens, length), 1, reads)
    scans = cost.recurrent
    recurrent_s = scans.prefill_launch_s + tokens * scans.token_s + length * scans.serial_token_s
    head_s = _product_seconds(job, own.head_read_s, tokens * own.head_row_s, 2)
    head_s += 2 * tokens * own.sampler_row_s / tensor
    per_layer = np.array([products_s, _ATTENTION_PASSES * attention_s, 3 * recurrent_s]) / job.model.layers
    return (*per_layer.tolist(), job.heads * head_s)


def _expert_seconds(job: Job, layout: Layout, visits: Real) -> Real:
    """Frameworks multiply the experts with cuBLAS or CUTLASS, so we start from the dense rates."""
    experts, local = job.experts, job.experts.count / layout.expert
    kernel = kernels.kernel_of(job.gpu, experts.matrices[0].precision)
    rates = kernels.dense_rates(job.gpu, sustained(job.constants), kernel)
    touched = local * -np.expm1(-visits / local)
    read_s = touched * experts.bytes / experts.count / rates.bytes_per_s
    compute_s = 2 * visits * experts.parameters / experts.count / rates.flops_per_s
    launch_s = 3 * len(product_inputs(experts.matrices)) * rates.launch_s
    return np.asarray(launch_s + _product_seconds(job, read_s, compute_s, experts.bytes / experts.parameters))


def _quantized_bytes(matrices: tuple[Matrix, ...]) -> float:
    """A product's input and its output's gradient are each read in BF16, and written twice in FP8."""
    own = tuple(each for each in matrices if each.precision.arithmetic == "fp8")
    return 4 * (sum(product_inputs(own)) + sum(each.outputs for each in own))


def overlaps(job: Job, layout: Layout, memory: Memory) -> Real:
    """Megatron runs one micro-batch's all-to-alls beside another's arithmetic, if the schedule has two."""
    wanted: Real = job.recipe.overlap
    if wanted is None:
        crosses_hosts = layout.expert > links.host_gpus(job)
        wanted = job.framework.is_megatron & (crosses_hosts | job.framework.overlaps_in_host)
    has_pairs = (layout.passes > 1) & ((layout.pipeline == 1) | (layout.chunks > 1))
    return wanted & has_pairs & (layout.expert > 1) & (memory.recomputed_layers == 0)


def step_work(job: Job, layout: Layout, memory: Memory, k: int, seed: int) -> Work:
    model, recipe, experts, framework = job.model, job.recipe, job.experts, job.framework
    tokens = layout.micro_batch * recipe.sequence_tokens
    own_tokens, routers = tokens / layout.tensor, model.expert_layers / model.layers
    byte_s = 1 / kernels.weight_bytes_per_s(job.gpu, job.constants)
    layers, last_layers = layout.stage_layers(model.layers)
    products_s, attention_s, recurrent_s, head_s = for_each(
        functools.partial(_dense_seconds, job), layout.tensor, layout.micro_batch
    )
    quantized = over_layers(job, lambda layer: _quantized_bytes(layer.matrices))
    link_s, network_s = links.all_to_all_seconds(job, layout, k, 2 * experts.token_width * own_tokens)
    blocks = over_layers(
        job, lambda layer: len(layer.attention) + bool(layer.recurrence) + bool(layer.mlp_width)
    )
    hidden_bytes, gradient_bytes = 2 * model.hidden_size * tokens, GRADIENT_BYTES[recipe.gradient_precision]

    heads = [each for _, each in model.attentions()]
    head_flops = max((each.prefill_flops_per_pair / each.query_heads for each in heads), default=1)

    def busiest(gpus: int, tensor: int, sequences: int) -> float:
        sent = gpus * sequences * recipe.sequence_tokens / tensor
        return busiest_load(experts.count, k, gpus, sent, recipe.imbalance, seed)

    dense, routed = layer_parameters(job, layout)
    dense = dense + model.embedding_parameters / layout.tensor / model.layers

    def sync_seconds(parameter_bytes: float) -> Real:
        dense_s = links.gather_seconds(job, layout.data, layout.tensor, parameter_bytes * dense)
        return dense_s + links.gather_seconds(
            job, layout.expert_copies, layout.expert, parameter_bytes * routed
        )

    scatter_s, gather_s = sync_seconds(gradient_bytes), sync_seconds(WEIGHT_BYTES)
    owned = layers * (dense / layout.data + routed / layout.expert_copies)
    meeting = np.maximum(layout.expert, layout.tensor)
    work = Work(
        products_s=products_s,
        attention_s=attention_s,
        softmax_s=attention_s * _USUAL_HEAD_FLOPS / head_flops,
        recurrent_s=recurrent_s,
        activations_s=own_tokens * sum(dense_kept(job, 2)) * byte_s,
        experts_s=routers * _expert_seconds(job, layout, k * own_tokens),
        routed_s=k * own_tokens * sum(visit_kept(job, 2)) * byte_s,
        bias_s=k * own_tokens * routers * 2 * experts.biases * byte_s,
        quantize_s=own_tokens * quantized * byte_s,
        quantize_routed_s=k * own_tokens * routers * _quantized_bytes(experts.matrices) * byte_s,
        link_s=4 * routers * link_s,
        network_s=4 * routers * network_s,
        # A block gathers and scatters its activations, forward and backward.
        tensor_s=4 * blocks * links.gather_seconds(job, layout.tensor, 1, hidden_bytes),
        regather_s=layout.sharded * (2 * gather_s + scatter_s),
        unpack_s=layout.sharded * 2 * (2 * WEIGHT_BYTES + gradient_bytes) * (dense + routed) * byte_s,
        blocks=blocks,
        routers=routers,
        local_experts=routers * experts.count / layout.expert,
        busiest=for_each(busiest, layout.expert, layout.tensor, layout.micro_batch),
        repeated=memory.recomputed_layers / layers,
        selective=memory.selective,
        head_s=head_s,
        send_s=2 * layout.chunks * links.send_seconds(job, layout, hidden_bytes / layout.tensor),
        scatter_s=(1 - layout.sharded) * layers * scatter_s,
        gather_s=(1 - layout.sharded) * layers * gather_s,
        adam_s=owned * (2 * memory.optimiser_bytes + 2 * gradient_bytes + WEIGHT_BYTES) * byte_s,
        passes=layout.passes,
        layers=layers,
        last_layers=last_layers,
        mean_layers=model.layers / layout.pipeline,
        stages=layout.pipeline,
        bubbles=(layout.pipeline - 1) / layout.chunks,
        slowest=np.maximum(1 + recipe.jitter * for_each(expected_maximum, meeting), recipe.straggler),
        overlaps=overlaps(job, layout, memory),
        fp8=job.is_fp8,
        blackwell=job.gpu.arch.name == "blackwell",
        ultra=job.gpu.compute_capability == _ULTRA,
        sinks=any(each.sinks for each in heads),
        fused=framework.fused,
        partial_graphs=framework.partial_graphs,
        automodel=not framework.is_megatron,
    )
    return Work(*(np.broadcast_to(np.asarray(each, float), layers.shape) for each in work))
