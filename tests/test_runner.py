import json
import os
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toy_study

import hwbed
from hwbed import catalog, runner
from hwbed.core.study import Cell


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    """Install the toy study the way another package would, and write a scenario for it."""
    info = tmp_path / "site/toy-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hwbed.studies]\ntoy = toy_study:STUDY\n")
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.chdir(tmp_path)
    Path("toy.yaml").write_text("study: toy\nrepeats: 2\nsweep:\n  x: [1, 2, 3]\n")


def files(folder):
    found = {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}
    return found - {".hwbed/lock"}


def test_a_pool_gives_the_results_of_one_process():
    seen = []
    alone = hwbed.run("toy.yaml", progress=lambda done, total: seen.append(done / total))
    pd.testing.assert_frame_equal(alone.summary, hwbed.run("toy.yaml", jobs=2).summary)
    assert list(alone.summary) == ["x", "repeat", "square", "draw"]
    assert alone.summary.groupby("repeat")["draw"].nunique().tolist() == [1, 1]
    assert alone.summary["draw"].nunique() == 2
    assert seen == sorted(seen)
    assert {0.5 / 6, 1} <= set(seen)
    assert not Path("results").exists()


@pytest.mark.parametrize("one_thread", [True, False])
def test_one_thread_cells_share_the_cores_and_a_timed_cell_waits_for_them(one_thread, monkeypatch):
    cells = [Cell(None, {"part": "timed"}, timed=True), Cell(None, {"part": "a"}), Cell(None, {"part": "b"})]
    study = replace(
        toy_study.STUDY, run=toy_study.where, cells=lambda _: cells, uses_device=True, one_thread=one_thread
    )
    monkeypatch.setattr(catalog, "load_study", lambda name: study)
    monkeypatch.setattr(runner, "default_jobs", lambda: 2)
    seen = []
    ran = hwbed.run({"study": "toy"}, jobs=None, device="cpu", progress=lambda n, of: seen.append(n / of))
    assert ran.summary["part"].tolist() == ["timed", "a", "b"]
    assert (ran.summary["process"] == os.getpid()).tolist() == [True, not one_thread, not one_thread]
    assert ran.summary["time"].idxmax() == (0 if one_thread else 2)
    assert seen == sorted(seen)
    assert seen[-1] == 1


def test_the_result_folder(cli):
    done = cli("run", "toy.yaml", "--jobs", 1)
    assert (done.status, done.out.splitlines()[0]) == (0, "<b>6</b> cells ran. (Measured.)")
    record = json.loads(Path("results/toy/run.json").read_text())
    assert files("results/toy") == set(record["files"])
    assert {"summary.csv", "claims.csv", "figures/sweep_x.png", "figures/sweep_x.svg"} <= set(record["files"])
    assert (record["format_version"], record["device"], len(record["inputs"])) == (1, "cpu", 1)
    assert Path("results/toy/files/5/note.txt").read_text() == "3"
    assert list(pd.read_csv("results/toy/tables/steps.csv")) == ["x", "repeat", "step"]
    assert list(pd.read_csv("results/toy/claims.csv")) == [
        "kind",
        "statement",
        "expected",
        "measured",
        "verdict",
    ]
    report = Path("results/toy/report.html").read_text(encoding="utf-8")
    assert "<h1>&lt;b&gt;6&lt;/b&gt; cells ran.</h1>" in report
    assert report.count("<img") == report.count('src="data:image/png') == 1


def test_a_failed_cell_loses_no_other(cli):
    done = cli("run", "toy.yaml", "--set", "x=4", "--set", "sweep.fault=[none, raise]", "--jobs", 2)
    assert done.status == 1
    assert "RuntimeError: the toy broke [2 cells with fault = raise]" in done.out
    summary = pd.read_csv("results/toy/summary.csv")
    assert summary["square"].fillna(0).tolist() == [16, 16, 0, 0]
    assert summary["error"].notna().tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("check", "fails: The toy is sound"), ("summary", "no summary"), ("die", "worker process died")],
)
def test_other_faults_exit_with_1_and_still_save(cli, fault, message):
    done = cli("run", "toy.yaml", "--set", f"fault={fault}", "--jobs", 2 if fault == "die" else 1)
    assert done.status == 1
    assert message in done.out
    assert len(pd.read_csv("results/toy/summary.csv")) == 6


def test_a_rerun_replaces_its_own_files_and_no_others():
    hwbed.run("toy.yaml", out="out")
    Path("out/figures/mine.png").write_text("mine")
    hwbed.run("toy.yaml", out="out", overrides={"x": 7})
    assert {name for name in files("out") if name.startswith("figures")} == {"figures/mine.png"}
    Path("out/figures/sweep_x.png").write_text("mine too")
    hwbed.run("toy.yaml", out="out")
    assert [path.read_text() for path in Path("out/figures").glob("sweep_x.kept-*")] == ["mine too"]


def test_a_folder_with_someone_elses_results_is_refused(cli):
    Path("summary.csv").write_text("mine")
    done = cli("run", "toy.yaml", "--out", ".")
    assert (done.status, Path("summary.csv").read_text()) == (2, "mine")
    assert "not from an hwbed run" in done.err
    assert cli("run", "toy.yaml", "--out", "summary.csv").status == 2
