"""The `serving` study with fleets, targets, a user's policy, and files for other tools."""

import json

import numpy as np
import pandas as pd
import pytest
from checkout import ROOT

import hwbed
from hwbed import InputError, sim
from hwbed.methods import batching
from hwbed.serving.simulate import breakdown_figures, exports, figures

PATIENT = f"{ROOT}/examples/policies/patient.py:decide"
SMALL = {"workload.requests": 300, "workload.rate": 60}


def serving(changes, **options):
    results = hwbed.run("serving", overrides=SMALL | changes, **options)
    assert results.ok, results.failures
    return results


@pytest.fixture
def no_figures(monkeypatch):
    for module in (figures, breakdown_figures):
        monkeypatch.setattr(module, "charts", lambda *_: [])


def test_pd_and_a_users_policy_compete_in_a_sweep():
    results = serving(
        {"replicas": 4, "sweep.scheduler": ["mb", "pd", PATIENT], "targets": {"p99_itl_ms": 12}}
    )
    mb, pd_, patient = results.summary.to_dict("records")
    assert pd_["p99_itl_ms"] < 12 < mb["p99_itl_ms"] and "met in 1 of 3 cells" in results.conclusion
    assert patient["mean_tpot_ms"] < mb["mean_tpot_ms"] and patient["mean_ttft_ms"] > mb["mean_ttft_ms"]
    legend = next(chart for chart in results.charts if chart.name == "latency").figure.legends[0]
    assert "patient.py:decide" in legend.get_texts()[-1].get_text()


def test_a_fleets_capacity_is_its_replicas_or_its_links(no_figures):
    one, three = serving({"sweep.replicas": [1, 3]}).summary["saturated_request_throughput"]
    assert three == pytest.approx(3 * one)
    slow = {"replicas": 2, "scheduler": {"name": "pd", "transfer_gb_s": 1}, "workload.input_tokens": 1024}
    row = serving(slow).summary.iloc[0]
    assert row["overloaded"]
    assert row["saturated_request_throughput"] == pytest.approx(1e9 / (1024 * 36 * 2 * 8 * 128 * 2), rel=1e-3)


def test_a_shared_prefix_misses_once_for_each_replica_that_sees_it(no_figures):
    changes = {"workload.input_tokens": 1000, "workload.shared_prefix": {"tokens": 800, "count": 4}}
    changes |= {"engine.block_size": 16, "replicas": 2, "workload.rate": 0.1}
    rates = serving(changes | {"sweep.router": ["round-robin", "prefix-aware"]}).summary["prefix_hit_rate"]
    assert rates.tolist() == pytest.approx([0.8 * (300 - 8) / 300, 0.8 * (300 - 4) / 300])


def test_capacity_counts_what_a_prefix_aware_router_gains(no_figures):
    workload = {"input_tokens": 8200, "output_tokens": 20, "shared_prefix": {"tokens": 8000, "count": 100}}
    changes = {
        "gpu": "h100-sxm",
        "replicas": 8,
        "router": "prefix-aware",
        "engine.enable_prefix_caching": True,
    }
    changes |= {
        f"workload.{key}": value for key, value in (workload | {"requests": 6000, "rate": 100}).items()
    }
    row = serving(changes).summary.iloc[0]
    assert row["median_ttft_ms"] < 100 and row["saturated_request_throughput"] > 100


