"""vLLM's rules and the benchmark's metrics, on cases small enough to work out on paper."""

import numpy as np
import pytest
from engine_cases import MB, one_second_steps, steps, times

from hwbed import InputError, sim
from hwbed.methods import batching
from hwbed.sim.engine.reference.rank import Rank


def test_the_last_chunk_emits_the_first_token(serve):
    run = serve(sim.Traffic([25], [3]), max_num_batched_tokens=10)
    assert steps(run) == [(0, 10), (0, 10), (0, 5), (1, 0), (1, 0)]
    assert (times(run, "first_token"), times(run, "finished")) == ([3], [5])


def test_running_requests_take_the_budget_first(serve):
    run = serve(sim.Traffic([4, 20], [4, 1]), max_num_batched_tokens=10)
    assert steps(run) == [(0, 10), (1, 9), (1, 5), (1, 0)]


def test_slots_limit_admission(serve):
    assert times(serve(sim.Traffic([1] * 3, [2] * 3), max_num_seqs=2), "first_token") == [1, 1, 3]


def test_the_newest_is_preempted_and_recomputes_its_output(serve):
    # Four usable blocks of four tokens. At nine tokens the first request needs a third block.
    run = serve(sim.Traffic([7, 7, 1], [4, 4, 1], arrival_s=[0, 0, 1.5]), block_size=4, kv_cache_tokens=20)
    assert steps(run) == [(0, 14), (2, 0), (1, 0), (1, 0), (0, 9 + 1), (1, 0)]
    assert run.requests()["preemptions"].tolist() == [0, 1, 0]
    assert times(run, "first_token") == [1, 1, 5]  # TTFT stands, and the third does not overtake.
    assert run.percentiles([100])["itl_ms"][0] == pytest.approx(3000, rel=3e-4)


@pytest.mark.parametrize(("reserve", "second_step"), [(False, (1, 7)), (True, (1, 0))])
def test_admission_checks_the_chunk_or_the_whole_prompt(serve, reserve, second_step):
    engine = {"block_size": 4, "kv_cache_tokens": 24, "max_num_batched_tokens": 8}
    assert (
        steps(serve(sim.Traffic([8, 16], [3, 1]), scheduler_reserve_full_isl=reserve, **engine))[1]
        == second_step
    )


def test_closed_loop_clients_send_when_one_finishes(serve):
    run = serve(sim.Traffic([1] * 5, [2, 5, 1, 1, 1], concurrency=[2, 2, 2, 1, 3]))
    assert times(run, "sent") == [0, 0, 2, 5, 5]
    # The third misses the step that starts as it is sent. The last two find the server idle.
    assert times(run, "first_token") == [1, 1, 4, 6, 6]


def test_eb_refills_at_its_threshold_and_prefill_first_at_once(serve):
    traffic = sim.Traffic([5] * 6, [2, 4, 6, 6, 2, 2])
    eb = steps(serve(traffic, batching.scheduler("eb", theta=0.5), max_num_seqs=4))
    assert eb == [(0, 20), (4, 0), (3, 0), (3, 0), (0, 10), (4, 0), (2, 0)]
    eager = steps(serve(traffic, batching.scheduler("prefill-first"), max_num_seqs=4))
    assert eager[:5] == [(0, 20), (4, 0), (0, 5), (4, 0), (0, 5)]


def test_requests_that_cannot_be_served_fail_and_are_counted(serve):
    # 16 usable tokens of KV hold a request of 17, whose last token takes none.
    traffic = sim.Traffic([5, 0, 10, 10, 10], [0, 5, 11, 8, 7], concurrency=1)
    run = serve(traffic, max_model_len=20, block_size=4, kv_cache_tokens=20)
    assert run.requests()["failed"].tolist() == [True, True, True, True, False]
    assert [run.metrics()[key] for key in ("completed", "failed", "total_input_tokens")] == [1, 4, 10]
    for warning, cause in zip(
        run.warnings(), ["no output", "no input", "limit of 20", "17 that the KV"], strict=True
    ):
        assert cause in warning


def test_a_run_in_which_everything_fails(serve):
    run = serve(sim.Traffic([5], [0]))
    assert (run.metrics()["failed"], run.metrics()["request_throughput"]) == (1, 0)
    assert np.isnan(run.metrics()["p99_ttft_ms"])
    assert all(run.invariants().values())


def test_metrics_follow_their_definitions(monkeypatch):
    token_ns, emit = {}, Rank.emit

    def watched(self, request, now_ns):
        token_ns.setdefault(request.index, []).append(now_ns)
        emit(self, request, now_ns)

    monkeypatch.setattr(Rank, "emit", watched)
    rng = np.random.default_rng(0)
    sent_s = 5 + np.cumsum(rng.exponential(0.05, 300))
    traffic = sim.Traffic(rng.integers(1, 900, 300), rng.integers(1, 60, 300), arrival_s=sent_s)
    deployment = sim.deploy("l40s", "qwen3-8b", kv_cache_tokens=6000)
    sim.simulate(deployment, traffic, MB, backend="simpy")
    metrics = sim.simulate(deployment, traffic, MB).metrics()

    token_ms = [np.array(token_ns[index]) / 1e6 for index in range(300)]
    expected = {
        "ttft": [tokens[0] for tokens in token_ms] - sent_s * 1e3,
        "e2el": [tokens[-1] for tokens in token_ms] - sent_s * 1e3,
        "tpot": [np.diff(tokens).mean() for tokens in token_ms if len(tokens) > 1],
        "itl": np.concatenate([np.diff(tokens) for tokens in token_ms]),
    }
    assert metrics["preemptions"] > 0
    assert len(expected["tpot"]) < 300
    for name, values in expected.items():
        assert metrics[f"mean_{name}_ms"] == pytest.approx(np.mean(values))
        ours = metrics[f"median_{name}_ms"], metrics[f"p99_{name}_ms"]
        assert ours == pytest.approx(np.percentile(values, [50, 99]), rel=2.5e-4 if name == "itl" else 1e-6)
    duration_s = max(tokens[-1] for tokens in token_ms) / 1e3 - sent_s[0]
    assert metrics["output_throughput"] == pytest.approx(sum(map(len, token_ms)) / duration_s)


def test_one_slot_is_an_mg1_queue():
    """The mean wait is Pollaczek and Khinchine's. Its standard error here is about 0.6%."""
    rng, rate, count = np.random.default_rng(0), 0.1, 400_000
    service_s = rng.integers(1, 10, count)
    traffic = sim.Traffic(np.ones(count), service_s, arrival_s=np.cumsum(rng.exponential(1 / rate, count)))
    wait_s = sim.simulate(one_second_steps(max_num_seqs=1), traffic, MB).metrics()["mean_ttft_ms"] / 1e3 - 1
    assert wait_s == pytest.approx(rate * np.mean(np.arange(1, 10) ** 2) / (2 * (1 - rate * 5)), rel=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_tokens": []}, "a length for each"),
        ({"output_tokens": [1, -1]}, "request 1 has -1"),
        ({"output_tokens": [1, np.nan]}, "request 1 has nan"),
        ({"output_tokens": [1, 1.5]}, "whole numbers"),
        ({"output_tokens": [1, 1, 1]}, "each of the 2"),
        ({"arrival_s": [2, 1]}, "in order"),
        ({"concurrency": 0}, "from 1"),
        ({"concurrency": 1, "arrival_s": [0, 1]}, "not both"),
    ],
)
def test_bad_traffic(arguments, message):
    with pytest.raises(InputError, match=message):
        sim.Traffic(**{"input_tokens": [1, 1], "output_tokens": [1, 1], **arguments})
