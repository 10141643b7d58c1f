"""Prefix caching, routers and KV transfer: the engines agree, and small cases follow vLLM's rules."""

import dataclasses
import json

import numpy as np
import pytest
from engine_cases import DENSE, MB, MODELS, POLICIES, assert_same_records, one_second_steps, steps

from hwbed import InputError, sim
from hwbed.sim.engine.fleet import ROUTERS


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
    for seed in range(90):
        deployment, traffic, fleet = random_case(seed + 90 * len(policy))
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


@pytest.fixture(params=["numba", "simpy"])
def serve(request):
    """Steps take a second, and a block or an id is four tokens."""

    def run(inputs, outputs, arrival_s, ids=None, fleet=None, **engine):
        prefixes = ids and sim.Prefixes(ids, tokens_per_id=4)
        deployment = one_second_steps(block_size=4, enable_prefix_caching=bool(ids), **engine)
        traffic = sim.Traffic(inputs, outputs, arrival_s=arrival_s, prefixes=prefixes)
        served = sim.simulate(deployment, traffic, MB, fleet=fleet, backend=request.param)
        assert all(served.invariants().values())
        return served

    return run


def hits(run):
    return run.requests()["cached_tokens"].tolist()


def test_a_hit_is_the_leading_full_blocks_but_never_the_last_token(serve):
    run = serve([10, 10, 8, 9, 12], 1, range(0, 50, 10), ["abc", "abc", "ab", "xb", "abc"])
    assert hits(run) == [0, 8, 4, 0, 8]
    assert run.metrics()["prefix_hit_rate"] == 20 / 49


def test_requests_of_one_step_share_blocks_and_hold_them_once(serve):
    run = serve([9, 9, 9], 2, 0, ["ab"] * 3, kv_cache_tokens=24)
    assert steps(run) == [(0, 9 + 1 + 1), (3, 0)]
    assert run.timeline()["kv_usage"].tolist() == [1, 1]  # two shared blocks, and three of their own


def test_the_oldest_release_is_evicted_first_and_a_tail_before_its_head(serve):
    # Six usable blocks: ab and cd are cached, and two are empty. The third request takes those and b.
    ids = ["ab", "cd", "", "cd", "ab"]
    assert hits(serve([9, 9, 11, 9, 9], 1, range(0, 50, 10), ids, kv_cache_tokens=28)) == [0, 0, 0, 8, 4]


def test_a_preempted_request_finds_what_is_left_of_its_own_blocks(serve):
    # The first request's third block evicts the second's tail. Its head is still there when it resumes.
    run = serve([7, 7], 4, 0, ["a", "b"], kv_cache_tokens=20)
    assert steps(run) == [(0, 14), (2, 0), (1, 0), (1, 0), (0, 9 - 4), (1, 0)]
    assert run.metrics()["recomputed_tokens"] == 4 and hits(run) == [0, 0]


@pytest.mark.parametrize(
    ("router", "expected"),
    [("round-robin", [0, 1, 0, 1]), ("least-loaded", [0, 1, 1, 0]), ("prefix-aware", [0, 1, 1, 1])],
)
def test_routers(serve, router, expected):
    # The second request ends just as the third arrives.
    run = serve([9] * 4, [9, 1, 9, 1], [0, 0, 1, 1.5], ["ab", "cd", "ef", "cd"], sim.Fleet(2, router=router))
    assert run.requests()["replica"].tolist() == expected


def test_one_popular_prefix_does_not_draw_all_traffic_to_one_replica(serve):
    run = serve([9] * 21, 30, [0] + [2] * 20, ["ab"] * 21, sim.Fleet(2, router="prefix-aware"))
    # The first replica takes a request while its load is at most 4 more than 1.25 times the other's.
    assert "".join(map(str, run.requests()["replica"])) == "000001010101001010101"


