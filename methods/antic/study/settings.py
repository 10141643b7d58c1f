"""The settings of the `antic` study."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar

from pydantic import Field

from hwbed.core.errors import Key
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    FileSetting,
    NonNegative,
    Positive,
    Settings,
    Sources,
    one_of,
)
from hwbed.methods.antic.codec import Codec, Update
from hwbed.methods.antic.selectors import Enstrophy, Selector, Surge, Uniform
from hwbed.methods.antic.target import Target
from hwbed.methods.shared.experiment.settings import Workload

_PARTS = ("codecs", "grids", "warm", "selectors", "solver")
_SELECTORS = ("enstrophy", "surge", "uniform")
_SOLVER_BYTES_A_POINT = 64  # Eight float64 fields.
_SIZE = Annotated[Count, Field(ge=13)]
_SNAPSHOT_BYTES_A_POINT = 64  # Compressing and comparing hold about eight float64 copies.
_FOR_THE_BINARY = {"frequencies": 16, "frequency_scale": 1.0, "width": 24}


class Data(Settings):
    """Your snapshots: an array [time, y, x] or [time, z, y, x], perhaps with channels last."""

    shorthand: ClassVar[str] = "file"

    file: FileSetting
    """npy or HDF5."""
    dataset: str | None = None
    """The array's name, in an HDF5 file that has several."""
    times: str | None = None
    """The HDF5 dataset of times. By default, a dimension scale or one named time, times or t."""
    interval: Positive | None = None
    """The time between snapshots, in place of `times`. For a file without times it is 1."""
    channels: bool | None = None
    """Whether the last axis is channels. It is asked for when the shape leaves a doubt."""


class Binary(Settings):
    """The 3D field that two orbiting masses radiate, in float32. A seed draws the masses and the plane."""

    size: _SIZE = 96
    """Points along each axis."""
    frames: Annotated[Count, Field(ge=2)] = 12
    """Snapshots."""
    interval: Positive = 0.2
    """The time between snapshots. An orbit takes 10.5."""
    other_sizes: Distinct[_SIZE] = (32, 64)
    """For the part `grids`, which runs the first arm on each, with the first seed."""

    def memory(self) -> Iterator[Need]:
        yield Need(("size",), _SNAPSHOT_BYTES_A_POINT * self.size**3)
        yield Need(("other_sizes",), _SNAPSHOT_BYTES_A_POINT * max(self.other_sizes) ** 3)


class Flow(Settings):
    """Forced 2D Kolmogorov flow's vorticity, in float32, from a random field with a top speed of 5."""

    size: _SIZE = 128
    """Points along each axis."""
    refine: Count = 1
    """Snapshots are resampled to this many times as many points an axis, as from an over-resolved solver."""
    viscosity: NonNegative = 0.01
    """ν."""
    force: NonNegative = 1.0
    """F, in the force F sin 4y."""
    drag: NonNegative = 0.1
    """The linear drag."""
    spin_up: NonNegative = 5.0
    """The time before the first snapshot."""
    frames: Annotated[Count, Field(ge=2)] = 31
    """Snapshots."""
    interval: Positive = 0.025
    """The time between snapshots."""

    def memory(self) -> Iterator[Need]:
        yield Need(("size",), _SOLVER_BYTES_A_POINT * self.size**2)
        yield Need(("refine",), 16 * (self.size * self.refine) ** 2)  # A snapshot and its spectrum.


class Arm(Settings):
    """One way to run ANTIC."""

    shorthand: ClassVar[str] = "update"

    update: Update = "full"
    """full, low-rank or adapter."""
    rank: Count = 8
    """The rank of a low-rank or adapter update."""
    selector: Annotated[str, one_of("selector", *_SELECTORS, "all")] = "enstrophy"
    """enstrophy, surge or uniform, each of which has its own section. all keeps every snapshot."""
    tolerance: Annotated[Positive, Field(ge=1e-4, le=1)] | None = None
    """Bounds each point of each snapshot, over its standard deviation. The paper has no bound."""
    max_error: Positive | None = None
    """Bounds each point of each snapshot, in the data's units."""

    @property
    def target(self) -> Target:
        return Target.of(self.tolerance, self.max_error)

    @property
    def name(self) -> str:
        update = self.update if self.update == "full" else f"{self.update} {self.rank}"
        relative = f", within {self.tolerance:g} σ" if self.tolerance else ""
        absolute = f", within {self.max_error:g}" if self.max_error else ""
        return f"{update}, {self.selector}{relative}{absolute}"

    def __str__(self) -> str:
        return f"'{self.name}'"

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.update == "full":
            yield ("rank",), Because("the update is full", "set `update` to low-rank or adapter")


