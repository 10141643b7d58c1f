"""Pipeline parallelism. The model has 28 layers, which take a second in all."""

import numpy as np
import pytest
from engine_cases import MB, linear_steps, steps, times

from hwbed import sim


@pytest.mark.parametrize("stages", [1, 2, 3, 7])
def test_a_lone_request_gains_nothing(serve, stages):
    run = serve(sim.Traffic([5], [4]), server=linear_steps(pipeline_parallel_size=stages, head_s=0.25))
    assert (times(run, "first_token"), times(run, "finished")) == ([1.25], [5])


def test_the_chunks_of_a_prompt_follow_each_other_at_once(serve):
    server = linear_steps(pipeline_parallel_size=4, max_num_batched_tokens=10)
    run = serve(sim.Traffic([40], [2]), server=server)
    assert run.timeline()["start_s"].round(6).tolist() == [0, 0.25, 0.5, 0.75, 1.75]
    assert times(run, "first_token") == [1.75]


@pytest.mark.parametrize(("head_s", "slowest_s"), [(0.0, 10 / 28), (0.2, 9 / 28 + 0.2)])
def test_the_slowest_stage_sets_the_throughput(serve, head_s, slowest_s):
    # The stages have 9, 10 and 9 layers, and the last has the head.
    server = linear_steps(pipeline_parallel_size=3, max_num_batched_tokens=10, head_s=head_s)
    run = serve(sim.Traffic([10] * 20, 1), server=server)
    assert times(run, "finished") == pytest.approx([1 + head_s + n * slowest_s for n in range(20)], abs=1e-5)


def test_as_many_batches_are_in_flight_as_there_are_stages(serve):
    # The second request waits for the first stage. The third waits for a batch to end, and joins the next.
    traffic = sim.Traffic([1] * 3, 3, arrival_s=[0, 0.1, 0.2])
    run = serve(traffic, server=linear_steps(pipeline_parallel_size=2))
    assert times(run, "first_token") == [1, 1.5, 2]
    assert times(run, "finished") == [3, 3.5, 4]


def test_batches_in_flight_share_the_slots(serve):
    traffic = sim.Traffic([1] * 2, 3, arrival_s=[0, 0.1])
    run = serve(traffic, server=linear_steps(pipeline_parallel_size=2, max_num_seqs=1))
    assert times(run, "first_token") == [1, 4]


@pytest.mark.parametrize(
    ("stack", "chunks"), [("vllm-0.34", [16_384, 3616]), ("vllm-0.35", [10_000, 5000, 4096, 904])]
)
def test_a_step_takes_its_share_of_the_waiting_prompts(serve, stack, chunks):
    server = linear_steps(stack=stack, pipeline_parallel_size=2, max_num_batched_tokens=16_384)
    assert steps(serve(sim.Traffic([20_000], [1]), server=server)) == [(0, tokens) for tokens in chunks]


@pytest.mark.parametrize(("ahead", "first_token_s"), [(False, 2), (True, 2.5)])
def test_a_batch_that_is_planned_ahead_leaves_new_requests_to_the_next(serve, ahead, first_token_s):
    # The third batch begins at 1 s, but was planned when the second was, at 0.1 s.
    server = linear_steps(stack="vllm", pipeline_parallel_size=2, async_scheduling=ahead)
    run = serve(sim.Traffic([1] * 3, 3, arrival_s=[0, 0.1, 0.2]), server=server)
    assert times(run, "first_token") == [1, 1.5, first_token_s]


def test_planning_ahead_keeps_one_batch_from_drawing_all_the_requests():
    # The wait for the largest batch is the longest, so most requests arrive during it.
    traffic = sim.Traffic([512] * 4000, np.random.default_rng(0).integers(64, 193, 4000), concurrency=512)
    spread = {}
    for ahead in (False, True):
        server = sim.deploy("h200-sxm", "qwen3-8b", pipeline_parallel_size=2, async_scheduling=ahead)
        table = sim.simulate(server, traffic, MB, timeline_rows=2**14).timeline()
        decodes = table["decodes"][table["completed"].between(2000, 3400)]
        spread[ahead] = decodes.std() / decodes.mean()
    assert spread[True] < 0.2 and spread[False] > 0.6
