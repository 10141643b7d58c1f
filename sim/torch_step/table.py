"""The table of a recorded step: what `record_operations` writes, and `estimate_step` reads."""

from typing import NamedTuple

import pandas as pd

from hwbed.core.errors import InputError


class Work(NamedTuple):
    """What one operation asks of a GPU. It depends only on the shapes, strides and types of its arguments."""

    operation: str
    kernel: bool = False
    waits: bool = False
    family: str = ""
    dtype: str = ""
    flops: float = 0.0
    tile_flops: float = 0.0
    """With each side of a product rounded up to whole tiles."""
    tiles: int = 0
    """How many pieces of a product can run side by side."""
    elements: int = 0
    """The steps of a kernel that does not use tensor cores."""
    bytes: int = 0
    float32_bytes: int = 0
    scratch_bytes: int = 0
    tensors: int = 1
    """The length of a foreach operation's lists."""


MEMORY_KINDS = ("weights", "weight_copies", "gradients", "optimizer", "activations")
"""`weight_copies` are autocast's. Inputs, caches and temporaries count as activations."""

WORK_COLUMNS = dict.fromkeys(Work._fields, "int64") | {
    **dict.fromkeys(("operation", "family", "dtype"), "str"),
    **dict.fromkeys(("kernel", "waits"), "bool"),
    **dict.fromkeys(("flops", "tile_flops"), "float64"),
}
COLUMNS = WORK_COLUMNS | {
    "phase": "str",
    "on_weights": "bool",
    "reuse_bytes": "int64",
    "reuse_distance_bytes": "int64",
    "fused_group": "int64",
    "fused_bytes": "int64",
    "live_bytes": "int64",
    **{f"live_{kind}": "int64" for kind in MEMORY_KINDS},
    "live_float32": "int64",
    "live_fused_away": "int64",
}


class Parameters(NamedTuple):
    """What a step's GPUs exchange when it runs on several. It is kept in the table's `attrs`."""

    weight_bytes: int = 0
    gathered_bytes: int = 0
    """The weights in the type that the step computes with."""
    largest_gathered_bytes: int = 0
    gradient_bytes: int = 0
    largest_gradient_bytes: int = 0

    @classmethod
    def of(cls, operations: pd.DataFrame) -> "Parameters":
        return cls(**{name: operations.attrs.get(name, 0) for name in cls._fields})


def require_operations(operations: object) -> None:
    if not isinstance(operations, pd.DataFrame):
        raise InputError(f"expected a table from record_operations; got {type(operations).__name__}.")
    if missing := [name for name in COLUMNS if name not in operations]:
        raise InputError(f"expected a table from record_operations. This one lacks {', '.join(missing)}.")