class Warm(Settings):
    """Fits one snapshot from random weights and from an earlier snapshot's, in `codec.steps` steps each."""

    gap: Count = 2
    """Frames between the two snapshots."""
    learning_rates: Distinct[Positive] = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08)
    """Each start is judged at its best, on average over repeats."""


class Selectors(Settings):
    """Tries each selector against evenly spaced frames, as many as it kept. The kept frames are exact."""

    frames: Annotated[Count, Field(ge=3)] = 201
    """The number of snapshots: of `flow` from time 0, and of a quiet flow with one brief burst of force."""
    burst_size: _SIZE = 64
    """The quiet flow's points along each axis."""

    def memory(self) -> Iterator[Need]:
        yield Need(("burst_size",), _SOLVER_BYTES_A_POINT * self.burst_size**2)


class Antic(Workload):
    """ANTIC's neural compression beside SZ3 and ZFP: on a 3D field, a 2D flow, or your npy or HDF5 file."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] | None = None
    """Any of codecs, grids, warm, selectors and solver. By default codecs and grids; with `flow`, all but
    grids; with `data`, codecs and selectors."""
    data: Data | None = None
    """Your file, in place of the shipped cases."""
    binary: Binary = Binary()
    """The shipped 3D case."""
    flow: Flow | None = None
    """The shipped 2D case. Give any of its keys to run it in place of `binary`."""
    codec: Codec = Codec()
    """The network, and its training. Each arm sets its own `update` and `rank`. On `binary`, the network
    defaults to 16 frequencies of scale 1, and a width of 24."""
    arms: Distinct[Arm] = (
        Arm(update="low-rank", rank=4, selector="all"),
        Arm(update="low-rank", rank=4, selector="all", tolerance=0.1),
    )
    """Each writes a file, and the first gives the headline. SZ3 and ZFP get an arm's bound, if it has one.
    Otherwise they get its frames, and are matched to its error."""
    bounds: Distinct[Positive] = (0.05, 0.2)
    """The pointwise bounds that SZ3's and ZFP's curves start from, over each frame's standard deviation."""
    enstrophy: Enstrophy = Enstrophy()
    """The selector for turbulence."""
    surge: Surge = Surge()
    """The selector for bursts."""
    uniform: Uniform = Uniform(every=5)
    """The plain selector."""
    warm: Warm = Warm()
    """The warm start's trial."""
    selectors: Selectors = Selectors()
    """The selectors' trial."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        codec = data.get("codec", {})
        if "data" in data or "flow" in data or not isinstance(codec, dict):
            return data
        return data | {"codec": _FOR_THE_BINARY | codec}

    @property
    def case(self) -> str:
        if self.data:
            return "yours"
        return "Kolmogorov" if self.flow else "binary"

    @property
    def chosen(self) -> tuple[str, ...]:
        usual = {"yours": ("selectors",), "Kolmogorov": ("warm", "selectors", "solver"), "binary": ("grids",)}
        return self.parts or ("codecs", *usual[self.case])

    def codec_of(self, arm: Arm) -> Codec:
        return self.codec.model_copy(update={"update": arm.update, "rank": arm.rank})

    def selector_of(self, arm: Arm) -> Selector:
        selector: Selector = Uniform() if arm.selector == "all" else getattr(self, arm.selector)
        return selector

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from ((key, why) for key, why in super().unused() if key[0] != "codec")
        yield from (
            (("codec", name), Because("each of `arms` sets it", "move it into `arms`"))
            for name in ("update", "rank")
        )
        parts = self.chosen
        why = Because(f"the parts that run are {', '.join(parts)} (see `parts`)", "add its part to `parts`")
        compresses = "codecs" in parts or "grids" in parts
        if not compresses:
            yield from (((name,), why) for name in ("arms", "bounds"))
        yield from (((name,), why) for name in ("warm", "selectors") if name not in parts)
        if "grids" not in parts:
            yield ("binary", "other_sizes"), why
        used = {arm.selector for arm in self.arms if compresses}
        used |= {"enstrophy", "surge"} if "selectors" in parts else set()
        yield from (
            ((name,), Because("nothing that runs selects by it", f"give one of `arms` the selector {name}"))
            for name in _SELECTORS
            if name not in used
        )
        if self.data:
            replaced = Because("`data` replaces the shipped cases", "remove `data`")
            yield from (((name,), replaced) for name in ("binary", "flow", "selectors"))
        elif self.flow:
            yield ("binary",), Because("`flow` replaces it", "remove `flow`")
