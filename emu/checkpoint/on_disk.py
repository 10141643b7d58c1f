"""Keeps a transformers model's weights in files, so that a model larger than memory can be calibrated.

transformers maps a tensor that it takes as it is, and the system reads and drops those pages as it needs.
What transformers joins, stacks or converts, such as every expert, it holds in memory. Here each such matrix
goes to a file as soon as it is made, and is mapped too.
"""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from hwbed.emu.models.devices import release_freed_memory


@contextmanager
def weights_on_disk(folder: Path) -> Iterator[None]:
    """Move the matrices of the models that load in this block to `folder`, which must outlive them."""
    numbers = itertools.count()

    def move(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
        if weight.ndim < 2 or weight.is_meta or not weight.untyped_storage().resizable():  # A map is not.
            return
        path = folder / f"weight-{next(numbers)}.partial"
        # A plain write reports a full disk as an error, where one through the map would kill the process.
        path.write_bytes(weight.detach().contiguous().view(torch.uint8).numpy().data)
        mapped = torch.from_file(str(path), shared=True, size=weight.numel(), dtype=weight.dtype)
        weight.data = mapped.view(weight.shape)
        release_freed_memory()

    # The loader's threads would otherwise convert every tensor ahead of its turn.
    with (
        register_module_parameter_registration_hook(move),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
    ):
        yield
