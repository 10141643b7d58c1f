import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import readable
import toy_runs
from hypothesis import settings

from hwbed.cli.app import main

# Each worker has one core, and the spare threads of torch and BLAS would spin on the other's.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

gc.set_threshold(20_000)  # With torch and every test loaded, each full collection takes about a second.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


# These start first, so that neither worker is left with a long file at the end.
LONGEST = (
    "serving/accuracy/test_study.py",
    "methods/kernels/test_study.py",
    "methods/kernels/test_validate.py",
    "emu/formats/test_formats.py",
    "sim/engine/test_engines.py",
    "methods/kernels/test_planted_faults.py",
    "methods/batching/test_crossover_study.py",
    "test_wheel.py",
)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.path.as_posix().endswith(LONGEST))


@pytest.fixture(scope="session", autouse=True)
def every_report_reads_well():
    """Each run of a shipped study, in any test, must open with a headline and fit a terminal."""
    from hwbed.sweep import run

    summarize = run.summarize

    def checked(*arguments, **options):
        results = summarize(*arguments, **options)
        readable.require(results)
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "summarize", checked)
        yield


@pytest.fixture(scope="session")
def data():
    if "HWBED_DATA" not in os.environ:
        pytest.skip("HWBED_DATA does not name the folder of real data; see docs/accuracy.md")
    return Path(os.environ["HWBED_DATA"])


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Install the toy study, and write a scenario for it in the working folder."""
    monkeypatch.syspath_prepend(site := toy_runs.install(tmp_path))
    monkeypatch.chdir(tmp_path)
    Path("toy.yaml").write_text("study: toy\nrepeats: 2\nsweep:\n  x: [1, 2, 3]\n")
    return site


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)  # pytest's workers inherit readline's 80.

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hwbed", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=printed.out, err=printed.err)

    return call


@pytest.fixture
def run_on_cuda():
    """`hwbed.run` on a stand-in for a GPU, which raises where CUDA would for a tensor in the wrong place."""
    from stand_in_cuda import stand_in_cuda

    import hwbed

    def run(*arguments, **options):
        with stand_in_cuda() as device:
            results = hwbed.run(*arguments, **options, device="cuda")
        assert not results.failures
        assert device.operations > 100
        return results

    return run
