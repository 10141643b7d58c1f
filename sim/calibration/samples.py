"""Measurements in the one form that the fit takes: times, and a function that predicts them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.io.files import InputFile
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.kernels import Real
from hwbed.sim.deployment import Deployment, repriced
from hwbed.sim.results.coverage import Extent

Counts = NDArray[np.int64]
_MOST_ROWS = 1500


class Kind(NamedTuple):
    name: str
    noise: float
    """The relative error expected of the model on one row. The fit weighs kinds by it."""
    evidence: int
    """The most independent rows that one file counts as, since a model's misses are shared between rows."""


MATMUL = Kind("Matrix products", 0.12, 60)
SMALL = Kind("Copies, norms and activations", 0.2, 20)
DECODE = Kind("Decode attention", 0.15, 60)
PREFILL = Kind("Prefill attention", 0.15, 60)
MIXED = Kind("Mixed attention", 0.1, 60)
UNEVEN = Kind("Uneven contexts", 0.05, 30)
EXPERTS = Kind("Experts", 0.15, 60)
ALL_REDUCE = Kind("All-reduce", 0.2, 40)
GRID = Kind("Step grid", 0.04, 60)
TRACE = Kind("Step traces", 0.025, 60)
RUN = Kind("Whole runs", 0.03, 3)
WHOLE = (GRID, TRACE, RUN)


@dataclass(frozen=True)
class Samples:
    kind: Kind
    measured_s: Floats
    predict_s: Callable[[Gpu, Constants], Real]
    groups: Counts | None = None
    """Rows of one group are held out together. None holds out the whole file."""
    weights: Floats | None = None
    extent: Extent = field(default_factory=Extent)
    stack: str | None = None
    """Given if these time the kernels or steps of a whole model inside that stack."""
    file: InputFile | None = None
    labels: tuple[str, ...] = ()
    """For a run, the metric in each row."""
    workload: tuple[float, ...] = ()
    """For a run, its rough shape. Reruns of one shape are no test of each other."""
    sketch_s: Callable[[Gpu, Constants], Real] | None = None
    """For a long run, the predictions for its first part, which are quicker and move alike."""
    deployment: Deployment | None = None
    """For whole steps and runs, the server. A table has none, and its predictions ignore slowdowns."""
    kernels: tuple[str, ...] = ()
    """For a table timed inside a stack, the slowdowns that are therefore 1 there."""

    @property
    def digest(self) -> str:
        """The same for every copy of these measurements, however it was saved."""
        return hashlib.sha256(self.measured_s.astype("<f4").tobytes()).hexdigest()[:12]


def served_with(deployment: Deployment, gpu: Gpu, constants: Constants) -> Deployment:
    """Return a measured server under other constants. It keeps the attention kernel of its model and KV."""
    own = replace(constants, attention_kernel=deployment.attention_kernel)
    return repriced(replace(deployment, gpu=gpu), own)


def thinned(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep a fixed random sample of a large table, which fits as well and far sooner."""
    return rows.sample(_MOST_ROWS, random_state=0).sort_index() if len(rows) > _MOST_ROWS else rows


def groups_of(rows: pd.DataFrame, *keys: str) -> Counts:
    return np.asarray(rows.groupby(list(keys)).ngroup(), np.int64)


def columns(rows: pd.DataFrame, *names: str) -> list[Floats]:
    return [rows[name].to_numpy(float) for name in names]
