"""A generation's valid robots, with the controller that they share or the policies that they do not."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from hwbed.core.arrays import Floats
from hwbed.methods.eco_moe.champion import Champion
from hwbed.methods.eco_moe.controller import FEATURES, LEVELS, Mixture, Networks, PerRobot, matched_width
from hwbed.methods.eco_moe.demo import Demo, teach_gate
from hwbed.methods.eco_moe.episodes import Episodes, run_episodes
from hwbed.methods.eco_moe.plan import Task, Training
from hwbed.methods.eco_moe.ppo import Learner
from hwbed.methods.eco_moe.robots import Robot, as_latent
from hwbed.methods.eco_moe.streams import Streams


def _shared(
    kind: str, dimension: int, plan: Training, demo: Demo | None, weights: torch.Generator
) -> Mixture:
    if kind == "single":
        width = matched_width(plan.experts, plan.width, dimension)
        return Mixture(Networks(1, FEATURES + dimension, width, LEVELS, weights), dimension, weights)
    frozen = demo._frozen() if demo else None
    count = plan.experts - (frozen is not None) if kind == "mixture" else 1
    mixture = Mixture(Networks(count, FEATURES, plan.width, LEVELS, weights), dimension, weights, frozen)
    if demo and frozen is not None:
        teach_gate(mixture, as_latent(demo.latent), weights)
    return mixture


class Population:
    def __init__(
        self, kind: str, dimension: int, task: Task, plan: Training, demo: Demo | None, streams: Streams
    ) -> None:
        self.task, self.plan, self.streams, self.dimension = task, plan, streams, dimension
        self.robots: list[Robot] = []
        separate = kind == "per-robot"
        policy = self._separate(1) if separate else _shared(kind, dimension, plan, demo, streams.weights)
        self.learner = self._learner(policy)

    def _separate(self, count: int) -> PerRobot:
        return PerRobot(Networks(count, FEATURES, self.plan.width, LEVELS, self.streams.weights))

    def _learner(self, policy: Mixture | PerRobot) -> Learner:
        return Learner(policy, self.dimension, self.plan, self.streams.weights, self.streams.device)

    @property
    def latents(self) -> Floats:
        return np.array([robot.latent for robot in self.robots])

    @torch.no_grad()
    def replace(self, robots: Sequence[Robot]) -> None:
        """A robot that stays keeps its own policy and critic, if it has them."""
        if self.learner.separate:
            earlier, self.learner = self.learner, self._learner(self._separate(len(robots)))
            for place, robot in enumerate(robots):
                if robot in self.robots:
                    for new, old in zip(self.learner.trained, earlier.trained, strict=True):
                        new[place] = old[self.robots.index(robot)]
        self.robots = list(robots)

    def walk(self, seeds: Sequence[int] | Sequence[Sequence[int]], *, watch: bool = False) -> Episodes:
        bodies = [robot.body for robot in self.robots if robot.body]
        return run_episodes(self.learner.policy, bodies, self.latents, self.task, seeds, watch=watch)

    def practise(self, episodes: int, *, own_seeds: bool = False) -> Episodes:
        """Shared seeds rank robots more fairly. With their own, the gradient has less noise."""
        draw = self.streams.training_seeds
        walked = self.walk([draw(episodes) for _ in self.robots] if own_seeds else draw(episodes))
        self.learner.learn(walked.experience, self.latents, self.streams.batches)
        return walked

    def gates(self) -> Floats:
        return self.learner.policy.gate(self.learner.tensor(self.latents)).detach().cpu().double().numpy()

    def champion(self, place: int) -> Champion:
        robot, policy = self.robots[place], self.learner.policy
        assert robot.body
        if isinstance(policy, PerRobot):
            policy = Mixture(policy.experts.one(place), self.dimension, torch.Generator())
        return Champion(robot.body.mjcf, robot.latent, self.task, copy.deepcopy(policy).cpu())
