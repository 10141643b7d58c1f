"""Reading traces of one and ten million rows, with the targets as ratios.

The generated files have Poisson arrivals and random lengths: hwbed's columns with times in seconds,
those with a remark and an empty line, Azure's with dates, and those dates in quotes, as R writes them.
Each reading has a process of its own.
Its time is CPU time, and its memory is how far the process's peak rises.
pandas.read_csv reads the same file, with its dates.

The files take up to 400 MB in the temporary folder.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from hwbed.sim import read_trace

SMALL, LARGE = 10**6, 10**7
HEADERS = {
    "seconds": "arrival_s,input_tokens,output_tokens",
    "seconds and remarks": "arrival_s,input_tokens,output_tokens",
    "dates": "TIMESTAMP,ContextTokens,GeneratedTokens",
    "quoted dates": '"TIMESTAMP","ContextTokens","GeneratedTokens"',
}
MOST_GROWTH, MOST_OVER_PANDAS = 12, 2
_BLOCK = 100_000


def write(path: Path, form: str, rows: int) -> None:
    rng, latest_us = np.random.default_rng(0), 0
    with path.open("w") as file:
        print(HEADERS[form], file=file)
        for _ in range(rows // _BLOCK):
            times_us = latest_us + np.cumsum(rng.exponential(50_000, _BLOCK).astype(np.int64))
            latest_us = times_us[-1]
            dates = np.datetime64("2024-05-10", "us") + times_us
            times = (dates.astype(str) if "dates" in form else times_us / 1e6).tolist()
            inputs, outputs = (rng.integers(1, most, _BLOCK).tolist() for most in (8000, 1000))
            row = '"{}",{},{}\n' if "quoted" in form else "{},{},{}\n"
            file.writelines(map(row.format, times, inputs, outputs))
        if form == "seconds and remarks":
            file.write("# The log was closed.\n\n")


def peak_bytes() -> int:
    """On Linux, getrusage starts from the parent's peak."""
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(reader: str, path: str, form: str, rows: int) -> tuple[float, int]:
    before, started = peak_bytes(), time.process_time()
    read = (
        read_trace(path)
        if reader == "hwbed"
        else pd.read_csv(
            path, parse_dates=[0] if "dates" in form else None, comment="#" if "remarks" in form else None
        )
    )
    assert len(read) == rows
    return time.process_time() - started, peak_bytes() - before


def apart(*arguments: object) -> list[float]:
    command = [sys.executable, __file__, "--call", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--call", help=argparse.SUPPRESS)
    if call := parser.parse_args().call:
        print(json.dumps(measure(*json.loads(call))))
        return 0
    met = True
    for form in HEADERS:
        with tempfile.TemporaryDirectory() as folder:
            small, large = Path(folder, "small.csv"), Path(folder, "large.csv")
            write(small, form, SMALL)
            write(large, form, LARGE)
            # The small file is read before and after the large one, so that both see the same machine.
            runs = [apart("hwbed", str(small), form, SMALL) for _ in range(3)]
            theirs = [apart("pandas", str(small), form, SMALL) for _ in range(3)]
            ours = apart("hwbed", str(large), form, LARGE)
            runs += [apart("hwbed", str(small), form, SMALL) for _ in range(3)]
            print(f"Times as {form}: {LARGE:,} rows are {large.stat().st_size / 1e6:,.0f} MB.")
        base = [statistics.median(each) for each in zip(*runs, strict=True)]
        over = base[0] / statistics.median(seconds for seconds, _ in theirs)
        met &= over <= MOST_OVER_PANDAS
        print(f"  A million rows take {over:.2f} times pandas' time (at most {MOST_OVER_PANDAS}).")
        for at, (what, scale) in enumerate((("CPU seconds", 1), ("Peak MB", 1e6))):
            growth = ours[at] / base[at]
            met &= growth <= MOST_GROWTH
            verdict = "met" if growth <= MOST_GROWTH else "MISSED"
            print(
                f"  {what:<12}{base[at] / scale:>7.2f} for a million rows,{ours[at] / scale:>7.1f} for ten: "
                f"{growth:.1f} times (at most {MOST_GROWTH}: {verdict})"
            )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
