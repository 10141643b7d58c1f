import json
from pathlib import Path

import pytest
from toy_runs import tables

import hwbed
from hwbed import folder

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


def test_a_record_without_hashes_still_names_its_files():
    hwbed.run("toy.yaml", out="out", overrides=ONE)
    record = json.loads(Path("out/run.json").read_text())
    del record["sha256"]
    record["files"] += ["../toy.yaml", "mine.txt"]
    Path("out/run.json").write_text(json.dumps(record))
    Path("out/mine.txt").write_text("mine")
    hwbed.run("toy.yaml", out="out", overrides=ONE | {"repeats": 1})
    assert set(tables("out")) == {
        "summary.csv",
        "claims.csv",
        "tables/steps.csv",
        "files/0/note.txt",
        "mine.txt",
    }
    assert Path("toy.yaml").exists()


def test_a_second_run_is_refused_while_the_first_holds_the_folder(cli):
    with folder.claimed(Path("out")):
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
