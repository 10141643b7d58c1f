"""Walks many robots side by side: MuJoCo steps each, and one call of the policy serves them all.

An actuator sees, in this order: the root's tilt (3) and heading (1), its angular and linear velocity (6), the
centre of mass's height (1), the clock (2), the mean position and velocity of all actuators (2), its own
position, velocity and last action (3), and its place in the body (`Body.layout`).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mujoco
import numpy as np
import torch
from numpy.typing import NDArray

from hwbed.core.arrays import Floats, Mask
from hwbed.methods.eco_moe.bodies import LAYOUT_FEATURES, START_RANGE_M, Body, quiet_mujoco
from hwbed.methods.eco_moe.controller import FEATURES, LEVELS, Policy
from hwbed.methods.eco_moe.plan import Task

_START_NOISE = 0.1
_FALL_PENALTY = 2.0
_LIMIT = 5.0


@dataclass(frozen=True)
class Experience:
    """What PPO learns from. The axes are [steps, robots, episodes, actuators]; states have one more step."""

    features: NDArray[np.float32]
    actions: NDArray[np.int64]
    chances: NDArray[np.float32]
    """The probability that each action had."""
    rewards: Floats
    running: Mask
    """Whether the episode had not yet ended, in each state."""
    actuated: Mask
    """[robots, actuators]: false for padding."""


@dataclass(frozen=True)
class Episodes:
    experience: Experience
    progress_m: Floats
    """[steps + 1, robots, episodes]: of the centre of mass, along x. It stays where an episode ended."""
    unstable: Mask
    """[robots, episodes]."""
    dragging: Floats
    """[robots, episodes]: the share of its steps with the root on the ground, if `watch` was set."""
    qpos: Floats
    """[steps + 1, episodes, nq]: of the first robot, if `watch` was set."""


def _started(body: Body, data: Any, rng: np.random.Generator) -> Any:
    shift = rng.uniform(0, START_RANGE_M) * body.forwards - body.drop_m * body.upwards
    mujoco.mj_integratePos(body.model, data.qpos, shift, 1.0)
    data.qvel[:] = _START_NOISE * rng.standard_normal(body.model.nv)
    mujoco.mj_forward(body.model, data)
    return data


def _drags(body: Body, data: Any) -> bool:
    touching = body.model.geom_bodyid[data.contact.geom]
    return bool(((touching.min(1) == 0) & (touching.max(1) == body.root)).any())


class _Senses:
    """Reads every simulation with one copy, through views of MuJoCo's arrays."""

    def __init__(self, bodies: Sequence[Body], lanes: Sequence[tuple[Body, Any]], task: Task) -> None:
        most = max(body.model.nu for body in bodies)
        self.task, self.shape = task, (len(bodies), len(lanes) // len(bodies))
        self.actuated = np.arange(most) < np.array([[body.model.nu] for body in bodies])
        self.views = []
        for body, data in lanes:
            root, padding = body.root, np.zeros(most - body.model.nu)
            self.views += [data.subtree_com[root], data.xmat[root], data.cvel[root]]
            self.views += [data.actuator_length, padding, data.actuator_velocity, padding]
        self.layout = np.zeros((len(bodies), 1, most, LAYOUT_FEATURES), np.float32)
        self.scales = np.ones((len(bodies), 1, most, 2))
        for index, body in enumerate(bodies):
            gears = np.linalg.norm(body.model.actuator_gear, axis=1, keepdims=True)
            self.layout[index, 0, : len(gears)] = body.layout
            self.scales[index, 0, : len(gears)] = [2, 0.25] / np.where(gears, gears, 1)
        self.at_rest = np.stack([body.upright.T for body in bodies])[:, None]
        self.counts = self.actuated.sum(1)[:, None, None]

    def read(self, step: int, last_actions: Any, out: NDArray[np.float32]) -> tuple[Floats, Floats]:
        """Fill in the features. Return the centre of mass, and the cosine of the tilt."""
        raw = np.concatenate(self.views).reshape(*self.shape, -1)
        turn = raw[..., 3:12].reshape(*self.shape, 3, 3) @ self.at_rest
        own = raw[..., 18:].reshape(*self.shape, 2, -1).swapaxes(2, 3) * self.scales
        phase = 2 * math.pi * step * self.task.step_s / self.task.clock_s
        shared = np.empty((*self.shape, 15))
        shared[..., :3], shared[..., 3] = 3 * (turn[..., 2] - (0, 0, 1)), turn[..., 1, 0]
        shared[..., 4:10], shared[..., 10] = raw[..., 12:18] / 2, 2 * raw[..., 2]
        shared[..., 11:13] = 2 * math.sin(phase), 2 * math.cos(phase)
        shared[..., 13:] = own.sum(2) / self.counts
        out[..., :15], out[..., 15:17] = _bounded(shared)[:, :, None], _bounded(own)
        out[..., 17], out[..., 18:] = 2 * last_actions / (LEVELS - 1) - 1, self.layout
        return raw[..., :3], turn[..., 2, 2]


def _bounded(values: Floats) -> Floats:
    return np.fmax(np.fmin(values, _LIMIT), -_LIMIT)  # Unlike clip, these also remove NaN.


@torch.inference_mode()
def run_episodes(
    policy: Policy,
    bodies: Sequence[Body],
    latents: Floats,
    task: Task,
    seeds: Sequence[int] | Sequence[Sequence[int]],
    *,
    watch: bool = False,
) -> Episodes:
    """Run each robot once for each seed, which sets its start and the draws of its actions.

    `seeds` is one row for all the robots, or a row for each. The reward is the forward speed in m/s. A step
    on which the robot falls has a penalty instead.
    """
    rows = np.broadcast_to(np.array(seeds, object), (len(bodies), np.shape(seeds)[-1]))
    episodes = rows.shape[1]
    with quiet_mujoco(), np.errstate(invalid="ignore", over="ignore"):
        lanes = [
            (body, _started(body, data, np.random.default_rng([seed, 0])))
            for body, row in zip(bodies, rows, strict=True)
            for seed, data in zip(row, body.simulations(episodes), strict=True)
        ]
        senses = _Senses(bodies, lanes, task)
        shape, most = senses.shape, senses.actuated.shape[1]
        # An actuator's draws do not depend on the padding, and so not on the other robots.
        drawn = {s: np.random.default_rng([s, 1]).random((most, task.steps)).T for s in set(rows.flat)}
        draws = np.stack([drawn[seed] for seed in rows.flat], 1).reshape(task.steps, *shape, most)
        low, high = np.zeros((2, len(bodies), 1, most))
        for index, body in enumerate(bodies):
            low[index, 0, : body.model.nu], high[index, 0, : body.model.nu] = body.ranges.T
        controls = np.zeros((*shape, most))
        moves = [
            (body.model, data, body.substeps, data.ctrl, row[: body.model.nu])
            for (body, data), row in zip(lanes, controls.reshape(-1, most), strict=True)
        ]
        warned = [data.warning.number for _, data in lanes]

        features = np.zeros((task.steps + 1, *shape, most, FEATURES), np.float32)
        actions = np.zeros((task.steps, *shape, most), np.int64)
        chances = np.ones(actions.shape, np.float32)
        running, progress = np.ones((task.steps + 1, *shape), bool), np.zeros((task.steps + 1, *shape))
        unstable, dragging = np.zeros(shape, bool), np.zeros(shape)
        qpos = [[data.qpos.copy() for _, data in lanes[:episodes]]]
        z = torch.tensor(latents).to(policy.experts.weights[0])
        least_upright = math.cos(math.radians(task.max_tilt_degrees)) - 1e-9
        centre, _ = senses.read(0, (LEVELS - 1) / 2, features[0])

        for step in range(task.steps):
            seen = torch.from_numpy(features[step]).flatten(1, 2).to(z.device)
            odds = policy(seen, z).transpose(0, 1).cpu().numpy().reshape(LEVELS, *shape, most)
            actions[step] = (odds[:-1].cumsum(0) < draws[step]).sum(0)
            chances[step] = actions[step].choose(odds)
            controls[:] = low + (high - low) * actions[step] / (LEVELS - 1)
            for lane in np.flatnonzero(running[step]).tolist():
                model, data, substeps, ctrl, chosen = moves[lane]
                ctrl[:] = chosen
                try:
                    mujoco.mj_step(model, data, substeps)
                except mujoco.FatalError:
                    unstable.flat[lane] = True
                if watch:
                    dragging.flat[lane] += _drags(*lanes[lane])
            before, (centre, upright) = centre, senses.read(step + 1, actions[step], features[step + 1])
            unstable |= np.concatenate(warned).reshape(*shape, -1).any(-1)
            unstable |= ~(np.linalg.norm(centre - before, axis=-1) <= task.max_speed_m_s * task.step_s)
            running[step + 1] = running[step] & ~unstable & (upright >= least_upright)
            progress[step + 1] = progress[step] + np.where(running[step + 1], (centre - before)[..., 0], 0)
            if watch:
                qpos.append([data.qpos.copy() for _, data in lanes[:episodes]])

    rewards = np.diff(progress, axis=0) / task.step_s - _FALL_PENALTY * (running[:-1] & ~running[1:])
    experience = Experience(features, actions, chances, rewards, running & ~unstable, senses.actuated)
    return Episodes(experience, progress, unstable, dragging / running[:-1].sum(0), np.array(qpos))
