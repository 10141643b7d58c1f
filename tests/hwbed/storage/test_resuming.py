import os
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import toy_study
from checkout import FOLDERS, ROOT
from toy_runs import has_ended, marks, started, tables, until

import hwbed
from hwbed import catalog
from hwbed.core.study import Result
from hwbed.execution import provenance
from hwbed.storage.result_codec import pack, unpack
from hwbed.storage.resume_log import ResumeLog
from hwbed.sweep import execute

resource = pytest.importorskip("resource", reason="these tests use POSIX signals and limits")


@pytest.fixture(autouse=True)
def marked(toy, monkeypatch):
    Path("toy.yaml").write_text("study: toy\nmarks: .\nfile: input.txt\nsweep:\n  x: [1, 2, 3, 4]\n")
    Path("input.txt").write_text("first")
    monkeypatch.setattr(toy_study, "STUDY", replace(toy_study.STUDY, metrics=()))  # Figures are slow.


def stop_after(count, scenario="toy.yaml", **options):
    def progress(done, total):
        if done >= count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hwbed.run(scenario, out="out", progress=progress, **options)


def resumed(scenario="toy.yaml", **options):
    return hwbed.run(scenario, out="out", **options).record["resumed_cells"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_command_resumes_and_leaves_no_worker(stop, toy, cli):
    Path("hold").touch()
    command = ("run", "toy.yaml", "--out", "out")
    # A shell's background job ignores Ctrl-C, and so would its children.
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with started("hwbed", *command, "--jobs", 2, site=toy, **options) as first:
        try:
            logs = Path("out/.hwbed")
            until(lambda: sum(path.read_bytes().count(b"square") for path in logs.glob("*.cells")) == 2)
            until(lambda: len(marks()) == 4)
            assert "another run is writing" in cli(*command).err
        finally:
            (os.killpg if stop == signal.SIGINT else os.kill)(first.pid, stop)
        said = first.communicate()[1]
    if stop == signal.SIGINT:
        assert (first.returncode, said) == (
            130,
            "Stopped. 2 finished cell(s) are saved. The same command resumes.\n",
        )
    until(lambda: all(has_ended(process) for _, process, _ in marks()))
    Path("hold").unlink()
    assert "Resumed: 2 of 4 cells" in cli(*command, "--jobs", 1).out
    assert [x for x, *_ in marks()[4:]] == [3, 4]
    hwbed.run("toy.yaml", out="whole")
    assert tables("out") == tables("whole")
    assert [path.name for path in logs.iterdir()] == ["lock"]


@pytest.mark.parametrize(
    ("room", "cause", "saved"), [(800, "cannot save a cell", 2), (2000, "cannot write", 4)]
)
def test_a_run_resumes_once_there_is_room(room, cause, saved):
    hwbed.run("toy.yaml", out="whole")
    hwbed.run("toy.yaml", out="out", overrides={"x": 9})
    earlier, limits = tables("out"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))  # Writes stop part-way, as on a full disk.
    try:
        with pytest.raises(hwbed.InputError, match=cause) as caught:
            hwbed.run("toy.yaml", out="out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{saved} finished cell(s) are saved" in caught.value.__notes__[0]
    assert tables("out") == earlier
    assert resumed() == saved
    assert tables("out") == tables("whole")


@pytest.mark.parametrize("change", ["nothing", "comment", "seed", "setting", "input", "code", "library"])
def test_only_the_same_run_reuses_cells(change, monkeypatch):
    stop_after(2)
    lines = {"comment": "# later\n", "seed": "seed: 1\n", "setting": "faulty_x: 1\n"}
    Path("toy.yaml").write_text(Path("toy.yaml").read_text() + lines.get(change, ""))
    if change == "input":  # with the same size and time
        was = Path("input.txt").stat()
        Path("input.txt").write_text("other")
        os.utime("input.txt", ns=(was.st_atime_ns, was.st_mtime_ns))
    if change == "code":
        monkeypatch.setattr(execute, "code_digest", lambda study: "another")
    if change == "library":
        monkeypatch.setattr(provenance.metadata, "version", lambda name: "0.0")
    assert resumed() == (2 if change in ("nothing", "comment") else 0)


def test_the_code_digest_follows_every_package_and_the_study(toy):
    Path(toy, "own_study.py").write_text("def run(work, context): ...\n")
    study = replace(toy_study.STUDY, run=__import__("own_study").run)
    before = provenance.code_digest(study)
    Path(toy, "own_study.py").write_text("def run(work, context): 1\n")
    assert provenance.code_digest(study) != before
    sources = {
        path
        for folder in set(FOLDERS.values()) - {"scenarios"}
        for path in (ROOT / folder).rglob("*.*")
        if path.is_file() and path.suffix not in (".html", ".typed")
        if not {"__pycache__", "page"} & set(path.relative_to(ROOT).parts)  # The page computes no result.
    }
    assert len(sources) > 500
    assert sources <= {path.resolve() for path in provenance.code_files(provenance.OWN_PACKAGES).values()}


def test_an_edit_to_a_module_beside_a_policy_is_a_change():
    Path("helper.py").write_text("from hwbed.methods.batching.policies import mixed\n")
    Path("mine.py").write_text("from helper import mixed as decide\n")
    keys = {"scheduler": "mine.py:decide", "backend": "simpy", "repeats": 2}
    keys["workload"] = {"requests": 2, "input_tokens": 8, "output_tokens": 2, "concurrency": 1}
    for text, count in (("", 1), ("# edited\n", 2)):
        Path("helper.py").write_text(Path("helper.py").read_text() + text)
        stop_after(1, "serving", overrides=keys)
        assert len(list(Path("out/.hwbed").glob("*.cells"))) == count


def test_a_file_in_a_recorded_folder_counts(monkeypatch):
    class Scanning(toy_study.Toy):
        @classmethod
        def completed(cls, data, sources):
            sources.record_folder(Path("scans"), ".ply")
            return data

    monkeypatch.setattr(catalog, "load_study", lambda name: replace(toy_study.STUDY, settings=Scanning))
    Path("scans/room").mkdir(parents=True)
    for name, reused in (("notes.md", 2), ("room/cloud.ply", 0)):
        stop_after(2)
        Path("scans", name).touch()
        assert resumed() == reused


def test_a_model_folder_that_changes_during_a_run_fails_it_and_displaces_no_results(monkeypatch):
    class Modelled(toy_study.Toy):
        @classmethod
        def completed(cls, data, sources):
            sources.record_folder(Path("model"))
            return data

    def progress(done, total):
        if done == 2:
            Path("model/weights").write_text("retrained")

    monkeypatch.setattr(catalog, "load_study", lambda name: replace(toy_study.STUDY, settings=Modelled))
    Path("model").mkdir()
    Path("model/weights").write_text("first")
    assert hwbed.run("toy.yaml", out="out").ok
    results = hwbed.run("toy.yaml", out="out", overrides={"seed": 1}, progress=progress)
    assert results.failures[0].startswith("model changed during the run")
    assert results.folder.parent == Path("out/failed")
    assert resumed(overrides={"seed": 1}) == 0


def test_cells_after_an_input_changed_are_not_saved():
    def progress(done, total):
        if done == 2.5:
            Path("input.txt").write_text("other")

    results = hwbed.run("toy.yaml", out="out", progress=progress)
    assert "input.txt changed during the run" in results.failures[-1] and not results.ok
    Path("input.txt").write_text("first")
    assert resumed() == 2


def test_only_failed_cells_run_again_and_a_trial_loses_nothing():
    faults = {"fault": "raise", "faulty_x": 2}
    assert resumed(overrides=faults) == 0
    assert resumed(overrides={"x": 9}) == 0
    assert resumed(overrides=faults) == 3
    assert [x for x, *_ in marks()] == [1, 2, 3, 4, 9, 2]
    for seed in range(1, 5):
        stop_after(1, overrides={"seed": seed})
    assert len(list(Path("out/.hwbed").glob("*.cells"))) == 3


def test_a_log_that_is_cut_or_damaged_anywhere_gives_whole_cells_only(tmp_path):
    results, path, ends = [Result({"n": n}) for n in range(3)], tmp_path / "run.cells", []
    with ResumeLog(tmp_path) as log:
        log.open("run")
        for index, result in enumerate(results):
            log.add(index, result)
            ends.append(path.stat().st_size)
        log.add(3, Result({"own": object()}))
    whole = path.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(content)
            kept = dict(enumerate(results[: sum(end <= at for end in ends)]))
            with ResumeLog(tmp_path) as log:
                assert log.open("run") == kept
                log.add(7, results[0])
            with ResumeLog(tmp_path) as log:
                assert log.open("run") == kept | {7: results[0]}


def test_a_result_with_fields_of_its_own_is_not_saved_without_them():
    with pytest.raises(TypeError, match="Own"):
        pack(type("Own", (Result,), {})({}))


def test_a_path_that_is_not_utf8_is_named():
    (path := Path(os.fsdecode(b"caf\xe9.txt"))).write_text("first")
    with pytest.raises(hwbed.InputError, match=r"caf.*is not UTF-8"):
        hwbed.run({"study": "toy", "file": path})


def test_a_result_comes_back_with_its_types():
    metrics = {
        "a": np.float32(0.1),
        "b": np.True_,
        "c": None,
        "d": 2**70,
        "e": -np.inf,
        "f": "é\n",
        3: (1, [2.0]),
    }
    metrics |= {"g": np.float64(1 / 3), "h": 1e-320, "i": 1.0}
    table = pd.DataFrame(
        {
            "float": np.float32([0.1, np.nan]),
            "count": np.uint64([2**63 + 1, 0]),
            "text": ["a", None],
            "objects": pd.Series(["a", "b"], dtype=object),
            "mixed": [True, None],
            "nullable": pd.array([1, None], "Int64"),
            "kind": pd.Categorical(["low", None], ["low", "high"], ordered=True),
            5: [(1, 2), [3]],
        }
    )
    frames = {
        "plain": table,
        "indexed": table.set_index("text"),
        "levels": table.set_index(["count", "objects"]),
        "empty": table.iloc[:0],
        "nothing": pd.DataFrame(),
        "twice": table[["float", "float"]],
    }
    back = unpack(pack(Result(metrics, frames, {"a.bin": b"\n\0", "b": b""}, {"sound": np.False_}, ["w"])))
    assert repr(back.metrics) == repr(metrics)
    assert (back.files, back.checks, back.warnings) == ({"a.bin": b"\n\0", "b": b""}, {"sound": False}, ["w"])
    for name, frame in frames.items():
        pd.testing.assert_frame_equal(back.tables[name], frame, check_exact=True)
