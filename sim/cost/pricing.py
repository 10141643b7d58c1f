"""From a model, a GPU and its constants to the seconds per unit of work that a step's time is made of."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from hwbed.core.errors import InputError
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Experts, Layer
from hwbed.core.models.model import Model
from hwbed.sim.cost import collectives
from hwbed.sim.cost.attention import AttentionCost, attention_cost
from hwbed.sim.cost.constants import Constants, sustained
from hwbed.sim.cost.kernels import (
    dense_rates,
    expert_rates,
    kernel_of,
    matmul_rates,
    routing_seconds,
    small_kernel_bytes,
    weight_bytes_per_s,
)
from hwbed.sim.cost.placement import Execution, Placement
from hwbed.sim.cost.step import (
    MOST_KINDS,
    ExpertCost,
    FrontCost,
    HostCost,
    PassCost,
    ProductCost,
    RecurrentCost,
    StepCost,
)

_SAMPLER_BYTES_PER_LOGIT = 10  # read at 16 bits, written at 32, and read again
# The kernels around attention: the rotary embedding and the KV write. Latent attention adds two norms, two
# products that absorb its matrices, and copies. An indexer adds its norm, quantization and top-k.
_ATTENTION_KERNELS = {"grouped": 2, "latent": 8, "indexer": 8}
# The next three are from aiconfigurator's tables of Gated DeltaNet and KDA. Mamba is taken to be like them.
_RECURRENT_SHARE_OF_PEAK = {"kda": 0.09}
_RECURRENT_PREFILL_LAUNCH_S = 20e-6
_RECURRENT_SERIAL_TOKEN_S = 1.8e-6 / 64
_PADDED_ROWS = 8  # for each expert that has tokens: half of the smallest tile
_RECURRENT_LAUNCHES = 8  # The host's time to launch such a layer's prefill, over that of attention.
_NO_PASS = PassCost._make([(), 0, (), 0, *[0.0] * 12, 1.0])


def _small_kernels(layer: Layer) -> int:
    """A norm for each block, the activation, and what surrounds each mixer."""
    mixers = sum(_ATTENTION_KERNELS[each.kind] for each in layer.attention) + 3 * bool(layer.recurrence)
    return layer.blocks + bool(layer.mlp_width or layer.experts) + mixers


def _products(gpu: Gpu, model: Model, constants: Constants, gpus: int) -> tuple[list[ProductCost], float]:
    """Return the dense matrices by format, and the time of launching them."""
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    launches_s = 0.0
    for group in model.groups:
        launches = {}
        for matrix in group.layer.matrices:
            kernel, share = kernel_of(gpu, matrix.precision), group.count / matrix.shards(gpus)
            rates = dense_rates(gpu, constants, kernel)
            totals[kernel.format][0] += share * matrix.bytes / rates.bytes_per_s
            totals[kernel.format][1] += share * 2 * matrix.parameters / rates.flops_per_s
            launches[matrix.fused or matrix.name] = rates.launch_s
        launches_s += group.count * sum(launches.values())
    return [ProductCost(*each) for each in totals.values()], launches_s


def _expert_cost(
    gpu: Gpu, experts: Experts, layers: int, constants: Constants, placement: Placement
) -> tuple[ExpertCost, float]:
    gpus = placement.stage_gpus
    rates = expert_rates(gpu, constants, kernel_of(gpu, experts.matrices[0].precision))
    # The largest of n normal draws is about this many deviations above their mean (0.56 for two).
    busiest = 0.85 * math.log(gpus) ** 0.8 if placement.expert_parallel else 0.0
    own_share = 1 / gpus if placement.expert_parallel else 1.0
    visit_s = routing_seconds(gpu, constants, experts.token_width, experts.width / gpus, own_share)
    row_s = layers * 2 * experts.parameters / experts.count / gpus / rates.flops_per_s
    # Popular experts make their GPU the busiest, however large the step.
    imbalance = min(1 + busiest * math.sqrt(constants.expert_skew * gpus / experts.count), gpus)
    cost = ExpertCost(
        read_s=layers * experts.bytes / gpus / rates.bytes_per_s,
        token_s=row_s * experts.chosen * imbalance,
        tile_s=row_s * experts.count * _PADDED_ROWS * constants.slowdown("routing.tile"),
        routing_s=layers * experts.chosen * visit_s,
        miss=max(1 - experts.chosen / experts.count, 1e-12),
        skew=max(constants.expert_skew, 1e-9),
        read_spread=busiest * math.sqrt(gpus / experts.count),
        token_spread=busiest * math.sqrt(gpus / experts.chosen),
    )
    return cost, layers * rates.launch_s


def _blocks(model: Model) -> int:
    return sum(group.count * group.layer.blocks for group in model.groups)


def _links(
    gpu: Gpu, model: Model, constants: Constants, placement: Placement, execution: Execution
) -> Iterator[tuple[str, collectives.Transfer, float, float]]:
    """Yield each kind of transfer with its count in a step, and its bytes for a token of the busiest rank."""
    tensor, token_bytes = placement.tensor, 2 * model.hidden_size
    if tensor > 1:  # An all-reduce ends each block.
        share = collectives.in_switch_share(gpu, constants, tensor)
        yield (
            "all-reduce",
            collectives.all_reduce(gpu, constants, tensor),
            _blocks(model),
            token_bytes * share,
        )
    for layers, experts in model.routed() if placement.data > 1 else ():
        if execution.all_to_all and placement.expert_parallel:  # A token goes once to each GPU that it needs.
            gpus = placement.stage_gpus
            copies = gpus * (1 - (1 - 1 / gpus) ** experts.chosen) / tensor
            exchange = collectives.all_to_all(gpu, constants, gpus)
        else:  # Every rank is taken to be padded to the busiest one's tokens.
            copies, exchange = placement.data, collectives.all_gather(gpu, constants, placement.data, tensor)
        yield "exchange", exchange, 2 * layers, copies * 2 * experts.token_width
    for stage in range(1, placement.stages):  # Each GPU sends its share of the state and of the residual.
        assert gpu.link is not None
        first, host = stage * placement.stage_gpus, gpu.link.gpus_per_node
        crosses = first // host > (first - placement.stage_gpus) // host
        yield "exchange", collectives.send(gpu, constants, between_hosts=crosses), 1, 2 * token_bytes / tensor


def pass_cost(
    gpu: Gpu, model: Model, constants: Constants, placement: Placement, execution: Execution
) -> PassCost:
    gpus, bytes_per_s, head = placement.tensor, weight_bytes_per_s(gpu, constants), model.head
    products, product_launch_s = _products(gpu, model, constants, gpus)
    kinds = Counter[Experts]()
    for layers, each in model.routed():
        kinds[each] += layers
    experts = [_expert_cost(gpu, each, layers, constants, placement) for each, layers in kinds.items()]
    kernels = sum(group.count * _small_kernels(group.layer) for group in model.groups)
    small_bytes = sum(
        group.count * small_kernel_bytes(model.hidden_size, group.layer.mlp_width / gpus, group.layer.blocks)
        for group in model.groups
    )
    link_step_s = link_token_s = 0.0
    for kind, transfer, count, token_bytes in _links(gpu, model, constants, placement, execution):
        link_step_s += count * transfer.latency_s * constants.slowdown(f"{kind}.latency")
        link_token_s += count * token_bytes * transfer.byte_s * constants.slowdown(f"{kind}.bytes")
    logit_byte_s = collectives.all_gather(gpu, constants, gpus).byte_s if gpus > 1 else 0.0
    head_flops_per_s = matmul_rates(gpu, constants, kernel_of(gpu, head.precision).arithmetic)[0]
    return PassCost(
        products=tuple(products),
        product_kinds=len(products),
        experts=tuple(cost for cost, _ in experts),
        expert_kinds=len(experts),
        overlap=float(constants.matmul_overlap),
        product_launch_s=product_launch_s,
        expert_launch_s=sum((launch_s for _, launch_s in experts), 0.0),
        small_launch_s=kernels * constants.small_kernel_us * 1e-6 * constants.slowdown("norms.launch"),
        small_token_s=small_bytes / bytes_per_s * constants.slowdown("norms.bytes"),
        head_read_s=head.bytes / gpus / bytes_per_s,
        head_row_s=2 * head.parameters / gpus / head_flops_per_s,
        sampler_row_s=_SAMPLER_BYTES_PER_LOGIT
        * head.outputs
        / bytes_per_s
        * constants.slowdown("sampler.bytes"),
        link_step_s=link_step_s,
        link_token_s=link_token_s,
        link_row_s=2 * head.outputs * logit_byte_s,
        link_ramp_s=_blocks(model) * collectives.ramp_seconds(gpu, constants, gpus) if gpus > 1 else 0.0,
        ramp_tokens=collectives.RAMP_BYTES / (2 * model.hidden_size),
    )


def _attention(gpu: Gpu, model: Model, constants: Constants, placement: Placement) -> Iterator[AttentionCost]:
    kinds: dict[AttentionCost, tuple[int, AttentionCost]] = {}
    options = {"gpus": placement.tensor, "kv_bytes": placement.kv_bytes}
    for layers, each in model.attentions():
        one = attention_cost(gpu, constants, each, layers=1, **options)
        layers += kinds[one][0] if one in kinds else 0
        kinds[one] = layers, attention_cost(gpu, constants, each, layers=layers, **options)
    for _, cost in kinds.values():
        yield AttentionCost._make(value.item() if isinstance(value, np.generic) else value for value in cost)


def _recurrent(gpu: Gpu, model: Model, constants: Constants, gpus: int) -> RecurrentCost:
    kinds = [(group.count, group.layer.recurrence) for group in model.groups if group.layer.recurrence]
    if not kinds:
        return RecurrentCost(0.0, 0.0, 0.0, 0.0, 0.0)
    layers, (read, rate, launch) = sum(count for count, _ in kinds), constants.slowdowns_of("recurrent")
    bytes_per_s = gpus * gpu.memory_bandwidth_gb_s * 1e9 * constants.kv_bandwidth_efficiency
    token_s = 0.0
    for count, each in kinds:
        flops_per_s = gpus * gpu.tflops.bf16 * 1e12 * _RECURRENT_SHARE_OF_PEAK.get(each.kind, 0.2)
        token_s += count * (each.flops_per_token / flops_per_s + 8 * each.width / bytes_per_s)
    return RecurrentCost(
        launch_s=layers * 2 * constants.small_kernel_us * 1e-6 * launch,
        request_s=sum(count * 2 * each.state_bytes for count, each in kinds) / bytes_per_s * read,
        token_s=token_s * rate,
        prefill_launch_s=layers * _RECURRENT_PREFILL_LAUNCH_S * launch,
        serial_token_s=layers * _RECURRENT_SERIAL_TOKEN_S * rate,
    )


def _host(model: Model, constants: Constants, execution: Execution) -> HostCost:
    share = constants.async_host_share
    waited = (share if execution.async_scheduling else 1) / (share if constants.asynchronous else 1)
    streamed = constants.streaming_share * (1 / execution.stream_interval - 1)
    launch_us = model.layers * constants.eager_layer_us
    piecewise_us = 0.0
    if not execution.eager:
        launch_us = 0.0
        for group in model.groups:
            layer, one_us = group.layer, group.count * constants.compiled_layer_us
            launch_us += one_us * (1 + constants.slowdown("launches.experts") * bool(layer.experts))
            # Attention stays outside a graph, and so do the many kernels of other mixers.
            mixers = len(layer.attention) + _RECURRENT_LAUNCHES * float(bool(layer.recurrence))
            if layer.recurrence and layer.recurrence.kind in ("gated-delta", "kda"):  # Triton launches these.
                mixers += _RECURRENT_LAUNCHES * (constants.slowdown("launches.recurrent") - 1)
            launch_us += one_us * max(mixers - 1, 0)
            piecewise_us += one_us * mixers * constants.slowdown("launches.piecewise") / 2
    return HostCost(
        step_s=constants.step_overhead_ms * 1e-3 * waited,
        request_s=constants.request_overhead_us * 1e-6 * waited * (1 + streamed),
        hidden=1 / share if execution.async_scheduling else 0.0,
        launch_s=launch_us * 1e-6,
        piecewise_s=min(piecewise_us, launch_us) * 1e-6,
        decode_graph_tokens=execution.decode_graph_tokens,
        prefill_graph_tokens=execution.prefill_graph_tokens,
        pads_graphs=execution.pads_graphs,
    )


def step_cost(
    gpu: Gpu, model: Model, constants: Constants, placement: Placement, execution: Execution
) -> StepCost:
    constants = sustained(constants)
    attention, draft, passes = list(_attention(gpu, model, constants, placement)), _NO_PASS, 0
    if drafter := execution.drafter:
        alone, passes = placement._replace(stages=1), drafter.passes
        draft = pass_cost(gpu, drafter.model, constants, alone, execution)
        attention += [
            it._replace(draft_passes=passes) for it in _attention(gpu, drafter.model, constants, alone)
        ]
    target = pass_cost(gpu, model, constants, placement, execution)
    if max(len(attention), target.expert_kinds, draft.expert_kinds) > MOST_KINDS:
        raise InputError(f"{model.name} has over {MOST_KINDS} kinds of attention or experts.", key=("model",))
    front = FrontCost(
        request_s=constants.front_request_ms * 1e-3 / execution.api_servers,
        token_s=constants.front_token_us * 1e-6 / execution.api_servers,
        latency_s=constants.front_latency_ms * 1e-3,
        template_s=constants.template_s / execution.api_servers if execution.parses_templates else 0.0,
    )
    recurrent, host = _recurrent(gpu, model, constants, placement.tensor), _host(model, constants, execution)
    return StepCost(target, draft, passes, tuple(attention), len(attention), recurrent, host, front)
