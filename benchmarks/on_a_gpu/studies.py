"""Runs a study on the GPU and on the CPU, and compares the two."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import hwbed
from hwbed.core.io.documents import read_yaml

REPEATS = 3
SAME = 1e-3
"""Figures this close differ only by rounding."""
_FALSE_ALARMS = 0.01
"""The chance that a study whose devices agree has a figure that is said to differ."""
_TIMED = re.compile(r"seconds|_[mu]?s$|time|speed|overhead|slowdown")
_WITHOUT_A_VIEW = ("mixfp4", "moe-top-k")


def sizes() -> dict[str, dict[str, Any]]:
    return dict(read_yaml(Path(__file__).with_name("studies.yaml")).data)


def _p_value(cpu: np.ndarray, gpu: np.ndarray) -> float:
    """CUDA has random streams of its own, so runs that draw from them agree only in distribution."""
    if np.allclose(cpu, gpu, rtol=SAME, atol=1e-6, equal_nan=True):
        return 1.0
    if np.isfinite(cpu).all() and not np.isfinite(gpu).all():
        return 0.0
    if len(cpu) < 2 or not np.isfinite([cpu, gpu]).all():
        return np.nan
    error = np.sqrt((cpu.var(ddof=1) + gpu.var(ddof=1)) / len(cpu))
    if not error:  # A count or a share may well repeat itself by chance.
        return np.nan if np.array_equal(np.round(cpu, 3), cpu) else 0.0
    return min(float(2 * stats.t.sf(abs(cpu.mean() - gpu.mean()) / error, 2 * len(cpu) - 2)), 0.999)


def compare(cpu: pd.DataFrame, gpu: pd.DataFrame) -> pd.DataFrame:
    """Take two runs' summaries. Return a row for each figure of each cell, other than times."""
    labels = list(cpu.columns[: cpu.columns.get_loc("repeat")])
    names = [name for name in cpu.select_dtypes("number") if name not in (*labels, "repeat")]
    cells = [", ".join(map(str, row.dropna())) for _, row in cpu[labels].iterrows()]
    gpu, rows = gpu.reindex(index=cpu.index, columns=cpu.columns), []
    for cell, own in cpu.groupby(np.array(cells), sort=False):
        for name in names:
            here, there = own[name].to_numpy(float), gpu.loc[own.index, name].to_numpy(float)
            if not _TIMED.search(name) and not np.isnan([here, there]).all():
                rows.append((cell, name, here.mean(), there.mean(), _p_value(here, there)))
    table = pd.DataFrame(rows, columns=["cell", "figure", "cpu", "gpu", "p_value"])
    chances = table["p_value"].astype(float)
    cases = [chances == 1, chances.isna(), chances < _FALSE_ALARMS / max(len(table), 1)]
    return table.assign(verdict=np.select(cases, ["same", "cannot tell", "differs"], "within noise"))


def check_study(name: str, folder: Path, profile: str) -> dict[str, Any]:
    """Each run keeps its finished cells in `folder`, and resumes from them."""
    from on_a_gpu.stand_ins import stand_in

    overrides = {
        key: stand_in(value[1:], folder.parent / "models") if str(value).startswith("$") else value
        for key, value in sizes()[name].items()
    }
    runs = {}
    for device in ("cuda", "cpu"):
        view = {"check": True, "profile": profile} if device == "cuda" else {"check": False}
        shared = (
            {} if name in _WITHOUT_A_VIEW else {"repeats": REPEATS, "hardware": view | {"gpus": [profile]}}
        )
        runs[device] = hwbed.run(name, overrides=overrides | shared, out=folder / device, device=device)
    figures = compare(runs["cpu"].summary, runs["cuda"].summary)
    figures.to_csv(folder / "comparison.csv", index=False)
    faults = [f"on {device}: {failure}" for device, run in runs.items() for failure in run.failures]
    for device, run in runs.items():
        broken = run.claims.query("kind == 'check' and verdict != 'holds'")["statement"]
        faults += [f"on {device}, this check does not hold: {statement}" for statement in broken]
    faults += [
        f"{row.figure} of {row.cell} is {row.gpu:.4g} on the GPU, and {row.cpu:.4g} on the CPU"
        for row in figures.query("verdict == 'differs'").itertuples()
    ]
    timed = runs["cuda"].overview.get("hardware_view_check", pd.DataFrame())
    counts = figures["verdict"].value_counts()
    return {
        "faults": faults,
        "note": "figures: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()),
        "steps": timed.filter(["step", "estimated_ms", "measured_ms"]).to_dict("records"),
    }
