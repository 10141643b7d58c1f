import json
import math
import statistics
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import tiny_models
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import hwbed
from hwbed import InputError, catalog, load_gpu, sim
from hwbed.core.study import Cell, Result, Summary
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.experiment.study import workload_study
from hwbed.sim.calibration import eager

ROUND = {
    "base": "h100-sxm",
    "memory_bandwidth_gb_s": 1000,
    "tflops": {"bf16": 100},
    "calibration": {
        "weight_bandwidth_efficiency": 1,
        "matmul_efficiency": 1,
        "sustained_clock": 1,
        "matmul_overlap": 0,
        "matmul_launch_us": 4,
        "small_kernel_us": 2,
    },
    "eager": {"operation_us": 10, "fp32_tflops": 10},
}


def round_gpu(**changes):
    figures = ROUND | changes
    return load_gpu(figures.pop("base"), **figures)


def totals(step):
    operations = sim.record_operations(step)
    return operations["flops"].sum(), operations["bytes"].sum(), operations["kernel"].sum()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


X, W, ROWS = torch.ones(8, 16), torch.ones(32, 16), torch.tensor([1, 5])


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda: functional.linear(X, W), (2 * 8 * 16 * 32, 4 * (128 + 512 + 256), 1)),
        (torch.inference_mode()(lambda: functional.linear(X, W)), (2 * 8 * 16 * 32, 4 * 896, 1)),
        (lambda: torch.empty(8, 32).addmm_(X, W.T), (2 * 8 * 16 * 32, 4 * (128 + 512 + 2 * 256), 1)),
        (lambda: W @ X[0], (2 * 32 * 16, 4 * (512 + 16 + 32), 1)),
        (lambda: X.view(2, -1).t()[1:].unsqueeze(0).detach(), (0, 0, 0)),
        (lambda: X * X, (0, 4 * 2 * 128, 1)),
        (lambda: X + X[0].expand(8, 16), (0, 4 * (128 + 16 + 128), 1)),
        (lambda: X.mul_(1), (0, 4 * 2 * 128, 1)),
        (lambda: X.fill_(1), (0, 4 * 128, 1)),
        (lambda: torch.zeros_like(W), (0, 4 * 512, 1)),
        (lambda: X.bfloat16(), (0, 6 * 128, 1)),
        (lambda: functional.embedding(ROWS, W), (0, 4 * 2 * 32 + 16, 1)),
        (lambda: W.index_copy_(0, ROWS, X[:2]), (0, 4 * 2 * 32 + 16, 1)),
        (lambda: torch._foreach_mul_([X, W], 1), (0, 4 * 2 * 640, 1)),
    ],
)
def test_flops_bytes_and_kernels_by_hand(step, expected):
    assert totals(step) == expected


@pytest.mark.parametrize(
    ("call", "flops"),
    [
        (lambda a, b: torch.linalg.cholesky(a), 72),
        (lambda a, b: torch.cholesky_inverse(a), 144),
        (lambda a, b: torch.cholesky_solve(b, a), 2 * 36 * 3),
        (lambda a, b: torch.linalg.solve_triangular(a, b, upper=True), 36 * 3),
        (lambda a, b: torch.linalg.solve(a, b), 144 + 2 * 36 * 3),
        (lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b), 144 + 2 * 36 * 3),
        (lambda a, b: torch.linalg.inv(a), 2 * 216),
        (lambda a, b: torch.linalg.qr(b), 4 * 9 * 5),
        (lambda a, b: torch.linalg.eigh(a), 9 * 216),
        (lambda a, b: torch.linalg.svd(b, full_matrices=False), 14 * 54 + 8 * 27),
    ],
)
def test_a_batch_of_factorisations_has_the_textbooks_flops(call, flops):
    square, tall = torch.eye(6).repeat(5, 1, 1), torch.ones(5, 6, 3)
    assert totals(lambda: call(square, tall))[0] == pytest.approx(5 * flops)


