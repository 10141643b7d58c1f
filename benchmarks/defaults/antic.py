"""ANTIC's defaults on two measured fields from Matplotlib's samples, beside the paper's setting, SZ3 and ZFP.

One is a terrain's heights, seen through a window that moves a column at each step. The other is an MRI slice.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.cbook import get_sample_data

from hwbed.methods import antic
from hwbed.methods.antic.study.baselines import Baseline

ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "the paper's": {"selector": antic.Enstrophy(), "tolerance": None, "warn_above": None},
}


def terrain() -> np.ndarray:
    heights_m = get_sample_data("jacksboro_fault_dem.npz")["elevation"]
    return np.array([heights_m[:256, step : step + 256] for step in range(6)], np.float32)


def mri() -> np.ndarray:
    with get_sample_data("s1045.ima.gz") as file:
        return np.frombuffer(file.read(), ">u2").reshape(1, 256, 256).astype(np.float32)


def rows(field: np.ndarray, folder: Path) -> Iterator[dict[str, Any]]:
    np.save(source := folder / "field.npy", field)
    for index, (arm, options) in enumerate(ARMS.items()):
        antic.compress(source, path := folder / f"{index}.antic", **options)
        reader = antic.Reader(path)
        misses = np.abs([snapshot for _, snapshot in reader] - field)
        yield {
            "arm": arm,
            "kept": len(reader.frames),
            "ratio": field.nbytes / path.stat().st_size,
            "largest error": misses.max(),
            "over the deviation": (misses.max((1, 2)) / field.std((1, 2))).max(),
        }
    for codec in ("SZ3", "ZFP"):
        found = Baseline(codec, antic.Series(source), range(len(field))).at(0.01)
        largest = found["max_error"] * np.abs(field).max()
        yield {"arm": codec, "kept": found["kept"], "ratio": found["ratio"], "largest error": largest}


def main() -> None:
    for read in (terrain, mri):
        field = read()
        with tempfile.TemporaryDirectory() as folder:
            table = pd.DataFrame(rows(field, Path(folder)))
        print(f"{read.__name__}, {field.shape}, measured", table.to_string(index=False, na_rep=""), sep="\n")


if __name__ == "__main__":
    main()
