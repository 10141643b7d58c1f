"""Installs the toy study, and watches runs of it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil


def install(folder):
    """Register the toy study the way another package would, and return the folder to import from."""
    info = folder / "site/toy-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[hwbed.studies]\ntoy = toy_study:STUDY\n")
    return info.parent


def started(*arguments, site, **options):
    """Start a module in a process group of its own, where the toy study is installed."""
    environment = os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{Path(__file__).parent}"}
    environment |= options.pop("env", {})
    command = [sys.executable, "-P", "-m", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, start_new_session=True, text=True, **options)


def until(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.02)
    raise AssertionError("it never happened")


def marks(folder="."):
    """Return x, the process and its parent, for each cell that has started."""
    log = Path(folder, "ran")
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()] if log.exists() else []


def has_ended(process_id):
    try:
        return psutil.Process(process_id).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def tables(folder):
    paths = (path for path in Path(folder).rglob("*") if path.suffix in (".csv", ".txt"))
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith("earlier/")}
