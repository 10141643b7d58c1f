"""The share of a large sweep's time that is spent outside the study.

    python3 run.py bench-sweep [--requests 200] [--out DIR]

One process runs 10,000 serving cells and saves them, and CPU time is counted. Inside the study are its
`cells`, `run` and `summarize`. All else is outside: validation, saving each cell, the sweep's figures,
joining and writing the tables, rendering every figure, and the report.
A small run first loads the code.
"""

import argparse
import tempfile
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import hwbed
from hwbed import catalog

MOST_OUTSIDE = 0.10
SWEEP = {
    "gpu": ["h100-sxm", "h200-sxm", "rtx-pro-6000-server", "l40s", "a100-sxm"],
    "scheduler": ["mb", "eb"],
    "engine.max_num_seqs": list(range(16, 336, 16)),
    "workload.rate": list(range(1, 51)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200, help="in each cell")
    parser.add_argument("--out", type=Path, help="keep the results here")
    asked = parser.parse_args()
    lengths = {"input_tokens": {"uniform": [256, 768]}, "output_tokens": {"uniform": [64, 192]}}
    scenario = {"study": "serving", "model": "qwen3-8b", "workload": {"requests": asked.requests, **lengths}}
    spent_s = Counter()

    def clocked(name, function):
        def call(*arguments):
            started = time.process_time()
            try:
                return function(*arguments)
            finally:
                spent_s[name] += time.process_time() - started

        return call

    study = catalog.load_study("serving")
    study = replace(
        study, **{name: clocked(name, getattr(study, name)) for name in ("cells", "run", "summarize")}
    )
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(catalog, "load_study", lambda _: study):
        small = {key: values[: 2 if key == "scheduler" else 1] for key, values in SWEEP.items()}
        hwbed.run(scenario | {"sweep": small}, out=Path(folder, "small"))
        spent_s.clear()
        started = time.process_time()
        results = hwbed.run(scenario | {"sweep": SWEEP}, out=asked.out or Path(folder, "large"))
        total_s = time.process_time() - started
    outside = 1 - spent_s.total() / total_s
    print(f"{len(results.summary):,} cells of {asked.requests:,} requests took {total_s:.1f} CPU s.")
    print(*(f"{name}: {seconds:.1f} s" for name, seconds in spent_s.items()), sep=", ")
    print(f"Outside the study: {outside:.1%}; the target is under {MOST_OUTSIDE:.0%}.")
    raise SystemExit(not (results.ok and outside < MOST_OUTSIDE))


if __name__ == "__main__":
    main()
