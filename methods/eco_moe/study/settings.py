"""The settings of the `eco-moe` study."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from hwbed.core.errors import InputError, Key
from hwbed.core.io.code_setting import CodeSetting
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
    Whole,
    one_of,
)
from hwbed.methods.eco_moe.plan import CONTROLLERS, Search, Task, Training
from hwbed.methods.shared.experiment.settings import Workload

FROZEN_ARMS = ("demo", "demo-expert", "demo-unshaped")
DEMO_ARMS = ("demo", "demo-start", "demo-expert", "demo-unshaped")
ARMS = (*CONTROLLERS, "no-routing", "no-evolution", *DEMO_ARMS)
_STEP_BYTES = 128
"""One actuator's features, action and its probability."""
_WEIGHT_BYTES = 16
"""In float32, with a gradient and AdamW's two moments."""
BRIEFER = "single, briefer"
FIXED_ARMS = ("mixture", "single", BRIEFER)
BRIEFER_SHARE = 0.8
"""The control trains for this share of the rounds."""
JUDGED_SHARE = 1 / 3
"""An arm on fixed bodies is judged on this last share of its rounds."""
_SHIPPED_DEMO = (1.5, 0.5, -0.5, -1.5, 0.0, 0.0, 0.0, -1.0)

Arms = Distinct[Annotated[str, one_of("arm", *ARMS)]]


