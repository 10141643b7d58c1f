"""What surrounds the steps: the API server's queue, asynchronous scheduling, streaming and CUDA graphs."""

import numpy as np
import pytest
from engine_cases import MB, linear_steps, times

from hwbed import sim
from hwbed.sim.cost.step import FrontCost


def test_a_burst_passes_the_api_server_one_at_a_time(serve):
    server = linear_steps(layers_s=0.001, front=FrontCost(request_s=0.1, token_s=0.01, latency_s=0.5))
    run = serve(sim.Traffic([10, 30, 10], 1), server=server)
    assert times(run, "first_token") == [0.701, 1.101, 1.301]


def test_requests_sent_together_are_all_parsed_before_the_first_goes_on(serve):
    server = linear_steps(layers_s=0.001, front=FrontCost(0.1, 0.0, 0.0, template_s=1.0))
    run = serve(sim.Traffic([1] * 5, 1, arrival_s=[0, 0, 0, 10, 10.5]), server=server)
    assert times(run, "first_token") == [3.101, 3.101, 3.301, 11.101, 12.201]


@pytest.mark.parametrize(
    ("stack", "model", "parses"),
    [
        ("vllm-0.10.2", "qwen3-8b", False),
        ("vllm-0.11.0", "qwen3-8b", True),
        ("vllm-0.11.0", "gpt-oss-20b", False),
        ("vllm-0.11.1", "qwen3-8b", False),
    ],
)
def test_one_release_parses_the_chat_template_for_each_request(stack, model, parses):
    assert (sim.deploy("h100-sxm", model, stack=stack).cost.front.template_s > 0) == parses


def test_the_api_server_is_an_md1_queue():
    """The mean wait's standard error here is about 1%."""
    rng, count, service_s, load = np.random.default_rng(0), 200_000, 0.01, 0.6
    traffic = sim.Traffic(np.ones(count), 1, arrival_s=np.cumsum(rng.exponential(service_s / load, count)))
    run = sim.simulate(linear_steps(layers_s=1e-6, front=FrontCost(service_s, 0.0, 0.0)), traffic, MB)
    wait_s = run.metrics()["mean_ttft_ms"] / 1e3 - service_s
    assert wait_s == pytest.approx(load * service_s / (2 * (1 - load)), rel=0.035)


def test_more_api_servers_share_the_work():
    one, four = (sim.deploy("l40s", "qwen3-8b", api_server_count=n).cost.front for n in (1, 4))
    assert four == pytest.approx((one.request_s / 4, one.token_s / 4, one.latency_s, 0.0))


@pytest.mark.parametrize(("asynchronous", "first_token_s"), [(False, 3), (True, 4)])
def test_asynchronous_scheduling_costs_a_busy_server_one_more_step(serve, asynchronous, first_token_s):
    run = serve(sim.Traffic([1] * 3, [6, 1, 1], arrival_s=[0, 1.5, 20]), async_scheduling=asynchronous)
    assert times(run, "first_token") == [1, first_token_s, 21]


def test_the_stream_interval_groups_the_tokens_after_the_first(serve):
    run = serve(sim.Traffic([1], [10]), stream_interval=4)
    assert (times(run, "first_token"), times(run, "finished")) == ([1], [10])
    assert run.percentiles([0, 50, 100])["itl_ms"].tolist() == pytest.approx([1000, 4000, 4000], rel=3e-4)
    assert (run.metrics()["mean_itl_ms"], run.metrics()["mean_tpot_ms"]) == pytest.approx((3000, 1000))


def test_a_step_is_padded_to_the_next_graph(serve):
    def tokens_run(**engine):
        traffic = sim.Traffic([1, 2, 3, 5, 9, 249, 257, 500, 513], 1, concurrency=1)
        timeline = serve(traffic, server=linear_steps(layers_s=0.0, token_s=1.0, **engine)).timeline()
        return (timeline["end_s"] - timeline["start_s"]).round().tolist()

    assert tokens_run() == [1, 2, 4, 8, 16, 256, 272, 512, 513]
    assert tokens_run(max_num_seqs=4) == [1, 2, 4, 8, 9, 249, 257, 500, 513]
    assert tokens_run(enforce_eager=True) == [1, 2, 3, 5, 9, 249, 257, 500, 513]
