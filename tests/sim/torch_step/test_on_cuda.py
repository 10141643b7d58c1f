"""The stand-in for CUDA, the waits in the methods' loops, and `run.py gpu` on the stand-in."""

import importlib
import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from checkout import ROOT
from stand_in_cuda import stand_in_cuda

from hwbed import InputError, catalog
from hwbed.methods import mmfld


@pytest.fixture
def cuda():
    with stand_in_cuda() as device:
        yield device


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x * torch.from_numpy(np.ones(3)),
        lambda x: torch.nn.Linear(3, 3)(x),
        lambda x: torch.stack([x.sum(), torch.tensor(1.0)]),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.randn(3, device="cuda", generator=torch.Generator()),
        lambda x: torch.randn(3, generator=torch.Generator("cuda")),
        lambda x: x.exp()[1:].numpy(),
        lambda x: np.asarray(x),
    ],
)
def test_the_stand_in_refuses_what_cuda_refuses(fault, cuda):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda:0|the generator is on"):
        fault(torch.ones(3, device="cuda"))


def test_the_stand_in_allows_what_cuda_allows_and_counts_its_waits(cuda):
    layer, x = torch.nn.Linear(3, 3).to("cuda"), torch.ones(3).cuda()
    (layer(x)[torch.tensor([0, 1])] * torch.tensor(2.0)).sum().backward()
    torch.optim.AdamW(layer.parameters(), foreach=True).step()
    assert (layer.bias.grad.is_cuda, cuda.waits.total()) == (True, 0)
    assert (x.cpu().numpy().sum(), x.sum().item(), len(x[x > 0]), bool(x.any())) == (3, 3, 3, True)
    assert cuda.waits.total() == 4


def test_a_step_of_mmfld_waits_once(cuda):
    def waits(steps):
        cuda.waits.clear()
        options = {
            "temperature": 0,
            "step_size": 0.01,
            "trace_every": 99,
            "generator": torch.Generator("cuda"),
        }
        mmfld.minimize(lambda x: x.square().mean(), mmfld.Simplex(3), 4, steps=steps, **options)
        return cuda.waits.total()

    assert waits(40) - waits(30) == 10


def test_every_torch_study_has_a_size_for_the_gpu_and_a_test_on_the_stand_in(benchmarks):
    studies = {name: catalog.load_study(name) for name in catalog.studies()}
    on_a_device = {name: study for name, study in studies.items() if study.uses_device}
    assert set(benchmarks("on_a_gpu.studies").sizes()) == set(on_a_device)
    for study in on_a_device.values():
        tests = ROOT / "tests/methods" / study.settings.__module__.split(".")[2]
        assert any("run_on_cuda" in path.read_text(encoding="utf-8") for path in tests.glob("*.py")), tests


def test_figures_differ_only_beyond_the_seeds_noise(benchmarks):
    noise = np.array([0.0101, -0.0203, 0.0107])
    cpu = pd.DataFrame({"arm": "a", "repeat": range(3), "exact": 1 / 3, "seconds": 1.0})
    cpu = cpu.assign(noisy=1 + noise, wrong=1 + noise, lost=1 + noise, off=1 / 3)
    gpu = cpu.assign(seconds=9.0, noisy=1.01 - noise, wrong=2 + noise, lost=np.nan, off=0.35)
    found = benchmarks("on_a_gpu.studies").compare(cpu, gpu).set_index("figure")["verdict"]
    differing = dict.fromkeys(["wrong", "lost", "off"], "differs")
    assert found.to_dict() == {"exact": "same", "noisy": "within noise"} | differing


def test_a_part_stops_in_time_and_the_next_goes_on(benchmarks, tmp_path, capsys):
    parts, marks = benchmarks("on_a_gpu.parts"), tmp_path / "marks"
    python = [sys.executable, "-S", "-c"]
    commands = {"first": [*python, f"open({str(marks)!r}, 'a').write('x')"]}
    parts.run_part(commands, tmp_path, 60)
    parts.run_part(commands := commands | {"slow": [*python, "import time; time.sleep(60)"]}, tmp_path, 0.05)
    assert parts.report(list(commands), tmp_path) == parts.UNFINISHED
    parts.run_part(commands | {"slow": [*python, "raise SystemExit(5)"]}, tmp_path, 60)
    assert (parts.report(list(commands), tmp_path), marks.read_text()) == (1, "x")
    assert "it ended with status 5" in capsys.readouterr().out


def test_results_of_two_gpus_are_never_mixed(benchmarks, tmp_path):
    parts = benchmarks("on_a_gpu.parts")
    parts.prepare(tmp_path, "an H100", ())
    with pytest.raises(InputError, match="has results for an H100"):
        parts.prepare(tmp_path, "an L4", ())


@pytest.mark.parametrize(
    ("device_name", "profile"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
    ],
)
def test_a_gpus_profile_is_found_by_its_name(device_name, profile, benchmarks):
    assert benchmarks("on_a_gpu.parts").profile_named(device_name) == profile


def test_a_study_is_compared_and_its_steps_are_timed(benchmarks, cuda, tmp_path, monkeypatch):
    studies, plan = benchmarks("on_a_gpu.studies"), {"evaluations": 16, "batch": 8, "hidden": [8]}
    (tmp_path / "mine.py").write_text("from hwbed.methods import ace\ngrid = ace.Hypergrid(3)\n")
    own = plan | {"environment": f"{tmp_path}/mine.py:grid", "baselines": []}
    monkeypatch.setattr(studies, "sizes", lambda: {"ace": {"own": own}})
    monkeypatch.setattr("hwbed.methods.ace.study.cells.DRAWS", 20)
    monkeypatch.setattr("hwbed.sweep.run.store", lambda results, *_: results)  # Figures are slow to draw.
    assert benchmarks("gpu").check("ace", tmp_path, "l40s") == 0
    result = json.loads((tmp_path / "ace.json").read_text())
    assert (result["faults"], result["note"].endswith(" same")) == ([], True)
    assert result["steps"] and all(row["measured_ms"] > 0 < row["estimated_ms"] for row in result["steps"])