@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_counts_the_pairs_that_it_computes(causal):
    q, k, v = (torch.ones(2, 3, 10, 8, requires_grad=True) for _ in range(3))
    forward = 2 * 3 * (55 if causal else 100) * 4 * 8

    def attend():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    assert totals(attend)[0] == forward
    assert totals(lambda: attend().sum().backward())[0] == 3.5 * forward


def test_a_training_step_matches_torchs_counter_and_six_flops_a_weight():
    model, tokens = tiny_models.llama(attn_implementation="eager"), torch.ones(2, 5, dtype=torch.long)

    def step():
        model(tokens, labels=tokens).loss.backward()

    with FlopCounterMode(display=False) as counter:
        step()
    operations = sim.record_operations(step)
    weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
    assert operations["flops"].sum() == counter.get_total_flops()
    assert operations.query("operation == 'mm'")["flops"].sum() == 6 * weights * 10


def test_only_a_result_of_the_device_makes_python_wait():
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad, optimizer = torch.ones(4), torch.optim.AdamW([weight], foreach=True)
    optimizer.step()
    assert not sim.record_operations(optimizer.step)["waits"].any()
    for step in (lambda: X.sum().item(), lambda: X[X > 0], X.nonzero):
        assert sim.record_operations(step)["waits"].sum() == 1


def test_arithmetic_without_a_formula_is_named():
    estimate = sim.estimate_step(sim.record_operations(lambda: torch.linalg.eigh(torch.eye(3))), "l40s")
    assert estimate.uncounted == ("_linalg_eigh",)
    assert math.isfinite(estimate.seconds)


@pytest.mark.parametrize(
    "step",
    [
        lambda: torch.addbmm(torch.ones(8, 32), X[None], W.T[None]),
        lambda: functional.bilinear(X, X, torch.ones(2, 16, 16)),
        lambda: torch.fft.rfft(X),
    ],
)
def test_no_product_is_silently_free(step):
    assert sim.estimate_step(sim.record_operations(step), "l40s").uncounted


def test_torchs_fused_encoder_layer_is_seen_through():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    assert totals(torch.no_grad()(lambda: layer(X[None])))[0] == 2 * 8 * (4 * 256 + 2 * 512) + 4 * 64 * 16


def test_each_bound_by_hand():
    square, long, few = meta(10_000, 10_000), meta(10**9), meta(10)
    product = sim.record_operations(lambda: square @ square)
    estimate = sim.estimate_step(product, round_gpu())
    assert (estimate.bound_by, estimate.seconds) == ("compute", pytest.approx(0.2 + 8e-4 + 14e-6))
    assert sim.estimate_step(product, round_gpu(), bf16=True).seconds == pytest.approx(0.02 + 4e-4 + 14e-6)
    estimate = sim.estimate_step(sim.record_operations(long.neg), round_gpu())
    assert (estimate.bound_by, estimate.seconds) == ("memory", pytest.approx(8e-3 + 12e-6))
    estimate = sim.estimate_step(sim.record_operations(lambda: [-few for _ in range(100)]), round_gpu())
    assert (estimate.bound_by, estimate.seconds) == ("launches", pytest.approx(1e-3 + 2e-6, rel=1e-4))
    assert estimate.device_s == pytest.approx(2e-4, rel=1e-4)


def test_launches_hide_behind_a_long_kernel_unless_python_waits_or_the_device_is_a_cpu():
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
def test_products_are_estimated_near_their_measured_time_on_real_gpus(data, gpu):
    """The profiles were fitted to these tables, so this tests the path from torch's shapes to a time."""
    rows = pd.read_parquet(data / "aiconfigurator/gemm.parquet")
    rows = rows[(rows["gpu"] == gpu.replace("-", "_")) & (rows["gemm_dtype"] == "bfloat16")]
    profile, errors = load_gpu(gpu, calibration={"sustained_clock": 1}), []  # They were timed alone.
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


