"""The shipped profiles against real vLLM runs, and the simulator on real traffic."""

import io
from importlib import resources

import pandas as pd
import pytest

import hwbed
from hwbed.core.io.documents import read_yaml
from hwbed.methods.batching.study.paper.slopes import first_dearer_share
from hwbed.serving.accuracy import real_runs
from hwbed.serving.accuracy.bands import error, winners
from hwbed.serving.accuracy.summary import STORED
from hwbed.sim.calibration.published import MEASURED_GPUS
from hwbed.sim.results.trust import calibrated_bands


@pytest.fixture(scope="module")
def accuracy(data):
    return hwbed.run("accuracy")


@pytest.fixture(scope="module")
def runs(accuracy):
    return dict(list(accuracy.tables["runs"].groupby("set")))


def test_the_grid(runs):
    grid = runs["e2e_grid"]
    assert (len(grid), grid["fitted"].sum()) == (160, 6)
    assert error(grid, "throughput").abs().mean() <= 0.03
    assert error(grid, "throughput").abs().max() <= 0.08
    assert error(grid, "mean_tpot").abs().mean() <= 0.08
    clear = winners(grid).query("abs(measured) > 0.05")
    assert len(clear) >= 40
    assert (clear["measured"] * clear["simulated"] > 0).all()


def test_the_concurrency_runs(runs):
    assert sorted(runs["e2e_concurrency"]["scheduler"]) == ["eb", "eb", "eb+", "eb+", "mb", "mb"]
    assert error(runs["e2e_concurrency"], "throughput").abs().max() <= 0.08


@pytest.mark.parametrize(
    ("metric", "bound"), [("mean_tpot", 0.03), ("mean_ttft", 0.08), ("p99_ttft", 0.08), ("throughput", 0.02)]
)
def test_the_llama_log(runs, metric, bound):
    assert abs(error(runs["request_logs"].query("run == 'llama-3.1-8b'"), metric).item()) <= bound


SLOW_HOST = pytest.mark.xfail(strict=True, reason="This host's PCIe is slower than the public runs': -16%.")


@pytest.mark.parametrize("model", [pytest.param("qwen3-32b", marks=SLOW_HOST), "qwen3-30b-a3b"])
def test_the_two_gpu_logs_are_near(runs, model):
    logs = runs["request_logs"]
    assert abs(error(logs[logs["run"] == model], "mean_tpot").item()) <= 0.15


def test_the_two_gpu_logs_are_inside_their_bands(data):
    for each in list(real_runs.request_logs(data))[1:]:
        run = each.run.replay()
        metrics, bands = run.metrics(), dict(run.trust().bands)
        for name in ("mean_tpot", "mean_ttft", "p99_ttft"):
            ratio = metrics[f"{name}_ms"] / each.run.measured[f"{name}_ms"]
            assert max(ratio, 1 / ratio) <= 1 + bands[name]


def test_a_slower_link_explains_the_tensor_parallel_log(data):
    """A fit: the link's speed was chosen on this log."""
    real = list(real_runs.request_logs(data))[1].run
    metrics = real.replay(hwbed.load_gpu("rtx-pro-6000-server", link={"bandwidth_gb_s": 28})).metrics()
    for name in ("mean_tpot_ms", "mean_ttft_ms", "p99_ttft_ms"):
        assert metrics[name] == pytest.approx(real.measured[name], rel=0.04)


@pytest.mark.parametrize(("gpu", "share"), [("h200-sxm", 0.8), ("rtx-pro-6000-server", 0.2)])
def test_the_step_grids_slope_passes_pure_decodes_where_the_paper_says(accuracy, gpu, share):
    slopes = accuracy.tables["slopes"].query("gpu == @gpu").set_index("share")
    assert first_dearer_share(slopes["measured_us"]) == first_dearer_share(slopes["simulated_us"]) == share


