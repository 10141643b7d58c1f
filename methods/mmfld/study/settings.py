"""The settings of the `mmfld` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.io.code_setting import CodeSetting
from hwbed.core.memory import Need
from hwbed.core.settings import (
    Because,
    Count,
    Distinct,
    NonNegative,
    OpenShare,
    Positive,
    Settings,
    Sources,
    one_of,
)
from hwbed.methods.mmfld.names import SCHEMES
from hwbed.methods.shared.datasets import Column, DataSetting
from hwbed.methods.shared.experiment.settings import Workload

_SHIPPED = ("simplex", "rate", "scaling", "comparison", "network")
_DOMAINS = ("simplex", "ball", "box", "spectraplex")
_DOMAIN_KEYS = {
    "simplex": ("dimension",),
    "ball": ("dimension", "radius", "center"),
    "box": ("lower", "upper"),
    "spectraplex": ("dimension",),
}
DomainName = Annotated[str, one_of("domain", *_DOMAINS)]
Steps = Annotated[Count, Field(ge=4)]


def _cloud(key: str, particles: int, coordinates: int = 3) -> Need:
    """A step holds the float64 particles, their gradient and the moved particles."""
    return Need((key,), 3 * 8 * particles * coordinates)


class Own(Settings):
    """Minimises your functional. Two more runs test the answer: from a tight cloud, and at half the step."""

    functional: CodeSetting
    """As mine.py:name. It takes float64 particles [N, ...] on the run's device, and returns a scalar."""
    domain: DomainName
    """simplex, ball, box or spectraplex."""
    dimension: Count | None = None
    """The coordinates of a simplex or a ball, or the order of the spectraplex's matrices."""
    radius: Positive = 1.0
    """The ball's radius."""
    center: tuple[float, ...] | None = None
    """The ball's centre. By default, the origin."""
    lower: tuple[float, ...] | None = None
    """The box's bound on each coordinate."""
    upper: tuple[float, ...] | None = None
    """The box's bound on each coordinate."""
    temperature: Positive = 0.1
    """λ, the weight of the entropy."""
    scheme: Annotated[str, one_of("scheme", *SCHEMES)] = "stable"
    """stable (ours), euler (the paper's) or projected."""
    particles: Annotated[Count, Field(ge=2)] = 2000
    """The number of particles. They start uniform on the domain."""
    step_size: Positive | None = None
    """The step size, η. By default it follows the functional's curvature."""
    steps: Steps = 1000
    """The number of steps."""

    @model_validator(mode="after")
    def _describes_its_domain(self) -> Self:
        for name in _DOMAIN_KEYS[self.domain]:
            if name != "center" and getattr(self, name) is None:
                raise InputError(f"a {self.domain} needs `{name}`.")
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        for name in (*_DOMAIN_KEYS["ball"], *_DOMAIN_KEYS["box"]):
            if name not in _DOMAIN_KEYS[self.domain]:
                yield (name,), Because(f"a {self.domain} does not take it", "change `domain`")

    def memory(self) -> Iterator[Need]:
        size = len(self.lower or ()) if self.domain == "box" else self.dimension or 0
        coordinates = size**2 if self.domain == "spectraplex" else size
        key = "dimension" if self.dimension and coordinates > self.particles else "particles"
        yield _cloud(key, self.particles, coordinates)._replace(kept_bytes=8 * self.particles * coordinates)


class PaperRun(Settings):
    """The paper's simplex problem, at one step size for all schemes, against its exact solution."""

    particles: Count = 20_000
    """Particles for the stable scheme."""
    baseline_particles: Count = 2000
    """Particles for the other two schemes."""
    step_size: Positive = 0.003
    """The step size, η."""
    steps: Steps = 3000
    """Figures are averaged over the last third."""

    def memory(self) -> Iterator[Need]:
        yield _cloud("particles", self.particles)
        yield _cloud("baseline_particles", self.baseline_particles)


class Rate(Settings):
    """How fast the stable scheme forgets a start at (0.8, 0.1, 0.1), with and without the paper's F."""

    particles: Count = 10_000
    """Particles in each run."""
    step_size: Positive = 0.02
    """The step size, η."""
    steps: Steps = 200
    """The number of steps."""

    def memory(self) -> Iterator[Need]:
        yield _cloud("particles", self.particles)


class Scaling(Settings):
    """The error of the stable scheme's mean, for each number of particles and step size."""

    particles: Distinct[Count] = (8, 32, 128, 512, 2048, 8192)
    """The slope in N is fitted at the smallest step size."""
    step_sizes: Distinct[Positive] = (0.2, 0.6, 1.8)
    """The bias of each is measured with the most particles."""
    time: Positive = 40.0
    """Steps times step size. The first quarter is left out."""

    def memory(self) -> Iterator[Need]:
        yield _cloud("particles", max(self.particles))


