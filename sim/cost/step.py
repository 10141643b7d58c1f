"""The time of one engine step, as a sum of named parts.

`pricing.py` turns a model and a GPU into the seconds per unit of work that are used here.
"""

from typing import NamedTuple

import numpy as np

from hwbed.sim.cost.attention import AttentionCost, Reads, Shape, attention_seconds
from hwbed.sim.cost.kernels import Real, combined_seconds

MOST_KINDS = 12
"""Of attention, of matrix formats and of experts, in one model."""


class ProductCost(NamedTuple):
    """The dense matrices of one format."""

    read_s: float
    token_s: float


class ExpertCost(NamedTuple):
    """The layers of experts that are alike."""

    read_s: float
    """Of all the experts on one GPU."""
    token_s: float
    tile_s: float
    """An expert's tokens are padded to whole tiles. This is the time of that, if every expert has some."""
    routing_s: float
    miss: float
    """The chance that a token passes over a given expert."""
    skew: float
    """The variance of the experts' popularity, whose mean is 1."""
    read_spread: float
    """Under expert parallelism a step waits for the busiest GPU. It reads `read_spread * sqrt(p * (1 - p))`
    more than the mean share p of its experts."""
    token_spread: float
    """The busiest GPU computes as if the step had `token_spread * sqrt(tokens)` more tokens."""


class PassCost(NamedTuple):
    """One forward pass, without its attention."""

    products: tuple[ProductCost, ...]
    product_kinds: int
    experts: tuple[ExpertCost, ...]
    expert_kinds: int
    overlap: float
    product_launch_s: float
    expert_launch_s: float
    small_launch_s: float
    small_token_s: float
    head_read_s: float
    head_row_s: float
    sampler_row_s: float
    link_step_s: float
    link_token_s: float
    link_row_s: float
    link_ramp_s: float
    """Small messages do not fill the link. A step loses up to this much, and half of it at `ramp_tokens`."""
    ramp_tokens: float


class RecurrentCost(NamedTuple):
    launch_s: float
    request_s: float
    """Reading and writing one request's state."""
    token_s: float
    prefill_launch_s: float
    serial_token_s: float
    """A prompt's chunks of 64 tokens follow each other, however idle the GPU is."""


class HostCost(NamedTuple):
    step_s: float
    request_s: float
    hidden: float
    """Under asynchronous scheduling, the host's whole time over the part that the GPU waits for. Else 0."""
    launch_s: float
    """Launching every kernel of a step, where there is no CUDA graph."""
    piecewise_s: float
    """The same where only attention is outside the graph."""
    decode_graph_tokens: int
    prefill_graph_tokens: int
    pads_graphs: bool


class FrontCost(NamedTuple):
    """The API server, which takes one request at a time."""

    request_s: float
    token_s: float
    latency_s: float
    """What the way in and the way out add, without keeping the server busy."""


class StepCost(NamedTuple):
    """Seconds per unit of work, for one model on its GPUs."""

    target: PassCost
    draft: PassCost
    draft_passes: int
    attention: tuple[AttentionCost, ...]
    attention_kinds: int
    recurrent: RecurrentCost
    host: HostCost
    front: FrontCost
    least_s: float = 0.0
    scale: float = 1.0
    """Stretches every step, to try the ends of an error band."""


class Load(NamedTuple):
    """A step's work. Data-parallel ranks step together, so each figure is that of the busiest."""

    tokens: Real
    all_tokens: Real
    """Of all ranks, which share the experts."""
    rows: Real
    """The tokens that get logits."""
    requests: Real
    all_requests: Real
    attention_s: Real
    draft_attention_s: Real
    recurrent_s: Real


class Parts(NamedTuple):
    """The seconds of a step."""

    matrices: Real
    experts: Real
    attention: Real
    recurrent: Real
    norms: Real
    links: Real
    launches: Real
    """What the GPU waits for its kernels to be launched."""
    head: Real
    drafter: Real
    host: Real


PART_TITLES = Parts(
    "Dense matrices",
    "Experts",
    "Attention",
    "Recurrent layers",
    "Norms and activations",
    "Links",
    "Kernel launches",
    "Head and sampling",
    "Drafter",
    "Host",
)


def load_of(cost: StepCost, shape: Shape, has_prefill: bool) -> Load:
    """Return one rank's load, before any attention is added."""
    own, tokens, requests = cost.recurrent, shape.decode_tokens + shape.tokens, shape.decodes + shape.chunks
    recurrent_s = own.launch_s + (shape.decode_tokens + shape.chunks) * own.request_s
    if has_prefill:
        recurrent_s += own.prefill_launch_s + shape.tokens * own.token_s + shape.longest * own.serial_token_s
    return Load(tokens, tokens, shape.decode_tokens + shape.chunks, requests, requests, 0.0, 0.0, recurrent_s)


def with_attention(load: Load, cost: AttentionCost, shape: Shape, reads: Reads, has_prefill: bool) -> Load:
    seconds = attention_seconds(cost, shape, reads, has_prefill)
    own_s, draft_s = load.attention_s, load.draft_attention_s
    if cost.draft_passes:
        draft_s = draft_s + seconds
    else:
        own_s = own_s + seconds
    sizes = load.tokens, load.all_tokens, load.rows, load.requests, load.all_requests
    return Load(sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], own_s, draft_s, load.recurrent_s)


