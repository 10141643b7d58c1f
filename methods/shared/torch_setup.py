"""Sets torch up for a method: its random streams, in the forms that its libraries take, and its device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hwbed.core.arguments import require_count
from hwbed.core.study import Context
from hwbed.emu.models.devices import usable_device as usable_device


def seed_of(context: Context, purpose: str) -> int:
    return int(context.rng(purpose).integers(2**63))


def torch_generator(context: Context, purpose: str) -> torch.Generator:
    return torch.Generator(context.device).manual_seed(seed_of(context, purpose))


@contextmanager
def seeded(context: Context, purpose: str) -> Iterator[None]:
    """Seed torch's global streams, for libraries that take no generator, and restore them afterwards."""
    with torch.random.fork_rng():
        torch.manual_seed(seed_of(context, purpose))
        yield


@contextmanager
def initialised_from(seed: int) -> Iterator[None]:
    """Seed the CPU's stream, from which torch's layers draw their weights, and restore it afterwards."""
    require_count("seed", seed, least=0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
