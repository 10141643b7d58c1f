"""Sliding, chunked-local and recurrent layers, by the rules of vLLM's KV managers.

A page here is a block of four tokens in one group of layers.
"""

import pytest
from engine_cases import DENSE, STATE, hits, reshaped, steps, times, used_pages

from hwbed import sim

SLIDING = reshaped(DENSE, (14, {}), (14, {"window": 8}))
CHUNKED = reshaped(DENSE, (14, {}), (14, {"window": 16, "chunked": True}))
RECURRENT = reshaped(DENSE, (7, {}), (21, {"recurrence": STATE}))
RULES = {"stack": "vllm-0.19", "async_scheduling": False, "block_size": 4}
NEWEST = RULES | {"stack": "vllm"}
PAGE_BYTES = 7 * 4 * 4096  # of RECURRENT


def test_sliding_layers_hold_the_chunk_and_then_only_their_window(serve):
    run = serve(sim.Traffic([32], [6]), model=SLIDING, max_num_batched_tokens=16, **RULES)
    # With c tokens computed, floor((c - 7) / 4) blocks are freed. c is 0, 16, and then 32 to 36.
    assert used_pages(run) == [4 + 4, 8 + 6, 9 + 3, 9 + 3, 9 + 3, 9 + 2, 10 + 3]


def test_a_request_far_longer_than_the_memory_runs_if_every_layer_slides(serve):
    model = reshaped(DENSE, (28, {"window": 8}))
    run = serve(sim.Traffic([100], [100]), model=model, max_num_batched_tokens=8, kv_cache_tokens=24, **RULES)
    assert (run.metrics()["completed"], run.metrics()["preemptions"]) == (1, 0)


def test_chunked_layers_drop_each_stretch_as_it_ends(serve):
    run = serve(sim.Traffic([30], [4]), model=CHUNKED, max_num_batched_tokens=12, **RULES)
    assert used_pages(run) == [3 + 3, 6 + 6, 8 + 4, 8 + 4, 8 + 4, 9 + 1]


def test_the_last_group_is_padded(serve):
    # Ten full layers and eighteen sliding ones cost as ten and twenty.
    server = {"model": reshaped(DENSE, (10, {}), (18, {"window": 8})), **RULES}
    run = serve(sim.Traffic([4], [1]), **server)
    assert used_pages(run)[0] * run.deployment.page_bytes == 30 * 4 * 4096


@pytest.mark.parametrize(
    ("engine", "states"),
    [
        ({}, 1),
        ({"enable_prefix_caching": True}, 1),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, 3),
    ],
)
def test_a_state_takes_the_same_pages_at_any_length(serve, engine, states):
    run = serve(sim.Traffic([4, 400], 1, concurrency=1), model=RECURRENT, **RULES, **engine)
    assert used_pages(run) == [1 + 3 * states, 100 + 3 * states]


def test_states_limit_the_batch_of_short_requests(serve):
    # Of ten pages one is kept back, and a request takes one for its keys and three for its states.
    run = serve(sim.Traffic([1] * 5, 2), model=RECURRENT, kv_cache_memory_bytes=10 * PAGE_BYTES, **RULES)
    assert times(run, "first_token") == [1, 1, 3, 3, 5]


def test_an_output_that_crosses_a_block_holds_the_state_there_for_the_cache(serve):
    run = serve(sim.Traffic([6], 5), model=RECURRENT, enable_prefix_caching=True, **RULES)
    assert used_pages(run) == [2 + 3, 2 + 3, 2 + 3, 3 + 6, 3 + 6]


@pytest.mark.parametrize("model", [SLIDING, CHUNKED], ids=["sliding", "chunked"])
def test_older_releases_cache_every_window(prompts, model):
    run = prompts([22, 22, 22], 1, [0, 10, 20], ["abcde", "abcde", "abx"], model=model, **RULES)
    assert hits(run) == [0, 20, 8]
    assert steps(run) == [(0, 22), (0, 2), (0, 14)]


