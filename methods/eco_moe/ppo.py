"""PPO for a population (Schulman et al., 2017), with the routing loss.

Each actuator's action has its own clipped ratio, and its robot's advantage. Every robot has an equal share
of a batch, however many actuators it has. The critic sees z, and the mean of the actuators' features.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Generator, Tensor

from hwbed.core.arrays import Floats, Mask
from hwbed.methods.eco_moe.controller import FEATURES, Networks, PerRobot, Policy, routing_loss, with_latents
from hwbed.methods.eco_moe.episodes import Experience
from hwbed.methods.eco_moe.plan import Training

_MAX_GRADIENT_NORM = 4.0
_TINY = 1e-8


class Batch(NamedTuple):
    """The axes are [robots, batch]."""

    features: Tensor
    actions: Tensor
    chances: Tensor
    advantages: Tensor
    states: Tensor
    returns: Tensor
    usable: Tensor
    """[robots]: 0 for one whose every episode was unstable."""


def advantages(rewards: Floats, values: Floats, running: Mask, plan: Training) -> Floats:
    """Generalised advantages. An episode that runs out of time goes on in the critic's last value."""
    errors = rewards + plan.discount * values[1:] * running[1:] - values[:-1]
    for step in reversed(range(len(errors) - 1)):
        errors[step] += plan.discount * plan.gae_lambda * running[step + 1] * errors[step + 1]
    return errors


class Learner:
    """A policy, with its critic and optimiser. Policies for each robot have a critic each."""

    def __init__(
        self, policy: Policy, dimension: int, plan: Training, generator: Generator, device: str
    ) -> None:
        self.policy, self.plan, self.device = policy.to(device), plan, device
        self.separate = isinstance(policy, PerRobot)
        critics = len(policy.experts) if self.separate else 1
        self.critic = Networks(critics, FEATURES + dimension, plan.width, 1, generator).to(device)
        self.trained = [p for p in (*policy.parameters(), *self.critic.parameters()) if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, plan.learning_rate, fused=True)

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)

    def values(self, states: Tensor, latents: Tensor) -> Tensor:
        """[robots, n, FEATURES] → [robots, n]. The scale lets an output near 1 mean a steady 1 m/s."""
        x = with_latents(states, latents / latents.shape[1] ** 0.5)
        values: Tensor = self.critic(x if self.separate else x.flatten(0, 1)[None])
        return values.reshape(states.shape[:2]) / (1 - self.plan.discount)

    def batches(self, seen: Experience, latents: Tensor, rng: np.random.Generator) -> Iterator[Batch]:
        plan, (steps, robots, episodes) = self.plan, seen.rewards.shape
        counts = seen.actuated.sum(1)
        shares = (seen.actuated / counts[:, None]).astype(np.float32)
        states = (shares[:, None, None] @ seen.features)[..., 0, :]
        with torch.no_grad():
            values = self.values(self.tensor(states.swapaxes(0, 1)).flatten(1, 2), latents).cpu().numpy()
        values = values.reshape(robots, steps + 1, episodes).swapaxes(0, 1)
        gains = advantages(seen.rewards, values, seen.running, plan)
        returns, usable = gains + values[:-1], seen.running[0].any(1)

        step, episode = np.zeros((2, plan.updates, robots, plan.batch), int)
        for index in np.flatnonzero(usable):
            taken = np.argwhere(seen.running[:-1, index])
            # Every step comes once before any comes again.
            order = rng.permuted(np.resize(rng.permutation(len(taken)), plan.updates * plan.batch))
            step[:, index], episode[:, index] = taken[order].T.reshape(2, plan.updates, plan.batch)
        robot, actuator = np.arange(robots)[:, None], rng.integers(counts[:, None], size=step.shape)
        state, action = (step, robot, episode), (step, robot, episode, actuator)
        centred = gains[state] - gains[state].mean((0, 2), keepdims=True)
        columns = (
            self.tensor(seen.features[action]),
            torch.as_tensor(seen.actions[action], device=self.device),
            self.tensor(seen.chances[action]),
            self.tensor(centred / (centred.std((0, 2), keepdims=True) + _TINY)),
            self.tensor(states[state]),
            self.tensor(returns[state]),
            self.tensor(usable).expand(plan.updates, -1),
        )
        return (Batch(*parts) for parts in zip(*columns, strict=True))

    def loss(self, batch: Batch, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and each action's ratio of new to old probability."""
        plan, odds = self.plan, self.policy(batch.features, latents)
        ratios = odds.gather(1, batch.actions[:, None])[:, 0] / batch.chances.clamp_min(_TINY)
        clipped = ratios.clamp(1 - plan.clip, 1 + plan.clip)
        gain = torch.minimum(ratios * batch.advantages, clipped * batch.advantages)
        entropy = -(odds * (odds + _TINY).log()).sum(1)
        error = (self.values(batch.states, latents) - batch.returns) * (1 - plan.discount)
        each = (error.square() - gain - plan.entropy_weight * entropy).mean(1) * batch.usable
        loss = each.sum() if self.separate else each.mean()
        if plan.routing_weight and (gates := self.policy.gate(latents)).shape[1] > 1:
            loss = loss + plan.routing_weight * routing_loss(gates, latents)
        return loss, ratios

    def step(self, batch: Batch, latents: Tensor) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(self.loss(batch, latents)[0])
        gradients = [each.grad for each in self.trained if each.grad is not None]
        rows = len(latents) if self.separate else 1  # Separate policies are clipped separately.
        norms = torch.cat([each.reshape(rows, -1) for each in gradients], 1).norm(dim=1)
        scale = (_MAX_GRADIENT_NORM / norms).clamp_max(1)
        for each in gradients:
            each.mul_(scale[:, None, None] if self.separate else scale)
        self.optimizer.step()

    def learn(self, seen: Experience, latents: Floats, rng: np.random.Generator) -> None:
        z = self.tensor(latents)
        for batch in self.batches(seen, z, rng):
            self.step(batch, z)