def test_bad_arguments():
    with pytest.raises(InputError, match="a function that runs one step; got Tensor"):
        sim.record_operations(X)
    with pytest.raises(InputError, match="a table from record_operations"):
        sim.estimate_step(pd.DataFrame(), "l40s")
    assert sim.estimate_step(sim.record_operations(lambda: None), "l40s").seconds == 0


class Square(Workload):
    side: int = 64


def products(settings, context):
    square = torch.ones(settings.side, settings.side)
    return {"product": lambda: square @ square, "solve": lambda: torch.linalg.eigh(square)}


@pytest.fixture
def study(monkeypatch):
    def register(steps):
        made = workload_study(
            settings=Square,
            cells=lambda settings: [Cell(settings)],
            run=lambda settings, context: Result({"area": settings.side**2}),
            summarize=lambda outcomes: Summary(f"{len(outcomes)} cells ran."),
            steps=steps,
        )
        monkeypatch.setattr(catalog, "load_study", lambda name: made)
        return {"study": "square", "repeats": 2}

    return register


def test_a_workload_gets_the_view_once_a_point_with_its_error_and_usage(study, tmp_path):
    hardware = {"gpus": ["l40s", "h200-sxm"], "profile": ROUND | {"compute_capability": 0}}
    scenario = study(products) | {"hardware": hardware, "sweep": {"side": [16, 64]}}
    results = hwbed.run(scenario, out=tmp_path, device="cpu")
    assert results.ok
    assert results.conclusion.startswith("2 cells ran. This is for side = 16")
    assert "One step (product) is estimated at 0.01" in results.conclusion
    assert len(results.overview["hardware_view"]) == 2 * 2 * 2
    check = results.overview["hardware_view_check"].query("side == 64 and step == 'product'").iloc[0]
    assert check["estimated_ms"] == pytest.approx(1e3 * (2 * 64**3 / 1e13 + 8 * 64**2 / 1e12 + 10e-6))
    assert check["error_percent"] == pytest.approx(100 * (check["estimated_ms"] / check["measured_ms"] - 1))
    assert any("only a rough cost for _linalg_eigh" in warning for warning in results.warnings)
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["peak_memory_mb"] > 100  # torch alone takes more
    report = Path(tmp_path, "report.html").read_text(encoding="utf-8")
    assert "Hardware view <small>(estimated)" in report
    assert f"s on {record['device_name']}, and at most" in report


def test_the_view_alone(study):
    results = hwbed.run(study(products) | {"hardware": {"only": True, "gpus": ["l40s"]}})
    assert list(results.summary["part"]) == ["hardware view"]
    assert results.conclusion.endswith("ms on l40s, bound by launches.")


def test_a_gpus_profile_is_no_check_of_a_cpu(study):
    with pytest.raises(InputError, match=r"hardware.profile: l40s is a GPU, and this run is on the cpu"):
        hwbed.run(
            study(products) | {"hardware": {"only": True, "check": True, "profile": "l40s"}}, device="cpu"
        )


def test_a_failed_view_loses_no_experiment(study):
    results = hwbed.run(study(lambda *_: 1 / 0))
    assert (results.conclusion, results.ok) == ("2 cells ran.", False)


def test_a_method_with_no_tensor_work_says_so(study):
    with pytest.raises(InputError, match="hardware: unknown key"):
        hwbed.run("ifci", overrides={"hardware": {"gpus": ["l40s"]}})
    assert "does no tensor work" in hwbed.run(study(None)).conclusion


def test_a_host_scalar_at_a_freed_tensors_address_is_no_kernel():
    values = torch.ones(3)

    def step():
        for _ in range(200):
            values.sum()
            torch.tensor(2.0).item()

    operations = sim.record_operations(step)
    assert operations.query("operation == '_local_scalar_dense'")["kernel"].tolist() == [False] * 200