@pytest.mark.parametrize("model", [SLIDING, CHUNKED, RECURRENT], ids=["sliding", "chunked", "recurrent"])
def test_a_hit_must_end_at_a_checkpoint(prompts, model):
    # The first leaves one after e. The third finds the keys of ab but none after them, and so leaves one.
    ids = ["abcde", "abcde", "abx", "aby", "abcdz"]
    run = prompts([22] * 5, 1, range(0, 50, 10), ids, model=model, **NEWEST)
    assert hits(run) == [0, 20, 0, 8, 8]


def test_blocks_that_are_computed_again_are_still_shared(prompts):
    engine = NEWEST | {"model": RECURRENT, "max_num_batched_tokens": 8}
    run = prompts([13, 17], [3, 1], [0, 1.5], ["abc", "abxy"], **engine)
    # The second shares ab from its first chunk, of seven tokens, although it starts from nothing.
    assert steps(run)[2:4] == [(1, 7), (1, 7)]
    assert used_pages(run)[2:4] == [(4 + 3) + 3, (4 + 3) + (2 + 3)]


@pytest.mark.parametrize(("model", "hit"), [(RECURRENT, 16), (SLIDING, 8)], ids=["recurrent", "sliding"])
def test_only_a_state_is_kept_at_the_end_of_an_answer(serve, model, hit):
    traffic = sim.Traffic([10, 25], [9, 1], conversation=0)
    assert hits(serve(traffic, model=model, enable_prefix_caching=True, **NEWEST)) == [0, hit]


@pytest.mark.parametrize(("pages", "hit"), [(25, 40), (24, 0)])
def test_a_cached_prompt_takes_its_keys_and_one_state(prompts, pages, hit):
    # The first leaves ten blocks and a state of three pages. The second takes 6 + 3, and leaves a state too.
    engine = NEWEST | {"model": RECURRENT, "kv_cache_memory_bytes": (pages + 1) * PAGE_BYTES}
    run = prompts([41, 21, 41], 1, [0, 10, 20], ["abcdefghij", "", "abcdefghij"], **engine)
    assert hits(run) == [0, 0, hit]


@pytest.mark.parametrize(("stack", "hit"), [("vllm", 0), ("sglang", 8)])
def test_a_full_pool_evicts_the_checkpoints_unless_they_have_one_of_their_own(prompts, stack, hit):
    # The first's output grows to take all but two of the 60 pages, and a checkpoint takes three.
    engine = NEWEST | {"model": RECURRENT, "stack": stack, "kv_cache_memory_bytes": 61 * PAGE_BYTES}
    run = prompts([9, 9], [200, 1], [0, 300], ["ab", "ab"], **engine)
    assert hits(run) == [0, hit]


def test_the_cpu_resumes_at_checkpoints_too_and_copies_one_state(prompts):
    engine = NEWEST | {"model": RECURRENT, "kv_cache_memory_bytes": 14 * PAGE_BYTES, "kv_offloading_size": 1}
    ids = ["abcde", "", "abcde", "", "abx"]
    run = prompts([21, 27, 21, 27, 21], 1, range(0, 50, 10), ids, **engine)
    assert hits(run) == [0, 0, 20, 0, 0]
    blocks = run.metrics()["cpu_loaded_tokens"] / 4
    assert times(run, "first_token")[2] == pytest.approx(21 + (blocks + 3) * PAGE_BYTES / 25.6e9, abs=1e-6)


def test_a_hit_in_sliding_layers_takes_only_the_window(prompts):
    run = prompts([22, 22], 1, [0, 10], ["abcde"] * 2, model=SLIDING, **RULES)
    assert used_pages(run) == [6 + 6, 6 + 3]


def test_a_large_state_coarsens_the_hits(serve):
    # Qwen3.5's state of 2,146,304 bytes a layer takes the room of 1,048 tokens, or 17 blocks of 64.
    traffic = sim.Traffic([3000] * 2, 1, concurrency=1, prefixes=sim.Prefixes(["abcde"] * 2))
    run = serve(traffic, model="qwen3.5-35b-a3b", gpu="h200-sxm", stack="vllm", enable_prefix_caching=True)
    assert hits(run) == [0, 2 * 1088]
