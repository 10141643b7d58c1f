import os
import pickle

import numpy as np
import pytest
from scipy import stats

from hwbed import InputError
from hwbed.core.study import Context
from hwbed.methods.shared.closed_loop import RequestLengths
from hwbed.sim.traffic.lengths import Lengths
from hwbed.sim.traffic.workload import Workload

FIXED = {"input_tokens": 10, "output_tokens": 5}


def draw(context=None, **keys):
    return Workload(**keys).traffic(context or Context())


@pytest.mark.parametrize(
    ("lengths", "distribution"),
    [
        ({"uniform": [256, 768]}, stats.randint(256, 769)),
        ({"geometric": 200}, stats.geom(1 / 200)),
        ({"gamma": {"mean": 2000, "shape": 2}}, stats.gamma(2, scale=1000)),
        ({"lognormal": {"mean": 2000, "sigma": 0.8}}, stats.lognorm(0.8, scale=2000 / np.exp(0.32))),
    ],
)
def test_lengths_follow_scipys_distributions(lengths, distribution):
    drawn = Lengths(**lengths).sample(100_000, np.random.default_rng(0))
    points = distribution.ppf([0.05, 0.25, 0.5, 0.75, 0.95])
    # Four standard errors.
    assert (drawn[:, None] <= points).mean(axis=0) == pytest.approx(distribution.cdf(points), abs=0.0064)
    assert drawn.mean() == pytest.approx(distribution.mean(), abs=4 * distribution.std() / 316)


def test_uniform_lengths_reproduce_the_papers_workload():
    rng, lengths = np.random.default_rng(0), Lengths(uniform=[256, 768])
    assert [lengths.sample(4000, rng).sum() for _ in range(2)] == [2_056_428, 2_033_673]


@pytest.mark.parametrize("burstiness", [None, 0.25, 4])
def test_arrival_gaps_are_gamma_and_end_on_time(burstiness):
    arrival_s = draw(requests=20_000, rate=8, burstiness=burstiness, **FIXED).arrival_s
    shape = burstiness or 1
    assert arrival_s[-1] == pytest.approx(2500)
    assert stats.kstest(np.diff(arrival_s), stats.gamma(shape, scale=1 / 8 / shape).cdf).pvalue > 0.01


def test_phases_inherit_what_they_omit():
    phases = [{"requests": 2}, {"requests": 1, "concurrency": 9}, {"requests": 1, "output_tokens": 7}]
    traffic = draw(concurrency=3, phases=phases, **FIXED)
    assert (traffic.concurrency.tolist(), traffic.output_tokens.tolist()) == ([3, 3, 9, 3], [5, 5, 5, 7])
    arrival_s = draw(requests=100, phases=[{"rate": 10}, {"rate": 50}], **FIXED).arrival_s
    assert arrival_s[[99, 199]] == pytest.approx([10, 12])


def test_each_purpose_seed_and_repeat_has_its_own_stream():
    def outputs(context=None, **keys):
        return draw(
            context, **{"requests": 50, **FIXED, "output_tokens": {"geometric": 99}, **keys}
        ).output_tokens.tolist()

    assert outputs() == outputs(rate=3, input_tokens={"geometric": 9})
    assert len({tuple(outputs(context)) for context in (Context(), Context(seed=1), Context(repeat=1))}) == 3


def test_a_traces_settings_are_needed_only_for_what_is_used(tmp_path):
    trace = tmp_path / "t.csv"
    trace.write_text("input_tokens,output_tokens,time\n1,4,2000\n2,5,0\n")
    with pytest.raises(InputError, match="time_unit"):
        draw(trace=trace)
    assert draw(trace=trace, concurrency=2).input_tokens.tolist() == [2, 1]
    assert sorted(RequestLengths(trace=trace).draw(Context()).input_tokens) == [1, 2]
    for unit, last_s in (("ms", 2), ("s", 2000)):  # The second must not be the first, remembered.
        workload = Workload(trace={"file": trace, "time_unit": unit})
        for same in (pickle.loads(pickle.dumps(workload)), Workload(**workload.model_dump())):
            assert same.traffic(Context()).arrival_s.tolist() == [0, last_s]
    assert Workload(trace=trace).model_dump()["trace"] == str(trace)


def test_a_trace_gives_lengths_and_by_default_times(tmp_path):
    trace = tmp_path / "t.csv"
    trace.write_text("input_tokens,output_tokens,arrival_s\n1,4,0\n2,5,10\n3,6,30\n")
    assert draw(trace=trace, speedup=10).arrival_s.tolist() == [0, 1, 3]
    assert draw(trace=trace, requests=2).input_tokens.tolist() == [1, 2]
    assert draw(trace=trace, rate=1).arrival_s[-1] == pytest.approx(3)
    assert draw(trace=trace, concurrency=2).arrival_s is None
    with pytest.raises(InputError, match="4 requests are asked for"):
        draw(trace=trace, requests=4)
    workload = Workload(trace=trace)
    os.utime(trace, (1, 1))
    assert workload.traffic(Context()).input_tokens.tolist() == [1, 2, 3]
    trace.write_text("input_tokens,output_tokens,arrival_s\n9,4,0\n")
    with pytest.raises(InputError, match="changed during the run"):
        workload.traffic(Context())
