"""EB, EB+ and the closed forms on servers that the paper did not have."""

import dataclasses

import numpy as np
import pytest

from hwbed import sim
from hwbed.methods import batching
from hwbed.methods.batching.kv_room import kv_room
from hwbed.methods.batching.probe import busiest_starts
from hwbed.sim.cost.pages import Memory, Window

RTX = "rtx-pro-6000-server"
RNG = np.random.default_rng(0)
INPUTS, OUTPUTS = RNG.integers(256, 769, 3000), RNG.integers(64, 193, 3000)
EAGLE = {"speculative_config": {"method": "eagle3", "num_speculative_tokens": 3, "acceptance_length": 2.5}}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4, "acceptance_length": 2}}
RANKS = {"data_parallel_size": 4, "enable_expert_parallel": True}


def serve(server, name, clients=512, traffic=None, fleet=None, **settings):
    traffic = sim.Traffic(INPUTS, OUTPUTS, concurrency=clients) if traffic is None else traffic
    policy = batching.scheduler(name, **settings)
    run = sim.simulate(server, traffic, policy, fleet=fleet, timeline_rows=2**16)
    assert all(run.invariants().values())
    return run


def rate(run):
    return run.metrics()["request_throughput"]


def with_prefixes(kinds, tokens, clients):
    chosen = np.random.default_rng(1).integers(kinds, size=len(INPUTS))
    prefixes = sim.Prefixes(([int(kind)] for kind in chosen), tokens_per_id=tokens)
    return sim.Traffic(INPUTS // 4 + tokens, OUTPUTS, concurrency=clients, prefixes=prefixes)


@pytest.mark.parametrize(
    ("model", "engine"),
    [
        ("qwen3-8b", EAGLE),
        ("qwen3-30b-a3b", RANKS),
        ("qwen3-8b", {"pipeline_parallel_size": 2}),
        ("qwen3-8b", {"pipeline_parallel_size": 4}),
        ("qwen3-8b", {"pipeline_parallel_size": 2, "async_scheduling": False}),
    ],
)
def test_eb_escapes_strong_interference_and_the_hybrid_follows(model, engine):
    server = sim.deploy({"base": RTX, "calibration": {"interference": 3}}, model, **engine)
    mb, eb = (rate(serve(server, name)) for name in ("mb", "eb"))
    assert eb > 1.3 * mb
    assert rate(serve(server, "eb+")) > 0.85 * eb


@pytest.mark.parametrize(
    ("model", "engine", "clients"),
    [
        ("qwen3-8b", EAGLE, 128),
        ("qwen3-8b", NGRAM, 128),
        ("qwen3-30b-a3b", RANKS, 128),
        ("qwen3-30b-a3b", RANKS | {"data_parallel_size": 8}, 128),
        ("qwen3-8b", {"pipeline_parallel_size": 2}, 128),
        ("qwen3-8b", {"pipeline_parallel_size": 4}, 128),
        ("qwen3-8b", {"pipeline_parallel_size": 2, "async_scheduling": False}, 256),
        ("qwen3.5-35b-a3b", {}, 128),
        ("deepseek-v3", {"tensor_parallel_size": 8}, 64),
    ],
)
@pytest.mark.parametrize("has_queue", [False, True])
def test_the_closed_form_gives_mbs_throughput(model, engine, clients, has_queue):
    ranks = engine.get("data_parallel_size", 1)
    server = sim.deploy("h200-sxm", model, max_num_seqs=clients // ranks if has_queue else None, **engine)
    workload = INPUTS.mean(), OUTPUTS.mean(), clients / ranks
    predicted = ranks * batching.mb_throughput(batching.linear_cost(server, *workload), *workload)
    # The closed form has no filling or draining.
    assert predicted == pytest.approx(rate(serve(server, "mb", clients * (1 + has_queue))), rel=0.15)


def test_the_busiest_rank_starts_the_largest_of_poisson_counts():
    for starts, ranks in ((0.05, 8), (2, 4), (29, 2), (200, 8)):
        drawn = np.random.default_rng(0).poisson(starts, (40_000, ranks)).max(axis=1).mean()
        assert busiest_starts(starts, ranks) == pytest.approx(drawn, rel=0.02)


def test_ranks_fill_together():
    server = sim.deploy("h200-sxm", "qwen3-30b-a3b", **RANKS)
    steps = serve(server, "eb", 256, theta=0.5).timeline()
    filling = steps["prefill_tokens"] > 0
    # Alone, each of the four ranks would pause the others for every 32 requests that it starts.
    assert (filling & ~filling.shift(fill_value=False)).sum() < 0.4 * len(INPUTS) / 32


@pytest.mark.parametrize(("stack", "name"), [("vllm", "eb"), ("sglang", "default")])
def test_a_pause_for_prefills_leaves_a_pipelines_batches_apart(stack, name):
    server = sim.deploy("h200-sxm", "qwen3-8b", stack=stack, pipeline_parallel_size=4)
    # A few of the clients are always in the front end. Merged batches would hold twice as many or more.
    assert 0.9 * 256 / 4 < serve(server, name, 256).timeline()["decodes"].max() <= 256 / 4


def test_requests_that_share_a_prefix_all_fit_the_safe_batch():
    server = sim.deploy(RTX, "qwen3-8b", kv_cache_tokens=200_000)  # for 46 whole requests
    steps = serve(server, "eb", traffic=with_prefixes(1, 4096, 256)).timeline()
    assert steps["running"][steps["completed"].between(1000, 2500)].median() > 3 * 46


def test_a_fill_starts_the_requests_whose_kv_it_loads():
    server = sim.deploy(RTX, "qwen3-8b", kv_cache_tokens=100_000, kv_offloading_size=200)
    memory = server.limits.memory._replace(load_block_s=3 * server.limits.memory.load_block_s)
    server = dataclasses.replace(server, limits=server.limits._replace(memory=memory))
    eb, eager = (
        serve(server, name, traffic=with_prefixes(300, 2048, 256)) for name in ("eb", "prefill-first")
    )
    assert eb.metrics()["cpu_loaded_tokens"] > 0.5 * 2048 * len(INPUTS)
    assert rate(eb) > 0.85 * rate(eager)


@pytest.mark.parametrize("name", ["eb", "prefill-first", "default"])
def test_a_pool_that_only_decodes_never_pauses(name):
    server = sim.deploy("h200-sxm", "qwen3-8b", stack="sglang")
    steps = serve(server, name, fleet=sim.Fleet(2, prefill_replicas=1)).timeline()
    assert steps.groupby("replica")["exclusive"].any().tolist() == [True, False]


def test_state_and_windows_count_as_input_that_does_not_grow():
    def room(windows=(), state_pages=0):
        return kv_room(Memory(1000, 10, 1, windows, len(windows), state_pages, 1, 100), 195, 50)

    assert room() == pytest.approx((10_000, 200))
    assert room(state_pages=30) == pytest.approx((10_000, 200 + 300))
    assert room(windows=(Window(3, 40, False),)) == pytest.approx((10_000, 200 + 3 * 50))
