"""A real Dask scheduler and two workers, on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import dask
import pandas as pd
import pytest
import toy_runs
from toy_runs import has_ended, marks, tables, until

import hwbed
from hwbed.core.models.catalog import shipped_config
from hwbed.execution import dask_client, provenance

pytestmark = pytest.mark.usefixtures("toy")
LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home = tmp_path_factory.mktemp("cluster")
    site, about, processes = toy_runs.install(home), home / "scheduler.json", []
    (scratch := home / "scratch").mkdir()

    def start(role, *arguments):
        options = {"cwd": home, "env": {"TMPDIR": str(scratch)}, "stderr": subprocess.DEVNULL}
        processes.append(
            toy_runs.started(f"distributed.cli.dask_{role}", *arguments, *LOCAL, site=site, **options)
        )

    try:
        start("scheduler", "--port", 0, "--scheduler-file", about)
        until(lambda: about.exists() and about.read_text().rstrip().endswith("}"))
        address = json.loads(about.read_text())["address"]
        for _ in range(2):
            start("worker", address, "--nthreads", 1, "--no-nanny")
        yield SimpleNamespace(address=address, workers=processes[1:], scratch=scratch)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_workers_need_none_of_the_clients_files(cluster, tmp_path):
    Path("inputs").mkdir()
    Path("work").mkdir()
    os.chdir("work")
    texts = {
        "trace.csv": "input_tokens,output_tokens\n" + "".join(f"{50 + n},{9 + n}\n" for n in range(30)),
        "beside.py": "from hwbed.methods.batching.policies import mixed\n",
        "mine.py": "from beside import mixed as decide\n",
    }
    for name, text in texts.items():
        Path("../inputs", name).write_text(text)
    scenario = {
        "study": "serving",
        "gpu": "l40s",
        "model": "qwen3-8b",
        "backend": "simpy",
        "scheduler": "../inputs/mine.py:decide",
        "save": ["bench", "requests"],
        "workload": {"trace": "../inputs/trace.csv", "rate": 5},
        "repeats": 3,
    }
    here = hwbed.run(scenario)
    there = run_without(tmp_path / "inputs", scenario, cluster)
    assert (there.files, there.conclusion) == (here.files, here.conclusion)
    for ours, theirs in (
        (here.summary, there.summary),
        *zip(here.tables.values(), there.tables.values(), strict=True),
    ):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)
    assert not list(cluster.scratch.glob("hwbed-*/"))


def run_without(folder, scenario, cluster):
    """Run on the cluster, with the folder gone by the time that the first cell starts."""

    def hide(done, total):
        if folder.exists():
            folder.rename(folder.with_name("gone"))

    results = hwbed.run(scenario, cluster=cluster.address, progress=hide)
    assert results.failures == []
    return results


def test_a_plan_names_the_clients_model(cluster, tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(shipped_config("qwen3-0.6b")))
    scenario = {"study": "plan", "model": model, "gpus": [{"gpu": "l40s", "price_per_hour": 1}]}
    scenario["workload"] = {"requests": 40, "rate": 2, "input_tokens": 50, "output_tokens": 9}
    scenario |= {"targets": {"p99_ttft_ms": 500}, "search": {"scheduler": ["mb"], "quantization": ["none"]}}
    here = hwbed.run(scenario)
    assert bytes(model) in here.files["vllm-serve.sh"]
    assert run_without(model, scenario, cluster).files == here.files


def test_a_kernel_takes_its_source_and_included_folders_along(cluster, tmp_path):
    (include := tmp_path / "kernel/include").mkdir(parents=True)
    (include / "size.h").write_text("__device__ inline float size(float x) { return fabsf(x); }")
    (source := tmp_path / "kernel/max.cu").write_text(
        """#include "size.h"
        __global__ void largest(const float* x, unsigned n, int* out) {
          for (unsigned i = threadIdx.x; i < n; i += 1024) atomicMax(out, __float_as_int(size(x[i]))); }"""
    )
    keys = {"source": str(source), "options": f"-I{include}", "entry": "largest", "operation": "max"}
    keys |= {"arguments": ["x", "values", "out"], "grid": 1, "block": 1024, "zeroed": True, "skip": "peaks"}
    source.with_suffix(".yaml").write_text(json.dumps(keys | {"architecture": "sm_90"}))
    scenario = {"study": "kernels", "shipped": [], "kernels": [source.with_suffix(".yaml")], "backend": "ptx"}
    results = run_without(source.parent, scenario, cluster)
    assert results.ok and str(include / "size.h") in results.record["inputs"]


@pytest.mark.parametrize("carried", [True, False])
def test_many_small_cells_with_one_that_kills_its_process(cluster, carried, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_client, "_LEAST_BATCHES", 4)
    monkeypatch.setattr(dask_client, "MOST_CARRIED_BYTES", 100 * carried)
    Path("input.txt").write_text("first")
    keys = {"file": tmp_path / "input.txt", "sweep.x": range(40), "fault": "die" * carried, "faulty_x": 7}
    results = hwbed.run("toy.yaml", overrides=keys | {"repeats": 1}, cluster=cluster.address)
    assert results.summary["square"].fillna(-1).tolist() == [
        -1 if carried and x == 7 else x * x for x in range(40)
    ]
    assert results.failures == ["its worker process died (exit status 1). [x = 7]"] * carried
    assert set(results.files.values()) == {b"first"}
    assert results.warnings[0].startswith(f"It read {tmp_path / 'input.txt'}.")


def test_other_code_is_refused_and_other_libraries_are_named(cluster, monkeypatch):
    monkeypatch.setattr(provenance.platform, "python_version", lambda: "3.0.0")
    results = hwbed.run({"study": "toy"}, cluster=cluster.address)
    assert "python 3.0.0 and 3.1" in results.warnings[0]
    assert results.record["versions"]["python"] != "3.0.0"
    monkeypatch.setattr(dask_client, "code_digest", lambda study: "another")
    with pytest.raises(hwbed.InputError, match="on a worker: its code differs"):
        hwbed.run({"study": "toy"}, cluster=cluster.address)


def test_bad_requests_name_their_cause(cli, monkeypatch):
    with socket.socket() as unanswered, dask.config.set({"distributed.comm.timeouts.connect": "200ms"}):
        unanswered.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unanswered.getsockname()[1]}"
        done = cli("run", "toy.yaml", "--cluster", address)
        assert (done.status, f"no Dask scheduler answers at {address}" in done.err) == (2, True)
        assert "Leave out --jobs" in cli("run", "toy.yaml", "--cluster", address, "--jobs", 4).err
        assert "needs a scheduler's address" in cli("run", "toy.yaml", "--cluster", "").err
        monkeypatch.setattr(dask_client, "find_spec", lambda name: None)
        assert 'pip install "dask[distributed]"' in cli("run", "toy.yaml", "--cluster", address).err


def test_a_worker_killed_midway_changes_no_table(cluster, tmp_path):
    """This comes last, since it leaves one worker."""
    keys = {"marks": str(tmp_path), "sweep.x": range(1, 9)}
    Path("hold").touch()
    with ThreadPoolExecutor() as thread:
        running = thread.submit(hwbed.run, "toy.yaml", overrides=keys, out="there", cluster=cluster.address)
        try:
            until(lambda: running.done() or len({parent for x, _, parent in marks() if x >= 3}) == 2)
            cluster.workers[0].send_signal(signal.SIGKILL)
            until(
                lambda: all(has_ended(own) for _, own, parent in marks() if parent == cluster.workers[0].pid)
            )
        finally:
            Path("hold").unlink()
    assert running.result().ok
    assert len(marks()) == 17  # One cell ran twice.
    hwbed.run("toy.yaml", overrides=keys, out="here")
    assert tables("there") == tables("here")
