"""The settings of the `triforces` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo, model_validator

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.io.code_setting import Code, CodeSetting
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Distinct, FileSetting, OpenShare, Settings, one_of
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.triforces.options import NETWORKS, STREAMS, Architecture, Labels, Pretraining, Training

ARMS: dict[str, tuple[str, ...]] = {
    "baseline": (),
    "matched": (),
    "composition": ("composition",),
    "structure": ("structure",),
    "both": STREAMS,
    "pretrained": STREAMS,
}
"""Each arm's streams."""
LINEAR = "linear"
_PARTS = ("curves", "probes")


def _network(value: Any, info: ValidationInfo) -> str | Code:
    if value in NETWORKS:
        return str(value)
    if isinstance(value, str) and ".py" not in value:
        raise InputError(f"unknown network '{value}'. {suggest(value, NETWORKS)} Yours is mine.py:name.")
    code: Code = TypeAdapter(CodeSetting).validate_python(value, context=info.context)
    return code


NetworkSetting = Annotated[str | Code, PlainValidator(_network), PlainSerializer(str)]
Arm = Annotated[str, one_of("arm", *ARMS)]


class Data(Settings):
    """Your structures with energies and forces, in any format that ASE reads."""

    train: FileSetting
    """Each seed draws its training sets from this. Copies of test structures are left out."""
    test: FileSetting | None = None
    """By default, a share of `train`: whole trajectories at random, and the end of a long one."""
    held_out: OpenShare = 0.2
    """The share of `train` that is held out, if there is no `test`."""
    transfer: FileSetting | None = None
    """A second test, of another kind of structure."""
    unlabelled: FileSetting | None = None
    """Structures to pretrain on. By default, those of `train`."""
    labels: Labels = Labels()
    """The keys of the energy and the forces."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.test:
            yield ("held_out",), Because("there is a `test` file", "remove `test`")


class Generated(Settings):
    """Without your data: alloys of Cu, Ag, Au and Pd, labelled by ASE's EMT potential, which is not DFT."""

    train: Annotated[Count, Field(ge=6)] = 400
    """Binary fcc cells of 16 atoms."""
    test: Count = 96
    """Binary fcc cells of 8 atoms."""
    transfer: Count = 12
    """Cells of 32 atoms with all four elements, shaken harder."""
    probed: Annotated[Count, Field(ge=20)] = 500
    """Cells on four lattices, for the probes and retrieval."""

    def memory(self) -> Iterator[Need]:
        for name, atoms in (("train", 16), ("test", 8), ("transfer", 32), ("probed", 1)):
            yield Need((name,), 56 * atoms * getattr(self, name))  # An atom's number, position and force.


class Control(Settings):
    """Repeats some arms around a second network, at the largest size. Is a gain only that of angles?"""

    network: Annotated[str, one_of("network", *NETWORKS, "none")] = "angular"
    """The second network, or none. It is skipped if it is the main network."""
    arms: Distinct[Arm] = ("baseline", "both")
    """The arms to repeat, named as in the main `arms`."""


class Probes(Settings):
    """Pretrains without labels, and tests the frozen embeddings by ridge regression and by retrieval."""

    data: FileSetting | None = None
    """Your structures, in any format that ASE reads."""
    targets: Distinct[str] | None = None
    """The keys of the numbers to predict, such as [gap, mu]. With none, only retrieval is tested."""
    held_out: OpenShare = 0.2
    """The share that is kept out of pretraining and of the regression, and gives the queries."""
    matches: Count = 10
    """Structures retrieved for a query."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.data is None:
            yield ("targets",), Because("there is no `data`", "set probes.data")


class Triforces(Workload):
    """TriForces: learning curves with and without each stream, and tests of pretrained embeddings."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] | None = None
    """curves, probes or both. By default, those that you give data for, or else both."""
    data: Data | None = None
    """For the learning curves."""
    generated: Generated = Generated()
    """What a part runs on without data."""
    network: NetworkSetting = "distance"
    """The interaction network: distance, angular, or yours as mine.py:name."""
    arms: Distinct[Arm] = tuple(ARMS)
    """The network alone (baseline), widened to the parameters of `both` (matched), with the composition or
    structure stream, with both, and with both after pretraining."""
    sizes: Distinct[Count] = (12, 50, 200)
    """The numbers of training structures."""
    control: Control = Control()
    """The control for angles."""
    architecture: Architecture = Architecture()
    """The model's sizes."""
    local: bool = True
    """Keep distant atoms out of an atom's energy, so that distant parts add up. The paper has false."""
    training: Training = Training()
    """Every arm is trained alike."""
    pretraining: Pretraining = Pretraining()
    """For the arm `pretrained`, and for the probes."""
    probes: Probes = Probes()
    """Frozen probes and retrieval."""

    @property
    def chosen(self) -> tuple[str, ...]:
        data = {"curves": self.data, "probes": self.probes.data}
        return self.parts or tuple(part for part in _PARTS if data[part]) or _PARTS

    @property
    def control_arms(self) -> tuple[str, ...]:
        return () if self.control.network in ("none", self.network) else self.control.arms

    @model_validator(mode="after")
    def _learns_something(self) -> Self:
        if not self.training.steps:
            raise InputError("must be at least 1.", key=("training", "steps"))
        return self

    def memory(self) -> Iterator[Need]:
        yield from super().memory()
        arms = (*self.arms, *self.control_arms)
        if "probes" in self.chosen or any("composition" in ARMS[arm] for arm in arms):
            weights = 12 * self.architecture.width**2 * self.architecture.blocks
            yield Need(("architecture", "width"), 4 * weights)  # They are made here, even for a GPU.

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        curves, probes = (part in self.chosen for part in _PARTS)
        idle = Because(f"only the part {self.chosen[0]} runs (see `parts`)", "list both parts")
        if not curves:
            yield from (((name,), idle) for name in ("data", "arms", "sizes", "control", "local", "training"))
        if not probes:
            yield ("probes",), idle
            if "pretrained" not in (*self.arms, *self.control_arms):
                yield ("pretraining",), Because("no arm is pretrained", "add pretrained to `arms`")
                yield ("data", "unlabelled"), Because("no arm is pretrained", "add pretrained to `arms`")
        if (self.data or not curves) and (self.probes.data or not probes):
            yield ("generated",), Because("your data replaces it", "remove `data`")