def busiest(one: Load, other: Load) -> Load:
    return Load(
        max(one.tokens, other.tokens),
        one.all_tokens + other.all_tokens,
        max(one.rows, other.rows),
        max(one.requests, other.requests),
        one.all_requests + other.all_requests,
        max(one.attention_s, other.attention_s),
        max(one.draft_attention_s, other.draft_attention_s),
        max(one.recurrent_s, other.recurrent_s),
    )


def graph_size(tokens: Real) -> Real:
    """Return the next size that has a CUDA graph: 1, 2, 4, multiples of 8 to 256, and then of 16."""
    multiple = 1.0 + 3.0 * (tokens > 2) + 4.0 * (tokens > 4) + 8.0 * (tokens > 256)
    return np.ceil(tokens / multiple) * multiple


def touched_share(cost: ExpertCost, tokens: Real) -> Real:
    """Return the share of the experts that a step reads. Their popularity has a gamma distribution."""
    draws = (tokens - 1) * -np.log(cost.miss)
    return 1 - cost.miss * np.exp(-np.log1p(draws * cost.skew) / cost.skew)


def _expert_seconds(cost: PassCost, tokens: Real) -> Real:
    seconds = cost.expert_launch_s + 0.0 * tokens
    for kind in range(cost.expert_kinds):
        own = cost.experts[kind]
        touched = touched_share(own, np.maximum(tokens, 1.0))
        touched = np.minimum(touched + own.read_spread * np.sqrt(touched * (1 - touched)), 1.0)
        work_s = (tokens + own.token_spread * np.sqrt(tokens)) * own.token_s + touched * own.tile_s
        seconds += combined_seconds(touched * own.read_s, work_s, cost.overlap) + tokens * own.routing_s
    return seconds


def _pass_seconds(cost: PassCost, tokens: Real, all_tokens: Real, rows: Real) -> tuple[Real, ...]:
    """Return the time of the matrices, the experts, the norms, the links and the head."""
    matrices_s = cost.product_launch_s + 0.0 * tokens
    for kind in range(cost.product_kinds):
        own = cost.products[kind]
        matrices_s += combined_seconds(own.read_s, tokens * own.token_s, cost.overlap)
    ramp_s = cost.link_ramp_s * tokens / (tokens + cost.ramp_tokens) if cost.link_ramp_s else 0.0
    return (
        matrices_s,
        _expert_seconds(cost, all_tokens),
        combined_seconds(cost.small_launch_s, tokens * cost.small_token_s, 1.0),
        cost.link_step_s + ramp_s + tokens * cost.link_token_s + rows * cost.link_row_s,
        combined_seconds(cost.head_read_s, rows * cost.head_row_s, cost.overlap) + rows * cost.sampler_row_s,
    )


def _drafter_seconds(cost: StepCost, load: Load) -> Real:
    """The first pass takes all the step's tokens, and each later one a token for each request."""
    seconds = load.draft_attention_s + 0.0 * load.tokens
    for number in range(min(cost.draft_passes, 2)):
        tokens, all_tokens = (load.requests, load.all_requests) if number else (load.tokens, load.all_tokens)
        for part_s in _pass_seconds(cost.draft, tokens, all_tokens, load.requests):
            seconds += part_s * (cost.draft_passes - 1 if number else 1)
    return seconds


def step_parts(cost: StepCost, load: Load, has_prefill: bool) -> Parts:
    return with_waits(cost, work_parts(cost, load, has_prefill), load.attention_s)


def work_parts(cost: StepCost, load: Load, has_prefill: bool) -> Parts:
    """Return the parts that the contexts do not change. `launches` is all the host's time to launch."""
    host, tokens = cost.host, load.tokens
    in_graph = tokens <= (host.prefill_graph_tokens if has_prefill else host.decode_graph_tokens)
    if host.pads_graphs:
        tokens = tokens + in_graph * (graph_size(tokens) - tokens)
    matrices_s, experts_s, norms_s, links_s, head_s = _pass_seconds(
        cost.target, tokens, load.all_tokens, load.rows
    )
    drafter_s, host_s = _drafter_seconds(cost, load), host.step_s + load.requests * host.request_s
    launch_s = host.launch_s + in_graph * (has_prefill * host.piecewise_s - host.launch_s)
    return Parts(
        matrices_s, experts_s, 0.0, load.recurrent_s, norms_s, links_s, launch_s, head_s, drafter_s, host_s
    )


def with_waits(cost: StepCost, work: Parts, attention_s: Real) -> Parts:
    """The GPU cannot finish before the host has launched its work, nor before the next step is planned."""
    matrices_s, experts_s, _, recurrent_s, norms_s, links_s, launch_s, head_s, drafter_s, host_s = work
    busy_s = matrices_s + experts_s + attention_s + recurrent_s + norms_s + links_s
    busy_s = busy_s + head_s + drafter_s + host_s
    wait_s = np.maximum(np.maximum(launch_s, cost.least_s) - busy_s, 0.0)
    host_s = host_s + np.maximum(host_s * cost.host.hidden - busy_s - wait_s, 0.0)
    return Parts(
        matrices_s, experts_s, attention_s, recurrent_s, norms_s, links_s, wait_s, head_s, drafter_s, host_s
    )


def layer_seconds(parts: Parts) -> Real:
    """Return what the stages of a pipeline share among them."""
    mixers_s = parts.attention + parts.recurrent
    return parts.matrices + parts.experts + mixers_s + parts.norms + parts.links + parts.launches


def step_seconds(cost: StepCost, parts: Parts) -> Real:
    return cost.scale * (layer_seconds(parts) + parts.head + parts.drafter + parts.host)
