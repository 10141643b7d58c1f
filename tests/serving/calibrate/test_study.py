"""Calibration on tables whose constants are known, on result files, and on this machine's own kernels."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

import hwbed
from hwbed import InputError, load_gpu, sim
from hwbed.core.hardware.calibration import SLOWDOWNS
from hwbed.core.io.documents import Document
from hwbed.core.settings import validate
from hwbed.methods.batching import scheduler
from hwbed.serving.calibrate.readers import read_measurements
from hwbed.serving.calibrate.settings import Calibrate
from hwbed.sim.calibration import measure
from hwbed.sim.cost.constants import Constants

DATASHEET = (
    "name: mine\nmemory_gb: 48\nmemory_bandwidth_gb_s: 1000\ntflops: {bf16: 400}\ncompute_capability: "
    "8.9\nlink: {bandwidth_gb_s: 32}\n"
)


def noisy(seconds):
    return 1e3 * seconds * np.exp(np.random.default_rng(0).normal(0, 0.02, len(seconds)))


@pytest.fixture
def folder(tmp_path):
    """A GPU that reaches 70% of its bandwidth, 55% of its FLOP/s and 40% of its link."""
    folder = tmp_path / "tables"
    folder.mkdir()
    (folder / "gpu.yaml").write_text(DATASHEET)
    sizes = (1024, 4096, 12288)
    gemm = pd.DataFrame(itertools.product(2 ** np.arange(14), sizes, sizes), columns=list("mnk"))
    weights = gemm["n"] * gemm["k"]
    gemm["latency_ms"] = noisy(8e-6 + np.hypot(2 * weights / 700e9, 2 * gemm["m"] * weights / 220e12))
    gemm.to_csv(folder / "gemm.csv", index=False)
    link = pd.DataFrame({"num_gpus": 2, "message_size": 2 ** np.arange(11, 27)})
    link["latency_ms"] = noisy(12e-6 + 2 * link["message_size"] / 12.8e9)
    link.to_parquet(folder / "link.parquet")
    return folder


def test_known_constants_are_recovered_and_the_others_are_named(cli, folder):
    done = cli("calibrate", folder)
    assert done.status == 0, done.err
    found = load_gpu("results/calibration/profile.yaml").calibration
    known = {
        "weight_bandwidth_efficiency": 0.7,
        "matmul_efficiency": 0.55,
        "matmul_launch_us": 8,
        "link_efficiency": 0.4,
        "link_latency_us": 12,
    }
    assert {name: getattr(found, name) for name in known} == pytest.approx(known, rel=0.07)
    (unknown,) = (line for line in done.out.splitlines() if "could not determine" in line)
    for name in ("kv_bandwidth_efficiency", "link_hop_us", "step_overhead_ms"):
        assert name in unknown
        assert getattr(found, name) is None
    errors = pd.read_csv("results/calibration/tables/median_errors.csv")
    assert (errors["held out %"] < 3).all()
    assert (errors["before %"] > 10).all()


def test_tables_ignore_slowdowns(folder):
    (folder / "attention.csv").write_text(
        "batch_size,isl,step,num_heads,num_key_value_heads,latency_ms\n8,1,4000,32,8,0.2\n1,2048,0,32,8,0.3\n"
    )
    settings = validate(Calibrate, Document({"gpu": folder / "gpu.yaml", "measurements": [folder]}))
    parts = read_measurements(settings.measurements, settings, settings.gpu)[0]
    slowed = Constants(slowdowns=dict.fromkeys(SLOWDOWNS, 2.0))
    assert len(parts) == 4
    for part in parts:
        assert (part.predict_s(settings.gpu, slowed) == part.predict_s(settings.gpu, Constants())).all()


def test_a_held_out_row_has_no_say_in_its_own_prediction(folder):
    scenario = {"study": "calibration", "gpu": folder / "gpu.yaml", "measurements": [folder / "link.csv"]}
    link, predictions = pd.read_parquet(folder / "link.parquet"), []
    for factor in (1, 1.3):
        link.assign(latency_ms=link["latency_ms"] * np.where(link.index == 15, factor, 1)).to_csv(
            folder / "link.csv"
        )
        predictions.append(hwbed.run(scenario).tables["residuals"].iloc[15])
    assert predictions[1]["held_out_s"] == pytest.approx(predictions[0]["held_out_s"], rel=1e-4)
    assert predictions[1]["fitted_s"] > 1.01 * predictions[0]["fitted_s"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("m,n,k,latency_ms\n1,2,3,-1\n", "bad.csv, line 2: latency_ms must be above 0"),
        ("m,n,k,latency_ms\n1,2,3,1\n1,2,,1\n", "line 3: k "),
        ("m,n,k,latency_ms\n4096,4096,4096,0.0004\n", "line 2: this row runs at .* times mine's tflops.bf16"),
        ("a,b\n1,2\n", "no known columns"),
        ("gpu,m,n,k,latency_ms\nA,1,2,3,1\nB,1,2,3,1\n", "which of its GPUs"),
        ("n_decode,decode_ctx,prefill_tokens,mean_ms\n1,1,1,1\n", "model is unknown"),
        (
            "timestamp,prefill_tokens,decode_tokens,num_new_reqs,num_scheduled_reqs\n0,1,0,1,1\n",
            "request_lengths.csv",
        ),
        (
            '{"completed": 0, "duration": 1, "total_input_tokens": 1, "total_output_tokens": 1}',
            "line 1: no request completed",
        ),
        ('{"completed": 3, "total_output_tokens": 1', "not valid JSON"),
    ],
)
def test_bad_measurements(folder, text, message):
    (folder / "bad.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        hwbed.run({"study": "calibration", "gpu": folder / "gpu.yaml", "measurements": [folder / "bad.csv"]})


def test_a_folders_other_files_are_passed_over_with_a_warning(folder):
    (folder / "notes.csv").write_text("a,b\n1,2\n")
    results = hwbed.run({"study": "calibration", "gpu": folder / "gpu.yaml", "measurements": [folder]})
    assert "notes.csv is left out: it has no known measurement." in results.warnings


def test_a_step_trace_gives_the_hosts_overhead(tmp_path):
    """The trace holds no contexts, so this also tests how they are rebuilt from the lengths."""
    rng, real = np.random.default_rng(0), load_gpu("h200-sxm", calibration={"step_overhead_ms": 6})
    inputs, outputs = rng.integers(200, 2000, 600), rng.integers(50, 300, 600)
    run = sim.simulate(
        sim.deploy(real, "qwen3-8b", stack="vllm-2025-12", max_num_batched_tokens=10**5),
        sim.Traffic(inputs, outputs, concurrency=100),
        scheduler("mb"),
        timeline_rows=10**5,
    )
    steps = run.timeline()
    new = np.diff(steps["emitted_tokens"], prepend=0) - steps["decodes"]
    trace = {
        "timestamp": steps["start_s"],
        "prefill_tokens": steps["prefill_tokens"],
        "decode_tokens": steps["decodes"],
    }
    pd.DataFrame(trace | {"num_new_reqs": new, "num_scheduled_reqs": new + steps["decodes"]}).to_csv(
        tmp_path / "steps.csv"
    )
    pd.DataFrame({"input_tokens": inputs, "output_tokens": outputs}).to_csv(tmp_path / "request_lengths.csv")
    results = hwbed.run(
        {
            "study": "calibration",
            "gpu": "h200-sxm",
            "model": "qwen3-8b",
            "stack": "vllm-2025-12",
            "measurements": [tmp_path],
        }
    )
    assert results.tables["constants"].set_index("constant")["value"]["step_overhead_ms"] == pytest.approx(
        6, rel=0.05
    )
    assert results.summary["held_out_error"][0] < 0.01


def test_without_the_data_accuracy_shows_stored_figures_and_says_so(monkeypatch):
    monkeypatch.delenv("HWBED_DATA", raising=False)
    results = hwbed.run("accuracy")
    assert results.conclusion.startswith("Stored reference figures")
    assert results.overview["by_set"]["runs"].tolist() == [160, 54, 6, 3]
    assert {"public_runs", "beside_aiconfigurator", "pairs"} <= results.overview.keys()


def test_measure_then_calibrate_then_simulate_on_the_cpu(cli, tmp_path):
    assert cli("measure", "--quick", "--device", "cpu", "--out", "m").status == 0
    kept = (tmp_path / "m/gemm.csv").read_bytes()
    again = cli("measure", "--quick", "--out", "m")
    assert (again.status, (tmp_path / "m/gemm.csv").read_bytes()) == (2, kept)
    assert cli("calibrate", "m", "--out", "fit").status == 0
    kinds = set(pd.read_csv("fit/tables/residuals.csv")["kind"])
    assert kinds >= {"Matrix products", "Decode attention", "Prefill attention", "Mixed attention"}
    run = sim.simulate(sim.deploy("fit/profile.yaml", "qwen3-0.6b"), sim.Traffic([64], [8]), scheduler("mb"))
    assert run.metrics()["completed"] == 1
    assert any("a CPU" in warning for warning in run.trust().warnings)


@pytest.mark.parametrize(("attention_us", "flops_per_s"), [(1e6, 2e12), (1e3, 4 * 4096 * 500_500 / 1e-3)])
def test_the_stand_in_peak_is_above_the_fastest_kernel(attention_us, flops_per_s):
    rows = {
        "gemm": {"m": 1000, "n": 1000, "k": 1000, "latency_ms": 1},
        "copy": {"copied_bytes": 1e6, "latency_ms": 1},
        "attention": {
            "prefill_chunk": 1000,
            "num_heads": 32,
            "num_key_value_heads": 8,
            "time_us": attention_us,
        },
    }
    peak = measure._peak_rates({name: pd.DataFrame([row]) for name, row in rows.items()})["tflops"].bf16
    assert peak == pytest.approx(1.15 * flops_per_s / 1e12, rel=0.005)


def test_the_fused_attention_call_fits_torchs_signature():
    bench = measure._Bench("meta", measure.SIZES["quick"], load_gpu("l40s"))
    with torch.inference_mode():
        assert bench._fused(300, 5, 700)().shape == (305, 32, 128)


def test_a_second_gpus_calibration_keeps_the_first_profile(cli, folder):
    """The results go inside the folder of measurements, and are not taken for more of them."""
    out = folder / "results"
    cli("calibrate", folder, "--out", out)
    first = (out / "profile.yaml").read_bytes()
    done = cli("calibrate", folder, "--gpu", "h100-sxm", "--out", out)
    (kept,) = (out / "earlier").iterdir()
    assert (kept / "profile.yaml").read_bytes() == first != (out / "profile.yaml").read_bytes()
    assert str(kept) in done.out and "left out" not in done.out
