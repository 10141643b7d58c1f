"""The network's size and how it is trained: one record for the library and for scenarios."""

from collections.abc import Iterator
from typing import Annotated

from hwbed.core.errors import Key
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, NonNegative, Positive, Settings, one_of

Update = Annotated[str, one_of("update", "full", "low-rank", "adapter")]


class Codec(Settings):
    """The neural field, and its training. The defaults suit a smooth 2D field on a CPU."""

    update: Update = "full"
    """What a kept frame stores. full: every weight. low-rank: a change to the last frame's hidden matrices,
    as in the paper. adapter: a change to the last base's, as in its released code."""
    rank: Count = 8
    """The rank of a low-rank or adapter update."""
    base_every: Count = 50
    """One in this many fitted frames is a base, which trains and stores every weight."""
    frequencies: Count = 32
    """Each gives two Fourier features, a cosine and a sine."""
    frequency_scale: Positive = 3.0
    """The frequencies' standard deviation at the start, in waves across the grid."""
    width: Count = 32
    """The width of each hidden layer."""
    layers: Count = 3
    """Hidden layers."""
    precision: Annotated[str, one_of("precision", "float16", "float32")] = "float16"
    """The type of the stored weights. float16 adds an error of about 0.1%."""
    optimizer: Annotated[str, one_of("optimizer", "soap", "adamw")] = "soap"
    """soap is the paper's, and adamw is its released code's."""
    first_steps: Count = 1000
    """Training steps for the first frame, which starts from random weights."""
    steps: Count = 150
    """Training steps for each later kept frame."""
    batch: Count = 1024
    """Grid points in a step."""
    learning_rate: Positive = 0.02
    """The peak for a base. It rises over a tenth of a frame's steps, then falls by a cosine to 1%."""
    low_rank_learning_rate: Positive = 0.1
    """The peak for a low-rank or adapter update."""
    weight_decay: NonNegative = 1e-4
    """Decoupled, on whatever is trained."""

    def memory(self) -> Iterator[Need]:
        """Yield the memory that training needs."""
        weights = (2 * self.frequencies + (self.layers - 1) * self.width) * self.width
        yield Need(("width",), 16 * weights)  # In float32, with a gradient and two moments.

    def unused(self) -> Iterator[tuple[Key, str]]:
        """Yield the keys that full updates ignore."""
        if self.update == "full":
            for name in ("rank", "base_every", "low_rank_learning_rate"):
                yield (name,), Because("every update is full", "set `update` to low-rank or adapter")
