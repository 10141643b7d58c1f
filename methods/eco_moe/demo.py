"""Evo by demo: a body that the search should resemble, and an expert that already walks with it."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.eco_moe.champion import Champion
from hwbed.methods.eco_moe.controller import FEATURES, LEVELS, Mixture, Networks
from hwbed.methods.eco_moe.episodes import run_episodes
from hwbed.methods.eco_moe.plan import Task, Training, or_default
from hwbed.methods.eco_moe.ppo import Learner
from hwbed.methods.eco_moe.robots import Decoder, as_latent, decoded
from hwbed.methods.eco_moe.search import BOUND
from hwbed.methods.eco_moe.streams import Streams

_GATE_STEPS = 100
_GATE_DRAWS = 256


@dataclass(frozen=True, eq=False)
class Demo:
    """A body for the search to resemble, and optionally an expert that already walks with it."""

    latent: ArrayLike
    expert: Champion | None = None
    """The expert that this champion uses most joins the mixture, frozen. `pretrain` makes one."""
    _: KW_ONLY
    start: bool = True
    """Whether the search starts at `latent`."""
    bonus: float = 1.0
    """α: a positive fitness f becomes f (1 + α w), where w is the frozen expert's gate weight."""

    def __post_init__(self) -> None:
        require_number("bonus", self.bonus, zero=True)
        if abs(as_latent(self.latent)).max() >= BOUND:
            raise InputError(f"the search stays within ±{BOUND:g}, and the demo's latent does not.")
        if not isinstance(self.expert, Champion | None):
            raise InputError("the expert must be a Champion, as from pretrain or Champion.load.")
        if self.expert and self.expert.controller.sees_latent:
            raise InputError("this controller takes the latent as an input, so it cannot be an expert.")

    def _frozen(self) -> Networks | None:
        return self.expert.controller.expert(int(self.expert.routing().argmax())) if self.expert else None


def frozen_alone(demo: Demo) -> Champion | None:
    """Return the demo's champion, under only the expert that is frozen."""
    if demo.expert is None or (frozen := demo._frozen()) is None:
        return None
    return replace(demo.expert, controller=Mixture(frozen, len(demo.expert.latent), torch.Generator()))


def shaped(fitness: Floats, frozen_weight: Floats, bonus: float) -> Floats:
    return fitness + bonus * frozen_weight * np.maximum(fitness, 0)


def teach_gate(mixture: Mixture, latent: Floats, generator: torch.Generator) -> None:
    """Route the demo to the frozen expert, and typical latents evenly, by cross-entropy.

    With the demo alone, the bias would route every latent there, and the bonus would favour none.
    """
    others = torch.randn(_GATE_DRAWS, len(latent), generator=generator)
    latents = torch.cat([torch.tensor(latent, dtype=torch.float32)[None], others])
    optimizer = torch.optim.Adam([mixture.gate_weight, mixture.gate_bias], 0.05 / len(latent) ** 0.5)
    for _ in range(_GATE_STEPS):
        optimizer.zero_grad()
        surprise = -mixture.gate(latents).log()
        torch.autograd.backward(surprise[0, 0] + surprise[1:].mean())
        optimizer.step()


def pretrain(
    decoder: Decoder,
    latent: ArrayLike,
    *,
    rounds: int = 30,
    episodes: int = 8,
    task: Task | None = None,
    training: Training | None = None,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Champion:
    """Train one expert on one body, by PPO."""
    require_count("rounds", rounds)
    require_count("episodes", episodes)
    task, training = or_default("task", task, Task), or_default("training", training, Training)
    streams = Streams(seed, device)
    robot = decoded(decoder, as_latent(latent), task)
    if robot.body is None:
        raise InputError(f"the latent has no valid body: {robot.fault}")
    z = robot.latent[None]
    policy = Mixture(Networks(1, FEATURES, training.width, LEVELS, streams.weights), z.size, streams.weights)
    plan = training.model_copy(update={"batch": training.batch * episodes})
    learner = Learner(policy, z.size, plan, streams.weights, streams.device)
    for done in range(rounds):
        walked = run_episodes(policy, [robot.body], z, task, streams.training_seeds(episodes))
        if not done and walked.unstable.all():
            raise InputError("every simulation of this body is unstable. Shorten its MJCF's time step.")
        learner.learn(walked.experience, z, streams.batches)
        progress((done + 1) / rounds)
    return Champion(robot.body.mjcf, robot.latent, task, policy.cpu())
