"""The `antic` study's cells."""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.antic.field import render
from hwbed.methods.antic.fitting import fit
from hwbed.methods.antic.offline import compare, compress
from hwbed.methods.antic.reader import Reader
from hwbed.methods.antic.selectors import Selector, Uniform
from hwbed.methods.antic.series import Series
from hwbed.methods.antic.snapshots import Scaling, rms
from hwbed.methods.antic.study import baselines, exact, sources
from hwbed.methods.antic.study.baselines import CODECS, Baseline
from hwbed.methods.antic.study.settings import Antic, Arm
from hwbed.methods.shared.torch_setup import seed_of, torch_generator

_DECODES = "Each file decodes to the errors that its encoder measured, in every kept frame"
_SAME_FRAMES = "SZ3 and ZFP get exactly the frames that ANTIC kept"
_BOUNDED = "SZ3 and ZFP keep their pointwise bounds"
_POOR_FIT = 0.1
_STRIDES = (2, 4, 8, 16)
_MOST_SHOWN_POINTS = 128
_LARGEST_SQUARABLE = 1e150


def _decodes(series: Series, reader: Reader, kept: list[int]) -> bool:
    found = []
    for frame, truth in zip(kept, series.read(kept), strict=True):
        truth = truth.reshape(-1, series.grid.outputs)
        scaling = Scaling.of(truth)[0]
        miss = rms(reader.at(series.times[frame]).reshape(truth.shape) - truth)
        found.append((miss / np.where(scaling.varies, scaling.peak * scaling.spread, 1)).max())
    return np.allclose(found, reader.frames["error"], rtol=1e-3, atol=1e-6)


def _picture(series: Series, reader: Reader) -> pd.DataFrame:
    """The last snapshot and its decoding: the first channel, and in 3D the middle plane."""
    planes = {"truth": next(series.read([len(series) - 1])), "decoded": reader.at(series.times[-1])}
    for name, each in planes.items():
        each = each[..., 0] if series.channels else each
        each = each[len(each) // 2] if each.ndim == 3 else each
        rows, columns = (-(-size // _MOST_SHOWN_POINTS) for size in each.shape)
        planes[name] = each[::rows, ::columns]
    y, x = np.indices(planes["truth"].shape)
    return pd.DataFrame({name: values.ravel() for name, values in ({"y": y, "x": x} | planes).items()})


@dataclass(frozen=True)
class Codecs:
    settings: Antic

    def run(self, context: Context) -> Result:
        settings, checks = self.settings, {_DECODES: True, _SAME_FRAMES: True}
        rows, frames, tables, files, warnings = [], [], {}, {}, []
        with sources.chosen(settings, context) as series, tempfile.TemporaryDirectory() as folder:
            kept = {a.selector: baselines.selected(series, settings.selector_of(a)) for a in settings.arms}
            rivals = {(name, codec): Baseline(codec, series, kept[name]) for name in kept for codec in CODECS}
            tables["curves"] = pd.DataFrame(self._curves(series, rivals))
            for arm in settings.arms:
                path = Path(folder, f"{arm.name.replace(',', '').replace(' ', '-')}.antic")
                seconds = self._compress(series, path, arm, context)
                reader = Reader(path, device=context.device)
                errors, own = compare(series, path, device=context.device), kept[arm.selector]
                checks[_SAME_FRAMES] &= np.array_equal(reader.frames["time"], series.times[own])
                checks[_DECODES] &= _decodes(series, reader, own)
                # A relative error hides a poor fit where the mean is large.
                if reader.frames["error"].max() > _POOR_FIT:
                    warnings.append(
                        f"'{arm.name}' misses a kept frame by over {_POOR_FIT:.0%} of its standard "
                        "deviation. Give the arm a `tolerance`, or more width, frequencies, rank or steps."
                    )
                score = baselines.scores(series, len(own), path.stat().st_size, errors)
                rows.append({"arm": arm.name, "codec": "ANTIC"} | score | {"seconds": seconds})
                for codec in CODECS:
                    if found := rivals[arm.selector, codec].matched(score["relative_l2"]):
                        rows.append({"arm": arm.name, "codec": codec} | found)
                frames.append(errors.assign(arm=arm.name))
                if not context.repeat and arm == settings.arms[0]:
                    tables["picture"] = _picture(series, reader)
                if not context.repeat and settings.data:
                    files[path.name] = path.read_bytes()
        checks[_BOUNDED] = all(rival.keeps_bounds for rival in rivals.values())
        tables |= {"matched": pd.DataFrame(rows), "frame_errors": pd.concat(frames, ignore_index=True)}
        return Result({"frames": len(series), "raw_bytes": series.nbytes}, tables, files, checks, warnings)

    def _compress(self, series: Series, path: Path, arm: Arm, context: Context) -> float:
        settings, started = self.settings, time.perf_counter()
        compress(
            series,
            path,
            settings.codec_of(arm),
            settings.selector_of(arm),
            seed=seed_of(context, "network"),
            device=context.device,
            tolerance=arm.tolerance,
            warn_above=None,  # The tables have every error.
            progress=lambda done: context.progress((settings.arms.index(arm) + done) / len(settings.arms)),
        )
        return time.perf_counter() - started

    def _curves(self, series: Series, rivals: dict[tuple[str, str], Baseline]) -> Iterator[dict[str, Any]]:
        for ((selector, codec), rival), bound in product(rivals.items(), sorted(self.settings.bounds)):
            yield {"codec": codec, "selector": selector, "setting": bound} | rival.at(bound)
        for stride in _STRIDES:
            kept = baselines.selected(series, Uniform(every=stride))
            yield {"codec": "exact", "selector": "uniform", "setting": stride} | baselines.exact(series, kept)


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
        else:
            source = sources.chosen(settings, context, frames=settings.selectors.frames, spin_up=0)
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
