"""The study's cell: one method's run on one environment."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from hwbed.core.errors import about
from hwbed.core.study import Context, Result
from hwbed.methods.ace.checks import check_environment
from hwbed.methods.ace.environment import Environment, Space, States
from hwbed.methods.ace.environments import BitSequences, Hypergrid
from hwbed.methods.ace.exact import Exact, TooManyStates
from hwbed.methods.ace.names import BEST_OBJECTS, DRAWS
from hwbed.methods.ace.sampler import Sampler
from hwbed.methods.ace.study.instances import random_knapsack, random_targets
from hwbed.methods.ace.study.settings import Bits, Grid, Own, Packing, Training
from hwbed.methods.ace.training import Run, TrainingStopped, train
from hwbed.methods.ace.walks import Walker
from hwbed.methods.shared.torch_setup import seed_of

_BUDGET = "Every run makes exactly its budget of reward evaluations, as counted outside the trainer"
_NORMALISED = "Every sampler's exact probabilities sum to 1"
_TRACED = 25
_BOUND_DRAWS = 500
_MOST_RANKED = 500


def environment_of(plan: Training) -> Environment:
    if isinstance(plan, Own):
        environment: Environment = plan.environment.load()
        return environment
    if isinstance(plan, Grid):
        return Hypergrid(plan.side, plan.dimensions, floor=plan.floor)
    assert isinstance(plan, Bits | Packing)
    rng, shape = np.random.default_rng(plan.instance), {"sharpness": plan.sharpness, "offset": plan.offset}
    if isinstance(plan, Packing):
        shape |= {"density": plan.density, "goal": plan.goal}
        return random_knapsack(plan.items, plan.capacity, rng=rng, **shape)
    targets = random_targets(plan.length, plan.modes, rng)
    return BitSequences(targets, word=plan.word, radius=plan.radius, **shape)


def checked_target(plan: Training) -> Exact | None:
    """Refuse a faulty environment. Return its exact distribution, if it is small enough."""
    with about("environment") if isinstance(plan, Own) else about():
        environment = environment_of(plan)
        check_environment(environment)
        try:
            return Exact(environment, max_states=plan.exact_states) if plan.exact_states else None
        except TooManyStates:
            return None


class _Counted:
    """Counts reward evaluations outside the trainer."""

    def __init__(self, environment: Environment) -> None:
        self._environment, self.evaluations = environment, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._environment, name)

    def log_reward(self, states: States) -> Any:
        self.evaluations += len(states)
        return self._environment.log_reward(states)


def _best_objects(run: Run) -> pd.DataFrame:
    table = pd.DataFrame(run.objects.astype(int)).rename(columns=lambda index: f"x_{index + 1}")
    table = table.assign(log_reward=run.log_rewards)[~table.duplicated()]
    return table.nlargest(BEST_OBJECTS, "log_reward").reset_index(drop=True)


def log_z_bound(sampler: Sampler, rng: np.random.Generator) -> float:
    """Estimate log ΣR less the KL divergence of the sampler's trajectories from their target.

    It needs no list of states, so it compares samplers' fits on a large space. Higher is better.
    """
    network = sampler._network
    walks = Walker(network.space).forward(network.forward_logits, _BOUND_DRAWS, rng)
    with torch.no_grad():
        log_ratio = float(network.log_flow(walks).mean()) - sampler.log_z
    return float(network.space.log_reward(walks.objects).mean()) - log_ratio


@dataclass(frozen=True)
class Trained:
    plan: Training
    method: str
    exact: Exact | None
    stream: str = "training"

    def _observe(self, sampler: Sampler) -> dict[str, float]:
        if self.exact is None:
            return {}
        error = abs(sampler.log_z - self.exact.log_z)
        return {"total_variation": self.exact.total_variation(sampler), "log_z_error": error}

    def _distribution(self, exact: Exact, learned: Any) -> pd.DataFrame:
        table = pd.DataFrame({"target": exact.target, "learned": learned})
        if isinstance(self.plan, Grid):
            cells = table.assign(x_1=exact.objects[:, 0], x_2=exact.objects[:, 1])
            return cells.groupby(["x_1", "x_2"]).sum().reset_index()
        return table.nlargest(_MOST_RANKED, "target").reset_index(drop=True)

    def run(self, context: Context) -> Result:
        plan, environment = self.plan, environment_of(self.plan)
        counted: Any = _Counted(environment)
        faults = []
        try:
            run = train(
                counted,
                method=self.method,
                evaluations=plan.evaluations,
                batch=plan.batch,
                seed=seed_of(context, self.stream),
                device=context.device,
                check=False,  # The study did, before any cell.
                trace_every=math.ceil(plan.evaluations // plan.batch / _TRACED),
                observe=self._observe,
                progress=context.progress,
                **plan.recipe,
            )
        except TrainingStopped as stopped:
            run, faults = stopped.run, [f"With {self.method}, {stopped.message}"]
        best, metrics = _best_objects(run), {"evaluations": counted.evaluations}
        tables, files = {"trace": run.trace}, {}
        checks = {_BUDGET: not faults and counted.evaluations == plan.evaluations}
        if isinstance(plan, Own):
            tables["best_objects"], files["sampler.safetensors"] = best, run.sampler._bytes()
        if faults:
            return Result(metrics, tables, files, checks, faults)
        last = run.trace.drop(columns=["evaluations", "loss", "flagged"], errors="ignore").iloc[-1]
        metrics |= {str(name): value for name, value in last.items()}
        metrics["top_log_reward"] = best["log_reward"].mean()
        if (space := Space(environment)).has_modes:
            drawn = run.sampler.sample(DRAWS, seed=seed_of(context, "draws"))
            metrics["sampled_modes"] = len(space.modes(drawn))
        if isinstance(plan, Packing):
            metrics["log_z_bound"] = log_z_bound(run.sampler, context.rng("bound"))
        if self.exact:
            learned = self.exact.probabilities(run.sampler)
            checks[_NORMALISED] = math.isclose(learned.sum(), 1, abs_tol=1e-9)
            if not context.repeat:
                tables["distribution"] = self._distribution(self.exact, learned)
        return Result(metrics, tables, files, checks)


@dataclass(frozen=True)
class Swept:
    """A run of the sweep, which has seeds of its own and keeps no trace."""

    trained: Trained
    seed: int

    def run(self, context: Context) -> Result:
        result = replace(self.trained, stream=f"sweep {self.seed}").run(context)
        return replace(result, tables={})
