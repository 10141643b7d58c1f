"""What a model is made of. These records are both a scenario's settings and a saved model's header."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError
from hwbed.core.memory import Need
from hwbed.core.settings import Count, Positive, Settings, one_of

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TUNINGS = ("text-aware", "text-free", "none")
RELATIONS = ("spectral", "handcrafted", "none")
LEAST_POINTS = 2000
"""The fewest points in a generated room."""
SLABS = 4
"""A proposal's points are split by height into this many tokens."""


class Grouping(Settings):
    """How points are grouped into proposals. Lengths are in metres."""

    voxel: Positive = 0.04
    """One point stands for each cube of this size."""
    reach: Positive = 1.6
    """Points join within this many times the median distance to a sixth neighbour."""
    colour_step: Positive = 0.12
    """Parts split where neighbours differ by more than this, in RGB from 0 to 1."""
    shell: Positive = 0.04
    """Points this near the floor, the ceiling or an outer wall belong to no proposal."""
    least_voxels: Count = 20
    """Smaller groups are dropped."""
    most: Count = 256
    """The largest groups are kept, up to this many."""


class Network(Settings):
    """The network's sizes."""

    width: Count = 32
    """The width of visual and text tokens."""
    heads: Count = 4
    """The heads in each attention of the decoder."""
    layers: Count = 1
    """The decoder's layers."""
    points: Annotated[Count, Field(multiple_of=SLABS)] = 64
    """The points sampled from each proposal."""
    text_components: Count = 64
    """The text encoder's tokens are whitened, and this many of their principal components kept."""
    frequencies: Count = 32
    """DSG's rows of B."""
    sigma: Positive = 0.15
    """The frequencies' standard deviation at the start, in cycles a metre."""
    grouping: Grouping = Grouping()
    """How proposals are found."""
    scale: Positive | None = None
    """Multiplies every length before the model sees it. By default it is 1 for rooms in metres, or if you
    change `sigma` or `grouping`. Other training scenes, such as table tops, are brought to a room's size."""

    @model_validator(mode="after")
    def _splits_into_heads(self) -> Self:
        if self.width % self.heads:
            raise InputError(f"must be a multiple of heads, {self.heads}; got {self.width}.", key=("width",))
        return self

    def memory(self) -> Iterator[Need]:
        yield Need(("width",), 4 * 8 * self.width**2 * (self.layers + 1))  # The float32 weights.


class Design(Network):
    """The sizes, and which modules are in."""

    tuning: Annotated[str, one_of("tuning", *TUNINGS)] = "text-aware"
    relations: Annotated[str, one_of("relations", *RELATIONS)] = "spectral"
    blind: bool = False
