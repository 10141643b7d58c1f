"""The wheel, installed in a new environment outside the checkout, where nothing can be cached."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from checkout import FOLDERS, ROOT
from explorer_page import explorer, fetch
from packaging.requirements import Requirement


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS.values():
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=copy, check=True, capture_output=True)
    return copy


def link_needs(package, extras, site):
    """Link in what the package declares, and nothing else. That is pip's work, less the download."""
    for need in map(Requirement, package.requires or ()):
        if not need.marker or any(need.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            found = metadata.distribution(need.name)
            assert need.specifier.contains(found.version, prereleases=True), need
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_needs(found, need.extras, site)


def test_the_wheel_holds_every_file(source):
    expected = {
        Path(*package.split("."), path.relative_to(source / folder)).as_posix()
        for package, folder in FOLDERS.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected


@pytest.mark.skipif(sys.platform != "linux", reason="it lays an environment out as on Linux")
def test_it_runs_with_only_what_it_declares_and_no_writable_cache(source, tmp_path):
    venv.create(home := tmp_path / "environment", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    install = (
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        "--no-index",
        "--no-compile",
    )
    subprocess.run([sys.executable, *install, *source.glob("dist/*.whl")], check=True, capture_output=True)
    link_needs(ours := next(metadata.distributions(name="hwbed", path=[str(site)])), (), site)
    for package in site.glob("hwbed/**/__init__.py"):  # A file in the way stops root too, as no mode does.
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {
        "PATH": os.defpath,
        "HOME": str(tmp_path / "home"),
        "MPLCONFIGDIR": str(tmp_path / "fonts"),
    }

    def hwbed(*arguments):
        command = [home / "bin/hwbed", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    # The step cost and the emulator are compiled here. The whole engine would take most of a minute more.
    small = ("backend=simpy", "workload={requests: 20, input_tokens: 50, output_tokens: 5, concurrency: 4}")
    for command in (("show", "crossover"), ("run", "serving", *(f"--set={each}" for each in small))):
        status, said = hwbed(*command)
        assert status == 0, said
    assert (tmp_path / "results/serving/figures/latency.png").stat().st_size > 10_000
    assert not list(tmp_path.glob("environment/**/*.nbi"))

    shutil.copytree(ROOT / "examples/kernels", tmp_path / "kernels")
    for command in (("validate", "kernels/correct.yaml"), ("run", "trm"), ("explore", "--no-browser")):
        status, said = hwbed(*command)
        assert (status, "pip install" in said) == (2, True), said
    link_needs(ours, ("kernels",), site)
    status, said = hwbed("validate", "kernels/correct.yaml")
    assert status == 0, said

    link_needs(ours, ("explore",), site)
    with explorer(hwbed=[home / "bin/hwbed"], cwd=tmp_path, env=environment) as address:
        for name in ("index.html", "main.js", "layout.css"):
            assert fetch(address + name) == (200, (ROOT / "hwbed/explorer/page" / name).read_bytes())
        assert b"plotly.js v" in fetch(f"{address}plotly.js")[1][:100]
        # A simulation here would compile the engine.
        assert json.loads(fetch(f"{address}api/opening")[1])["state"]["setup"]["workload"]["requests"]
