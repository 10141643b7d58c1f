"""The settings of the `antic` study."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from pydantic import Field

from hwbed.core.errors import Key
from hwbed.core.memory import Need
from hwbed.core.settings import Because, Count, Distinct, FileSetting, NonNegative, Positive, Settings, one_of
from hwbed.methods.antic.codec import Codec, Update
from hwbed.methods.antic.selectors import Enstrophy, Selector, Surge, Uniform
from hwbed.methods.shared.experiment.settings import Workload

_PARTS = ("codecs", "warm", "selectors", "solver")
_SELECTORS = ("enstrophy", "surge", "uniform")
_SOLVER_BYTES_A_POINT = 64  # Eight float64 fields.
_SIZE = Annotated[Count, Field(ge=13)]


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


class Flow(Settings):
    """Forced Kolmogorov flow, from a random field with a top speed of 5. Its vorticity is kept in float32."""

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
    selector: Annotated[str, one_of("selector", *_SELECTORS)] = "enstrophy"
    """enstrophy, surge or uniform. Each has its own section."""
    tolerance: Annotated[Positive, Field(ge=1e-4, le=1)] | None = None
    """Bounds each point of a kept frame, over its standard deviation. The paper has no bound."""

    @property
    def name(self) -> str:
        update = self.update if self.update == "full" else f"{self.update} {self.rank}"
        bound = f", within {self.tolerance:g}" if self.tolerance else ""
        return f"{update}, {self.selector}{bound}"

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
    """ANTIC's neural compression beside SZ3 and ZFP: on Kolmogorov flow, or on your npy or HDF5 file."""

    parts: Distinct[Annotated[str, one_of("part", *_PARTS)]] | None = None
    """Any of codecs, warm, selectors and solver. By default all, or with `data`, codecs and selectors."""
    data: Data | None = None
    """Your file, in place of the flows."""
    flow: Flow = Flow()
    """The shipped simulation."""
    codec: Codec = Codec()
    """The network, and its training. Each arm sets its own `update` and `rank`."""
    arms: Distinct[Arm] = (
        Arm(),
        Arm(update="low-rank"),
        Arm(update="adapter"),
        Arm(update="low-rank", rank=2),
        Arm(selector="uniform"),
    )
    """Each writes a file. SZ3 and ZFP then get the same frames, and are matched to its error."""
    bounds: Distinct[Positive] = (0.01, 0.025, 0.06, 0.16, 0.4, 1.0)
    """SZ3's and ZFP's pointwise bounds for the curves, over each frame's standard deviation."""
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

    @property
    def chosen(self) -> tuple[str, ...]:
        return self.parts or (("codecs", "selectors") if self.data else _PARTS)

    def codec_of(self, arm: Arm) -> Codec:
        return self.codec.model_copy(update={"update": arm.update, "rank": arm.rank})

    def selector_of(self, arm: Arm) -> Selector:
        selector: Selector = getattr(self, arm.selector)
        return selector

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from ((key, why) for key, why in super().unused() if key[0] != "codec")
        yield from (
            (("codec", name), Because("each of `arms` sets it", "move it into `arms`"))
            for name in ("update", "rank")
        )
        parts, why = (
            self.chosen,
            Because(
                f"the parts that run are {', '.join(self.chosen)} (see `parts`)", "add its part to `parts`"
            ),
        )
        for name, part in (("arms", "codecs"), ("bounds", "codecs"), ("warm",) * 2, ("selectors",) * 2):
            if part not in parts:
                yield (name,), why
        used = {arm.selector for arm in self.arms if "codecs" in parts}
        used |= {"enstrophy", "surge"} if "selectors" in parts else set()
        yield from (
            ((name,), Because("nothing that runs selects by it", f"give one of `arms` the selector {name}"))
            for name in _SELECTORS
            if name not in used
        )
        if self.data:
            yield from (
                ((name,), Because("`data` replaces the flows", "remove `data`"))
                for name in ("flow", "selectors")
            )