def test_the_shipped_bands_and_tables_are_those_of_a_fresh_run(accuracy, tmp_path):
    (tmp_path / "bands.yaml").write_bytes(accuracy.files["bands.yaml"])
    assert read_yaml(tmp_path / "bands.yaml").data == pytest.approx(dict(calibrated_bands()), rel=0.05)
    stored = (resources.files("hwbed.serving.accuracy") / f"{STORED[0]}.csv").read_text()
    pd.testing.assert_frame_equal(accuracy.overview[STORED[0]], pd.read_csv(io.StringIO(stored)), atol=0.11)


@pytest.mark.parametrize("name", MEASURED_GPUS)
def test_a_shipped_profile_is_reproduced_from_no_whole_run(data, name, tmp_path):
    results = hwbed.run({"study": "calibration", "gpu": name}, out=tmp_path)
    shipped, fresh = hwbed.load_gpu(name), hwbed.load_gpu(tmp_path / "profile.yaml")
    ours, theirs = (
        gpu.calibration.model_dump(exclude_none=True, exclude={"stack", "slowdowns"})
        for gpu in (fresh, shipped)
    )
    assert fresh.calibration.slowdowns == shipped.calibration.slowdowns
    assert ours == pytest.approx(theirs, rel=0.02, abs=0.002)
    assert fresh.fitted_to == shipped.fitted_to
    for ours, theirs in zip(fresh.coverage, shipped.coverage, strict=True):
        assert ours.model_dump(exclude={"holds_for"}) == theirs.model_dump(exclude={"holds_for"})
    assert not results.tables["residuals"]["file"].str.contains("e2e_|vllm_runs").any()


def test_the_replayed_lengths_are_the_authors(data):
    lengths = pd.read_csv(data / "eb_authors/request_lengths.csv")
    for each in list(real_runs.grid(data))[::20]:
        own = lengths[lengths["mean_in"] == int(each.setting.split(", ")[1].split("/")[0])]
        assert each.run.traffic.input_tokens.tolist() == own["input_tokens"].tolist()
        assert each.run.traffic.output_tokens.tolist() == own["output_tokens"].tolist()


def test_mb_preempts_as_often_as_vllm(data):
    table = pd.read_csv(data / "eb_authors/e2e_grid.csv").assign(replay=list(real_runs.grid(data)))
    table = table.query("scheduler == 'MB' and preemptions > 100")
    simulated = [each.run.replay().metrics()["preemptions"] for each in table["replay"]]
    assert len(table) >= 20
    assert (simulated / table["preemptions"] - 1).abs().mean() < 0.05


def test_the_measured_gain_vanishes_without_interference(data):
    bare, rates = hwbed.load_gpu("rtx-pro-6000-server", calibration={"interference": 0}), []
    for each in real_runs.grid(data):
        if each.run.server.gpu.name == "rtx-pro-6000-server":
            run = each.run
            rates.append(
                (
                    each.scheduler,
                    each.setting,
                    run.measured["request_throughput"],
                    run.replay(bare).metrics()["request_throughput"],
                )
            )
    table = pd.DataFrame(rates, columns=["scheduler", "setting", "measured", "simulated"]).set_index(
        ["scheduler", "setting"]
    )
    gains = table.loc["eb"] / table.loc["mb"] - 1
    assert gains["measured"].min() > 0.3
    assert gains["simulated"].max() < 0.01


def test_the_whole_azure_trace_is_accounted_for(data):
    results = hwbed.run(
        {
            "study": "serving",
            "model": "qwen3-8b",
            "workload": {"trace": data / "traces/AzureLLMInferenceTrace_conv.csv"},
            "sweep": {"gpu": ["h200-sxm", "rtx-pro-6000-server"], "scheduler": ["mb", "eb", "eb+"]},
        }
    )
    totals = results.summary[["completed", "failed", "total_input_tokens", "total_output_tokens"]]
    assert totals.to_numpy().tolist() == [[19_366, 0, 22_361_870, 4_088_665]] * 6
    assert results.ok
