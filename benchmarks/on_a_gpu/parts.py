"""Runs checks one after another until the time is up, and keeps each one's result for the next call."""

import json
import re
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hwbed import InputError
from hwbed.core.hardware.gpu import shipped_gpus

UNFINISHED = 3
"""The exit status that asks for another call."""
_MOST_WHOLE_PARTS = 3


def profile_named(device_name: str) -> str:
    """Return the shipped profile of a GPU as torch names it, which for an SXM board need not say so."""
    words = {*re.findall(r"[a-z0-9]+", device_name.lower()), "sxm"}
    matches = [name for name in shipped_gpus() if set(name.split("-")) <= words]
    if not matches or "laptop" in words:
        raise InputError(
            f"no profile is shipped for {device_name}. Run `hwbed measure`, and give --gpu its gpu.yaml."
        )
    return max(matches, key=lambda name: len(set(name.split("-")) - {"sxm"}))


def prepare(folder: Path, subject: str, forgotten: Sequence[str]) -> None:
    """Make the folder, and refuse one whose results are about another GPU."""
    folder.mkdir(parents=True, exist_ok=True)
    label = folder / "subject.txt"
    if not label.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} holds other files. Give --out a new folder.")
    if label.exists() and (earlier := label.read_text(encoding="utf-8")) != subject:
        raise InputError(f"{folder} has results for {earlier}. Give --out another folder for {subject}.")
    label.write_text(subject, encoding="utf-8")
    for name in forgotten:
        shutil.rmtree(folder / name, ignore_errors=True)
        for suffix in ("json", "log", "tries"):
            (folder / f"{name}.{suffix}").unlink(missing_ok=True)


def save_result(folder: Path, name: str, result: Mapping[str, Any]) -> None:
    (unfinished := folder / f"{name}.part").write_text(json.dumps(result, indent=1), encoding="utf-8")
    unfinished.replace(folder / f"{name}.json")


def _fault(folder: Path, name: str, fault: str) -> None:
    save_result(folder, name, {"faults": [f"{fault}; see {folder / name}.log"], "note": "", "steps": []})


def run_part(commands: Mapping[str, Sequence[str]], folder: Path, seconds: float) -> None:
    """Run each command that has no result yet. One saves its own, or else its exit status is the result."""
    deadline, is_first = time.monotonic() + seconds, True
    for name, command in commands.items():
        if (folder / f"{name}.json").exists():
            continue
        print(f"{name} ...", flush=True)
        try:
            with (folder / f"{name}.log").open("a", encoding="utf-8") as log:
                left_s = deadline - time.monotonic()
                status = subprocess.run(command, stdout=log, stderr=log, timeout=left_s).returncode
        except subprocess.TimeoutExpired:
            if is_first:  # A check that never gets further must not hold up the others for ever.
                with (tries := folder / f"{name}.tries").open("a") as marks:
                    marks.write("x")
                if tries.stat().st_size >= _MOST_WHOLE_PARTS:
                    tries.unlink()
                    _fault(folder, name, f"it did not finish in {_MOST_WHOLE_PARTS} whole parts")
            return
        if status:
            _fault(folder, name, f"it ended with status {status}")
        elif not (folder / f"{name}.json").exists():
            save_result(folder, name, {"faults": [], "note": f"see {folder / name}.log", "steps": []})
        is_first = False


def report(names: Sequence[str], folder: Path) -> int:
    """Print what is known so far, write steps.csv, and return the exit status."""
    paths = {name: folder / f"{name}.json" for name in names}
    found = {name: json.loads(path.read_text("utf-8")) for name, path in paths.items() if path.exists()}
    for name, result in found.items():
        print(f"{name:<16}{'FAILED' if result['faults'] else 'ok':<8}{result['note']}")
        print(*(f"    {fault}\n" for fault in result["faults"]), sep="", end="")
    steps = pd.DataFrame({"check": name} | row for name, result in found.items() for row in result["steps"])
    for unit, what in (("ms", "time"), ("gb", "memory")):
        if f"measured_{unit}" in steps:
            errors = 100 * (steps[f"estimated_{unit}"] / steps[f"measured_{unit}"] - 1)
            steps[f"{what}_error_percent"] = errors
            miss = errors.abs().median()
            print(f"The estimate's median miss in {what} is {miss:.0f}%, on {errors.count()} steps.")
    if len(steps):
        steps.to_csv(folder / "steps.csv", index=False)
        print(f"Each step's estimate and measurement are in {folder / 'steps.csv'}.")
    if left := [name for name in names if name not in found]:
        print(f"Run the same command again for the rest: {', '.join(left)}.")
        return UNFINISHED
    return int(any(result["faults"] for result in found.values()))
