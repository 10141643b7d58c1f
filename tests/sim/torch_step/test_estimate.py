"""The estimate: its parts by hand, several GPUs, the largest batch, and a job."""

import functools
import statistics
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional

from hwbed import InputError, load_gpu, sim
from hwbed.sim.calibration import eager
from hwbed.sim.torch_step import estimate as estimating
from hwbed.sim.torch_step.constants import PRIORS, fitted
from hwbed.sim.torch_step.timeline import queued_seconds

ROUND = {
    "base": "h100-sxm",
    "memory_bandwidth_gb_s": 1000,
    "link": {"bandwidth_gb_s": 100, "between_nodes_gb_s": 10},
    "tflops": {"bf16": 100},
    "calibration": {
        "weight_bandwidth_efficiency": 1,
        "matmul_efficiency": 1,
        "sustained_clock": 1,
        "matmul_overlap": 0,
        "matmul_launch_us": 4,
        **{"link_efficiency": 1, "link_latency_us": 0.001, "link_contention": 0},
        "small_kernel_us": 2,
    },
    "eager": {"operation_us": 10, "fp32_tflops": 10},
}


def round_gpu(**changes):
    figures = ROUND | changes
    return load_gpu(figures.pop("base"), **figures)


@pytest.fixture
def round_constants(monkeypatch):
    """Every kernel reaches the peak rates, and the links their datasheet's."""
    ones = {name: 1.0 for name in PRIORS if name.startswith(("share", "passes", "bandwidth", "links"))}
    zeros = {name: 0.0 for name in PRIORS if name.startswith(("cycles", "host.wait", "links.contention"))}
    monkeypatch.setattr(estimating, "fitted", lambda: fitted() | {"constants": PRIORS | ones | zeros})


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_each_bound_by_hand(round_constants):
    square, long, few = meta(6400, 6400), meta(10**9), meta(10)
    flops, moved = 2 * 6400**3, 8 * 6400**2 / 1e12
    product = sim.record_operations(lambda: square @ square)
    estimate = sim.estimate_step(product, round_gpu())
    assert (estimate.bound_by, estimate.seconds) == ("compute", pytest.approx(flops / 1e13 + moved + 14e-6))
    assert sim.estimate_step(product, round_gpu(), bf16=True).seconds == pytest.approx(
        flops / 1e14 + moved / 2 + 14e-6
    )
    estimate = sim.estimate_step(sim.record_operations(long.neg), round_gpu())
    assert (estimate.bound_by, estimate.seconds) == ("memory", pytest.approx(8e-3 + 12e-6))
    estimate = sim.estimate_step(sim.record_operations(lambda: [-few for _ in range(100)]), round_gpu())
    assert (estimate.bound_by, estimate.seconds) == ("launches", pytest.approx(1e-3 + 2e-6, rel=1e-4))
    assert estimate.device_s == pytest.approx(2e-4, rel=1e-4)


def test_launches_hide_behind_a_long_kernel_unless_python_waits_or_the_device_is_a_cpu(round_constants):
    long, few = meta(10**9), meta(10)
    operations = sim.record_operations(lambda: [-long, *(-few for _ in range(100))])
    waiting = operations.assign(waits=operations.index == 0)
    seconds = [
        sim.estimate_step(rows, gpu).seconds
        for rows, gpu in [
            (operations, round_gpu()),
            (waiting, round_gpu()),
            (operations, round_gpu(compute_capability=0)),
        ]
    ]
    assert seconds == pytest.approx([8e-3 + 212e-6, 8e-3 + 1014e-6, 8e-3 + 1010e-6], rel=1e-5)


@pytest.mark.parametrize("gpu", ["h200-sxm", "a100-sxm", "l40s"])
def test_products_are_estimated_near_their_measured_time_on_real_gpus(data, gpu, monkeypatch):
    """The profiles were fitted to these tables, so this tests the path from torch's shapes to a time."""
    rows = pd.read_parquet(data / "aiconfigurator/gemm.parquet")
    rows = rows[(rows["gpu"] == gpu.replace("-", "_")) & (rows["gemm_dtype"] == "bfloat16")]
    profile, errors = load_gpu(gpu, calibration={"sustained_clock": 1}), []  # They were timed alone.
    unloaded = fitted()["constants"] | {"products.hbm": 1, "products.gddr": 1}
    monkeypatch.setattr(estimating, "fitted", lambda: fitted() | {"constants": unloaded})
    for row in rows.query("n >= 1024 and k >= 1024").sample(30, random_state=0).itertuples():
        operands = meta(row.m, row.k, dtype=torch.bfloat16), meta(row.n, row.k, dtype=torch.bfloat16)
        estimate = sim.estimate_step(sim.record_operations(partial(functional.linear, *operands)), profile)
        errors.append(abs(1e3 * estimate.device_s / row.latency_ms - 1))
    assert statistics.median(errors) < 0.15


def test_measured_rates_are_recovered_from_a_machine_that_obeys_the_model(monkeypatch):
    figures = {"operation_us": 7, "fp32_tflops": 0.2, "product_gb_s": 30, "elementwise_gb_s": 10}
    machine = load_gpu("l40s", compute_capability=0, eager=figures | {"fp64_tflops": 0.05})
    monkeypatch.setattr(eager, "_SHAPES", {"cpu": (((768, 768),), (1, 32, 512), (2**15,))})
    monkeypatch.setattr(
        eager,
        "median_seconds",
        lambda steps, *_: [sim.estimate_step(sim.record_operations(s), machine).seconds for s in steps],
    )
    assert vars(eager.measure_eager("cpu", 1)) == pytest.approx(vars(machine.eager), rel=0.04)


