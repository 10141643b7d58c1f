"""The settings of the `triforces` study."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, TypeAdapter, ValidationInfo

from hwbed.core.errors import InputError, Key, suggest
from hwbed.core.io.code_setting import Code, CodeSetting
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Distinct, FileSetting, OpenShare, Settings, Sources, one_of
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
WEAK = "pairs"
"""The network that the streams are known to help."""
METALS = 29
_PARTS = ("curves", "probes")
_BYTES_AN_ATOM = 600  # Its position and force, and a dozen edges.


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
    """Without your data: alloys on four lattices, labelled by a made-up potential, which is not DFT."""

    elements: Annotated[Count, Field(ge=2, le=METALS)] = METALS
    """How many metals the alloys are drawn from."""
    train: Annotated[Count, Field(ge=6)] = 1000
    """Cells of 4 atoms, of two or three elements. Each seed draws its training sets from these."""
    test: Count = 600
    """Cells of the same kind."""
    transfer: Count = 12
    """Cells of 16 atoms, of four to six elements."""
    probed: Annotated[Count, Field(ge=20)] = 500
    """Cells of 8 atoms, for the probes and retrieval."""

    def memory(self) -> Iterator[Need]:
        for name, atoms in (("train", 4), ("test", 4), ("transfer", 16), ("probed", 8)):
            yield Need((name,), _BYTES_AN_ATOM * atoms * getattr(self, name))


class Fitting(Training):
    """Fitting energies per atom and forces, by Adam with a short warm-up and a cosine decay."""

    steps: Count = 600
    """Optimizer steps. They are the same for any number of structures, so raise them with `sizes`."""
    batch: Count = 16
    """Structures in a step."""


class Control(Settings):
    """Repeats some arms around a second network, at the largest size. The streams must help `pairs`."""

    network: Annotated[str, one_of("network", *NETWORKS, "none")] = WEAK
    """The second network, or none. It is skipped if it is the main network."""
    arms: Distinct[Arm] = ("matched", "both")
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
    """TriForces: a network with both streams against one as large without, and tests of embeddings."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] | None = None
    """curves, probes or both. By default, those that you give data for, or else curves."""
    data: Data | None = None
    """For the learning curves."""
    generated: Generated = Generated()
    """What a part runs on without data."""
    network: NetworkSetting = "angular"
    """The interaction network: pairs, distance, angular, mace, or yours as mine.py:name."""
    arms: Distinct[Arm] = ("matched", "both")
    """The network alone (baseline), widened to the parameters of `both` (matched), with the composition or
    structure stream, with both, and with both after pretraining. The headline needs matched and both.
    Settings for pretraining add the arm pretrained to the default."""
    sizes: Distinct[Count] = (200,)
    """The numbers of training structures. The headline takes the largest, and its control half of that."""
    control: Control = Control()
    """The weak network of the control."""
    architecture: Architecture = Architecture()
    """The model's sizes."""
    local: bool | None = None
    """Keep distant atoms out of an atom's energy, so that distant parts add up. By default it is true with
    `data`, and false, as in the paper, on the generated alloys."""
    training: Fitting = Fitting()
    """Every arm is trained alike."""
    pretraining: Pretraining = Pretraining()
    """For the arm `pretrained`, and for the probes."""
    probes: Probes = Probes()
    """Frozen probes and retrieval."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        own, probes = data.get("data"), data.get("probes")
        pretrains = "pretraining" in data or (isinstance(own, dict) and own.get("unlabelled"))
        has_probes = isinstance(probes, dict) and probes.get("data")
        if pretrains and (own or not has_probes) and "parts" not in data:
            return {"arms": ("matched", "both", "pretrained")} | data
        return data

    @property
    def chosen(self) -> tuple[str, ...]:
        data = {"curves": self.data, "probes": self.probes.data}
        return self.parts or tuple(part for part in _PARTS if data[part]) or ("curves",)

    @property
    def network_name(self) -> str:
        own = self.network
        return f"{own.path.name}:{own.name}" if isinstance(own, Code) else own

    @property
    def is_local(self) -> bool:
        return bool(self.data) if self.local is None else self.local

    @property
    def has_headline(self) -> bool:
        return "matched" in self.arms and "both" in self.arms

    @property
    def control_arms(self) -> tuple[str, ...]:
        return () if self.control.network in ("none", self.network) else self.control.arms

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
