"""The time of a warm `hwbed run serving`, over that of an earlier commit.

    python3 run.py bench-startup [--against COMMIT] [--rounds 7]

The simulation takes milliseconds, so this times the imports, the loading of compiled code and the drawing.
Both versions are laid out as installed packages and run in turn, after a run that compiles them.
The target is for the wall time, and needs two idle cores.
"""

import argparse
import io
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASED = "501e490"
MOST_RATIO = 0.5


def lay_out(source: Path, target: Path) -> None:
    """Copy a checkout's folders to where an install would put them."""
    folders = tomllib.loads((source / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in folders.items():
        shutil.copytree(source / folder, target.joinpath(*package.split(".")), dirs_exist_ok=True)
    points = tomllib.loads((source / "pyproject.toml").read_text())["project"]["entry-points"][
        "hwbed.studies"
    ]
    (record := target / "hwbed-0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: hwbed\nVersion: 0\n")
    lines = ["[hwbed.studies]", *(f"{name} = {study}" for name, study in points.items())]
    (record / "entry_points.txt").write_text("\n".join(lines))


def commit_as_package(commit: str, folder: Path) -> Path:
    """Return a folder to put on PYTHONPATH, to import that commit's hwbed."""
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "source", filter="data")
    lay_out(folder / "source", folder / "then")
    return folder / "then"


def timed(package: Path) -> tuple[float, float]:
    """Return the wall seconds of one run, and the CPU seconds of all its processes."""
    environment = os.environ | {"PYTHONPATH": str(package)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as folder:
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        command = [sys.executable, "-m", "hwbed", "run", "serving"]
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, check=True)
        wall_s, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall_s, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASED, help="the commit to compare with")
    parser.add_argument("--rounds", type=int, default=7)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        packages = {asked.against: commit_as_package(asked.against, Path(folder)), "now": Path(folder, "now")}
        lay_out(ROOT, packages["now"])
        for package in packages.values():
            timed(package)
        rounds = [[timed(package) for package in packages.values()] for _ in range(asked.rounds)]
    for name, runs in zip(packages, zip(*rounds, strict=True), strict=True):
        wall_s, cpu_s = map(statistics.median, zip(*runs, strict=True))
        print(f"{name}: {wall_s:.2f} s of wall time, and {cpu_s:.2f} s of CPU time.")
    wall, cpu = (statistics.median(now[kind] / then[kind] for then, now in rounds) for kind in (0, 1))
    print(f"Median ratio: {wall:.2f} in wall time, and {cpu:.2f} in CPU time. The target is {MOST_RATIO}.")
    raise SystemExit(wall > MOST_RATIO)


if __name__ == "__main__":
    main()
