"""A step at any batch, from its recordings at two: each operation's work and memory follow a line."""

from functools import cached_property

import numpy as np
import pandas as pd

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
    def _slopes(self) -> pd.DataFrame:
        """Operations of one kind are paired in order.

        A loop may run more often in one recording. The work of its kind then grows as its total does.
        """
        own, other = self.operations, self._other
        memory = [name for name in own if str(name).startswith("live_")]
        names = [*_WORK, *memory]
        mine, theirs = (table[names].fillna(0).to_numpy(float) for table in (own, other))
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
        return (pd.DataFrame(changes, columns=names).ffill().fillna(0) / self._apart).clip(lower=0)

    def at(self, batch: int) -> pd.DataFrame:
        return self._made[batch] if batch in self._made else self.extended(batch)

    def extended(self, batch: int) -> pd.DataFrame:
        """Return the first recording's operations, row for row, at another batch."""
        own, slopes = self.operations, self._slopes
        moved = (own[slopes.columns] + slopes * (batch - self.batch)).clip(0, _MOST)
        # A product's last tiles are partly empty. That waste does not grow with the batch.
        tile_flops = (own["tile_flops"] + moved["flops"] - own["flops"]).clip(lower=moved["flops"]).fillna(0)
        tiles = np.ceil(own["tiles"] * tile_flops / own["tile_flops"].clip(lower=1))
        table = own.assign(**moved, tile_flops=tile_flops, tiles=tiles).astype(own.dtypes)
        table.attrs = own.attrs
        return table
