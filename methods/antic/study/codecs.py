"""The cell that compresses one run with each arm, and with SZ3 and ZFP at each arm's error."""

import re
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.study import Context, Result
from hwbed.methods.antic.offline import compare, compress
from hwbed.methods.antic.reader import Reader
from hwbed.methods.antic.series import Series
from hwbed.methods.antic.snapshots import Scaling, rms
from hwbed.methods.antic.study import baselines, sources
from hwbed.methods.antic.study.baselines import CODECS, Baseline
from hwbed.methods.antic.study.settings import Antic, Arm
from hwbed.methods.shared.experiment.arms import run_arms
from hwbed.methods.shared.torch_setup import seed_of

_DECODES = "Each file decodes to the errors that its encoder measured, in every kept frame"
_SAME_FRAMES = "ANTIC keeps exactly the frames that its selector chooses for SZ3 and ZFP"
_ON_TARGET = "An arm with an error target meets it at every point of every snapshot"
_BOUNDED = "SZ3 and ZFP keep their pointwise bounds"
_POOR_FIT = 0.1
_MOST_SHOWN_POINTS = 128


class _Compressed(NamedTuple):
    path: Path
    rows: list[dict[str, Any]]
    """ANTIC's, and then each rival's."""
    errors: pd.DataFrame
    checks: dict[str, bool]
    is_poor: bool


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


class _Trial:
    """One run's arms. They share the rivals, which remember the bounds that they have tried."""

    def __init__(self, settings: Antic, series: Series, folder: Path, context: Context) -> None:
        self.settings, self.series, self.folder, self.context = settings, series, folder, context
        self.rivals: dict[tuple[str, str], Baseline] = {}

    @cached_property
    def _truths(self) -> list[tuple[Scaling, Floats]]:
        """Each snapshot's scaling and root mean square."""
        columns = (each.reshape(-1, self.series.grid.outputs) for _, each in self.series)
        return [(Scaling.of(each)[0], rms(each)) for each in columns]

    def _checks(self, arm: Arm, reader: Reader, errors: pd.DataFrame, kept: list[int]) -> dict[str, bool]:
        relative, largest = (
            errors[name].to_numpy().reshape(len(self.series), -1) for name in ("relative_l2", "max_error")
        )
        units = np.array([size / np.where(each.varies, each.deviation, 1) for each, size in self._truths])
        found = (relative * units).max(1)[kept]
        checks = {_SAME_FRAMES: np.array_equal(reader.frames["time"], self.series.times[kept])}
        checks[_DECODES] = checks[_SAME_FRAMES] and np.allclose(found, reader.frames["error"], 1e-3, 1e-6)
        if arm.target:
            checks[_ON_TARGET] = bool((largest <= [arm.target.bound(each) for each, _ in self._truths]).all())
        return checks

    def _rival(self, codec: str, arm: Arm, kept: list[int], error: float) -> dict[str, Any] | None:
        """A target bounds the skipped snapshots too, so under one a rival stores them all."""
        key = ("all" if arm.target else arm.selector, codec)
        frames = range(len(self.series)) if arm.target else kept
        rival = self.rivals.setdefault(key, Baseline(codec, self.series, frames))
        for bound in self.settings.bounds:
            rival.at(bound)
        return rival.within(arm.target) if arm.target else rival.matched(error)

    def run(self, arm: Arm) -> _Compressed:
        settings, series, context = self.settings, self.series, self.context
        path, started = (
            self.folder / f"{re.sub('[ ,]+', '-', arm.name).replace('σ', 'sigma')}.antic",
            time.perf_counter(),
        )
        compress(
            series,
            path,
            settings.codec_of(arm),
            settings.selector_of(arm),
            seed=seed_of(context, "network"),
            device=context.device,
            tolerance=arm.tolerance,
            max_error=arm.max_error,
            warn_above=None,  # The tables have every error.
            progress=lambda done: context.progress((settings.arms.index(arm) + done) / len(settings.arms)),
        )
        seconds, reader = time.perf_counter() - started, Reader(path, device=context.device)
        errors = compare(series, path, device=context.device)
        kept = baselines.selected(series, settings.selector_of(arm))
        score = baselines.scores(series, len(kept), path.stat().st_size, errors)
        rows = [{"arm": arm.name, "codec": "ANTIC"} | score | {"seconds": seconds}]
        for codec in CODECS:
            if found := self._rival(codec, arm, kept, score["relative_l2"]):
                rows.append({"arm": arm.name, "codec": codec} | found)
        # A relative error hides a poor fit where the mean is large.
        is_poor = not arm.target and reader.frames["error"].max() > _POOR_FIT
        checks = self._checks(arm, reader, errors, kept)
        return _Compressed(path, rows, errors.assign(arm=arm.name), checks, is_poor)

    def curves(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"codec": codec, "selector": selector, "setting": bound} | rival.at(bound)
            for (selector, codec), rival in self.rivals.items()
            for bound in sorted(self.settings.bounds)
        )


@dataclass(frozen=True)
class Codecs:
    settings: Antic

    def run(self, context: Context) -> Result:
        settings, files = self.settings, {}
        with sources.chosen(settings, context) as series, tempfile.TemporaryDirectory() as folder:
            trial = _Trial(settings, series, Path(folder), context)
            runs = run_arms(settings.arms, trial.run)
            done = list(runs.finished.values())
            tables = {
                "curves": trial.curves(),
                "matched": pd.DataFrame(row for each in done for row in each.rows),
                "frame_errors": pd.concat([each.errors for each in done], ignore_index=True),
            }
            if not context.repeat:
                tables["picture"] = _picture(series, Reader(done[0].path, device=context.device))
                files = {each.path.name: each.path.read_bytes() for each in done if settings.data}
        checks = {_BOUNDED: all(rival.keeps_bounds for rival in trial.rivals.values())}
        for each in done:
            checks |= {name: holds and checks.get(name, True) for name, holds in each.checks.items()}
        warnings = [
            f"{arm} misses a kept frame by over {_POOR_FIT:.0%} of its standard deviation. Give the arm a "
            "`tolerance` or `max_error`, or more width, frequencies, rank or steps."
            for arm, each in runs.finished.items()
            if each.is_poor
        ]
        metrics = {"frames": len(series), "raw_bytes": series.nbytes}
        return runs.reported(Result(metrics, tables, files, checks, warnings))
