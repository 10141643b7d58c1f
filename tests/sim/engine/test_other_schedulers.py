"""SGLang's and TensorRT-LLM's own schedulers."""

import numpy as np
import pytest
from engine_cases import MB, MODELS, steps, times

from hwbed import sim

SGLANG = {"stack": "sglang", "async_scheduling": False}
TRTLLM = {"stack": "trtllm", "async_scheduling": False, "block_size": 1}


def test_sglang_runs_a_prefill_alone_and_decodes_wait(serve):
    traffic = sim.Traffic([4, 25], [3, 2], arrival_s=[0, 0.5])
    run = serve(traffic, max_num_batched_tokens=10, **SGLANG)
    assert steps(run) == [(0, 4), (0, 10), (0, 10), (0, 5), (2, 0), (1, 0)]
    assert steps(serve(traffic, MB, max_num_batched_tokens=10, **SGLANG))[1] == (1, 9)


@pytest.mark.parametrize(("output", "starts_at_once"), [(44, True), (48, False)])
def test_sglang_sets_aside_its_own_output_and_seven_tenths_of_the_others(serve, output, starts_at_once):
    # Of 100 tokens, the prompts take 20 and the first request is granted 0.7 x 50. That leaves 45.
    traffic = sim.Traffic([10, 10], [51, output], arrival_s=[0, 0.5])
    assert (times(serve(traffic, kv_cache_tokens=101, **SGLANG), "first_token")[1] == 2) == starts_at_once


def test_sglang_grants_less_with_every_step(serve):
    done = np.arange(600)
    share = 0.7 * (1 - 0.86 * done / 600)
    first_fit = np.argmax(1200 - 10 - done >= 600 + share * (1000 - done))
    run = serve(sim.Traffic([10, 599], [1001, 2], arrival_s=[0, 0.5]), kv_cache_tokens=1201, **SGLANG)
    assert first_fit > 200
    assert times(run, "first_token")[1] == pytest.approx(first_fit + 2, abs=4)


def test_sglang_retracts_the_request_with_the_least_output(serve):
    run = serve(sim.Traffic([10, 10], [51, 44], arrival_s=[0, 2.5]), kv_cache_tokens=101, **SGLANG)
    assert run.requests()["preemptions"].tolist() == [0, 1]


@pytest.mark.parametrize(("output", "first_token_s"), [(31, 1), (32, 52)])
def test_trtllm_starts_a_request_only_if_all_can_finish(serve, output, first_token_s):
    # The first request ends with 60 tokens of KV, of 100.
    run = serve(sim.Traffic([10, 10], [51, output]), kv_cache_tokens=101, **TRTLLM)
    assert times(run, "first_token") == [1, first_token_s]


@pytest.mark.parametrize("model", ["dense", "sliding", "recurrent"])
@pytest.mark.parametrize("drafts", [0, 3])
def test_trtllm_never_evicts(serve, model, drafts):
    rng = np.random.default_rng(0)
    traffic = sim.Traffic(rng.integers(1, 30, 60), rng.integers(1, 25, 60))
    engine = {"model": MODELS[model], "gpu": "h200-sxm", "block_size": 4, "kv_cache_tokens": 160}
    if drafts:
        engine["speculative_config"] = {"method": "mtp", "num_speculative_tokens": drafts}
    assert serve(traffic, **TRTLLM | engine).metrics()["preemptions"] == 0
    assert serve(traffic, **engine).metrics()["preemptions"] > 0  # vLLM does, on the same memory.


def test_trtllm_sets_room_aside_for_drafts_too(serve):
    # Each request ends with 19 tokens of KV, and 3 drafts and their lookahead take 6 more.
    drafting = {"method": "eagle3", "num_speculative_tokens": 3, "acceptance_length": 1}
    for room, first_token_s in [(50, 1), (49, 11)]:
        run = serve(
            sim.Traffic([10, 10], 10), kv_cache_tokens=room + 1, speculative_config=drafting, **TRTLLM
        )
        assert (times(run, "first_token"), run.metrics()["preemptions"]) == ([1, first_token_s], 0)


def test_trtllm_keeps_a_prompt_whole(serve):
    traffic, engine = sim.Traffic([6, 6, 9], [3, 1, 1]), TRTLLM | {"max_num_batched_tokens": 10}
    assert steps(serve(traffic, **engine)) == [(0, 6), (1, 6), (1, 9)]
    assert steps(serve(traffic, enable_chunked_prefill=True, **engine))[0] == (0, 10)


def test_a_prompt_that_the_decodes_leave_no_room_for_is_chunked_even_so(serve):
    """This departs from TensorRT-LLM, where it would wait until the decodes had finished."""
    traffic = sim.Traffic([1, 10], [4, 1], arrival_s=[0, 0.5])
    assert steps(serve(traffic, max_num_batched_tokens=10, **TRTLLM)) == [(0, 1), (1, 9), (1, 1), (1, 0)]


def test_a_prompt_that_trtllm_would_refuse_is_named(serve):
    run = serve(sim.Traffic([25], [1]), max_num_batched_tokens=10, **TRTLLM)
    assert any("real server refuses" in warning for warning in run.warnings())
