"""Seeded property tests: the two engines agree to the nanosecond, and the invariants hold."""

import contextlib
import dataclasses
from collections import Counter

import numpy as np
import pytest
from engine_cases import DENSE, MODELS, POLICIES, assert_same_records
from hypothesis import given, settings, strategies as st

from hwbed import InputError, sim


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_server(rng, model):
    while True:
        with contextlib.suppress(InputError):  # The engines refuse some mixes of speculation and splits.
            return any_server(rng, model)


def any_server(rng, model):
    slots, plain = pick(rng, 1, 3, 16, 64, 64), rng.random() < 0.4
    gpu = {"base": "rtx-pro-6000-server", "calibration": {"mixed_padding_ns": pick(rng, 0.0, 30.0)}}
    drafts = {"method": pick(rng, "mtp", "ngram", "eagle3"), "num_speculative_tokens": pick(rng, 1, 4)}
    deployment = sim.deploy(
        gpu,
        model,
        stack=pick(rng, "vllm-2025-12", "vllm-0.19", "vllm", "sglang", "trtllm"),
        max_num_seqs=slots,
        max_num_batched_tokens=slots + pick(rng, 0, 20, 100, 2000),
        block_size=pick(rng, 1, 4, 16),
        scheduler_reserve_full_isl=pick(rng, False, True),
        enable_prefix_caching=pick(rng, False, True, True),
        enable_chunked_prefill=pick(rng, None, True),
        data_parallel_size=pick(rng, 1, 2, 4) if model.expert_count else 1,
        pipeline_parallel_size=1 if plain else pick(rng, 1, 1, 2, 3),
        stream_interval=1 if plain else pick(rng, 1, 1, 5),
        speculative_config=None if plain else pick(rng, None, drafts),
    )
    limits, memory = deployment.limits, deployment.limits.memory
    blocks = pick(rng, 100, 130, 300, 50_000) // memory.block_size
    memory = memory._replace(pages=blocks * memory.cached_block_pages + memory.state_pages)
    if deployment.prefix_caching and rng.random() < 0.5:
        memory = memory._replace(cpu_blocks=pick(rng, 200, 3000) // memory.block_size, load_block_s=2e-3)
    limits = limits._replace(memory=memory, stage_tokens=min(limits.stage_tokens, 10))
    return dataclasses.replace(deployment, limits=limits)


def random_traffic(rng, count):
    inputs, outputs = (rng.integers(0, pick(rng, 3, 30, 90, 90), count) for _ in range(2))
    load = pick(
        rng,
        {},
        {"arrival_s": np.cumsum(rng.exponential(pick(rng, 0.002, 0.03, 1), count)).round(2)},
        {"concurrency": pick(rng, 1, 5, 100, 100)},
        {"concurrency": np.repeat(rng.choice([2, 20, 200], 11), 30)[:count]},
    )
    if rng.random() < 0.3:
        conversation, inputs, outputs = rng.integers(count // 3 + 1, size=count), inputs // 3, outputs // 3
        history = Counter()
        for row, number in enumerate(conversation):
            inputs[row] += history[number]
            history[number] = inputs[row] + outputs[row]
        load |= {"conversation": conversation, "think_s": rng.choice([0, 0.01, 0.5], count)}
    if rng.random() < 0.7:
        size = pick(rng, 4, 7, 16)
        ids = [
            rng.integers(pick(rng, 1, 2, 3), size=-(-tokens // size))[: pick(rng, 2, 99)] for tokens in inputs
        ]
        load["prefixes"] = sim.Prefixes(ids, tokens_per_id=size)
    return sim.Traffic(inputs, outputs, **load)


def random_case(seed):
    """Return a server, its traffic and its fleet."""
    rng = np.random.default_rng(seed)
    model = pick(rng, MODELS["dense"], MODELS["experts"], *MODELS.values())
    deployment, replicas = random_server(rng, model), pick(rng, 1, 1, 2, 5)
    pools = {}
    if replicas > 1 and rng.random() < 0.5:
        pools = {"prefill_replicas": int(rng.integers(1, replicas)), "transfer_gb_s": pick(rng, 0.05, 50)}
        pools["prefill"] = pick(rng, None, random_server(rng, model))
    fleet = sim.Fleet(replicas, router=pick(rng, "round-robin", "least-loaded", "prefix-aware"), **pools)
    # Few slots take many steps, each like the last.
    count = min(pick(rng, 3, 60, 130), 10 * deployment.limits.max_num_seqs)
    return deployment, random_traffic(rng, count), fleet


CASES = 40


@pytest.mark.parametrize("policy", POLICIES)
def test_the_engines_agree(policy):
    reached, first = Counter(), CASES * list(POLICIES).index(policy)
    for seed in range(first, first + CASES):
        deployment, traffic, fleet = random_case(seed)
        fast, reference = (
            sim.simulate(
                deployment, traffic, POLICIES[policy], fleet=fleet, backend=backend, timeline_rows=100
            )
            for backend in ("numba", "simpy")
        )
        assert_same_records(fast, reference)
        metrics = fast.metrics()
        reached.update(name for name in metrics if metrics[name] > 0)
        reached["thinned"] += fast._records.totals["steps"].max() > 100
        reached["transfers"] += fleet.prefill_replicas > 0
    hard_paths = ("preemptions", "prefix_hit_rate", "spec_decode_acceptance_length", "thinned", "transfers")
    assert all(reached[name] for name in hard_paths), reached


@pytest.mark.parametrize("name", ["mb", "eb", "eb+"])
def test_the_engines_agree_at_full_size(name):
    rng = np.random.default_rng(0)
    deployment = sim.deploy("rtx-pro-6000-server", "qwen3-8b", stack="vllm-2025-12", kv_cache_tokens=150_000)
    clients = np.repeat([20, 600, 20], [100, 700, 800])
    traffic = sim.Traffic(rng.integers(100, 1500, 1600), rng.geometric(1 / 100, 1600), concurrency=clients)
    runs = [sim.simulate(deployment, traffic, POLICIES[name], backend=b) for b in ("numba", "simpy")]
    assert_same_records(*runs)
    assert runs[0].metrics()["mode_switches"] == (2 if name == "eb+" else 0)


def roofline_s(deployment, steps):
    """The least time that a replica's peak rates allow for its matrices, from the model's sizes."""
    model, gpu, gpus = deployment.model, deployment.gpu, deployment.placement.stage_gpus
    body = model.dense_parameters + model.active_expert_parameters
    flops = 2 * body * (steps["decode_tokens"] + steps["prefill_tokens"])
    read = 2 * (body + model.vocab_size * model.hidden_size)
    return np.maximum(flops / (gpu.tflops.bf16 * 1e12), read / (gpu.memory_bandwidth_gb_s * 1e9)) / gpus


@settings(max_examples=400)
@given(st.integers(0, 2**32), st.sampled_from(list(POLICIES)))
def test_invariants(seed, policy):
    deployment, traffic, fleet = random_case(seed)
    run = sim.simulate(deployment, traffic, POLICIES[policy], fleet=fleet, timeline_rows=30_000)
    assert all(run.invariants().values()), run.invariants()
    totals, limits = run._records.totals[-1], deployment.limits
    steps = run._records.timeline[-1, : totals["rows"]]
    assert len(steps) == totals["steps"]
    assert (steps["end_ns"] > steps["start_ns"]).all()
    assert (steps["start_ns"][limits.stages :] >= steps["end_ns"][: -limits.stages]).all()
    assert ((steps["end_ns"] - steps["start_ns"]) / 1e9 >= roofline_s(deployment, steps)).all()
    tokens = steps["decode_tokens"] + steps["prefill_tokens"]
    assert ((tokens > 0) & (tokens <= limits.ranks * limits.max_num_batched_tokens)).all()
    assert (steps["running"] <= limits.ranks * limits.max_num_seqs).all()
    assert (steps["used_pages"] <= limits.ranks * limits.memory.pages).all()
    if policy in ("eb", "eb-fixed", "prefill-first") and limits.ranks == 1 and not fleet.prefill_replicas:
        assert not (steps["decodes"] * steps["prefill_tokens"]).any()


@pytest.mark.parametrize("total", ["completed", "computed_tokens", "emitted_tokens", "used_pages"])
def test_the_invariants_notice_a_miscount(total):
    run = sim.simulate(sim.deploy("l40s", DENSE), sim.Traffic([5, 5], [3, 3]), POLICIES["mb"])
    run._records.totals[total] += 1
    assert not all(run.invariants().values())


@pytest.mark.parametrize("policy", POLICIES)
def test_no_scheduler_sees_an_output_length_early(policy):
    """Lengthen every request that is unfinished at some moment: nothing changes until then."""
    rng = np.random.default_rng(1)
    deployment = sim.deploy("rtx-pro-6000-server", "qwen3-8b", kv_cache_tokens=60_000)
    inputs, outputs = rng.integers(100, 900, 1500), rng.geometric(1 / 150, 1500)
    before = sim.simulate(
        deployment, sim.Traffic(inputs, outputs, concurrency=300), POLICIES[policy]
    ).requests()
    moment = before["finished_s"].median()
    longer = outputs + 500 * (before["finished_s"] > moment)
    after = sim.simulate(
        deployment, sim.Traffic(inputs, longer, concurrency=300), POLICIES[policy]
    ).requests()
    for column in ("sent_s", "first_token_s", "finished_s"):
        early = before[column] <= moment
        assert after[column][early].equals(before[column][early])
    assert after["finished_s"].max() > before["finished_s"].max()
