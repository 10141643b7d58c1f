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
        ({"enable_prefix_caching": True}, 2),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, 3),
    ],
)
def test_a_state_takes_the_same_pages_at_any_length(serve, engine, states):
    run = serve(sim.Traffic([4, 400], 1, concurrency=1), model=RECURRENT, **RULES, **engine)
    assert used_pages(run) == [1 + 3 * states, 100 + 3 * states]


def test_states_limit_the_batch_of_short_requests(serve):
    # Of ten pages one is kept back, and a request takes one for its keys and three for its states.
    run = serve(sim.Traffic([1] * 5, 2), model=RECURRENT, kv_cache_memory_bytes=10 * 7 * 4 * 4096, **RULES)
    assert times(run, "first_token") == [1, 1, 3, 3, 5]


@pytest.mark.parametrize("model", [SLIDING, CHUNKED, RECURRENT], ids=["sliding", "chunked", "recurrent"])
def test_hybrids_find_their_prefixes(prompts, model):
    run = prompts([22, 22, 22], 1, [0, 10, 20], ["abcde", "abcde", "abx"], model=model, **RULES)
    assert hits(run) == [0, 20, 8]
    assert steps(run) == [(0, 22), (0, 2), (0, 14)]


def test_a_hit_in_sliding_layers_takes_only_the_window(prompts):
    run = prompts([22, 22], 1, [0, 10], ["abcde"] * 2, model=SLIDING, **RULES)
    assert used_pages(run) == [6 + 6, 6 + 3]


def test_a_large_state_coarsens_the_hits(serve):
    # Qwen3.5's state of 2,146,304 bytes a layer takes the room of 1,048 tokens, or 17 blocks of 64.
    traffic = sim.Traffic([3000] * 2, 1, concurrency=1, prefixes=sim.Prefixes(["abcde"] * 2))
    run = serve(traffic, model="qwen3.5-35b-a3b", gpu="h200-sxm", stack="vllm", enable_prefix_caching=True)
    assert hits(run) == [0, 2 * 1088]
