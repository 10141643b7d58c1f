"""A step at any batch, from its recordings at two: each operation's work and memory follow a line."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats

_WORK = (
    *("flops", "elements", "bytes", "float32_bytes", "scratch_bytes"),
    *("reuse_bytes", "reuse_distance_bytes", "fused_bytes"),
)
_KIND = ["operation", "phase", "family"]
_MOST = 2.0**60


class Growth:
    """The step of `operations`, which were recorded at `batch`. `other` was recorded at `other_batch`."""

    def __init__(self, batch: int, operations: pd.DataFrame, other_batch: int, other: pd.DataFrame) -> None:
        self.batch, self.operations, self._other, self._apart = batch, operations, other, other_batch - batch
        self._made = {batch: operations, other_batch: other}

    @cached_property
    def _columns(self) -> dict[str, Any]:
        return {str(name): column.values for name, column in self.operations.items()}

    @cached_property
    def _slopes(self) -> dict[str, Floats]:
        """Operations of one kind are paired in order.

        A loop may run more often in one recording. The work of its kind then grows as its total does.
        """
        own, other = self.operations, self._other
        memory = [str(name) for name in own if str(name).startswith("live_")]
        names = [*_WORK, *memory]
        mine, theirs = (np.nan_to_num(table[names].to_numpy(float)) for table in (own, other))
        changes, work = np.full(mine.shape, np.nan), slice(len(_WORK))
        changes[:, work] = 0
        found = other.groupby(_KIND).indices
        for kind, rows in own.groupby(_KIND).indices.items():
            if (twins := found.get(kind)) is None:
                continue
            changes[rows] = theirs[twins[np.linspace(0, len(twins) - 1, len(rows)).round().astype(int)]]
            changes[rows] -= mine[rows]
            if len(twins) != len(rows):
                ratios = theirs[twins, work].sum(0) / mine[rows, work].sum(0).clip(min=1)
                changes[rows, work] = mine[rows, work] * (ratios - 1)
        slopes = np.nan_to_num(pd.DataFrame(changes).ffill().to_numpy() / self._apart).clip(min=0)
        return dict(zip(names, slopes.T, strict=True))

    def at(self, batch: int) -> pd.DataFrame:
        return self._made[batch] if batch in self._made else self.extended(batch)

    def extended(self, batch: int) -> pd.DataFrame:
        """Return the first recording's operations, row for row, at another batch."""
        own = self._columns
        columns = own | {
            name: (own[name] + slopes * (batch - self.batch)).clip(0, _MOST).astype(own[name].dtype)
            for name, slopes in self._slopes.items()
        }
        # A product's last tiles are partly empty. That waste does not grow with the batch.
        columns["tile_flops"] = own["tile_flops"] + np.nan_to_num(columns["flops"] - own["flops"])
        tiles = own["tiles"] * columns["tile_flops"] / own["tile_flops"].clip(min=1)
        table = pd.DataFrame(columns | {"tiles": np.ceil(tiles).astype(own["tiles"].dtype)}, copy=False)
        table.attrs = self.operations.attrs
        return table