def _from_npy(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    sources = Sources.of(info)
    path = sources.record(sources.path(value)).path
    try:
        with path.open("rb") as file:
            array = np.lib.format.read_array(file, allow_pickle=False).squeeze()
    except ValueError as error:
        raise InputError(f"{path.name} is not an array of numbers from numpy.save.") from error
    if array.ndim != 1:
        raise InputError(f"a latent is one row of numbers, and {path.name} has the shape {array.shape}.")
    return array.tolist()


class Course(Task):
    """Walk along +x, for as long as an episode lasts."""

    bump_height_m: Positive = 0.06
    """The tallest of the logs that lie across rough ground."""


class Demonstration(Settings):
    """The body and the expert that the demo arms use."""

    latent: Annotated[tuple[float, ...], BeforeValidator(_from_npy)] | None = None
    """A list, or a .npy file. By default the expert's own, or else a walker with four short, stiff legs."""
    expert: FileSetting | None = None
    """A champion's .safetensors file. By default an expert is trained on the demo's body."""
    rounds: Count = 30
    """Rounds of PPO that train the default expert."""
    episodes: Count = 8
    """Episodes in each of those rounds."""
    bonus: NonNegative = 1.0
    """α: a positive fitness f becomes f (1 + α w), where w is the frozen expert's gate weight."""


class FixedBodies(Settings):
    """The headline: the mixture, and one controller of equal size, each learn to walk the same bodies.

    The PPO constants here replace those of `training`. They are tuned for each arm on the shipped walker.
    """

    sets: Whole = 2
    """Independent sets of bodies in each repeat. Each is one sample. With 0 there is no headline."""
    bodies: Annotated[Count, Field(ge=2)] = 16
    """In a set, from standard normal latents."""
    rounds: Annotated[Count, Field(ge=2)] = 48
    """Times that every body walks once and PPO learns."""
    ground: Annotated[str, one_of("ground", "flat", "rough")] | None = None
    """By default rough, where the paper reports a gain. With your decoder, flat unless you give `rough`."""
    updates: Count = 12
    """Gradient steps in each round."""
    batch: Count = 24
    """Actions of each body in a gradient step."""
    mixture_rate: Positive = 0.016
    """The mixture's learning rate."""
    single_rate: Positive = 0.008
    """The single controller's."""
    routing_weight: NonNegative = 0.01
    """The weight of the mixture's routing loss."""

    def training(self, usual: Training, controller: str) -> Training:
        rate = self.mixture_rate if controller == "mixture" else self.single_rate
        own = self.model_dump(include={"updates", "batch", "routing_weight"})
        return usual.model_copy(update=own | {"learning_rate": rate})

    def unused(self) -> Iterator[tuple[Key, str]]:
        for name in type(self).model_fields:
            if not self.sets and name != "sets":
                yield (name,), Because("there are no sets of bodies", "raise fixed_bodies.sets")


class EcoMoe(Workload):
    """Tests a mixture of experts against one controller, and evolves planar walkers or your bodies."""

    decoder: CodeSetting | None = None
    """As mine.py:name. It takes a latent, and returns MJCF as text, or None."""
    dimension: Annotated[Count, Field(ge=2)] | None = None
    """The length of your decoder's latents."""
    fixed_bodies: FixedBodies = FixedBodies()
    """The comparison that gives the headline."""
    flat: Arms | None = None
    """What evolves on flat ground: mixture, single, one-expert, per-robot, no-routing, no-evolution, demo,
    demo-start (no frozen expert), demo-expert (no start at the demo) and demo-unshaped (as that, with no
    bonus). With neither this nor `rough`, the mixture does, and demo too if you give one."""
    rough: Arms | None = None
    """What evolves on rough ground."""
    task: Course = Course()
    """The episodes."""
    search: Search = Search()
    """The evolution."""
    training: Training = Training()
    """The learning."""
    demo: Demonstration = Demonstration()
    """Evo by demo."""
    per_robot_pace: Count = 5
    """A policy per robot starts from nothing, so that arm spends its episodes on this many times fewer
    generations, each longer."""

    @property
    def has_own_demo(self) -> bool:
        return self.demo.latent is not None or self.demo.expert is not None

    @property
    def demo_latent(self) -> tuple[float, ...] | None:
        """None stands for the expert's own."""
        return self.demo.latent if self.has_own_demo else _SHIPPED_DEMO

    @property
    def arms(self) -> dict[str, tuple[str, ...]]:
        """By terrain."""
        if self.flat or self.rough:
            return {"flat": self.flat or (), "rough": self.rough or ()}
        return {"flat": ("mixture", "demo") if self.has_own_demo else ("mixture",), "rough": ()}

    @property
    def fixed_ground(self) -> str:
        return self.fixed_bodies.ground or ("flat" if self.decoder and not self.rough else "rough")

    def runs(self, *arms: str) -> bool:
        return any(arm in chosen for chosen in self.arms.values() for arm in arms)

    def task_on(self, terrain: str) -> Task:
        changes = {"bump_height_m": 0.0} if terrain == "flat" else {}
        return Task.model_validate(self.task.model_dump() | changes)

    def search_of(self, arm: str) -> Search:
        """Give the arms that walk fewer robots more rounds, so that none has fewer episodes."""
        search = self.search
        elites = search.elites
        generations = -(-search.generations // (self.per_robot_pace if arm == "per-robot" else 1))
        usual = search.generations * (search.population + elites) - elites
        carried = 0 if arm == "no-evolution" else (generations - 1) * elites
        robots = generations * search.population + carried
        rounds = -(-search.rounds * usual // robots)
        return search.model_copy(update={"generations": generations, "rounds": rounds})

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.decoder and self.dimension is None:
            raise InputError("give `dimension` too: the length of its latents.", key=("decoder",))
        if self.decoder and self.runs(*DEMO_ARMS) and not self.has_own_demo:
            raise InputError("with your decoder, the demo arms need demo.latent.", key=("decoder",))
        return self

    def memory(self) -> Iterator[Need]:
        steps = self.search.population * self.search.episodes * self.task.steps
        yield Need(("search",), _STEP_BYTES * steps)
        yield Need(("fixed_bodies", "bodies"), _STEP_BYTES * self.fixed_bodies.bodies * self.task.steps)
        yield Need(("training", "width"), _WEIGHT_BYTES * self.training.width**2)
        yield Need(("dimension",), 8 * (self.dimension or 0) ** 2)  # CMA-ES's covariance

    def unused(self) -> Iterator[tuple[Key, str]]:
        yield from super().unused()
        if not self.decoder:
            yield ("dimension",), Because("there is no `decoder`", "set `decoder`")
        if not self.arms["rough"] and not (self.fixed_bodies.sets and self.fixed_ground == "rough"):
            yield (
                ("task", "bump_height_m"),
                Because("nothing runs on `rough` ground", "list some arms under `rough`"),
            )
        if not self.runs("per-robot"):
            yield ("per_robot_pace",), Because("the per-robot arm does not run", "add per-robot to the arms")
        if not self.runs(*DEMO_ARMS):
            yield ("demo",), Because("no demo arm runs", "add demo to the arms")
        for name in ("rounds", "episodes") if self.demo.expert or not self.runs(*FROZEN_ARMS) else ():
            yield ("demo", name), Because("no expert is trained", "add demo to the arms, with no demo.expert")
        if not self.runs(*FROZEN_ARMS):
            for name in ("bonus", "expert") if self.demo.latent else ("bonus",):
                yield ("demo", name), Because("no arm has a frozen expert", "add demo to the arms")
