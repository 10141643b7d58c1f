"""Routers, closed loops over several replicas, and pools that prefill apart."""

import numpy as np
import pytest
from engine_cases import MB, POLICIES, linear_steps, one_second_steps, times

from hwbed import InputError, sim
from hwbed.sim.engine.fleet import ROUTERS

TOKEN_BYTES = 28 * 2 * 8 * 128 * 2  # of Qwen3-0.6B's KV


@pytest.mark.parametrize(
    ("router", "expected"),
    [("round-robin", [0, 1, 0, 1]), ("least-loaded", [0, 1, 1, 0]), ("prefix-aware", [0, 1, 1, 1])],
)
def test_routers(prompts, router, expected):
    # The second request ends just as the third arrives.
    run = prompts(
        [9] * 4,
        [9, 1, 9, 1],
        [0, 0, 1 + 1e-9, 1.5],
        ["ab", "cd", "ef", "cd"],
        fleet=sim.Fleet(2, router=router),
    )
    assert run.requests()["replica"].tolist() == expected


def test_one_popular_prefix_does_not_draw_all_traffic_to_one_replica(prompts):
    run = prompts([9] * 21, 30, [0] + [2] * 20, ["ab"] * 21, fleet=sim.Fleet(2, router="prefix-aware"))
    # The first replica takes a request while its load is at most 4 more than 1.25 times the other's.
    assert "".join(map(str, run.requests()["replica"])) == "000001010101001010101"


@pytest.mark.parametrize(("clients", "rate", "latency_s"), [(2, 0.5, 4), (3, 0.75, 4), (6, 0.75, 8)])
def test_a_closed_loop_saturates_at_its_replicas_slots(serve, clients, rate, latency_s):
    # Three replicas each serve one request at a time, in four seconds. Past that, Little's law holds.
    run = serve(sim.Traffic([1] * 36, 4, concurrency=clients), fleet=sim.Fleet(3), max_num_seqs=1)
    assert run.metrics()["request_throughput"] == pytest.approx(rate)
    assert run.metrics()["median_e2el_ms"] == pytest.approx(1e3 * latency_s)


def test_kv_queues_for_the_link_and_the_decode_replica_answers(serve):
    # Eight tokens a second, in whole blocks: 20 tokens take 2.5 s, and 10 take 1.5.
    fleet = sim.Fleet(2, prefill_replicas=1, transfer_gb_s=8 * TOKEN_BYTES / 1e9)
    run = serve(sim.Traffic([20, 10], [3, 1]), fleet=fleet, block_size=4)
    events = [times(run, event) for event in ("prefilled", "received", "first_token", "finished")]
    assert events == [[1, 1], [3.5, 5], [4.5, 6.5], [6.5, 6.5]]
    timeline = run.timeline().groupby("replica")[["decodes", "prefill_tokens"]].sum()
    assert timeline.to_numpy().tolist() == [[0, 30], [4, 0]]
    assert run.traits(run.deployment).pools == 1  # So it gets the band of separate pools.


def test_each_pool_has_its_own_gpu_and_settings(serve):
    prefill = linear_steps(gpu="h100-sxm", layers_s=2.0, max_num_batched_tokens=8)
    fleet = sim.Fleet(2, prefill_replicas=1, prefill=prefill, transfer_gb_s=20 * TOKEN_BYTES / 1e9)
    run = serve(sim.Traffic([20], [3]), fleet=fleet, block_size=4)
    assert [times(run, event) for event in ("prefilled", "received", "finished")] == [[6], [7], [10]]


@pytest.mark.parametrize(("senders", "receivers", "seconds"), [(1, 1, 4), (2, 2, 2), (1, 4, 4), (4, 1, 4)])
def test_the_side_with_fewer_gpus_sets_the_pace_of_a_transfer(serve, senders, receivers, seconds):
    prefill = one_second_steps(tensor_parallel_size=senders)
    fleet = sim.Fleet(2, prefill_replicas=1, prefill=prefill, transfer_gb_s=4 * TOKEN_BYTES / 1e9)
    run = serve(sim.Traffic([16], [1]), fleet=fleet, tensor_parallel_size=receivers)
    assert times(run, "received") == [1 + seconds]


@pytest.mark.parametrize("backend", ["numba", "simpy"])
@pytest.mark.parametrize("blocks", [1, 5])
def test_a_recurrent_state_is_sent_once_beside_the_kv(backend, blocks):
    """Qwen3.5-35B-A3B has 30 recurrent layers, and 10 of attention. vLLM pads a state to a block's size."""
    state_bytes = 30 * (32 * 128 * 128 * 4 + 8192 * 3 * 2)  # the delta rule's, and the convolution's
    kv_bytes = 10 * (2 * 2 * 256 * 2) * (tokens := blocks * 1056)
    server = sim.deploy("h200-sxm", "qwen3.5-35b-a3b", stack="vllm-0.19", enable_prefix_caching=False)
    fleet = sim.Fleet(2, prefill_replicas=1, transfer_gb_s=0.01)
    run = sim.simulate(server, sim.Traffic([tokens], [1]), POLICIES["mb"], fleet=fleet, backend=backend)
    (received_s,), (prefilled_s,) = times(run, "received"), times(run, "prefilled")
    assert received_s - prefilled_s == pytest.approx((state_bytes + kv_bytes) / 1e7, rel=0.01)


def test_a_full_decode_pool_holds_back_the_prefill_pool(serve):
    # The prefill replica has room for one prompt, and keeps it until the one decode slot is free.
    prefill = one_second_steps(block_size=4, kv_cache_tokens=16)
    fleet = sim.Fleet(2, prefill_replicas=1, prefill=prefill, transfer_gb_s=16 * TOKEN_BYTES / 1e9)
    run = serve(sim.Traffic([8] * 4, 10), fleet=fleet, block_size=4, max_num_seqs=1)
    assert times(run, "received") == [1.5, 12, 22.5, 33]
    assert times(run, "prefilled") == [1, 2.5, 13, 23.5]


@pytest.mark.parametrize("router", ROUTERS)
def test_each_replica_serves_its_share_as_a_lone_server_would(router):
    rng, deployment = np.random.default_rng(0), sim.deploy("l40s", "qwen3-8b", enable_prefix_caching=True)
    prefixes = sim.Prefixes(rng.integers(20, size=(900, 2)).tolist(), tokens_per_id=400)
    arrival_s = np.cumsum(rng.exponential(0.05, 900))
    traffic = sim.Traffic(
        rng.integers(500, 3000, 900), rng.geometric(0.01, 900), arrival_s=arrival_s, prefixes=prefixes
    )
    together = sim.simulate(deployment, traffic, POLICIES["eb"], fleet=sim.Fleet(3, router=router)).requests()
    for replica in range(3):
        share = (together["replica"] == replica).to_numpy()
        alone = sim.simulate(deployment, traffic[share], POLICIES["eb"]).requests()
        assert alone.equals(together[share].drop(columns="replica").reset_index(drop=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sim.Fleet(0), "replicas must be"),
        (lambda: sim.Fleet(2, router="random"), "unknown router"),
        (lambda: sim.Fleet(2, prefill_replicas=2), "so that some decode"),
        (lambda: sim.Fleet(2, transfer_gb_s=1), "no effect"),
        (lambda: sim.simulate(one_second_steps(), sim.Traffic([5], 1), MB, fleet=2), "must be a Fleet"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
