"""Whether a calibration holds. The first release fitted the profiles in version_1/ and gave the figures."""

from pathlib import Path

import numpy as np
import pytest

from hwbed import load_gpu, sim
from hwbed.methods.batching import scheduler
from hwbed.sim.calibration.profile import pinned
from hwbed.sim.cost.factors import Effect
from hwbed.sim.deployment import constants_of, repriced
from hwbed.sim.results.calibrated import coverage_of, provenance, speed_digest

OLD, DECEMBER = Path(__file__).parent / "version_1", "vllm-2025-12"
OTHER_FACTORS = (Effect("*", factor=1.5),)


def served(gpu, model, stack=DECEMBER, **engine):
    rng = np.random.default_rng(1000)
    traffic = sim.Traffic(rng.integers(500, 1500, 160), rng.integers(50, 150, 160), concurrency=16)
    server = sim.deploy(gpu, model, stack=stack, **engine)
    return sim.simulate(
        repriced(server, constants_of(server, effects=OTHER_FACTORS)), traffic, scheduler("mb")
    )


@pytest.mark.parametrize(
    ("name", "model", "engine", "released"),
    [
        ("dense", "llama-3.1-8b", {}, [13.497, 11.1, 61.646]),
        ("fp8", "llama-3.1-8b", {"quantization": "fp8"}, [17.72, 8.463, 47.597]),
        ("tp", "llama-3.1-70b", {"tensor_parallel_size": 4}, [5.706, 26.056, 174.153]),
    ],
)
def test_a_version_1_calibration_predicts_what_it_did_whatever_the_factors(name, model, engine, released):
    run = served(OLD / f"{name}.yaml", model, **engine)
    metrics = run.metrics()
    assert [metrics["request_throughput"], metrics["mean_tpot_ms"]] == pytest.approx(released[:2], rel=0.01)
    assert metrics["mean_ttft_ms"] == pytest.approx(released[2], rel=0.03)
    assert run.trust().basis == "calibrated"


@pytest.mark.parametrize(
    ("name", "model", "keys", "released"),
    [
        ("moe", "qwen3-30b-a3b", {}, [7.538, 20.523, 65.907]),
        ("v019", "llama-3.1-8b", {"stack": "vllm-0.19"}, [15.121, 9.888, 59.514]),
    ],
)
def test_one_that_is_carried_over_keeps_its_step_times(name, model, keys, released):
    run = served(OLD / f"{name}.yaml", model, **keys)
    assert run.metrics()["mean_tpot_ms"] == pytest.approx(released[1], rel=0.01)
    assert run.trust().basis == "carried over"


@pytest.mark.parametrize(
    ("name", "stack", "reason"),
    [
        ("mla", DECEMBER, "latent attention"),
        ("moe", DECEMBER, "routed experts"),
        ("fp8kv-ada", DECEMBER, "an FP8 KV cache"),
        ("tp2-pcie", DECEMBER, "traffic over PCIe"),
        ("v019", "vllm-0.19", "asynchronous scheduling"),
    ],
)
def test_what_the_step_cost_now_times_differently_is_named(name, stack, reason):
    gpu = load_gpu(OLD / f"{name}.yaml")
    assert reason in provenance(gpu, stack)
    left = coverage_of(gpu, stack)
    assert left is None or not {"moe", "mla", "fp8-kv"} & set(left.features)
    assert name != "tp2-pcie" or (gpu.coverage[0].gpus, left.gpus) == (2, 1)


def test_a_what_if_on_a_version_1_profile_does_not_jump():
    same, nearly = (
        served({"base": OLD / "dense.yaml", "memory_bandwidth_gb_s": rate}, "llama-3.1-8b")
        for rate in (3350, 3351)
    )
    assert nearly.metrics()["mean_tpot_ms"] == pytest.approx(same.metrics()["mean_tpot_ms"], rel=0.002)
    assert (same.trust().basis, nearly.trust().basis) == ("calibrated", "carried over")


def test_the_digest_sees_the_architecture():
    one, other = (load_gpu("mi300x", architecture=name) for name in ("cdna3", "cdna4"))
    assert speed_digest(one, "vllm", 1) != speed_digest(other, "vllm", 1)


@pytest.mark.parametrize("gpu", ["h200-sxm", OLD / "dense.yaml"])
def test_host_times_for_another_stack_leave_a_calibration_alone(gpu):
    before = load_gpu(gpu)
    after = pinned(before, "sglang-0.5", {"step_overhead_ms": 9, "dense.bf16.read": 2})
    assert (after.calibration.stack, after.calibration.step_overhead_ms) == ("sglang-0.5", 9)
    assert coverage_of(after, DECEMBER) == coverage_of(before, DECEMBER) is not None
    assert served(after, "qwen3-8b").metrics() == served(before, "qwen3-8b").metrics()
