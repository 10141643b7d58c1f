"""Seeded property tests: the two engines agree to the nanosecond, and the invariants hold."""

import numpy as np
import pytest
from engine_cases import DENSE, MODELS, POLICIES, assert_same_records
from hypothesis import given, settings, strategies as st

from hwbed import sim


def random_case(seed):
    rng = np.random.default_rng(seed)
    count, slots = int(rng.choice([1, 7, 60, 330])), int(rng.choice([1, 3, 16, 64]))
    gpu = {"base": "rtx-pro-6000-server", "calibration": {"mixed_padding_ns": rng.choice([0.0, 30.0])}}
    deployment = sim.deploy(
        gpu,
        MODELS[rng.integers(len(MODELS))],
        stack=rng.choice(["vllm-2025-12", "vllm-0.19"]),
        max_num_seqs=slots,
        max_num_batched_tokens=slots + int(rng.choice([0, 20, 100, 2000])),
        block_size=int(rng.choice([1, 4, 16])),
        kv_cache_tokens=(memory := int(rng.choice([96, 300, 1500, 50_000]))),
        scheduler_reserve_full_isl=bool(rng.integers(2)),
    )
    # Few slots or little memory take many steps, each like the last.
    count = min(count, 25 * slots, memory // 3)
    inputs, outputs = (rng.integers(0, rng.choice([3, 30, 90]), count) for _ in range(2))
    loads = [
        {},
        {"arrival_s": np.cumsum(rng.exponential(rng.choice([0.002, 0.03, 1]), count)).round(2)},
        {"concurrency": int(rng.choice([1, 5, 100]))},
        {"concurrency": np.repeat(rng.choice([2, 20, 200], 11), 30)[:count]},
    ]
    return deployment, sim.Traffic(inputs, outputs, **loads[rng.integers(len(loads))])


@pytest.mark.parametrize("policy", POLICIES)
def test_the_engines_agree(policy):
    preempted = switched = thinned = 0
    for seed in range(120):
        case = random_case(seed)
        fast, reference = (
            sim.simulate(*case, POLICIES[policy], backend=backend, timeline_rows=200)
            for backend in ("numba", "simpy")
        )
        assert_same_records(fast, reference)
        preempted += fast.metrics()["preemptions"] > 0
        switched += fast.metrics()["mode_switches"] > 0
        thinned += fast.timeline()["steps"].max() > 200
    # The cases must reach the hard paths.
    assert preempted >= 10
    assert thinned >= 10
    assert switched or policy not in ("eb+", "erratic")


@pytest.mark.parametrize("name", ["mb", "eb", "eb+"])
def test_the_engines_agree_at_full_size(name):
    rng = np.random.default_rng(0)
    deployment = sim.deploy("rtx-pro-6000-server", "qwen3-8b", kv_cache_tokens=150_000)
    clients = np.repeat([20, 600, 20], [100, 700, 800])
    traffic = sim.Traffic(rng.integers(100, 1500, 1600), rng.geometric(1 / 100, 1600), concurrency=clients)
    runs = [sim.simulate(deployment, traffic, POLICIES[name], backend=b) for b in ("numba", "simpy")]
    assert_same_records(*runs)
    assert runs[0].metrics()["mode_switches"] == (2 if name == "eb+" else 0)


def roofline_s(deployment, steps):
    """The least time that the GPU's peak rates allow, from the model's own sizes."""
    model, gpu = deployment.model, deployment.gpu
    body = model.dense.parameters + model.active_expert_parameters
    pairs = steps["decode_keys"] + steps["prefill_pairs"]
    flops = (
        2 * body * (steps["decodes"] + steps["prefill_tokens"])
        + 4 * 128 * model.attention.query_heads * pairs
    )
    read = 2 * (body + model.vocab_size * model.hidden_size) + steps["decode_keys"] * model.key_bytes()
    return np.maximum(flops / (gpu.tflops.bf16 * 1e12), read / (gpu.memory_bandwidth_gb_s * 1e9))


@settings(max_examples=400)
@given(st.integers(0, 2**32), st.sampled_from(list(POLICIES)))
def test_invariants(seed, policy):
    deployment, traffic = random_case(seed)
    run = sim.simulate(deployment, traffic, POLICIES[policy], timeline_rows=150_000)
    assert all(run.invariants().values()), run.invariants()
    totals, limits = run._records.totals[0], deployment.limits
    steps = run._records.timeline[: totals["rows"]]
    assert len(steps) == totals["steps"]
    assert (steps["end_ns"] > steps["start_ns"]).all()
    assert (steps["start_ns"][1:] >= steps["end_ns"][:-1]).all()
    assert ((steps["end_ns"] - steps["start_ns"]) / 1e9 >= roofline_s(deployment, steps)).all()
    tokens = steps["decodes"] + steps["prefill_tokens"]
    assert ((tokens > 0) & (tokens <= limits.max_num_batched_tokens)).all()
    assert (steps["running"] <= limits.max_num_seqs).all()
    assert (steps["used_pages"] <= limits.pages).all()
    assert (steps["decode_keys"] <= steps["used_pages"] * limits.block_size).all()
    if policy in ("eb", "eb-fixed", "prefill-first"):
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
