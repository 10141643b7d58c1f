"""The frontier: its points against the `serving` study's, and its verdict."""

import json

import pytest

import hwbed
from hwbed import InputError

LENGTHS = {"requests": 50, "input_tokens": 200, "output_tokens": {"uniform": [150, 250]}}
FRONTIER = {
    "study": "frontier",
    "model": "qwen3-8b",
    "workload": LENGTHS,
    "gpus": ["l40s", "h200-sxm"],
    "engine": {"max_num_seqs": 64},
    "search": {"tensor_parallel_size": [1, 2], "pipeline_parallel_size": [1]},
    "tokens_per_s_per_user": [37],
}
AXES = ["tokens_per_s_per_gpu", "tokens_per_s_per_user"]


@pytest.fixture(scope="module")
def results():
    return hwbed.run(FRONTIER)


def test_a_point_is_what_the_serving_study_gives_its_deployment(results):
    point = results.tables["frontier"].query("concurrency == 16").iloc[-1]
    workload = LENGTHS | {"requests": 2000, "concurrency": 16}
    keys = {"study": "serving", "model": "qwen3-8b", "gpu": point["gpu"], "workload": workload}
    served = hwbed.run(keys | json.loads(point["scenario"])).summary.iloc[0]
    expected = [served["output_throughput"] / point["gpus"], 1e3 / served["mean_tpot_ms"]]
    assert point[AXES].tolist() == pytest.approx(expected, rel=0.02)


def test_the_table_is_at_the_asked_speed_and_not_at_the_nearest_doubling():
    lone = {"gpus": ["l40s"], "engine": {}, "search": {"max_gpus": 1}, "tokens_per_s_per_user": [27]}
    row = hwbed.run(FRONTIER | lone).overview["at_each_speed"].iloc[0]
    workload = LENGTHS | {"requests": 4000, "concurrency": int(row["clients"])}
    served = hwbed.run({"study": "serving", "model": "qwen3-8b", "gpu": "l40s", "workload": workload}).summary
    assert 1e3 / served["mean_tpot_ms"][0] == pytest.approx(27, rel=0.04)
    assert served["output_throughput"][0] == pytest.approx(row["tokens/s a GPU"], rel=0.04)


def test_the_frontier_is_the_points_that_none_beats_on_both_axes(results):
    for gpu, points in results.tables["points"].groupby("gpu"):
        pairs = points[AXES].to_numpy()
        unbeaten = [tuple(pair) for pair in pairs if not (pairs > pair).all(axis=1).any()]
        kept = results.tables["frontier"].query("gpu == @gpu")[AXES].to_numpy()
        assert sorted(map(tuple, kept)) == sorted(unbeaten) and len(kept) < len(pairs), gpu


def test_the_headline_names_a_leader_or_a_tie_and_the_points_have_labels(results):
    assert results.headline.startswith("At 37 tokens a second a user, h200-sxm leads")
    assert any("TP2" in text.get_text() for text in results.charts[0].figure.axes[0].texts)
    twin = {"base": "h200-sxm", "name": "twin", "memory_bandwidth_gb_s": 4700}
    assert "tie" in hwbed.run(FRONTIER | {"gpus": [twin, "h200-sxm"]}).headline


def test_a_gpu_that_is_too_small_is_named():
    tiny = {"base": "l40s", "name": "tiny", "memory_gb": 4}
    mixed = hwbed.run(FRONTIER | {"gpus": [tiny, "l40s"], "tokens_per_s_per_user": [1000]})
    assert "tiny is left out" in mixed.warnings[0] and mixed.headline.startswith("No GPU gives a user 1,000")
    with pytest.raises(InputError, match=r"nothing can be deployed.*does not fit"):
        hwbed.run(FRONTIER | {"gpus": [tiny]})
    with pytest.raises(InputError, match="takes only the lengths"):
        hwbed.run(FRONTIER, overrides={"workload.rate": 3})
