"""The prefix cache and its tier on the CPU, on cases that follow vLLM's rules."""

import json

import pytest
from engine_cases import DENSE, MB, hits, steps, times

from hwbed import InputError, sim

BLOCK_BYTES = 4 * 28 * 2 * 8 * 128 * 2  # of Qwen3-0.6B


def test_a_hit_is_the_leading_full_blocks_but_never_the_last_token(prompts):
    run = prompts([10, 10, 8, 9, 12], 1, range(0, 50, 10), ["abc", "abc", "ab", "xb", "abc"])
    assert hits(run) == [0, 8, 4, 0, 8]
    assert run.metrics()["prefix_hit_rate"] == 20 / 49


def test_requests_of_one_step_share_blocks_and_hold_them_once(prompts):
    run = prompts([9, 9, 9], 2, 0, ["ab"] * 3, kv_cache_tokens=24)
    assert steps(run) == [(0, 9 + 1 + 1), (3, 0)]
    assert run.timeline()["kv_usage"].tolist() == [1, 1]  # two shared blocks, and three of their own


def test_the_oldest_release_is_evicted_first_and_a_tail_before_its_head(prompts):
    # Six usable blocks: ab and cd are cached, and two are empty. The third request takes those and b.
    ids = ["ab", "cd", "", "cd", "ab"]
    assert hits(prompts([9, 9, 11, 9, 9], 1, range(0, 50, 10), ids, kv_cache_tokens=28)) == [0, 0, 0, 8, 4]


def test_a_preempted_request_finds_what_is_left_of_its_own_blocks(prompts):
    # The first request's third block evicts the second's tail. Its head is still there when it resumes.
    run = prompts([7, 7], 4, 0, ["a", "b"], kv_cache_tokens=20)
    assert steps(run) == [(0, 14), (2, 0), (1, 0), (1, 0), (0, 9 - 4), (1, 0)]
    assert run.metrics()["recomputed_tokens"] == 4 and hits(run) == [0, 0]


@pytest.mark.parametrize(("cpu_blocks", "hit"), [(6, 8), (5, 4), (4, 0)])
def test_the_cpu_keeps_what_the_gpu_evicts_until_it_is_full_too(prompts, cpu_blocks, hit):
    # Each request fills the GPU. Six prompt blocks have been stored when the first prompt comes again.
    engine = {"kv_cache_tokens": 16, "kv_offloading_size": cpu_blocks * BLOCK_BYTES / 2**30}
    run = prompts([9] * 4, 1, [0, 10, 20, 30], ["ab", "cd", "ef", "ab"], **engine)
    assert hits(run) == [0, 0, 0, hit]
    assert run.metrics()["cpu_loaded_tokens"] == hit
    assert steps(run)[-1] == (0, 9 - hit)


@pytest.mark.parametrize(("gpu", "pcie_gb_s"), [("l40s", 32), ("h100-sxm", 64)])
def test_only_what_the_gpu_lacks_is_loaded_and_that_takes_time(prompts, gpu, pcie_gb_s):
    # The second request evicts b, and leaves a.
    run = prompts(
        [9, 7, 9], 1, [0, 10, 20], ["ab", "c", "ab"], gpu=gpu, kv_cache_tokens=16, kv_offloading_size=1
    )
    assert (hits(run), run.metrics()["cpu_loaded_tokens"]) == ([0, 0, 8], 4)
    assert times(run, "first_token")[2] == pytest.approx(21 + BLOCK_BYTES / (0.8e9 * pcie_gb_s), abs=1e-6)


def test_others_step_during_a_load(prompts):
    ids = ["ab", "cdef", "", "ab"]
    run = prompts(
        [9, 19, 1, 9], [1, 1, 4, 1], [0, 5, 10, 10.5], ids, kv_cache_tokens=24, kv_offloading_size=1
    )
    assert steps(run)[2:] == [(0, 1), (1, 0), (1, 1), (1, 0)]


def test_the_cpu_does_not_enlarge_the_running_batch(prompts):
    run = prompts([9, 9], 2, 0, ["ab", "cd"], kv_cache_tokens=16, kv_offloading_size=1)
    assert times(run, "first_token") == [1, 3]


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
        (lambda: sim.Prefixes([1, 2]), "a list of numbers or strings"),
        (lambda: sim.Traffic([1, 2], 1, prefixes=sim.Prefixes(["a"])), "all 2 requests"),
        (lambda: caching(sim.Traffic([512], 1, prefixes=sim.Prefixes(["ab"]))), "2 prefix ids, too many"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
