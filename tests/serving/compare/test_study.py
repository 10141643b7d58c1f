import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed import InputError
from hwbed.serving.compare.contest import Contest, difference_band
from hwbed.serving.compare.settings import METRICS
from hwbed.serving.compare.summary import answer

SMALL = {
    "study": "compare",
    "gpu": "h200-sxm",
    "model": "qwen3-8b",
    "workload": {"requests": 200, "input_tokens": 100, "output_tokens": 20},
    "options": {"one": {}, "two": {"engine": {"tensor_parallel_size": 2}}},
    "axis": {"key": "workload.concurrency", "values": [64, 1]},
}


def contest(metric="output_throughput", band=0.25, **lines):
    values = 2.0 ** np.arange(11)
    results = pd.DataFrame({name: line(values) for name, line in lines.items()}, values)
    return Contest(results, pd.Series(band, values), METRICS[metric])


def test_a_tie_spans_the_band_on_both_sides_of_the_crossing():
    lines = {"flat": lambda x: 10 + 0 * x, "rising": np.sqrt}  # equal at 100, and 25% apart at 64 and 156
    assert answer(contest(**lines)) == (
        "flat wins up to 64, flat and rising tie up to 160, rising wins above that "
        "(rising moves ahead at about 100)"
    )
    assert answer(contest("p99_ttft_ms", **lines)).startswith("rising wins up to 64")


def test_a_lead_inside_the_band_is_never_a_win():
    assert answer(contest(a=lambda x: x, b=lambda x: 1.2 * x)) == "a and b tie throughout (b stays ahead)"
    assert answer(contest(a=lambda x: x, b=lambda x: 1.3 * x)) == "b wins throughout"


def test_each_cell_is_the_serving_scenario_with_its_changes():
    results = hwbed.run(SMALL)
    alone = {key: SMALL[key] for key in ("gpu", "model", "workload")} | {"study": "serving"}
    expected = hwbed.run(alone, overrides={"engine.tensor_parallel_size": 2, "workload.concurrency": 64})
    rates = results.summary.set_index(["option", "value"])["output_throughput"]
    assert rates["two", 64] == expected.summary["output_throughput"][0] != rates["one", 64]
    assert any("differ in their number of GPUs (one 1, two 2)" in each for each in results.warnings)


def test_a_metric_that_no_run_has_is_said_so():
    results = hwbed.run(SMALL, overrides={"workload.output_tokens": 1, "metric": "mean_tpot_ms"})
    assert results.ok and results.conclusion.startswith("Nothing can be compared")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"options.two.engine.tensor_parallel_size": 3}, "options.two.engine.tensor_parallel_size: "),
        ({"options.two.schedular": "eb"}, "options.two.schedular: unknown key. Did you mean 'scheduler'"),
        ({"options.two.engine.enable_expert_parallel": True}, "options.two.engine.enable.* has no experts"),
        ({"options": {"one": {}}}, "options: .*at least 2"),
        ({"axis.key": "workload.clients"}, "axis: workload.clients: unknown key"),
        ({"axis.values": [0.5, 2]}, "axis: workload.concurrency: must be a valid integer"),
        ({"axis.values": [2, 2]}, "listed twice"),
        ({"axis.key": "workload.burstiness"}, "axis.key: no cell uses this setting"),
        ({"workload.concurrency": 8}, "the axis sets it"),
        ({"metric": "p99_tpot"}, "Did you mean 'p99_tpot_ms'"),
    ],
)
def test_bad_input_names_the_key_as_it_was_written(changes, message):
    with pytest.raises(InputError, match=message):
        hwbed.run(SMALL, overrides=changes)


def test_only_options_with_the_same_kernels_get_the_band_of_their_difference():
    def band(second):
        scenario = SMALL | {"options": {"a": {}, "b": second}, "sweep": {"gpu": ["h100-sxm"]}}
        results = hwbed.run({key: value for key, value in scenario.items() if key != "gpu"})
        assert results.ok
        rows = results.summary
        return difference_band(rows, METRICS["output_throughput"]), rows["throughput_band"].max()

    narrow, whole = band({"engine": {"tensor_parallel_size": 2}})
    assert narrow < whole
    mixed, whole = band({"engine": {"quantization": "fp8"}})
    assert mixed == whole


def test_speculation_stops_paying_sooner_when_fewer_drafts_are_accepted():
    lengths = "options.speculation.engine.speculative_config.acceptance_length"
    small = {"gpu": "h200-sxm", "workload.requests": 1500, "axis.values": [8, 64, 512]}
    results = hwbed.run("crossover-speculation", overrides=small | {f"sweep.{lengths}": [1.5, 2]})
    table = results.overview["results"].set_index(["value", lengths])
    gains = (table["speculation: output_throughput"] / table["plain: output_throughput"]).unstack()
    assert results.ok and (gains[1.5] < gains[2]).all() and gains[1.5][512] < 1 < gains[2][8]
    assert "plain moves ahead at about" in results.conclusion


def test_only_a_pipeline_hardly_needs_its_link():
    small = {"workload.concurrency": 512, "workload.requests": 1000, "axis.values": [4, 450]}
    results = hwbed.run("crossover-parallelism", overrides=small)
    rates = results.summary.pivot_table("output_throughput", "value", "option")
    gains = rates.loc[450] / rates.loc[4]
    assert results.ok and gains["pipeline"] < 1.3 and min(gains["tensor"], gains["expert"]) > 3
    assert "pipeline wins up to" in results.conclusion
    assert [chart.name for chart in results.charts] == ["gains", "results"]