def test_kv_queues_for_the_link_and_the_decode_replica_answers(serve):
    gb_s = 2 * 28 * 8 * 128 * 2 * 8 / 1e9  # Eight tokens of Qwen3-0.6B's KV a second.
    run = serve([20, 10], [3, 1], 0, fleet=sim.Fleet(2, prefill_replicas=1, transfer_gb_s=gb_s))
    times = run.requests()[["prefilled_s", "received_s", "first_token_s", "finished_s"]]
    assert times.to_numpy() == pytest.approx(np.array([[1, 3.5, 4.5, 6.5], [1, 4.75, 6.5, 6.5]]))
    timeline = run.timeline().groupby("replica")[["decodes", "prefill_tokens"]].sum()
    assert timeline.to_numpy().tolist() == [[0, 30], [4, 0]]
    assert "KV transfer" in run.trust().warnings[-1]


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


def test_the_mooncake_trace_reaches_its_bound_on_hits(data):
    path = data / "traces/mooncake_conversation_trace.jsonl"
    seen, bound = set(), 0
    for row in map(json.loads, path.read_text().splitlines()):
        bound += min(512 * sum(each in seen for each in row["hash_ids"]), row["input_length"])
        seen.update(row["hash_ids"])
    trace = sim.read_trace(path)
    alone = sim.Traffic(trace.input_tokens, 1, concurrency=1, prefixes=trace.prefixes)
    huge = {"base": "h200-sxm", "memory_gb": 1e5}
    run = sim.simulate(sim.deploy(huge, "llama-3.1-8b", enable_prefix_caching=True), alone, MB)
    assert bound == 54_098_411
    assert 0.9999 * bound < run.requests()["cached_tokens"].sum() <= bound  # less a partial block each
    assert run.metrics()["prefix_hit_rate"] == pytest.approx(0.374, abs=5e-4)


@pytest.mark.parametrize(
    "text",
    [
        '{"input_length": 600, "output_length": 1, "timestamp": 9000, "hash_ids": [7, 8]}\n'
        '{"input_length": 700, "output_length": 1, "timestamp": 0, "hash_ids": [7, 9]}',
        'input_tokens,output_tokens,arrival_s,hash_ids\n600,1,9,"[7, 8]"\n700,1,0,7 9',
    ],
)
def test_a_traces_ids_follow_its_rows_into_order(tmp_path, text):
    (tmp_path / "trace").write_text(text)
    run = sim.simulate(
        sim.deploy("l40s", DENSE, enable_prefix_caching=True), sim.read_trace(tmp_path / "trace"), MB
    )
    assert run.requests()[["input_tokens", "cached_tokens"]].to_numpy().tolist() == [[700, 0], [600, 512]]


@pytest.mark.parametrize("mark", ["", "NaN", "N/A", "null", "-", "[None]", "\\N"])
def test_missing_ids_are_not_alike(tmp_path, mark):
    (tmp_path / "trace").write_text("input_tokens,output_tokens,hash_ids\n" + f"500,1,{mark}\n" * 2)
    assert caching(sim.read_trace(tmp_path / "trace")).metrics()["prefix_hit_rate"] == 0


def caching(traffic, **options):
    return sim.simulate(sim.deploy("l40s", DENSE, enable_prefix_caching=True), traffic, MB, **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sim.Fleet(0), "replicas must be"),
        (lambda: sim.Fleet(2, router="random"), "unknown router"),
        (lambda: sim.Fleet(2, prefill_replicas=2), "so that some decode"),
        (lambda: sim.Fleet(2, transfer_gb_s=1), "no effect"),
        (lambda: sim.Prefixes([1, 2]), "a list of numbers or strings"),
        (lambda: sim.Traffic([1, 2], 1, prefixes=sim.Prefixes(["a"])), "all 2 requests"),
        (lambda: sim.deploy("l40s", MODELS[2], enable_prefix_caching=True), "sliding windows"),
        (lambda: caching(sim.Traffic([512], 1, prefixes=sim.Prefixes(["ab"]))), "2 prefix ids, too many"),
        (lambda: caching(sim.Traffic([5], 1, concurrency=1), fleet=sim.Fleet(2)), "need arrival times"),
        (lambda: caching(sim.Traffic([5], 1), fleet=2), "must be a Fleet"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
