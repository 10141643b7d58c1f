import hashlib
import json
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import toy_study
from toy_runs import tables

import hwbed
from hwbed.storage import result_folder

pytestmark = pytest.mark.usefixtures("toy")
ONE = {"x": 7}  # It draws nothing, and so is quick.


def test_a_rerun_replaces_its_own_files_and_no_others():
    hwbed.run("toy.yaml", out="out")
    Path("out/figures/mine.png").write_text("mine")
    hwbed.run("toy.yaml", out="out", overrides={"x": 7})
    assert [path.name for path in Path("out/figures").iterdir()] == ["mine.png"]
    Path("out/figures/sweep_x.png").write_text("mine too")
    hwbed.run("toy.yaml", out="out")
    assert [path.read_text() for path in Path("out/figures").glob("sweep_x.kept-*")] == ["mine too"]


def test_a_folder_with_someone_elses_results_is_refused(cli):
    Path("summary.csv").write_text("mine")
    done = cli("run", "toy.yaml", "--out", ".")
    assert (done.status, Path("summary.csv").read_text()) == (2, "mine")
    assert "not from an hwbed run" in done.err
    assert cli("run", "toy.yaml", "--out", "summary.csv").status == 2


@pytest.mark.parametrize("name", ["summary.csv", "files/1/note.txt"])
def test_a_result_that_the_user_edited_is_kept(name):
    hwbed.run("toy.yaml", out="out", overrides=ONE)
    Path("out", name).write_text("my notes")
    hwbed.run("toy.yaml", out="out", overrides=ONE | {"repeats": 1})
    assert b"my notes" in tables("out").values()
    assert Path("out/summary.csv").read_text().startswith("repeat,square")


def test_a_record_names_no_file_outside_its_folder():
    hwbed.run("toy.yaml", out="out", overrides=ONE)
    record = json.loads(Path("out/run.json").read_text())
    record["sha256"]["../toy.yaml"] = hashlib.sha256(Path("toy.yaml").read_bytes()).hexdigest()
    Path("out/run.json").write_text(json.dumps(record))
    hwbed.run("toy.yaml", out="out", overrides=ONE | {"repeats": 1})
    assert Path("toy.yaml").exists()


def whole(folder):
    names = json.loads(Path(folder, "run.json").read_text())["files"]
    return {name: Path(folder, name).read_bytes() for name in names}


def test_two_scenarios_of_one_name_keep_each_others_reports(cli):
    for team, x in (("a", 2), ("b", 3)):
        Path(team).mkdir()
        Path(team, "mine.yaml").write_text(f"study: toy\nx: {x}\n")
    cli("run", "a/mine.yaml")
    first = whole("results/mine")
    done = cli("run", "b/mine.yaml")
    (kept,) = Path("results/mine/earlier").iterdir()
    assert whole(kept) == first and str(kept) in done.out
    assert pd.read_csv("results/mine/summary.csv")["square"].tolist() == [9]
    for _ in range(2):  # Within a second, so the names would clash.
        cli("run", "a/mine.yaml")
        cli("run", "b/mine.yaml")
    assert len(list(kept.parent.iterdir())) == 5 and whole(kept) == first


def test_a_run_that_makes_the_same_tables_again_leaves_no_copy():
    for _ in range(2):
        results = hwbed.run("toy.yaml", out="out", overrides=ONE)
    assert (results.folder, results.notices) == (Path("out"), []) and not Path("out/earlier").exists()


def test_a_measurement_is_kept_though_the_same_scenario_runs_again(monkeypatch):
    monkeypatch.setattr(toy_study, "STUDY", replace(toy_study.STUDY, run=toy_study.where))
    times = [hwbed.run("toy.yaml", out="out", overrides=ONE).summary["time"][0] for _ in range(2)]
    (kept,) = Path("out/earlier").iterdir()
    stored = [pd.read_csv(folder / "summary.csv")["time"][0] for folder in (kept, Path("out"))]
    assert stored == pytest.approx(times, rel=1e-15)


@pytest.mark.parametrize("fault", ["raise", "summary"])
def test_a_run_with_no_answer_leaves_good_results_in_place(fault, cli):
    cli("run", "toy.yaml", "--set", "x=7")
    good = whole("results/toy")
    done = cli("run", "toy.yaml", "--set", "x=7", "--set", f"fault={fault}")
    (aside,) = Path("results/toy/failed").iterdir()
    assert done.status == 1 and whole("results/toy") == good
    assert f"Report: {aside / 'report.html'}" in done.out and b"RuntimeError" in whole(aside)["run.json"]


def test_part_of_a_run_never_replaces_the_whole_and_a_retry_replaces_the_part(monkeypatch):
    def flaky(toy, context):
        if context.repeat and Path("broken").exists():
            raise MemoryError
        return toy_study.run(toy, context)

    monkeypatch.setattr(toy_study, "STUDY", replace(toy_study.STUDY, run=flaky))
    Path("broken").touch()
    assert hwbed.run("toy.yaml", out="out", overrides=ONE).folder == Path("out")
    Path("broken").unlink()
    assert hwbed.run("toy.yaml", out="out", overrides=ONE).notices == []
    good = whole("out")
    Path("broken").touch()
    assert hwbed.run("toy.yaml", out="out", overrides=ONE).folder.parent == Path("out/failed")
    assert whole("out") == good


def test_a_second_run_is_refused_while_the_first_holds_the_folder(cli):
    with result_folder.locked(Path("out")):
        done = cli("run", "toy.yaml", "--out", "out")
    assert (done.status, tables("out")) == (2, {})
    assert "another run is writing to out" in done.err
    assert hwbed.run("toy.yaml", out="out", overrides=ONE).ok


@pytest.mark.parametrize("method", ["unlink", "replace"])
def test_a_stop_at_any_step_of_saving_is_mended_by_the_next_run(method, monkeypatch):
    hwbed.run("toy.yaml", out="clean", overrides={"x": 8, "repeats": 1})
    original = getattr(Path, method)
    for step in range(6):
        hwbed.run("toy.yaml", out="out", overrides=ONE)
        before, calls = tables("out"), iter(range(100))

        def stopping(*arguments, calls=calls, step=step, **options):
            if next(calls) == step:
                raise KeyboardInterrupt
            return original(*arguments, **options)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Path, method, stopping)
            hwbed.run("toy.yaml", out="out", overrides={"x": 8, "repeats": 1})
        assert not Path("out/run.json").exists() or tables("out") == before
        hwbed.run("toy.yaml", out="out", overrides={"x": 8, "repeats": 1})
        assert tables("out") == tables("clean")
