"""Prefix caching, routers and KV transfer: the engines agree, and paper cases come out as vLLM's rules say."""

import dataclasses

import numpy as np
import pytest
from test_engines import DENSE, MODELS, POLICIES, assert_same_records
from test_semantics import MB, one_second_steps, steps

from hwbed import InputError, sim
from hwbed.sim.fleet import ROUTERS


def random_prefixes(rng, inputs):
    size = int(rng.choice([1, 3, 8, 16, 40]))
    counts = [rng.choice([most, most, rng.integers(most + 1)]) for most in -(-inputs // size)]
    odds = min(size / 40, 0.5)
    return sim.Prefixes([rng.random(count) < odds for count in counts], tokens_per_id=size)


def random_case(seed):
    rng = np.random.default_rng(seed)
    caches, replicas = bool(rng.integers(4)), int(rng.choice([1, 1, 2, 3, 5]))
    deployment = sim.deploy(
        "rtx-pro-6000-server",
        DENSE if caches else MODELS[rng.integers(len(MODELS))],
        max_num_seqs=(slots := int(rng.choice([2, 8, 32]))),
        max_num_batched_tokens=slots + int(rng.choice([0, 20, 500])),
        block_size=int(rng.choice([1, 4, 16])),
        kv_cache_tokens=int(rng.choice([112, 200, 600])),
        scheduler_reserve_full_isl=bool(rng.integers(2)),
        enable_prefix_caching=caches,
    )
    if rng.integers(2):  # Steps of a whole 10 ms end just as requests arrive.
        deployment = dataclasses.replace(deployment, cost=deployment.cost._replace(least_s=0.01 - 0.5e-9))
    count = int(rng.choice([2, 40, 70]))
    inputs = rng.integers(0, 16, count) * rng.choice([1, 4, 4], count)
    loads = [{"arrival_s": np.cumsum(rng.exponential(rng.choice([0.001, 0.02, 0.1]), count)).round(2)}, {}]
    load = [*loads, {"concurrency": 9}][rng.choice([0, 0, 0, 1, 2 * (replicas == 1)])]
    traffic = sim.Traffic(inputs, rng.integers(0, 30, count), prefixes=random_prefixes(rng, inputs), **load)
    prefills = int(rng.integers(replicas)) * bool(rng.integers(2))
    return deployment, traffic, sim.Fleet(replicas, router=rng.choice(ROUTERS), prefill_replicas=prefills)


@pytest.mark.parametrize("policy", ["mb", "eb", "erratic"])
def test_the_engines_agree_and_the_invariants_hold(policy):
    reached = np.zeros(4)
    for seed in range(CASES := 90):
        deployment, traffic, fleet = random_case(seed + CASES * len(policy))
        fast, reference = (
            sim.simulate(
                deployment, traffic, POLICIES[policy], fleet=fleet, backend=backend, timeline_rows=99
            )
            for backend in ("numba", "simpy")
        )
        assert_same_records(fast, reference)
        assert all(fast.invariants().values()), fast.invariants()
        resumed, preempted = fast._work("resumed_tokens"), fast._total("discarded_tokens")
        routed = fleet.replicas > 1 and fleet.router == "prefix-aware"
        hits = fast._records.cached_tokens.any()
        reached += np.array([resumed, preempted * fleet.prefill_replicas, routed and hits, hits]) > 0
    assert (reached >= 2).all(), reached
