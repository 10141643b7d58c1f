"""Data-parallel ranks: each has its own queue, budget and cache, and all step together."""

import pytest
from engine_cases import ROUTED, hits, linear_steps, steps, times

from hwbed import sim

TWO = {"model": ROUTED, "gpu": "h200-sxm", "data_parallel_size": 2}


def test_a_request_stays_in_its_ranks_queue(serve):
    # The third goes to the first rank, and waits there though the second is soon idle.
    run = serve(sim.Traffic([1] * 3, [5, 1, 1]), max_num_seqs=1, **TWO)
    assert times(run, "first_token") == [1, 1, 6]


def test_a_request_goes_to_the_rank_with_the_fewest(serve):
    run = serve(sim.Traffic([1] * 3, [5, 1, 1], arrival_s=[0, 0, 1.5]), max_num_seqs=1, **TWO)
    assert times(run, "first_token") == [1, 1, 3]


def test_each_rank_has_its_own_budget(serve):
    assert steps(serve(sim.Traffic([25], 1), max_num_batched_tokens=10, **TWO)) == [(0, 10), (0, 10), (0, 5)]
    assert steps(serve(sim.Traffic([25, 12], 1), max_num_batched_tokens=10, **TWO)) == [
        (0, 20),
        (0, 12),
        (0, 5),
    ]


def test_a_request_must_fit_in_one_ranks_memory(serve):
    # vLLM keeps one block back, and the only output token takes no KV.
    run = serve(sim.Traffic([1024, 1025, 1024], 1), kv_cache_tokens=1024 + 16, **TWO)
    assert run.served.tolist() == [True, False, True]
    assert steps(run) == [(0, 2048)]


def test_a_step_lasts_as_long_as_its_slowest_rank(serve):
    run = serve(sim.Traffic([600, 1000], 1), server=linear_steps(token_s=0.001, **TWO))
    assert times(run, "finished") == [2, 2]


def test_a_long_prompt_on_one_rank_stalls_the_decodes_of_all(serve):
    server = linear_steps(layers_s=0.007, token_s=8e-6, **TWO | {"data_parallel_size": 4})
    run = serve(sim.Traffic([1, 1, 1, 16_000], [50, 50, 50, 1], arrival_s=[0, 0, 0, 0.1]), server=server)
    assert [step for step in steps(run)[1:] if step[1]] == [(3, 8192), (3, 7808)]
    assert run.metrics()["median_itl_ms"] == pytest.approx(7.008, rel=1e-3)
    assert run.metrics()["p99_itl_ms"] == pytest.approx(7 + 8192 * 8e-3, rel=1e-3)


@pytest.mark.parametrize(("drafts", "second"), [(None, (1, 5)), ({"method": "eagle3"}, (0, 5))])
def test_with_speculation_no_rank_of_sglang_decodes_while_another_prefills(serve, drafts, second):
    engine = TWO | {"stack": "sglang", "async_scheduling": False, "speculative_config": drafts}
    assert steps(serve(sim.Traffic([3, 5], [9, 1], arrival_s=[0, 0.5]), **engine))[:2] == [(0, 3), second]


@pytest.mark.parametrize(("slots", "running"), [(None, 48), (40, 80)])
def test_with_speculation_sglangs_ranks_share_48_slots_by_default(serve, slots, running):
    engine = TWO | {"stack": "sglang", "speculative_config": {"method": "eagle3"}, "max_num_seqs": slots}
    run = serve(sim.Traffic([1] * 100, 3), **engine)
    assert run.peak_running == running
    assert any("at most 48" in note for note in run.deployment.notes) == (slots is None)


@pytest.mark.parametrize(
    ("router", "expected"), [("least-loaded", [0, 0, 8, 8]), ("prefix-aware", [0, 8, 8, 8])]
)
def test_each_rank_has_its_own_cache_and_ties_rotate(prompts, router, expected):
    run = prompts([9] * 4, 1, [0, 10, 20, 30], ["ab"] * 4, fleet=sim.Fleet(router=router), **TWO)
    assert hits(run) == expected
