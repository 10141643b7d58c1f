"""The cells that try the paper's other parts: the warm start and the selectors, and the solver's checks."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.antic.field import render
from hwbed.methods.antic.fitting import fit
from hwbed.methods.antic.selectors import Selector
from hwbed.methods.antic.snapshots import Scaling, rms
from hwbed.methods.antic.study import baselines, exact, sources
from hwbed.methods.antic.study.settings import Antic, Arm, Flow
from hwbed.methods.shared.torch_setup import torch_generator

_LARGEST_SQUARABLE = 1e150


@dataclass(frozen=True)
class WarmStart:
    settings: Antic

    def run(self, context: Context) -> Result:
        plan, rows = self.settings.warm, []
        codec = self.settings.codec_of(Arm())
        with sources.chosen(self.settings, context, frames=plan.gap + 1) as series:
            grid, snapshots = series.grid, series.read([0, plan.gap])
            earlier, later = (Scaling.of(each.reshape(-1, grid.outputs))[1] for each in snapshots)
        base = fit(codec, grid, earlier, None, torch_generator(context, "network"))
        trials = list(product(("cold", "warm"), plan.learning_rates))
        for start, rate in trials:
            brief = codec.model_copy(update={"learning_rate": rate, "first_steps": codec.steps})
            last = base if start == "warm" else None
            weights = fit(brief, grid, later, last, torch_generator(context, "network")).weights
            error = rms(render(weights, grid.shape) - later)[later.any(0)].mean()
            rows.append({"start": start, "learning_rate": rate, "error": error})
            context.progress(len(rows) / len(trials))
        return Result({}, {"starts": pd.DataFrame(rows)})


@dataclass(frozen=True)
class Selection:
    settings: Antic
    flow: str

    def run(self, context: Context) -> Result:
        settings, rows, marks = self.settings, [], []
        if self.flow == "burst":
            source = sources.burst(settings.selectors, context)
        elif settings.data:
            source = sources.chosen(settings, context)
        else:
            changes = {"frames": settings.selectors.frames, "spin_up": 0}
            source = sources.kolmogorov((settings.flow or Flow()).model_copy(update=changes), context)
        with source as series:
            outputs, watched = series.grid.outputs, settings.enstrophy.channel
            sizes = np.array([rms(each.reshape(-1, outputs))[watched or 0] for _, each in series])
            selectors: dict[str, Selector] = {"enstrophy": settings.enstrophy, "surge": settings.surge}
            # The paper's rule, in two passes. It has one largest flux, so it needs one channel.
            if (outputs == 1 or watched is not None) and sizes.max() < _LARGEST_SQUARABLE:
                known = {"max_flux": float(np.abs(np.diff(sizes**2)).max())}
                selectors["enstrophy, two passes"] = settings.enstrophy.model_copy(update=known)
            for name, selector in selectors.items():
                kept = baselines.selected(series, selector)
                own = baselines.exact(series, kept)
                even = baselines.exact(series, baselines.evenly(len(series), len(kept)))
                row = {"selector": name, "frames": len(series), "kept": len(kept)}
                for measure in ("relative_l2", "max_error"):
                    row |= {measure: own[measure], f"even_{measure}": even[measure]}
                rows.append(row)
                marks.append(pd.DataFrame({"selector": name, "time": series.times[kept]}))
                context.progress(len(rows) / len(selectors))
        tables = {"selections": pd.DataFrame(rows), "kept": pd.concat(marks, ignore_index=True)}
        return Result({}, tables | {"activity": pd.DataFrame({"time": series.times, "rms": sizes})})


@dataclass(frozen=True)
class Solver:
    def run(self, context: Context) -> Result:
        rows = [(text, error(context.device), limit) for text, (error, limit) in exact.CHECKS.items()]
        return Result({}, {"solver": pd.DataFrame(rows, columns=["statement", "error", "limit"])})
