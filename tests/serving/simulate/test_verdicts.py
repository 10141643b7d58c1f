import pytest

import hwbed

WORKLOAD = {"requests": 300, "input_tokens": 200, "output_tokens": 100}
SERVER = {"gpu": "h200-sxm", "model": "qwen3-8b", "workload": WORKLOAD}
LOOSE = {"p99_ttft_ms": 1e7}


def serve(**keys):
    return hwbed.run(
        SERVER | {"study": "serving"}, overrides={k.replace("__", "."): v for k, v in keys.items()}
    )


@pytest.mark.parametrize("rate", [1000, None])
def test_an_overloaded_server_misses_even_loose_targets(rate):
    results = serve(workload__rate=rate, targets=LOOSE)
    row = results.summary.iloc[0]
    assert row["overloaded"] and row["p99_ttft_ms"] < LOOSE["p99_ttft_ms"] and not row["meets_targets"]
    assert not results.overview["overview"]["meets targets"][0]
    assert "is overloaded" in results.headline and "misses the targets" in results.conclusion


def test_the_headline_is_no_surer_than_the_simulator():
    easy = serve(workload__rate=5, targets=LOOSE)
    row = easy.summary.iloc[0]
    assert easy.headline == "On one h200-sxm, qwen3-8b serves this traffic within your targets."
    assert easy.card["Traffic as a share of capacity"] == f"{5 / row['saturated_request_throughput']:.0%}"
    for share, words in (
        (1.02, "is within your targets, but by less"),
        (0.98, "misses your targets, but by less"),
    ):
        assert words in serve(workload__rate=5, targets={"p99_ttft_ms": share * row["p99_ttft_ms"]}).headline


def test_an_overloaded_option_does_not_win_by_leaving_requests_in_its_queue():
    options = {"starved": {"engine": {"max_num_seqs": 1, "quantization": "fp8"}}, "whole": {}}
    axis = {"key": "workload.rate", "values": [20, 40]}
    keys = {"study": "compare", "options": options, "axis": axis, "metric": "mean_tpot_ms", "targets": LOOSE}
    results = hwbed.run(SERVER | keys)
    table = results.overview["results"]
    assert (table["starved: mean_tpot_ms"] < table["whole: mean_tpot_ms"]).all()
    assert list(table["overloaded"]) == list(table["misses targets"]) == ["starved"] * 2
    assert list(results.overview["winners"]["best"]) == ["whole"]
    assert results.headline.startswith("The option 'whole' has the best latency")
    assert results.headline.endswith("some runs are overloaded.")


def test_an_overloaded_run_gets_no_star_in_a_sweeps_plot():
    engines = [{"max_num_seqs": 1, "quantization": "fp8"}, {"max_num_seqs": 256}]
    results = serve(workload__rate=40, targets=LOOSE, sweep={"engine": engines})
    assert results.summary["p99_tpot_ms"].idxmin() == 0 and list(results.summary["overloaded"]) == [
        True,
        False,
    ]
    (panel,) = (axes for axes in results.charts[0].figure.axes if "TPOT" in axes.get_ylabel())
    assert [text.get_text() for text in panel.texts] == ["", "★"]
    assert results.headline == "The server is within your targets in 1 of the 2 settings tried."
