"""Many soft Q-learners in one set of tensors, each in a lane of its own. `SoftQ` is the readable reference.

The lanes share their first weights and their noise, and nothing else: no lane's result depends on another.
They differ from `SoftQ` in one way. A temperature from the paper's rule counts from the next update, as it
does for SAC's target, which saves working out both sides of the Bellman equation twice.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from hwbed.core.arrays import Floats
from hwbed.methods.aes.boltzmann import Bumps
from hwbed.methods.aes.scheduler import Scheduler
from hwbed.methods.aes.soft_q import FIRST_BASE, LEAST_CURVATURE, SoftQ
from hwbed.methods.aes.study.learners import Coefficient

_EVERY = slice(None)


class Transitions(NamedTuple):
    """The first three are [lanes, 2, n], and the others [lanes, n]."""

    states: Tensor
    actions: Tensor
    next_states: Tensor
    rewards: Tensor
    goes_on: Tensor
    """0 where the episode reached a goal, and 1 elsewhere."""


def _rows(columns: Tensor) -> Tensor:
    """[lanes, k, n] → [lanes × n, k]. Each column stays together in memory: torch is slow on short rows."""
    return columns.transpose(0, 1).flatten(1).T


class Lanes:
    """Copies of a new agent, each with its own `ent_coef`."""

    def __init__(self, agent: SoftQ, coefficients: Sequence[Coefficient], rng: np.random.Generator) -> None:
        self._agent, self._rng, self.coefficients = agent, rng, list(coefficients)
        count, rate = len(coefficients), agent.lr_schedule(1)
        first = [each.detach().reshape(len(each), -1) for each in agent.policy.online.parameters()]
        self.online = [each.repeat(count, 1, 1).requires_grad_() for each in first]
        self.target = [each.repeat(count, 1, 1) for each in first]
        self._optimizer = torch.optim.Adam(self.online, rate, fused=True)
        self._units = np.ones(count)
        schedulers = {lane: each for lane, each in enumerate(coefficients) if isinstance(each, Scheduler)}
        self._relative = {lane: each for lane, each in schedulers.items() if each.is_relative}
        self._absolute = {lane: each for lane, each in schedulers.items() if not each.is_relative}
        self._followers = {lane: each for lane, each in schedulers.items() if each.follows_learner}
        self._tuned = [lane for lane, each in enumerate(coefficients) if each == "auto"] + [*self._followers]
        self._log_tuned = torch.zeros(count, dtype=torch.float64)
        self._tuner = torch.optim.Adam([self._log_tuned], rate, fused=True)
        self.faults: dict[int, str] = {}
        """Why each lane that has failed did. Its later figures mean nothing."""

    def tensor(self, array: Any) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self._agent.device)

    @property
    def temperatures(self) -> Floats:
        found = self._log_tuned.exp().numpy()
        for lane, each in enumerate(self.coefficients):
            if each != "auto":
                found[lane] = each.temperature if isinstance(each, Scheduler) else each
        return found

    def set_units(self, rewards: Floats) -> None:
        """Take each lane's first rewards, before the first update."""
        self._units = np.sqrt(np.square(rewards).mean(1))
        for lane, scheduler in self._followers.items():
            scheduler.follow(FIRST_BASE * float(self._units[lane]))

    def _values(self, weights: list[Tensor], states: Tensor, scales: Tensor, lanes: Any = _EVERY) -> Bumps:
        """Return Q / λ, whose policy at temperature 1 is Q's at λ. `scales` is unit / λ, as [lanes, 1]."""
        x = states
        for layer, (weight, bias) in enumerate(zip(weights[::2], weights[1::2], strict=True)):
            x = torch.baddbmm(bias[lanes], weight[lanes], x.relu_() if layer else x)
        outputs = x.transpose(0, 1).reshape(self._agent.policy.bumps, 5, -1)
        peak, mode, curvature = torch.split(outputs, [1, 2, 2], dim=1)
        scale = scales.expand(-1, states.shape[2]).flatten()
        curvature = scale * (nn.functional.softplus(curvature) + LEAST_CURVATURE)
        return Bumps((scale * peak)[:, 0].T, mode.tanh().permute(2, 0, 1), curvature.permute(2, 0, 1))

    def _scales(self) -> Tensor:
        return self.tensor(self._units / self.temperatures)[:, None]

    def _drawn(self, values: Bumps, lanes: int, rng: np.random.Generator) -> Tensor:
        shape = (self._agent.policy.bumps, len(values.peak) // lanes)
        uniforms = self.tensor(np.tile(rng.random((shape[0], 2, shape[1])), lanes))
        exponentials = self.tensor(np.tile(rng.exponential(size=shape), lanes))
        return values.drawn(1.0, uniforms.permute(2, 0, 1), exponentials.T)

    def policy(self, rng: np.random.Generator | None = None) -> Callable[[Floats], Floats]:
        """Return a map from states to actions, both [lanes, 2, n]. With no `rng` they are the best."""
        scales = self._scales()

        @torch.no_grad()
        def act(states: Floats) -> Floats:
            values = self._values(self.online, self.tensor(states), scales)
            actions = values.best() if rng is None else self._drawn(values, len(states), rng)
            return actions.cpu().numpy().reshape(len(states), -1, 2).swapaxes(1, 2)

        return act

    def _errors(self, batch: Transitions, scales: Tensor, lanes: Any = _EVERY) -> Tensor:
        """Return the TD errors, in each lane's unit."""
        taken = self._values(self.online, batch.states, scales, lanes).at(_rows(batch.actions), 1.0)
        later = self._values(self.target, batch.next_states, scales, lanes).soft_value(1.0)
        change = self._agent.gamma * batch.goes_on * later.view(len(scales), -1) - taken.view(len(scales), -1)
        return batch.rewards / self.tensor(self._units[lanes])[:, None] + change / scales

    def _tell(self, lane: int, call: Callable[[Any], object], argument: Any) -> None:
        try:
            call(argument)
        except Exception as error:  # One lane's schedule must not end the others' runs.
            self.faults.setdefault(lane, f"{type(error).__name__}: {error}")

    @torch.no_grad()
    def watch(self, newest: Callable[[], Transitions]) -> None:
        """Give the relative rules the errors of the newest transitions."""
        if lanes := list(self._relative):
            own = Transitions(*(each[lanes] for each in newest()))
            errors = self._errors(own, self._scales()[lanes], lanes).cpu().numpy()
            for lane, row in zip(lanes, errors, strict=True):
                self._tell(lane, self._relative[lane].update, self._units[lane] * row)

    def _tune(self, states: Tensor, scales: Tensor) -> None:
        lanes = self._tuned
        values = self._values(self.online, states[lanes], scales[lanes], lanes)
        surprise = values.soft_value(1.0) - values.at(self._drawn(values, len(lanes), self._rng), 1.0)
        for lane, scheduler in self._followers.items():
            self._log_tuned[lane] = np.log(scheduler.base)
        self._log_tuned.grad = slopes = torch.zeros_like(self._log_tuned)
        slopes[lanes] = surprise.view(len(lanes), -1).mean(1).cpu().double() - self._agent.target_entropy
        self._tuner.step()
        for lane, scheduler in self._followers.items():
            self._tell(lane, scheduler.follow, self._log_tuned[lane].exp().item())

    def update(self, batch: Transitions) -> None:
        """Take one gradient step in every lane."""
        if self._tuned:
            with torch.no_grad():
                self._tune(batch.states, self._scales())
        errors = self._errors(batch, self._scales())
        sizes = self._units[:, None] * errors.detach().cpu().numpy()
        for lane in np.flatnonzero(~np.isfinite(sizes).all(1)).tolist():
            self.faults.setdefault(lane, "its TD errors are NaN or infinite.")
        for lane, scheduler in self._absolute.items():
            self._tell(lane, scheduler.update, sizes[lane])
        self._optimizer.zero_grad()
        torch.autograd.backward(errors, errors.detach().clamp(-1, 1) / errors.shape[1])  # Huber's loss
        self._optimizer.step()
        with torch.no_grad():
            for target, online in zip(self.target, self.online, strict=True):
                target.lerp_(online, self._agent.tau)