class Comparison(Settings):
    """Gives each scheme the same number of steps, and its own best step size, on each domain."""

    domains: Distinct[DomainName] = _DOMAINS
    """Each has a problem whose minimiser is known. The first problem has the headline."""
    barriers: Distinct[Annotated[NonNegative, Field(le=1)]] = (0.0, 0.05)
    """β, the weight of E Σ log(1/xᵢ). The simplex has a problem for each."""
    order: Annotated[Count, Field(ge=2, le=10)] = 3
    """The order of the spectraplex's matrices."""
    particles: Count = 2000
    """Particles on the simplex, the ball and the box."""
    matrices: Count = 250
    """Particles on the spectraplex."""
    steps: Steps = 100
    """Steps in each run."""
    step_sizes: Distinct[Positive] = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
    """A scheme's best is the one that ends nearest the exact law, on average over repeats."""

    def unused(self) -> Iterator[tuple[Key, str]]:
        for name, domain in (("barriers", "simplex"), ("order", "spectraplex"), ("matrices", "spectraplex")):
            if domain not in self.domains:
                yield (name,), Because(f"`domains` has no {domain}", f"add {domain} to `domains`")
        if self.domains == ("spectraplex",):
            yield ("particles",), Because("the spectraplex takes `matrices`", "give its value as `matrices`")

    def memory(self) -> Iterator[Need]:
        if "spectraplex" in self.domains:
            yield _cloud("matrices", self.matrices, self.order**2)
        if self.domains != ("spectraplex",):
            yield _cloud("particles", self.particles, 2)


class Network(Settings):
    """Trains a two-layer classifier whose neurons lie in the unit ball, by each scheme."""

    data: DataSetting | None = None
    """Your table. By default, noisy XOR in two dimensions."""
    label: Column | None = None
    """Its column of classes."""
    features: Distinct[Column] | None = None
    """Its input columns. By default, all the others."""
    rows: Annotated[Count, Field(ge=20)] = 400
    """Points of XOR."""
    noise: NonNegative = 0.5
    """Their standard deviation about (±1, ±1)."""
    held_out: OpenShare = 0.3
    """The share of each class that is kept for testing."""
    neurons: Count = 512
    """The particles."""
    scale: Positive = 20.0
    """The logits are this times the neurons' mean output."""
    temperature: Positive = 0.001
    """λ, the weight of the entropy."""
    steps: Steps = 60
    """The number of steps. Each uses all the training rows."""
    step_sizes: Distinct[Positive] = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
    """A scheme's best has the lowest training loss, on average over the run and the repeats."""

    @model_validator(mode="after")
    def _has_a_label(self) -> Self:
        if self.data is not None and self.label is None:
            raise InputError(f"name the `label` column, one of: {', '.join(self.data.columns)}.")
        if self.label in (self.features or ()):
            raise InputError(f"the label, {self.label}, cannot be a feature.", key=("features",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        if self.data is None:
            yield from (
                ((name,), Because("there is no `data`", "set `data` to your table"))
                for name in ("label", "features")
            )
        else:
            yield from (
                ((name,), Because("`data` replaces XOR", "remove `data`")) for name in ("rows", "noise")
            )

    def memory(self) -> Iterator[Need]:
        rows = self.rows if self.data is None else len(self.data)
        key = "rows" if self.data is None and rows > self.neurons else "neurons"
        # Every neuron's float64 output on every training row, and its gradient
        yield Need((key,), 2 * 8 * (1 - self.held_out) * rows * self.neurons)


class Mmfld(Workload):
    """Mirror mean-field Langevin dynamics: on your functional or table, or against exact solutions."""

    parts: Distinct[Annotated[str, one_of("part", "own", *_SHIPPED)]] | None = None
    """What to run, of the sections below. By default, `own` and `network.data` if given, or else comparison
    and any other that you set."""
    own: Own | None = None
    """Your functional."""
    simplex: PaperRun = PaperRun()
    """The paper's first experiment."""
    rate: Rate = Rate()
    """The rate of convergence."""
    scaling: Scaling = Scaling()
    """The error against particles and step size."""
    comparison: Comparison = Comparison()
    """The schemes on every domain."""
    network: Network = Network()
    """The constrained network."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        network = data.get("network")
        table = network.get("data") if isinstance(network, dict) else getattr(network, "data", None)
        if "parts" in data or "own" in data or table is not None:
            return data
        return data | {"parts": [name for name in _SHIPPED if name in ("comparison", *data)]}

    @property
    def chosen(self) -> tuple[str, ...]:
        given = {"own": self.own, "network": self.network.data}
        return self.parts or tuple(name for name in given if given[name] is not None)

    @property
    def deciding(self) -> str:
        """The part that has the headline, if any does. Your table comes before the shipped problems."""
        order = ("comparison", "network") if self.network.data is None else ("network", "comparison")
        return next((name for name in order if name in self.chosen), "")

    @model_validator(mode="after")
    def _has_its_functional(self) -> Self:
        if "own" in self.chosen and self.own is None:
            raise InputError("the part `own` needs own.functional and own.domain.", key=("parts",))
        return self

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        for name in ("own", *_SHIPPED):
            if name not in self.chosen:
                yield (
                    (name,),
                    Because(
                        f"the parts that run are {', '.join(self.chosen)} (see `parts`)",
                        f"add {name} to `parts`",
                    ),
                )
