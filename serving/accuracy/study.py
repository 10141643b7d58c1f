"""The settings and cells of the `accuracy` study."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
from pydantic import model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.settings import Because, Sources
from hwbed.core.study import Cell, Context, Result, Study
from hwbed.serving.accuracy.real_runs import SETS
from hwbed.serving.accuracy.scoring import grid_slopes, kernel_errors, score, score_published
from hwbed.serving.accuracy.summary import summarize
from hwbed.serving.calibrate.readers import passed_over_if_optional, read_runs
from hwbed.serving.calibrate.runs import as_samples
from hwbed.sim.calibration.published import GRID_SERIES, MEASURED_GPUS, data_folder
from hwbed.sim.calibration.settings import MeasuredServer, Measurement, with_folders_opened
from hwbed.sim.calibration.source import Unusable

_WHOLE_RUNS = "a benchmark's result, such as that of `vllm bench serve --save-result`, or a request log"
_FOLDERS = ("eb_authors", "llmservingsim", "aiconfigurator")


class Accuracy(MeasuredServer):
    """Compare the simulator with real runs: the published ones under HWBED_DATA, or your own."""

    runs: tuple[Measurement, ...] = ()
    """Your own benchmark results or request logs, as files or folders, in place of the published."""
    gpu: Gpu | None = None
    """The GPU of your runs: a shipped name, or a profile."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        if not data.get("runs") and (published := data_folder()):
            for name in _FOLDERS:
                sources.record_folder(published / name)
        return data | {"runs": with_folders_opened(data.get("runs", ()), sources)}

    @model_validator(mode="after")
    def _has_gpu(self) -> Self:
        if self.runs and self.gpu is None:
            raise InputError("a result file does not record its GPU, so name it here.", key=("gpu",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.runs:
            for key in ("gpu", "model", "stack", "engine"):
                yield (
                    (key,),
                    Because(
                        "it describes your own `runs`, and none is given",
                        "list your benchmark results under `runs`",
                    ),
                )


@dataclass(frozen=True)
class Part:
    kind: str
    name: str
    data: Path


def cells(settings: Accuracy) -> list[Cell]:
    if settings.runs:
        return [Cell(settings, {"part": "your runs"})]
    if (data := data_folder()) is None:
        return [Cell(None, {"part": "stored figures"})]
    for folder in _FOLDERS:
        if not (data / folder).is_dir():
            raise InputError(
                f"HWBED_DATA ({data}) has no {folder}/. docs/accuracy.md says how to lay it out."
            )
    parts = {"runs": list(SETS), "kernels": list(MEASURED_GPUS), "slopes": list(GRID_SERIES)}
    return [
        Cell(Part(kind, name, data), {"part": kind, "of": name})
        for kind, names in parts.items()
        for name in names
    ]


def run(work: Accuracy | Part | None, context: Context) -> Result:
    if work is None:
        return Result({})
    if isinstance(work, Accuracy):
        return _own_runs(work)
    if work.kind == "runs":
        table = score_published(SETS[work.name](work.data))
        table.insert(0, "set", work.name)
    else:
        table = (kernel_errors if work.kind == "kernels" else grid_slopes)(work.name, work.data)
    return Result({"rows": len(table)}, {work.kind: table})


def _own_runs(settings: Accuracy) -> Result:
    assert settings.gpu is not None
    rows, notes = [], list[str]()
    for entry in settings.runs:
        with passed_over_if_optional(entry, notes):
            if (runs := read_runs(entry, settings, settings.gpu, notes)) is None:
                raise Unusable(f"it is not a whole run: {_WHOLE_RUNS}.", where=str(entry.file.path))
            for real in runs:
                replayed = real.replay()
                trust, fitted = replayed.trust(), as_samples(real, replayed).digest in settings.gpu.fitted_to
                rows.append(score(real, replayed) | trust.columns() | {"fitted": fitted})
                notes += trust.warnings
    if not rows:
        raise InputError(f"none of these files is {_WHOLE_RUNS}. {' '.join(notes[:3])}", key=("runs",))
    return Result({"rows": len(rows)}, {"runs": pd.DataFrame(rows)}, warnings=list(dict.fromkeys(notes)))


STUDY = Study(
    settings=Accuracy, cells=cells, run=run, summarize=summarize, basis="simulated against measured"
)