def test_the_cache_is_spoken_of_only_where_it_surprises(no_figures):
    def warned(changes):
        return [line for line in serving(changes).warnings if "begin alike" in line]

    assert not warned({"engine.enable_prefix_caching": True})
    assert "No prompts are known" in warned({"engine.kv_offloading_size": 8})[0]
    hybrid = {"model": "qwen3.5-35b-a3b", "stack": "trtllm", "workload.conversation.turns": 2}
    assert "TensorRT-LLM 1.4 has no prefix caching" in warned(hybrid | {"workload.rate": 1})[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    changes = {"replicas": 3, "scheduler": "pd", "save": ["requests", "bench", "timeline"]}
    changes |= {
        "workload.output_tokens": {"uniform": [1, 40]},
        "workload.input_tokens": {"uniform": [1, 50_000]},
    }
    changes |= {"targets": {"median_ttft_ms": 9, "p90_ttft_ms": 1500, "p99.5_tpot_ms": 7}, "workload.rate": 1}
    results = serving(changes, out=(folder := tmp_path_factory.mktemp("saved")))
    return results.summary.iloc[0], folder / "files/0"


def test_the_rows_give_the_summary_and_its_goodput(saved):
    summary, folder = saved
    rows = pd.read_csv(folder / "requests.csv")
    assert len(rows) == 300 and rows["failed"].sum() == summary["failed"] > 0
    done = rows.query("not failed")
    tpot = 1e3 * (done["finished_s"] - done["first_token_s"]) / (done["output_tokens"] - 1)
    assert summary["p99.5_tpot_ms"] == pytest.approx(np.nanpercentile(tpot, 99.5))
    assert summary["p90_ttft_ms"] == pytest.approx(done["ttft_ms"].quantile(0.9))
    good = ((done["ttft_ms"] <= 1500) & ~(tpot > 7)).sum()
    assert 0 < good < len(done) and summary["request_goodput"] == pytest.approx(good / summary["duration"])


def test_the_bench_file_is_strict_json_and_no_measurement(saved):
    summary, folder = saved
    result = json.loads((folder / "bench.json").read_text(), parse_constant=pytest.fail)
    ttfts = [1e3 * ttft for ttft, error in zip(result["ttfts"], result["errors"], strict=True) if not error]
    assert [np.mean(ttfts), np.std(ttfts)] == pytest.approx([summary["mean_ttft_ms"], result["std_ttft_ms"]])
    assert sum(result["output_lens"]) == result["total_output_tokens"]
    with pytest.raises(InputError, match="no measurement"):
        hwbed.run(
            {
                "study": "calibration",
                "gpu": "h200-sxm",
                "model": "qwen3-8b",
                "measurements": [folder / "bench.json"],
            }
        )


def test_the_timeline_has_every_step_and_closes_every_request(saved):
    summary, folder = saved
    events = pd.DataFrame(json.loads((folder / "timeline.json").read_text())["traceEvents"])
    steps = events.query("ph == 'X'")
    assert sum(args["decodes"] for args in steps["args"]) == summary["total_output_tokens"]
    assert sum(args["prefill_tokens"] for args in steps["args"]) == summary["total_input_tokens"]
    for _, own in steps.groupby("pid"):  # Perfetto drops slices that overlap on a track.
        assert (own["ts"].to_numpy()[1:] >= (own["ts"] + own["dur"]).to_numpy()[:-1]).all()
    spans = events.pivot_table("ts", "id", "ph")
    assert (
        len(spans) == summary["completed"] and ((spans["b"] < spans["n"]) & (spans["n"] <= spans["e"])).all()
    )


def test_a_thinned_timeline_says_so(no_figures, monkeypatch):
    monkeypatch.setattr(exports, "MOST_STEPS", 50)
    assert any("timeline.json has" in warning for warning in serving({"save": ["timeline"]}).warnings)


POLICIES = """
from hwbed.sim import Plan

def half(count):
    return count / 2

def loose(server, limits, cost, history, state):
    return Plan(1, server.waiting, half(server.waiting) + 1, 0)

def wordy(server, limits, cost, history, state):
    return "decode"

def overrun(server, limits, cost, history, state):
    state[64] = 1
    return Plan(True, True, 1, -1)

def unknown(server, limits, cost, history, state):
    return Plan(True, True, server.queue, -1)

def short(server):
    pass
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(POLICIES)
    return f"{tmp_path}/mine.py"


def test_a_users_policy_may_call_helpers_and_be_loose_with_types(mine):
    job = sim.deploy("l40s", "qwen3-8b"), sim.Traffic([900] * 30, 9), batching.scheduler(f"{mine}:loose")
    fast, reference = (sim.simulate(*job, backend=backend).requests() for backend in ("numba", "simpy"))
    assert fast.equals(reference)


def test_a_users_policy_cannot_write_past_its_state(mine):
    results = hwbed.run("serving", overrides=SMALL | {"scheduler": f"{mine}:overrun"})
    assert not results.ok and "indexed past an array" in results.failures[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scheduler": "{}:wordy"}, "wordy must always return a hwbed.sim.Plan"),
        ({"scheduler": "{}:unknown"}, "cannot compile unknown.*Unknown attribute 'queue'"),
        ({"scheduler": "{}:short"}, r"function of \(server, limits"),
        ({"scheduler": "{}:lose"}, "has no 'lose'.*loose"),
        ({"scheduler": "{}"}, "a Python file and a name in it"),
        ({"scheduler": "pd"}, "`replicas` of 2 or more"),
        ({"scheduler.prefill_share": 0.3}, "only to pd"),
        ({"router": "round-robin"}, "one replica"),
        (
            {"workload.shared_prefix": 100, "engine.enable_prefix_caching": False},
            "enable_prefix_caching is off",
        ),
        ({"scheduler.prefill.gpu": "l40s"}, "only to pd"),
        ({"save": ["perfetto"]}, "unknown file"),
    ],
)
def test_bad_input(changes, message, mine):
    with pytest.raises(InputError, match=message):
        serving(
            {key: value.format(mine) if isinstance(value, str) else value for key, value in changes.items()}
        )
