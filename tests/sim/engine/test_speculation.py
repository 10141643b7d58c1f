"""Speculative decoding, by the rules of vLLM's scheduler."""

import numpy as np
import pytest
from engine_cases import steps, times, used_pages

from hwbed import load_model, sim


def drafting(drafts, method="eagle", **more):
    return {"speculative_config": {"method": method, "num_speculative_tokens": drafts, **more}}


def test_a_step_gives_the_accepted_drafts_and_one_more_up_to_the_output_limit(serve):
    run = serve(sim.Traffic([5], [8]), **drafting(2, acceptance_length=3))
    assert run.timeline()["emitted_tokens"].tolist() == [1, 4, 7, 8]
    # As in `vllm bench serve`, TPOT is for a token and ITL for a streamed chunk.
    assert run.metrics()["mean_tpot_ms"] == pytest.approx(3000 / 7)
    assert run.metrics()["mean_itl_ms"] == pytest.approx(1000)


@pytest.mark.parametrize(
    ("given", "chances"),
    [
        ({"acceptance_rates": [0.7, 0.48, 0.29]}, [0.3, 0.22, 0.19, 0.29]),
        ({"acceptance_length": 2.25}, [0, 0.75, 0.25, 0]),
    ],
)
def test_the_steps_of_a_request_are_those_of_independent_draws(serve, given, chances):
    """`chances` are of 1 to 4 tokens in a step. The count of steps is then a renewal process."""
    tokens, requests = 30, 600
    sums, unfinished = np.array([1.0]), []
    for _ in range(tokens + 1):
        unfinished.append(sums[:tokens].sum())
        sums = np.convolve(sums, [0, *chances])
    counts, odds = np.arange(1, tokens + 1), -np.diff(unfinished)
    mean = odds @ counts
    variance = odds @ (counts - mean) ** 2

    traffic = sim.Traffic([1] * requests, tokens + 1)
    run = serve(traffic, gpu="h200-sxm", **drafting(3, **given))
    taken = np.array(times(run, "finished")) - 1
    assert taken.mean() == pytest.approx(mean, abs=3.5 * np.sqrt(variance / requests))
    assert taken.var() == pytest.approx(variance, rel=3.5 * np.sqrt(2 / requests))
    length = np.dot(chances, [1, 2, 3, 4])  # Each request's last step is cut short.
    assert run.metrics()["spec_decode_acceptance_length"] == pytest.approx(length, rel=0.04)


def test_drafts_take_the_budget_whether_or_not_they_are_accepted(serve):
    run = serve(sim.Traffic([1, 30], [3, 1]), max_num_batched_tokens=10, **drafting(3, acceptance_length=1))
    assert steps(run) == [(0, 10), (1, 6), (1, 6), (0, 9)]


def test_the_last_decode_gets_what_is_left_of_the_budget(serve):
    # The three get 4, 4 and 2 tokens, until the first two finish.
    run = serve(sim.Traffic([1] * 3, 9), max_num_batched_tokens=10, **drafting(3, acceptance_length=4))
    assert run.timeline()["emitted_tokens"].tolist() == [3, 13, 23, 27]


def test_a_draft_model_takes_one_more_token_for_each_request(serve):
    config = drafting(3, "draft_model", model="qwen3-0.6b", acceptance_length=4)
    run = serve(sim.Traffic([1] * 3, 9), stack="vllm-0.15", max_num_batched_tokens=10, **config)
    assert times(run, "finished") == [3, 3, 5]


@pytest.mark.parametrize(("method", "blocks"), [("ngram", [2, 2, 3]), ("eagle", [2, 3, 3])])
def test_kv_covers_the_drafts_and_a_drafters_lookahead(serve, method, blocks):
    # The first decode has 5 + 3 tokens, and a drafter looks 2 further. Rejected drafts leave nothing.
    run = serve(sim.Traffic([5], [3]), block_size=4, **drafting(2, method, acceptance_length=1))
    assert used_pages(run) == blocks


def test_a_drafters_weights_and_kv():
    def added(model, gpus=1, **config):
        plain, server = (
            sim.deploy("b300-sxm", model, tensor_parallel_size=gpus, **it) for it in ({}, config)
        )
        return server.memory.drafter, (server.page_bytes - plain.page_bytes) / 64

    hidden, mlp = 4096, 3 * 4096 * 14336
    layer = 2 * hidden**2 + 2 * hidden * 1024 + mlp
    assert added("llama-3.1-8b", **drafting(2, "ngram")) == (0, 0)
    assert added("llama-3.1-8b", **drafting(2)) == (2 * (layer + 2 * hidden**2), 4096)
    third = layer + hidden * 6144 + 3 * hidden**2 + 32_000 * hidden
    assert added("llama-3.1-8b", **drafting(2, "eagle3")) == (2 * third, 4096)
    weights, kv = added("qwen3-8b", **drafting(2, "draft_model", model="qwen3-0.6b"))
    assert (weights, kv) == (pytest.approx(load_model("qwen3-0.6b").weight_bytes, rel=0.01), 28 * 4096)
    weights, kv = added("deepseek-v3", 8, **drafting(1, "mtp"))
    assert 1 < weights / (256 * 3 * 7168 * 2048 / 8) < 1.2  # One layer's experts, and the little beside them.
    assert kv == 1152
