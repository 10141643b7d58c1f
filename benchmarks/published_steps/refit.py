"""Writes the fitted constants and bands into the package, and the errors into results/reference/steps."""

import json
from pathlib import Path

import numpy as np
import pandas as pd

from hwbed.core.display import plotting
from hwbed.sim.torch_step.kernels import Device
from published_steps.fit import Case, bands_of, fit_and_score
from published_steps.rows import Step, code_digest, read_rows, recorded

ROOT = Path(__file__).resolve().parents[2]
OUT = ROOT / "results/reference/steps"


def scores(errors: pd.DataFrame) -> pd.DataFrame:
    """Return the medians of the misses, and the shares within a limit, all in percent."""

    def score(rows: pd.DataFrame) -> dict[str, float]:
        misses = rows[["error", "fitted_error", "prior_error", "memory_error"]].abs()
        return {
            "rows": len(rows),
            "median_miss": 100 * misses["error"].median(),
            "bias": 100 * rows["error"].median(),
            "eager_within_35": 100 * (misses["error"][rows["mode"] == "eager"] <= 0.35).mean(),
            "in_band": 100 * rows["in_band"].mean(),
            "miss_when_fitted": 100 * misses["fitted_error"].median(),
            "miss_of_priors": 100 * misses["prior_error"].median(),
            "memory_rows": misses["memory_error"].count(),
            "memory_miss": 100 * misses["memory_error"].median(),
            "said_to_fit": 100 * rows["fits"].mean(),
        }

    groups = [*errors.groupby("source"), *errors.groupby("mode"), ("all", errors)]
    return pd.DataFrame({name: score(rows) for name, rows in groups}).T.round(1).rename_axis("rows_of")


def draw(errors: pd.DataFrame, path: Path) -> None:
    figure, (axes,) = plotting.wrapped_panels(1, width=6.4, height=3.2)
    jitter, sources = np.random.default_rng(0), errors.groupby("source")
    axes.axvspan(0.65, 1.35, color="#eeeeee", label="within 35%")
    for place, (_, rows) in enumerate(sources):
        for mode, colour in zip(("eager", "compiled"), plotting.COLOURS, strict=False):
            ratios = 1 + rows["error"][rows["mode"] == mode]
            heights = place + jitter.uniform(-0.3, 0.3, len(ratios))
            axes.plot(ratios, heights, ".", color=colour, markersize=4, label=None if place else mode)
    ticks = [0.25, 0.5, 0.75, 1, 1.5, 2]
    axes.set(xscale="log", xlabel="Estimated over measured time, with the source left out of the fit")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(sources.ngroups), list(sources.groups))
    axes.minorticks_off()
    axes.yaxis.set_inverted(True)
    plotting.legend_above(figure)
    figure.savefig(path, dpi=130)


def remake(data: Path) -> None:
    cases, left_out, devices = [], [], dict[str, Device]()
    for each in recorded(data, read_rows(data), ROOT / "build/steps" / code_digest()):
        if isinstance(each, Step):
            cases.append(Case(each, devices))
        else:
            left_out.append({name: each[name] for name in ("source", "line", "model", "left_out")})
    constants, errors = fit_and_score(cases)
    rounded = {name: float(f"{value:.3g}") for name, value in constants.items()}
    text = json.dumps({"constants": rounded, "bands": bands_of(errors)}, indent=1)
    (ROOT / "sim/torch_step/fitted.json").write_text(text + "\n")
    OUT.mkdir(parents=True, exist_ok=True)
    errors.sort_values(["source", "line"]).round(3).to_csv(OUT / "errors.csv", index=False)
    pd.DataFrame(left_out).to_csv(OUT / "not_rebuilt.csv", index=False)
    scores(errors).to_csv(OUT / "scores.csv")
    draw(errors, OUT / "errors.png")
    print(scores(errors).to_string(), f"{len(left_out)} rows were not rebuilt. See {OUT}.", sep="\n")
