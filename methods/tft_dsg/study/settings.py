"""The settings of the `tft-dsg` study."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo

from hwbed.core.errors import InputError, Key
from hwbed.core.io.documents import inline
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    FileSetting,
    OpenShare,
    Positive,
    Settings,
    Sources,
    Whole,
    one_of,
)
from hwbed.methods.shared.experiment.settings import Workload
from hwbed.methods.shared.language.model import LanguageModelSetting
from hwbed.methods.tft_dsg.options import LEAST_POINTS, TEXT_ENCODER, Network

FULL, BASELINE, CONTROL, BLIND = "full", "baseline", "less-training", "text-blind"
_NEITHER = {"tuning": "text-free", "relations": "handcrafted"}
PLAIN = {"tuning": "none", "relations": "none"}
"""The model that a seed trains first, and that its arms go on from."""
ARMS: dict[str, dict[str, Any]] = {
    FULL: {},
    BASELINE: _NEITHER,
    CONTROL: _NEITHER,
    "adapters": {"tuning": "text-free"},
    "late-fusion": {"tuning": "none"},
    "no-dsg": {"relations": "none"},
    "handcrafted": {"relations": "handcrafted"},
    BLIND: {"blind": True},
}
FEATURES = ("handcrafted five", "MLP", "cosine only", "sine only", "both", "both, σ = 2")
HANDCRAFTED, MLP, COSINE, SINE, BOTH, TOO_FINE = FEATURES
PARTS = ("grounding", "relations")


def _folder(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, str | Path) or not (folder := Sources.of(info).path(value)).is_dir():
        raise InputError(f"expected the folder that holds a folder for each scene; got {inline(value)}.")
    return Sources.of(info).record_folder(folder, "_vh_clean_2.ply", ".json", ".txt")


class Data(Settings):
    """Your scans, and sentences in ScanRefer's, Nr3D's or Sr3D's format."""

    scans: Annotated[Path, PlainValidator(_folder), PlainSerializer(str)]
    """ScanNet's scans folder."""
    train: FileSetting
    """The sentences. Without `test`, some of its scenes are held out."""
    test: FileSetting | None = None
    """Sentences about other rooms."""
    test_scenes: FileSetting | None = None
    """In place of `test`, the scenes to hold out, one a line, such as scannetv2_val.txt."""
    held_out: OpenShare = 0.2
    """Without `test` or `test_scenes`, this share of the rooms is held out at random."""
    align: bool = True
    """Apply each scan's axisAlignment."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.test:
            yield ("test_scenes",), Because("`test` is given", "remove `test`")
        if self.test or self.test_scenes:
            yield ("held_out",), Because("the test scenes are given", "remove `test` and `test_scenes`")


class Generated(Settings):
    """Rooms of nine pieces of furniture, some of which touch."""

    train: Count = 400
    """Rooms to train on."""
    test: Count = 100
    """Rooms to hold out."""
    points: Annotated[Count, Field(ge=LEAST_POINTS)] = 3000
    """Points in a room."""
    sentences: Count = 10
    """Sentences about a room."""

    def memory(self) -> Iterator[Need]:
        yield Need(("points",), 24 * self.points * (self.train + self.test))  # Places and colours.


class Training(Settings):
    """A seed's arms have the same start, and all but the control the same budget and batches."""

    shared_steps: Whole = 0
    """Steps for a model with neither module, which each arm then adds its own to. 0 starts each afresh."""
    steps: Count = 500
    """Training steps for each arm."""
    batch_size: Count = 32
    """Sentences in a step."""
    learning_rate: Positive = 0.025
    """Muon's peak. Lower it for a wider network."""
    pretraining_steps: Count = 300
    """Steps for the point encoder, on the training scenes' classes."""
    control_share: OpenShare = 0.8
    """The arm less-training is the baseline with this share of the scenes, and of the steps."""


class RelationTable(Settings):
    """One anchor, four like candidates and nine relations, with no points and no text."""

    train: Annotated[Count, Field(ge=100)] = 20_000
    """Scenes drawn, before those with no clear winner are dropped."""
    test: Annotated[Count, Field(ge=100)] = 5000
    """Test scenes drawn, before those with no clear winner are dropped."""
    steps: Count = 600
    """Steps of Adam, on 128 scenes each."""

    def memory(self) -> Iterator[Need]:
        for name in ("train", "test"):
            yield Need((name,), 500 * getattr(self, name))  # Places, offsets and 36 merits, in float64.


class TftDsg(Workload):
    """A 3D grounding model with and without text-aware tuning and spectral relations."""

    parts: Distinct[Annotated[str, one_of("part", *PARTS)]] | None = None
    """grounding, relations or both. By default grounding, and relations too if it has settings."""
    data: Data | None = None
    """Your own. By default the scenes are generated."""
    generated: Generated = Generated()
    """The generated scenes."""
    text_encoder: LanguageModelSetting = Field(default=TEXT_ENCODER, validate_default=True)
    """A Hugging Face id, or a folder."""
    arms: Distinct[Annotated[str, one_of("arm", *ARMS)]] = (FULL, BASELINE, CONTROL)
    """full; baseline, with text-free adapters and handcrafted relations; and less-training, the control. Also
    adapters and late-fusion, which lack TFT; no-dsg and handcrafted, which lack DSG; and text-blind."""
    matters: Annotated[float, Field(gt=0, le=100)] = 2
    """The smallest gain that would matter to you, in points of Acc@0.5."""
    network: Network = Network()
    """The network's sizes."""
    training: Training = Training()
    """The training budget."""
    relations: RelationTable | None = None
    """The relation table."""

    @property
    def chosen(self) -> tuple[str, ...]:
        return self.parts or (PARTS if self.relations else ("grounding",))

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if self.data:
            yield ("generated",), Because("`data` is given", "remove `data`")
        if "grounding" not in self.chosen:
            yield ("arms",), Because("`parts` leaves out grounding", "add grounding to `parts`")
        if "relations" not in self.chosen:
            yield ("relations",), Because("`parts` leaves it out", "add relations to `parts`")
