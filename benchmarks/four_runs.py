"""How far four of a family's public runs cut the error on its others.

A family is a model's shape, a GPU and an engine. A fit is for one release, so each family keeps the runs of
its commonest one that the corpus scores and that have a TPOT. It needs eight of those. Four, evenly spaced in
the corpus's order, go to the fit of `hwbed calibrate`, and up to eight evenly spaced others are scored.
The fit starts from factors that were fitted without the family.
"""

import argparse
import pickle
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from refit import BLIND

from hwbed.core.errors import InputError
from hwbed.methods.batching import scheduler
from hwbed.serving.accuracy.corpus import PublicRun, evenly_spaced, public_run, read_corpus
from hwbed.serving.calibrate.runs import run_samples
from hwbed.sim.calibration.fit import fit
from hwbed.sim.calibration.profile import calibrated
from hwbed.sim.calibration.published import data_folder
from hwbed.sim.calibration.samples import Samples
from hwbed.sim.cost.constants import constants
from hwbed.sim.cost.factors import Effect
from hwbed.sim.stacks.stack import load_stack

FITTED, SCORED = 4, 8
TARGET = 0.05
METRICS = ("mean_tpot", "throughput", "mean_ttft")


def families(data: Path) -> Iterator[tuple[str, pd.DataFrame]]:
    rows = read_corpus(data)
    rows = rows[rows[["mean_tpot_ms", "median_tpot_ms"]].notna().any(axis=1)]
    for name, family in rows[rows["scored"] == 1].groupby("family"):
        release = family[family["stack"] == family["stack"].mode()[0]]
        if len(release) >= 2 * FITTED:
            yield str(name), release


def as_samples(run: PublicRun) -> Samples:
    middle = "median" if run.medians else "mean"
    measured = {
        "request_throughput": run.measured["throughput"] / run.traffic.output_tokens.mean(),
        f"{middle}_tpot_ms": run.measured["mean_tpot"],
        f"{middle}_ttft_ms": run.measured["mean_ttft"],
    }
    known = {name: value for name, value in measured.items() if value > 0}
    return run_samples(run.replay(), known, scheduler("default"))


def picked(rows: pd.DataFrame, count: int, data: Path) -> tuple[list[PublicRun], pd.DataFrame]:
    """Return evenly spaced runs of those that hwbed accepts, and the rows that are left."""
    runs: dict[str, PublicRun] = {}
    while len(rows):
        chosen = evenly_spaced(rows, count)
        try:
            for row in chosen.itertuples():
                runs[row.run_id] = runs.get(row.run_id) or public_run(row, data)
        except InputError:
            print(f"{row.run_id} is left out: hwbed refuses it.")
            rows = rows.drop(row.Index)
        else:
            return [runs[name] for name in chosen["run_id"]], rows.drop(chosen.index)
    return [], rows


def scores(rows: pd.DataFrame, data: Path, effects: tuple[Effect, ...] | None) -> Iterator[dict[str, Any]]:
    """Yield each scored run's errors, before the fit and with the profile that it writes."""
    runs, others = picked(rows, FITTED, data)
    if others.empty:
        return
    gpu, stack = runs[0].deployment.gpu, runs[0].deployment.stack
    samples = [as_samples(run) for run in runs]
    found = fit(gpu, constants(gpu, load_stack(stack), effects=effects), samples, validate=False)
    profile = calibrated(gpu, gpu.name, stack, samples, found, [])
    for run in picked(others, SCORED, data)[0]:
        after = replace(run, deployment=replace(run.deployment, gpu=profile))
        errors = {"engine": load_stack(stack).engine}
        for when, each in (("before", run), ("after", after)):
            simulated = each.simulated(each.replay(effects))
            errors |= {f"{name} {when}": abs(simulated[name] / run.measured[name] - 1) for name in METRICS}
        yield errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=1, help="take every nth family")
    parser.add_argument("--first", type=int, default=0, help="and begin with this one")
    parser.add_argument("--save", type=Path, help="write each scored run's errors to this CSV file")
    options = parser.parse_args()
    if (data := data_folder()) is None:
        sys.exit("error: this needs HWBED_DATA. docs/accuracy.md says how to lay it out.")
    if not BLIND.is_file():
        sys.exit("error: run `python3 run.py reference factors` first, for the factors that start each fit.")
    blind, rows, started = pickle.loads(BLIND.read_bytes()), [], time.process_time()
    for name, runs in list(families(data))[options.first :: options.every]:
        rows += [{"family": name, **errors} for errors in scores(runs, data, blind[name])]
    errors = pd.DataFrame(rows)
    if options.save:
        errors.to_csv(options.save, index=False)
    table = pd.concat([errors.assign(engine="all"), errors]).groupby("engine")
    medians = 100 * table.median(numeric_only=True).sort_index(axis=1, ascending=False)
    print("Median errors in %, simulated against measured")
    print(medians.round(1).assign(runs=table.size(), families=table["family"].nunique()).to_string())
    median, tail = np.nanquantile(errors["mean_tpot after"], [0.5, 0.9])
    print(f"TPOT: {median:.1%} at the median (target {TARGET:.0%}), and {tail:.1%} at the 90th percentile.")
    print(f"{time.process_time() - started:.0f} s of CPU.")
    return int(median > TARGET)


if __name__ == "__main__":
    sys.exit(main())