def test_the_queue_equals_a_loop_over_the_kernels():
    rng = np.random.default_rng(0)
    for _ in range(50):
        host_s, kernels_s, waits = rng.random(30), rng.random(30) ** 4 * 4, rng.random(30) < 0.15
        host = device = 0.0
        for launch_s, kernel_s, wait in zip(host_s, kernels_s, waits, strict=True):
            host += launch_s
            device = max(device, host) + kernel_s
            host = device if wait else host
        assert queued_seconds(host_s, kernels_s, waits) == pytest.approx(device)


def chain(size):
    return sim.record_operations(lambda: functools.reduce(lambda x, _: x.neg(), range(50), meta(size)))


def test_tensors_that_stay_in_the_cache_outrun_the_memory():
    def over_the_memorys_rate(size):
        return 50 * 8 * size / sim.estimate_step(chain(size), "l40s").memory_s / 864e9

    assert over_the_memorys_rate(2**20) > 2
    assert over_the_memorys_rate(2**28) < 1


def test_compiling_leaves_one_pass_of_a_chain(round_constants):
    plain, fused = (sim.estimate_step(chain(10**9), round_gpu(), compiled=each) for each in (False, True))
    assert plain.memory_s == pytest.approx(50 * 8e-3)
    assert fused.seconds <= 8e-3 + 20e-6


WEIGHT_BYTES = 8 * 4 * 4096**2


@functools.cache
def training(batch):
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(8)))
    x, optimizer = meta(batch, 4096), torch.optim.Adam(model.parameters(), fused=True)

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return sim.record_operations(step)


@pytest.mark.parametrize(
    ("sharding", "passes", "held"),
    [("none", 2, 5), ("optimizer", 3, 3.25), ("gradients", 2, 1.625), ("full", 3, 0.875)],
)
def test_each_sharding_moves_and_holds_what_zero_says(sharding, passes, held, round_constants):
    """With one sample there is next to no arithmetic to hide the collectives behind."""
    found = sim.estimate_step(training(1), round_gpu(), gpus=8, sharding=sharding)
    ring_s = passes * WEIGHT_BYTES * 7 / 8 / 100e9
    assert found.bound_by == "communication"
    assert ring_s - found.compute_s - found.memory_s < found.communication_s < ring_s + 0.3e-3
    assert found.peak_bytes == pytest.approx(held * WEIGHT_BYTES, rel=0.01)


def test_a_large_batch_hides_all_but_the_last_layers_all_reduce(round_constants):
    near, far = (sim.estimate_step(training(2**14), round_gpu(), gpus=gpus) for gpus in (8, 64))
    assert near.communication_s == pytest.approx(2 * WEIGHT_BYTES / 8 * 7 / 8 / 100e9, rel=0.03)
    assert far.communication_s > 2 * near.communication_s


def test_accumulation_repeats_the_passes_but_not_the_optimiser(round_constants):
    one, four = (sim.estimate_step(training(512), round_gpu(), accumulation=each) for each in (1, 4))
    optimizer_s = 7 * WEIGHT_BYTES / 1e12
    assert four.seconds == pytest.approx(4 * (one.seconds - optimizer_s) + optimizer_s, rel=0.01)


@pytest.mark.parametrize("gpu", ["l4", "b200-sxm"])
@pytest.mark.parametrize(
    "record",
    [
        training,
        lambda batch: sim.record_operations(lambda: meta(batch, batch, 4096).neg()),
        lambda batch: sim.record_operations(lambda: meta(batch, 2**29).neg()),
    ],
    ids=["linear", "quadratic", "few"],
)
def test_the_largest_batch_fits_and_the_next_does_not(record, gpu):
    found = sim.largest_batch(record, gpu)
    assert [sim.estimate_step(record(found + more), gpu).fits for more in (0, 1)] == [True, False]


def test_the_largest_batch_at_its_ends():
    asked = []
    assert sim.largest_batch(lambda batch: asked.append(batch) or training(batch), "l4", most=100) == 100
    assert asked == [2, 4, 8]
    assert sim.largest_batch(lambda _: chain(10**11), "l4") == 0


def test_a_job_is_priced_for_all_its_gpus():
    found = sim.estimate_step(training(512), "h100-sxm", gpus=4)
    job = found.job(7200, price_per_hour=3)
    assert (job.hours, job.dollars) == pytest.approx((2 * found.seconds, 24 * found.seconds))
    assert job.low_hours < job.hours < job.high_hours
    assert found.job(1).dollars is None


def test_an_empty_step_is_free():
    found = sim.estimate_step(sim.record_operations(lambda: None), "l40s", compiled=True, bf16=True)
    assert (found.seconds, found.peak_bytes, found.fits) == (0, 0, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"operations": pd.DataFrame()}, "a table from record_operations"),
        ({"gpus": 0}, "gpus must be a whole number"),
        ({"accumulation": 1.5}, "accumulation must be a whole number"),
        ({"sharding": "ful"}, "Did you mean 'full'"),
        ({"gpu": "rtx-4090", "gpus": 16}, "has no `link.between_nodes_gb_s`"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(InputError, match=message):
        sim.estimate_step(**{"operations": training(1), "gpu": "l40s"} | options)
