"""One table of measurements, with the server that it was taken on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError, suggest
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.tables.reader import Table, plain_name
from hwbed.sim.calibration.settings import MeasuredServer, Measurement, release
from hwbed.sim.deployment import DeploymentSettings

_TEXT = {"gpu", "version", "gemm_dtype", "moe_dtype", "distribution", "backend", "layer", "kernel"}
_PAST_PEAK = 1.15  # Boost clocks can pass a datasheet's figure by a little.


class Unusable(InputError):
    """A fault that lets a folder's other files go on."""


@dataclass(frozen=True)
class Source:
    table: Table
    entry: Measurement
    defaults: MeasuredServer
    gpu: Gpu
    notes: list[str] = field(default_factory=list)

    def server(self) -> DeploymentSettings:
        return self.defaults.under(self.entry, self.gpu)

    def note(self, text: str) -> None:
        self.notes.append(f"{self.table.path.name}: {text}")

    def error(self, problem: str, *, line: Any = None, skippable: bool = False) -> InputError:
        return (Unusable if skippable else InputError)(problem, where=self.table.place(line))

    def rows(self, positive: Sequence[str] = ()) -> pd.DataFrame:
        """Return the chosen rows by line number. No number may be negative, nor 0 if in `positive`."""
        table = self.table.where(self._chosen())
        rows = pd.DataFrame(index=pd.Index(np.asarray(table.lines)))
        for name in table.columns:
            if name in _TEXT:
                rows[name] = np.asarray(table.columns[name], str)
            elif name in (*table.layout.required, *table.layout.optional[: -len(self.entry.select) or None]):
                rows[name] = values = table.seconds(name) if name == "timestamp" else table.numbers(name)
                if (wrong := values <= 0 if name in positive else values < 0).any():
                    rule = "must be above 0" if name in positive else "cannot be negative"
                    raise table.error(name, int(wrong.argmax()), f"{rule}; got {values[wrong][0]:g}.")
        return rows.reset_index(drop=True) if rows.index.has_duplicates else rows

    def _chosen(self) -> "np.typing.NDArray[np.bool]":
        table, wanted = self.table, dict(self.entry.select)
        chosen = np.ones(len(table.lines), bool)
        for name in dict.fromkeys([*wanted, *(name for name in ("gpu", "version") if name in table.columns)]):
            if name not in table.columns:
                raise self.error(f"`select` names the column {name}, which the file lacks.")
            column = pd.Series(table.columns[name])
            found = [str(value) for value in column[chosen].unique()]
            if name not in wanted:
                wanted[name] = self._own(found) if name == "gpu" else max(found, key=release)
            value = wanted[name]
            if isinstance(value, float):
                column = pd.to_numeric(column, errors="coerce")
            chosen &= (column == value).to_numpy()
            if not chosen.any():
                raise self.error(f"no row has {name} = {value}. {suggest(value, found)}")
        return chosen

    def _own(self, labels: list[str]) -> str:
        names = [plain_name(name) for name in (self.gpu.name, self.gpu.base or self.gpu.name)]
        own = [label for label in labels if any(name.startswith(plain_name(label)) for name in names)]
        if not own and len(labels) == 1:
            self.note(f"its rows are labelled {labels[0]}, and are taken as {self.gpu.name}'s.")
        elif not own:
            raise self.error(
                f"which of its GPUs ({', '.join(labels)}) is {self.gpu.name}? Choose with "
                "--set 'measurements.0.select={gpu: NAME}', where 0 is the file's place among those given.",
                skippable=True,
            )
        return max(own or labels, key=len)

    def check_peak(self, shares: "pd.Series[float]", figure: str) -> None:
        """Refuse a table that is faster than the datasheet allows, since one of the two is wrong."""
        if (shares > _PAST_PEAK).mean() > 0.05:
            problem = f"this row runs at {shares.max():.1f} times {self.gpu.name}'s {figure}."
            remedy = "Check the GPU, and that times are in the column's unit."
            raise self.error(f"{problem} {remedy}", line=shares.idxmax())
