"""Bases, bands, range warnings and ties."""

import hashlib
import math

import numpy as np
import pandas as pd
import pytest
from engine_cases import MB, linear_steps

import hwbed
from hwbed import load_gpu, sim
from hwbed.core.claims import claim_gain
from hwbed.core.hardware.gpu import Gpu, shipped_gpus
from hwbed.methods.batching import scheduler
from hwbed.serving.accuracy.bands import band_table
from hwbed.serving.accuracy.scoring import METRICS
from hwbed.sim.cost.constants import constants
from hwbed.sim.results.calibrated import speed_digest
from hwbed.sim.results.widths import Traits, log_width
from hwbed.sim.stacks.stack import load_stack

DATASHEET = {
    "name": "mine",
    "memory_gb": 48,
    "memory_bandwidth_gb_s": 864,
    "tflops": {"bf16": 362},
    "compute_capability": 8.9,
}


def trust(gpu="h200-sxm", model="qwen3-8b", inputs=500, outputs=50, stack="vllm-2025-12", **engine):
    traffic = sim.Traffic([inputs] * 20, [outputs] * 20, concurrency=4)
    return sim.simulate(sim.deploy(gpu, model, stack=stack, **engine), traffic, scheduler("mb")).trust()


@pytest.mark.parametrize(
    ("changes", "basis", "warning"),
    [
        ({}, "calibrated", ""),
        ({"gpu": {"base": "h200-sxm", "name": "ours", "memory_gb": 100}}, "calibrated", ""),
        ({"stack": "vllm"}, "public runs", ""),
        ({"gpu": "h100-sxm"}, "public runs", ""),
        ({"gpu": "mi300x"}, "carried over", ""),
        ({"gpu": "h100-nvl"}, "carried over", ""),
        ({"gpu": {"base": "h200-sxm", "memory_bandwidth_gb_s": 2400}}, "carried over", ""),
        ({"gpu": DATASHEET}, "datasheet only", ""),
        ({"model": "qwen3-30b-a3b"}, "public runs", "with routed experts"),
        ({"model": "qwen3-32b"}, "public runs", "a model far from"),
        ({"tensor_parallel_size": 2}, "public runs", "with several GPUs"),
        ({"gpu": "h100-sxm", "tensor_parallel_size": 16}, "carried over", "more than 8 GPUs"),
        ({"inputs": 12_000}, "public runs", "contexts over 8,192"),
    ],
)
def test_the_basis_and_the_range(changes, basis, warning):
    found = trust(**changes)
    assert found.basis == basis
    assert (found.bands.throughput < 0.1) == (basis == "calibrated")
    assert warning in found.warnings[0] if warning else not found.warnings


def test_a_copied_profile_stays_calibrated_until_its_speed_is_edited(tmp_path):
    text, copy = shipped_gpus()["h200-sxm"].read_text(), tmp_path / "copy.yaml"
    copy.write_text(text.replace("name: h200-sxm", "name: ours"))
    assert trust(copy).basis == "calibrated"
    copy.write_text(text.replace("4800", "2400"))
    assert trust(copy).basis == "carried over"


def test_the_digest_that_profiles_store_never_changes():
    text = b"bf16=362.0 compute_capability=8.9 matmul_launch_us=4.0 memory_bandwidth_gb_s=864.0"
    gpu = Gpu(**DATASHEET, calibration={"matmul_launch_us": 4})
    assert speed_digest(gpu, "vllm-0.19", 1, cost_version=1) == hashlib.sha256(text).hexdigest()[:12]


def test_knowing_less_never_narrows_a_band():
    found = [trust(), trust("h100-sxm"), trust("h100-sxm", tensor_parallel_size=16)]
    bands = pd.DataFrame([dict(each.bands) for each in found])[["throughput", "mean_tpot"]]
    assert (bands.diff().iloc[1:] > 0).all(axis=None)
    assert trust(DATASHEET).bands.throughput > trust("l40s").bands.throughput


def test_a_warm_server_does_not_inherit_the_cold_starts_of_delta_rule_layers():
    traffic = sim.Traffic(np.arange(400, 800), np.arange(400, 0, -1), concurrency=128)
    hybrid, plain = (
        sim.simulate(sim.deploy("h200-sxm", model), traffic, scheduler("mb"))
        for model in ("qwen3.5-35b-a3b", "qwen3-30b-a3b")
    )
    assert hybrid.duration_s < 3 * plain.duration_s
    assert hybrid.trust().basis == "carried over"


