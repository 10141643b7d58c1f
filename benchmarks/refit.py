"""Fits the factors and the widths of the bands to the public runs, and writes them into the package.

It needs HWBED_DATA, and fetches the aiconfigurator-core wheel (80 MB) into build/ for its kernel tables.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd

from hwbed.serving.accuracy import held_out
from hwbed.serving.accuracy.refit import Refit
from hwbed.sim.cost.factors import Effect

ROOT = Path(__file__).resolve().parents[1]
BLIND = ROOT / "build/blind_factors.pickle"
"""Each family's factors, as fitted without it. The benchmark of four runs starts from these."""


def kernel_wheel() -> Path:
    pattern, folder = "aiconfigurator_core-0.12.0-*.whl", ROOT / "build"
    if not any(folder.glob(pattern)):
        options = ["-q", "--no-deps", "--only-binary", ":all:", "-d", str(folder)]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", *options, "aiconfigurator-core==0.12.0"], check=True
        )
    return next(folder.glob(pattern))


def remake(data: Path) -> None:
    fitted, blind = Refit(data, kernel_wheel()), dict[str, tuple[Effect, ...]]()
    pd.DataFrame(fitted.effects).to_csv(ROOT / "sim/cost/factors.csv", index=False)
    runs, families = held_out.held_out_runs(data, lambda name: blind.setdefault(name, fitted.without(name)))
    BLIND.write_bytes(pickle.dumps(blind))
    runs = held_out.with_bands(runs)
    pairs = held_out.pairs_of(runs)
    widths = held_out.widths_of(runs, families, pairs)
    (ROOT / "sim/results/widths.json").write_text(json.dumps(widths._asdict(), indent=1) + "\n")
    held_out.stored_table(runs).to_csv(ROOT / "serving/accuracy/held_out.csv", index=False)
    held_out.pair_table(pairs).to_csv(ROOT / "serving/accuracy/pairs.csv", index=False)
