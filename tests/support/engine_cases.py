"""Policies, models and comparisons for the engines' tests."""

import dataclasses

import numpy as np

from hwbed import load_model, sim
from hwbed.core.models.layers import LayerGroup, Recurrence
from hwbed.methods import batching
from hwbed.sim.cost.step import FrontCost
from hwbed.sim.engine.policy import Plan, Policy


def erratic(server, limits, cost, history, state):
    """Returns every kind of plan, sensible or not."""
    state[0] = (state[0] * 75 + 74 + server.waiting + history[0, 1]) % 65537
    draw = int(state[0])
    return Plan(draw % 2 == 0, draw % 3 > 0, draw % 5, (draw % 7 - 2) / 4)


POLICIES = {
    "default": batching.scheduler("default"),
    "mb": batching.scheduler("mb"),
    "prefill-first": batching.scheduler("prefill-first"),
    "eb": batching.scheduler("eb"),
    "eb-fixed": batching.scheduler("eb", theta=0.5),
    "eb+": batching.scheduler("eb+", delta=0),
    "erratic": Policy(erratic, (1.0,)),
}
DENSE, ROUTED = load_model("qwen3-0.6b"), load_model("qwen3-30b-a3b")


def reshaped(model, *kinds):
    """Return the model with its layers in runs: a count, and then what changes in their attention.

    `recurrence` replaces the attention.
    """
    layer, groups, first = model.groups[0].layer, [], 0
    for count, changes in kinds:
        if "recurrence" in changes:
            own = dataclasses.replace(layer, attention=(), **changes)
        else:
            own = dataclasses.replace(layer, attention=(dataclasses.replace(layer.attention[0], **changes),))
        groups.append(LayerGroup(tuple(range(first, first := first + count)), own))
    return dataclasses.replace(model, groups=tuple(groups), mtp=(LayerGroup((0,), layer),))


STATE = Recurrence("gated-delta", heads=8, state_bytes=10_000, flops_per_token=10**6, width=1024)
MODELS = {
    "dense": reshaped(DENSE, (28, {})),
    "experts": reshaped(ROUTED, (48, {})),
    "sliding": reshaped(DENSE, (8, {}), (20, {"window": 24})),
    "all sliding": reshaped(DENSE, (28, {"window": 37})),
    "chunked": reshaped(ROUTED, (12, {}), (24, {"window": 32, "chunked": True}), (12, {"window": 9})),
    "sparse": reshaped(ROUTED, (48, {"top_keys": 20})),
    "recurrent": reshaped(ROUTED, (12, {}), (36, {"recurrence": STATE})),
}


def assert_same_records(one, other):
    ours, theirs = one._records, other._records
    for name in set(ours._fields) - {"part_seconds"}:
        assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name
    np.testing.assert_allclose(ours.part_seconds, theirs.part_seconds, rtol=1e-9, atol=1e-12)


MB = batching.scheduler("mb")


# Every duration is rounded up to the next nanosecond, so minus one is no time. Requests that are sent
# together then reach the engine together, a nanosecond later.
NO_FRONT_END = FrontCost(-1e-9, 0.0, 0.0)


def one_second_steps(model="qwen3-0.6b", *, gpu="l40s", stack="vllm-2025-12", **engine):
    """Return a server whose every step takes a second. It caches prefixes only if asked to."""
    deployment = sim.deploy(gpu, model, stack=stack, **{"enable_prefix_caching": False} | engine)
    cost = deployment.cost._replace(least_s=1 - 0.5e-9, front=NO_FRONT_END)
    return dataclasses.replace(deployment, cost=cost)


def _free(cost):
    return cost._replace(**{name: 0.0 for name in cost._fields if name.endswith("_s")})


def linear_steps(*, layers_s=1.0, token_s=0.0, head_s=0.0, front=NO_FRONT_END, **server):
    """Return a server whose layers take `layers_s`, and `token_s` for each token, and whose head `head_s`."""
    deployment = one_second_steps(**server)
    cost = deployment.cost
    target = _free(cost.target)._replace(
        product_kinds=0, expert_kinds=0, product_launch_s=layers_s, link_token_s=token_s, head_read_s=head_s
    )
    attention = tuple(_free(kind) for kind in cost.attention)
    cost = _free(cost)._replace(target=target, attention=attention, host=_free(cost.host), front=front)
    return dataclasses.replace(deployment, cost=cost)


def times(run, event):
    """Return when each request had an event, such as first_token, to the microsecond."""
    return run.requests()[f"{event}_s"].round(6).tolist()


def hits(run):
    return run.requests()["cached_tokens"].tolist()


def used_pages(run):
    return (run.timeline()["kv_usage"] * run.deployment.limits.memory.pages).round().tolist()


def steps(run):
    """Return each step as (decodes, prefill tokens)."""
    return list(run.timeline()[["decodes", "prefill_tokens"]].itertuples(index=False, name=None))
