"""Follows each block of memory through a step: when it is live, what it holds, and who reads it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hwbed.sim.torch_step.table import MEMORY_KINDS, Work

NEVER = 2**62
_FUSIBLE = (
    *("pointwise", "strided", "transposing", "indexing", "pooling"),
    *("reduction", "softmax", "layer_norm", "batch_norm"),
)
_FURTHEST_REUSE_BYTES = 2**28
"""No L2 cache holds a tensor for longer."""

Columns = dict[str, NDArray[Any]]


@dataclass(eq=False, slots=True)
class Block:
    """The storage of a tensor and its views. `born` and `died` count the operations before each event."""

    bytes: int
    dtype: torch.dtype
    on_cpu: bool
    born: int
    """-1 for what was there before the step."""
    died: int = NEVER
    kind: str = "activations"
    computed: bool = False
    """A kernel wrote it. Other scalars, such as Adam's step count, stay on the host."""
    copy_bytes: int = 0
    """For a weight, the size of autocast's copy."""
    reference: Any = None


class Row(NamedTuple):
    work: Work
    phase: str
    on_cpu: bool = False
    reads: Sequence[tuple[Block, int]] = ()
    writes: Sequence[tuple[Block, int]] = ()


class Ledger:
    def __init__(self) -> None:
        self.rows: list[Row] = []
        self.blocks: list[Block] = []
        self._live: dict[int, Block] = {}

    def block_of(self, tensor: Tensor, *, is_new: bool = False) -> Block:
        storage = tensor.untyped_storage()
        key = storage._cdata
        if (block := self._live.get(key)) is None:
            block = Block(storage.nbytes(), tensor.dtype, tensor.is_cpu, len(self.rows) if is_new else -1)
            block.reference = weakref.ref(storage, lambda _: self._free(key))
            self._live[key] = block
            self.blocks.append(block)
        elif is_new:  # An `out` argument may have grown.
            block.bytes = max(block.bytes, storage.nbytes())
        return block

    def _free(self, key: int) -> None:
        self._live.pop(key).died = len(self.rows)

    def close(self) -> None:
        for block in self._live.values():
            block.reference = None


def live_bytes(blocks: Sequence[Block], operations: int) -> NDArray[np.int64]:
    """Return the bytes of these blocks that are live during each operation."""
    changes = np.zeros(operations + 1, np.int64)
    sizes = np.array([block.bytes for block in blocks], np.int64)
    np.add.at(changes, np.array([max(block.born, 0) for block in blocks], int), sizes)
    np.add.at(changes, np.array([min(block.died, operations) for block in blocks], int), -sizes)
    return np.cumsum(changes[:-1])


def memory_columns(blocks: Sequence[Block], operations: int) -> Columns:
    columns = {
        f"live_{kind}": live_bytes([block for block in blocks if block.kind == kind], operations)
        for kind in MEMORY_KINDS
    }
    return columns | {
        "live_bytes": np.sum(list(columns.values()), axis=0),
        "live_float32": live_bytes([block for block in blocks if block.dtype == torch.float32], operations),
    }


def reuse_columns(rows: Sequence[Row]) -> Columns:
    """Return the bytes that a cache may serve, and the mean traffic since each of them was last touched.

    A result can stay in the cache if the kernel's own traffic does not push it out.
    """
    reused, distances = np.zeros(len(rows), np.int64), np.zeros(len(rows), np.int64)
    touched: dict[Block, int] = {}
    traffic = 0
    for index, (work, _, _, reads, writes) in enumerate(rows):
        if not work.kernel:
            continue
        near = sum(size for _, size in writes)
        weighted = near * work.bytes
        for block, size in reads:
            distance = traffic - touched.get(block, -NEVER) + size
            if distance < _FURTHEST_REUSE_BYTES:
                near, weighted = near + size, weighted + size * max(distance, work.bytes)
        traffic += work.bytes
        touched.update((block, traffic) for block, size in (*reads, *writes) if size)
        reused[index], distances[index] = near, weighted // max(near, 1)
    return {"reuse_bytes": reused, "reuse_distance_bytes": distances}


def _fused_groups(rows: Sequence[Row]) -> list[int]:
    """Number each run of kernels that a compiler can join into one. Other operations get 0."""
    groups, number, last = [], 0, None
    for work, phase, *_ in rows:
        fusible = work.family.startswith(_FUSIBLE) and not work.waits
        if work.kernel:
            number += fusible and last != phase
            last = phase if fusible else None
        groups.append(number if fusible else 0)
    return groups


def fusion_columns(rows: Sequence[Row]) -> Columns:
    """Return what is left of each kernel's traffic under torch.compile, and the memory that it saves.

    A fused kernel reads each input once, and writes only what is needed outside it. What only the backward
    pass's fused kernels need is computed again there.
    """
    groups = _fused_groups(rows)
    last_write: dict[Block, tuple[int, str]] = {}
    whole: set[Block] = set()  # what a kernel that is not fused wrote, or what was there already
    needed: set[Block] = set()  # what a fused kernel has to write
    for (_, phase, _, reads, writes), group in zip(rows, groups, strict=True):
        for block, size in reads:
            writer, written_during = last_write.get(block, (0, phase))
            if size and writer and writer != group and (not group or written_during == phase):
                needed.add(block)
        for block, size in writes:
            if size:
                last_write[block] = group, phase
                if not group or block.born < 0:
                    whole.add(block)
    needed.update(block for block in last_write if block.kind != "activations" or block.died == NEVER)
    away = last_write.keys() - whole - needed
    moved, current = np.array([row.work.bytes for row in rows], np.int64), 0
    for index, ((_, _, _, reads, writes), group) in enumerate(zip(rows, groups, strict=True)):
        if not group:
            continue
        if group != current:
            inside, stored, current = set[Block](), set[Block](), group
        read = sum(size for block, size in reads if block not in inside and block not in away)
        kept = [(block, size) for block, size in writes if size and block in needed and block not in stored]
        moved[index] = read + sum(size for _, size in kept)
        inside.update(block for block, size in (*reads, *writes) if size)
        stored.update(block for block, _ in kept)
    return {
        "fused_group": np.array(groups, np.int64),
        "fused_bytes": moved,
        "live_fused_away": live_bytes(list(away), len(rows)),
    }
