"""Policies, models and comparisons for the engines' tests."""

import dataclasses

import numpy as np

from hwbed import load_model, sim
from hwbed.methods import batching
from hwbed.sim.engine.policy import Plan, Policy


def erratic(server, limits, cost, history, state):
    """Returns every kind of plan, sensible or not."""
    state[0] = (state[0] * 75 + 74 + server.waiting + history[0, 1]) % 65537
    draw = int(state[0])
    return Plan(draw % 2 == 0, draw % 3 > 0, draw % 5, (draw % 7 - 2) / 4)


POLICIES = {
    "mb": batching.scheduler("mb"),
    "prefill-first": batching.scheduler("prefill-first"),
    "eb": batching.scheduler("eb"),
    "eb-fixed": batching.scheduler("eb", theta=0.5),
    "eb+": batching.scheduler("eb+", delta=0),
    "erratic": Policy(erratic, (1.0,)),
}
DENSE = load_model("qwen3-0.6b")
MODELS = [
    DENSE,
    load_model("qwen3-30b-a3b"),
    dataclasses.replace(DENSE, sliding_layers=20, window=24),
    dataclasses.replace(DENSE, sliding_layers=28, window=37),
]


def assert_same_records(one, other):
    for ours, theirs in zip(one._pools, other._pools, strict=True):
        for name in ours._fields:
            assert np.array_equal(getattr(ours, name), getattr(theirs, name)), name


MB = batching.scheduler("mb")


def one_second_steps(model="qwen3-0.6b", **engine):
    deployment = sim.deploy("l40s", model, **engine)
    return dataclasses.replace(deployment, cost=deployment.cost._replace(least_s=1 - 0.5e-9))


def steps(run):
    """Return each step as (decodes, prefill tokens)."""
    return list(run.timeline()[["decodes", "prefill_tokens"]].itertuples(index=False, name=None))