def test_separate_pools_are_never_calibrated():
    server = sim.deploy("h200-sxm", "qwen3-8b", stack="vllm-2025-12")
    traffic, fleet = sim.Traffic([500] * 20, [50] * 20, concurrency=4), sim.Fleet(2, prefill_replicas=1)
    found = sim.simulate(server, traffic, scheduler("mb"), fleet=fleet).trust()
    assert found.basis == "carried over"
    assert found.bands.throughput > trust("h100-sxm").bands.throughput


def test_a_release_after_the_last_measured_one_has_a_wider_band():
    assert trust("h100-sxm", stack="vllm").bands.mean_tpot > trust("h100-sxm").bands.mean_tpot


def test_a_difference_has_no_wider_band_than_the_result():
    found = trust("h100-sxm")
    assert all(0 < band <= dict(found.bands)[metric] for metric, band in found.difference_bands)


def test_a_datasheet_takes_the_constants_of_its_own_generation():
    hopper, ada = (
        constants(Gpu(**DATASHEET | {"compute_capability": sm}), load_stack("vllm-2025-12"), effects=())
        for sm in (9.0, 8.9)
    )
    assert (hopper.attention_kernel, ada.attention_kernel) == ("flash-attention-3", "flash-attention-2")
    measured = [load_gpu(name).calibration.matmul_efficiency for name in ("h100-sxm", "h200-sxm")]
    assert hopper.matmul_efficiency == pytest.approx(np.mean(measured))
    assert hopper.matmul_efficiency != ada.matmul_efficiency


@pytest.mark.parametrize(
    ("gpu", "words"), [("h200-sxm", "The schedulers tie"), ("rtx-pro-6000-server", "eb leads")]
)
def test_schedulers_closer_than_the_band_tie(gpu, words):
    workload = {
        "requests": 4000,
        "input_tokens": 512,
        "output_tokens": {"uniform": [128, 384]},
        "concurrency": 512,
    }
    results = hwbed.run(
        {
            "study": "serving",
            "gpu": gpu,
            "model": "qwen3-8b",
            "stack": "vllm-2025-12",
            "workload": workload,
            "sweep": {"scheduler": ["mb", "eb"]},
        }
    )
    assert words in results.conclusion
    assert "Basis: calibrated (throughput ±" in results.conclusion
    assert results.summary["request_throughput"].nunique() == 2
    assert set(results.summary["throughput_band"]) == {trust(gpu).bands.throughput}


@pytest.mark.parametrize(
    ("gain", "verdict"), [(0.06, "holds"), (0.04, "inconclusive"), (-0.04, "inconclusive"), (-0.06, "fails")]
)
def test_a_gain_inside_the_band_settles_no_claim(gain, verdict):
    assert claim_gain("", [gain, gain + 1e-4, gain - 1e-4], 0.05).verdict == verdict


def test_a_band_is_the_90th_percentile_of_known_errors_and_ignores_fitted_runs():
    rng, count = np.random.default_rng(0), 6000
    runs = pd.DataFrame(
        {"number": range(count), "basis": "calibrated", "family": rng.choice(list("abcd"), count)}
    )
    runs = runs.assign(set="s", fitted=runs["number"] < 600)
    for metric in METRICS:
        runs[f"measured_{metric}"] = 1.0
        runs[f"simulated_{metric}"] = np.where(runs["fitted"], 9, np.exp(rng.normal(0, 0.05, count)))
    table = band_table(runs)
    assert table["band %"].to_numpy() == pytest.approx(100 * np.expm1(1.645 * 0.05), rel=0.08)
    assert table["inside others' band %"].between(88, 94).all()


@pytest.mark.parametrize("stream_interval", [1, 4])
def test_decodes_that_wait_behind_a_prefill_count_as_stalled(stream_interval):
    def stalled(*arrival_s):
        server = linear_steps(layers_s=1.0, token_s=0.1, enforce_eager=True, stream_interval=stream_interval)
        run = sim.simulate(server, sim.Traffic([1, 200], [41, 1], arrival_s=arrival_s), MB)
        return run.traits(server).stalled

    # Forty steps of 1.1 s, of which one is 20 s longer.
    assert stalled(0, 10) == pytest.approx(20 / 64, abs=0.002)
    assert stalled(0, 100) == pytest.approx(0, abs=0.002)


def test_only_a_queue_widens_the_bands_of_an_engine_with_unchecked_rules():
    weights, idle = [-2.0, *(float(name == "unchecked") for name in Traits._fields)], Traits(0, 0, 0, 0, 0, 0)
    cases = (idle, idle._replace(unchecked=1), idle._replace(unchecked=1, waiting=0.5))
    assert [math.log(log_width(weights, each)) for each in cases] == pytest.approx([-2, -2, -1.5])
