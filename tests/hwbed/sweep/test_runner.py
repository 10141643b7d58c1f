import gc
import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toy_runs
import toy_study

import hwbed
from hwbed import catalog
from hwbed.core.study import Cell, Result
from hwbed.sweep import execute

pytestmark = pytest.mark.usefixtures("toy")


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
    monkeypatch.setattr(execute, "default_jobs", lambda: 2)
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
        "role",
    ]
    report = Path("results/toy/report.html").read_text(encoding="utf-8")
    assert "<h1>&lt;b&gt;6&lt;/b&gt; cells ran.</h1>" in report
    assert report.count("<img") == report.count('src="data:image/png') == 1


def test_many_warnings_that_differ_only_in_numbers_are_told_once():
    scenario = {"study": "serving", "gpu": "l40s", "model": "qwen3-8b"}
    scenario["workload"] = {"requests": 60, "input_tokens": 4000, "output_tokens": 8}

    def overloads(count):
        results = hwbed.run(scenario | {"sweep": {"workload.rate": list(range(100, 100 + count))}})
        return [text for text in results.warnings if text.startswith("Overloaded")]

    assert len(overloads(5)) == 5
    (only,) = overloads(6)
    assert only.endswith("[workload.rate = 100; and 5 like it, with other numbers]")
    assert gc.get_freeze_count() == 0


def test_a_failed_cell_loses_no_other(cli):
    done = cli("run", "toy.yaml", "--set", "x=4", "--set", "sweep.fault=[none, raise]", "--jobs", 2)
    assert done.status == 1
    assert "RuntimeError: the toy broke [2 cells with fault = raise]" in done.out
    summary = pd.read_csv("results/toy/summary.csv")
    assert summary["square"].fillna(0).tolist() == [16, 16, 0, 0]
    assert summary["error"].notna().tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [("check", "fails: The toy is sound"), ("summary", "no summary")],
)
def test_other_faults_exit_with_1_and_still_save(cli, fault, message):
    done = cli("run", "toy.yaml", "--set", f"fault={fault}", "--jobs", 1)
    assert done.status == 1
    assert message in done.out
    assert len(pd.read_csv("results/toy/summary.csv")) == 6


def test_a_dead_worker_loses_only_its_cell_and_the_report_names_it(cli):
    faults = (
        "--set",
        "fault=die",
        "--set",
        "faulty_x=2",
        "--set",
        "repeats=1",
        "--set",
        "sweep.x=[1,2,3,4,5]",
    )
    done = cli("run", "toy.yaml", *faults, "--jobs", 2)
    assert done.status == 1
    assert pd.read_csv("results/toy/summary.csv")["square"].fillna(0).tolist() == [1, 0, 9, 16, 25]
    assert pd.read_csv("results/toy/tables/failed_cells.csv")["x"].tolist() == [2]
    assert "worker process died (exit status 1). [x = 2]" in Path("results/toy/report.html").read_text(
        "utf-8"
    )


def test_a_metric_may_be_named_error(monkeypatch):
    study = replace(toy_study.STUDY, run=lambda work, context: Result({"error": 0.1}))
    monkeypatch.setattr(catalog, "load_study", lambda name: study)
    assert hwbed.run("toy.yaml").ok


def test_too_many_cells_are_refused_before_any_is_validated(cli):
    done = cli("run", "toy.yaml", "--set", "repeats=10000", "--set", f"sweep.x={[*range(100), 'bad']}")
    assert done.status == 2
    assert "1,010,000 cells or more; the limit is 1,000,000" in done.err


def test_a_large_sweep_is_drawn_as_medians():
    sweep = {"x": [1, 2, 3], "faulty_x": list(range(30))}
    charts = {chart.name: chart for chart in hwbed.run({"study": "toy", "sweep": sweep}).charts}
    (axes,) = charts["sweep_x"].figure.axes
    assert axes.lines[0].get_ydata().tolist() == [1, 4, 9]
    assert "the median of the other keys' 30 settings" in charts["sweep_x"].caption
    assert len(charts["sweep_faulty_x"].figure.axes) == 3


def test_users_text_stays_text():
    names = ["=SUM(A1)", "<script>alert(1)</script>", r"$\\nosuch{$"]
    results = hwbed.run({"study": "toy", "sweep": {"fault": names}}, out="out")
    assert results.ok
    assert results.summary["fault"].tolist() == names
    assert pd.read_csv("out/summary.csv")["fault"].tolist() == ["'=SUM(A1)", *names[1:]]
    for name in ("report.html", "figures/sweep_fault.svg"):
        assert "<script>" not in Path("out", name).read_text("utf-8")


def test_workers_run_neither_the_callers_script_again_nor_a_file_in_the_working_folder(toy):
    Path("signal.py").write_text("open('ran', 'w')")
    Path(toy, "unguarded.py").write_text("import hwbed\nprint(hwbed.run('toy.yaml', jobs=2).ok)")
    with toy_runs.started("unguarded", site=toy, stdout=subprocess.PIPE) as script:
        assert script.communicate()[0] == "True\n"
    assert not Path("ran").exists()
