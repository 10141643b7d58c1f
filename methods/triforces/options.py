"""What a model and its training can be told. The library and the scenario share these. None needs torch."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    Positive,
    Settings,
    Share,
    Whole,
    one_of,
)

NETWORKS = ("pairs", "distance", "angular", "mace")
STREAMS = ("composition", "structure")
SEARCHES = (*STREAMS, "both")


class Architecture(Settings):
    """A model's sizes. The defaults suit a CPU, and the paper's are in the scenario `triforces-full`."""

    width: Annotated[Count, Field(le=8192)] = 32
    """The width of each stream, of the interaction network, and of the fused features."""
    cutoff: Annotated[Positive, Field(le=20)] = 4.0
    """In Å, for the interaction network and the structure stream alike."""
    blocks: Annotated[Count, Field(le=64)] = 1
    """The composition stream's attention blocks."""
    heads: Count = 4
    """The heads in each attention block."""
    counts: Annotated[str, one_of("kind of count", "fraction", "gcd", "raw")] = "fraction"
    """An element's weight in attention: its fraction (ours), its count over the gcd, or its raw count.
    With raw counts and `local` off, a doubled cell does not have twice the energy."""
    channels: Annotated[Count, Field(le=64)] = 4
    """The structure stream's mixed radial functions."""
    degree: Annotated[Whole, Field(le=12)] = 2
    """The structure stream's highest degree of spherical harmonic."""
    scales: Distinct[Share] = (1.0,)
    """The structure stream's envelopes, as shares of the cutoff. Each gives a power spectrum."""
    messages: Annotated[Whole, Field(le=64)] = 0
    """The structure stream's message-passing layers."""

    @model_validator(mode="after")
    def _heads_divide_the_width(self) -> Self:
        if self.width % self.heads:
            raise InputError(f"the width, {self.width}, must be a multiple of the {self.heads} heads.")
        return self


class Labels(Settings):
    """Where a structure keeps its labels: in its calculator's results, its `info` or its `arrays`."""

    energy: str | None = None
    """The key of the total energy, in eV. By default the one usual key, such as energy or REF_energy."""
    forces: str | None = None
    """The key of the forces, in eV/Å. By default the one usual key, such as forces or dft_force."""
    partial: bool = False
    """Use whichever labels each structure has. Otherwise a missing one is an error."""


class Training(Settings):
    """Fitting energies per atom and forces, by Adam with a short warm-up and a cosine decay."""

    steps: Whole = 250
    """Optimizer steps. They are the same for any number of structures."""
    batch: Count = 8
    """Structures in a step."""
    learning_rate: Positive = 0.005
    """The peak of the schedule."""
    loss: Annotated[str, one_of("loss", "l1", "huber")] = "l1"
    """l1, or the paper's huber with δ = 1."""
    force_weight: NonNegative = 1.0
    """The energy's weight is 1."""


class Pretraining(Settings):
    """Learning without labels, from two corrupted views of each structure."""

    steps: Count = 250
    """Optimizer steps."""
    batch: Annotated[Count, Field(ge=2)] = 12
    """Structures in a step, each of which gives two views."""
    learning_rate: Positive = 0.003
    """The peak of the schedule."""
    noise: Annotated[Positive, Field(le=0.5)] = 0.3
    """In Å. A view's Gaussian noise has a σ between 0 and this. The released recipes have 0.05 and 0.3."""
    denoise_weight: NonNegative = 10.0
    """The weight of the loss for predicting the noise."""
    mask_weight: NonNegative = 1.0
    """The weight of the loss for predicting masked elements. At 0, none is masked."""
    jepa_weight: NonNegative = 0.1
    """The weight of the loss that makes the two views agree, while SIGReg keeps the embeddings Gaussian."""
    directions: Count = 32
    """SIGReg's random directions, drawn afresh at each step."""

    @model_validator(mode="after")
    def _has_a_loss(self) -> Self:
        if not (self.denoise_weight or self.mask_weight or self.jepa_weight):
            raise InputError("all three weights are 0, so there is nothing to learn.")
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        """Yield the keys that are ignored without the JEPA loss."""
        if not self.jepa_weight:
            yield ("directions",), Because("`jepa_weight` is 0", "raise `jepa_weight`")
