"""Two species that need opposite actions and see nothing, so that only the gate can tell them apart.

An action a = ±1 earns a·sign(z₁). A policy that is blind to z earns exactly 0, and the best mixture 1.
"""

import numpy as np
import torch

from hwbed.methods.eco_moe.controller import FEATURES, Mixture, Networks
from hwbed.methods.eco_moe.episodes import Experience
from hwbed.methods.eco_moe.plan import Training
from hwbed.methods.eco_moe.ppo import Learner

_ROBOTS, _PULLS = 16, 16
_PLAN = Training(width=8, learning_rate=0.03, updates=2, batch=_PULLS, routing_weight=0.01)


def bandit_return(experts, streams, rounds):
    """Train by the robots' own PPO, and return the exact expected reward."""
    rng, signs = streams.batches, np.resize([1.0, -1.0], _ROBOTS)
    latents = np.column_stack([signs * streams.search.uniform(0.5, 1.5, _ROBOTS), rng.normal(size=_ROBOTS)])
    policy = Mixture(Networks(experts, FEATURES, _PLAN.width, 2, streams.weights), 2, streams.weights)
    learner = Learner(policy, 2, _PLAN, streams.weights, streams.device)
    nothing = np.zeros((2, _ROBOTS, _PULLS, 1, FEATURES), np.float32)
    running = np.broadcast_to(np.array([True, False])[:, None, None], nothing.shape[:3])

    @torch.no_grad()
    def chance_of_plus():
        odds = policy(learner.tensor(nothing[0, :, 0]), learner.tensor(latents))
        return np.asarray(odds[None, :, 1:].cpu())  # [1, robots, 1, 1]

    for _ in range(rounds):
        plus = chance_of_plus()
        actions = (rng.random((1, _ROBOTS, _PULLS, 1)) < plus).astype(np.int64)
        rewards = (2 * actions[..., 0] - 1) * signs[:, None]
        chances = np.where(actions, plus, 1 - plus)
        seen = Experience(nothing, actions, chances, rewards, running, np.ones((_ROBOTS, 1), bool))
        learner.learn(seen, latents, rng)
    return float(np.mean((2 * chance_of_plus().ravel() - 1) * signs))
