"""A server that is sent its requests one at a time, against `simulate` and across the engines."""

import numpy as np
import pandas as pd
import pytest

from hwbed import InputError, sim
from hwbed.methods import batching
from hwbed.sim.live import LiveServer


def traffic_of(count):
    rng = np.random.default_rng(0)
    inputs, arrival_s = rng.integers(1, 900, count), rng.exponential(0.02, count).cumsum().round(2)
    inputs[3] = 900_000  # too long
    return sim.Traffic(inputs, rng.integers(1, 40, count), arrival_s=arrival_s)


def capped(server, traffic, policy, backend):
    live, seen, sent = LiveServer(server, traffic, policy, backend=backend), [], np.zeros(len(traffic), bool)
    for request in range(len(traffic)):
        seen.append((live.answers(request), live.in_flight, live.waiting))
        if request != 3 and live.in_flight < 8:
            live.send(request)
            sent[request] = True
    return seen, sent, live.finish()


@pytest.mark.parametrize(
    ("scheduler", "engine"),
    [
        ("default", {}),
        ("eb", {"kv_cache_tokens": 2048, "max_model_len": 1024}),
        ("mb", {"pipeline_parallel_size": 2}),
    ],
)
def test_a_live_server_gives_what_simulate_does_and_nothing_early(scheduler, engine):
    server, policy = sim.deploy("h100-sxm", "qwen3-8b", **engine), batching.scheduler(scheduler)
    traffic = traffic_of(80)
    (seen, sent, run), reference = (capped(server, traffic, policy, name) for name in ("numba", "simpy"))
    assert seen == reference[0] and 20 < sent.sum() < 75 and max(each[2] for each in seen) > 0
    whole = sim.simulate(server, traffic[sent], policy)
    for each in (run, reference[2]):
        pd.testing.assert_frame_equal(each.requests(), whole.requests(), check_exact=True)
        assert each.metrics() == whole.metrics() and all(each.invariants().values())
    table = whole.requests().set_index(np.flatnonzero(sent))
    due = np.searchsorted(traffic.arrival_s, table["finished_s"])
    told = {answer.request: now for now, each in enumerate(seen) for answer in each[0]}
    assert told == {request: now for request, now in zip(table.index, due, strict=True) if now < 80}
    first = next(each[0][0] for each in seen if each[0])
    times = table.loc[first.request]
    assert first[1:] == pytest.approx(
        [times[name] - times["sent_s"] for name in ("first_token_s", "finished_s")]
    )


def test_a_live_server_refuses_what_it_cannot_do():
    server, policy = sim.deploy("h100-sxm", "qwen3-8b"), batching.scheduler("default")
    live = LiveServer(server, traffic_of(9), policy)
    assert live.finish() is None
    live.send(5)
    for request, message in ((3, "too long"), (4, "in the past"), (5, "in the past")):
        with pytest.raises(InputError, match=message):
            live.send(request)
    with pytest.raises(InputError, match="arrival times"):
        LiveServer(server, sim.Traffic([1], [1]), policy)
