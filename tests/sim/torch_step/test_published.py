"""The estimate against published steps on real GPUs: a slice of them, and the figures that the docs give."""

import importlib

import pandas as pd
import pytest
import torch
import transformers
from checkout import ROOT

from hwbed import sim
from hwbed.sim.torch_step.constants import PRIORS, fitted

STORED = ROOT / "results/reference/steps"


@pytest.fixture
def published(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"published_steps.{name}")


def test_a_seeded_slice_is_estimated_as_it_was_when_fitted(published, data):
    """Each refit stores every row's error. A change to the recorder or the estimate that moves them fails."""
    rows, stored = published("rows"), pd.read_csv(STORED / "errors.csv")
    small = stored[stored["model"].isin(["mpt-125m", "mpt-350m", "facebook/opt-350m"])]
    chosen = small.groupby(["source", "task"]).sample(2, random_state=0)[["source", "line", "fitted_error"]]
    misses, memory_misses = [], []
    for row in rows.read_rows(data).merge(chosen.astype({"line": object})).to_dict("records"):
        step = rows.step_of(data, row)
        estimate = sim.estimate_step(step.operations, step.gpu, **step.options)
        misses.append(1e3 * estimate.seconds / row["step_ms"] - 1)
        assert misses[-1] == pytest.approx(row["fitted_error"], abs=0.03), "run `run.py reference steps`"
        if row["peak_memory_gb"]:
            memory_misses.append(estimate.peak_bytes / 1e9 / row["peak_memory_gb"] - 1)
    assert len(misses) == 6
    assert pd.Series(misses).abs().median() < 0.15
    assert pd.Series(memory_misses).abs().median() < 0.10


def test_another_librarys_resnet_50_takes_the_time_that_timms_did(published, data):
    rows = published("rows")
    model = sim.weightless(lambda: transformers.ResNetModel(transformers.ResNetConfig())).eval()
    images = torch.empty(1024, 3, 224, 224, device="meta")

    def step():
        with torch.inference_mode(), torch.autocast("cuda"):
            model(images)

    operations, misses = sim.record_operations(step), []
    alike = "model == 'resnet50' and task == 'forward' and batch == 1024 and memory_format == 'nchw'"
    for row in rows.read_rows(data).query(alike).to_dict("records"):
        estimate = sim.estimate_step(operations, rows.gpu_of(data, row["gpu"]), **rows.options_of(row))
        misses.append(abs(1e3 * estimate.seconds / row["step_ms"] - 1))
    assert len(misses) >= 5 and max(misses) < 0.25


def test_the_fit_finds_a_planted_constant(published):
    fit, rows, x = published("fit"), published("rows"), torch.empty(10, device="meta")
    operations, gpu = sim.record_operations(lambda: [-x for _ in range(99)]), rows.load_gpu("l40s")
    row = {"gpu": "l40s", "source": "a", "memory_kind": None}
    case = fit.Case(rows.Step(row, operations, gpu, {"compiled": False}), {})
    row["step_ms"] = 1e3 * case.parts(PRIORS | {"host.kernel_us": 22}).seconds
    found = fit.constants_at(fit.fit([case] * 20, case.slopes(fit._PRIOR)[None].repeat(20, 0)))
    assert found == pytest.approx(PRIORS | {"host.kernel_us": 22}, rel=0.02)


def test_the_docs_give_the_stored_errors():
    assert fitted()["constants"].keys() == PRIORS.keys()
    page = (ROOT / "docs/steps.md").read_text(encoding="utf-8")
    for row in pd.read_csv(STORED / "scores.csv").itertuples():
        assert f"| {row.rows:,.0f} | {row.median_miss:.1f}% | {row.bias:+.0f}% |".replace("-", "−") in page
