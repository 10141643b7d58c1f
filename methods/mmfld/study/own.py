"""The cell that minimises a user's functional, and tests whether its answer can be trusted."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from hwbed.core.arrays import Floats
from hwbed.core.errors import about
from hwbed.core.study import Context, Result
from hwbed.methods.mmfld.balls import Ball, Box
from hwbed.methods.mmfld.domain import Domain
from hwbed.methods.mmfld.dynamics import Run, minimize
from hwbed.methods.mmfld.simplex import Simplex
from hwbed.methods.mmfld.spectraplex import Spectraplex
from hwbed.methods.mmfld.study.exact import statistics
from hwbed.methods.mmfld.study.runs import Runs
from hwbed.methods.mmfld.study.settings import Own

_FALSE_ALARMS = 0.01


def domain_of(plan: Own) -> Domain:
    if plan.domain == "box":
        return Box(plan.lower or (), plan.upper or ())
    assert plan.dimension
    if plan.domain == "ball":
        return Ball(plan.dimension, radius=plan.radius, center=0.0 if plan.center is None else plan.center)
    return Simplex(plan.dimension) if plan.domain == "simplex" else Spectraplex(plan.dimension)


def require_usable(plan: Own) -> None:
    domain, generator = domain_of(plan), torch.Generator().manual_seed(0)
    with about("functional"):
        functional = plan.functional.load()
        minimize(functional, domain, plan.particles, temperature=0, step_size=1, steps=0, generator=generator)


def _statistics(domain: Domain, run: Run) -> Floats:
    return statistics(run.particles.cpu().numpy(), domain.margin(run.particles).cpu().numpy(), entries=None)


def _distance(first: Floats, second: Floats) -> float:
    from scipy.stats import ks_2samp

    return float(ks_2samp(first, second, axis=1, method="asymp").statistic.max())


@dataclass(frozen=True)
class Minimized:
    plan: Own

    def run(self, context: Context) -> Result:
        plan, domain = self.plan, domain_of(self.plan)
        runs, functional = Runs(context, 3, plan.temperature, plan.scheme), plan.functional.load()
        main = runs.run(functional, domain, plan.particles, plan.step_size, plan.steps)
        traces, values = {"main": main.trace}, _statistics(domain, main)
        last = main.trace.iloc[-1]
        metrics = {name: last[name] for name in ("step", "value", "near_boundary", "on_boundary")}
        metrics["step_size"] = main.step_size
        if not runs.faults:
            # A far start: the cloud shrunk towards its outermost particle. A covariance must not vanish.
            point = main.particles.lerp(main.particles[domain.margin(main.particles).argmin()], 0.99)
            # A step that was found suits the last particles, and may not suit uniform ones.
            again = main.particles if plan.step_size is None else plan.particles
            for name, particles, step_size, steps in (
                ("tight_cloud", point, plan.step_size, plan.steps),
                ("half_step", again, main.step_size / 2, 2 * plan.steps),
            ):
                traced = 100 * steps // plan.steps  # As many steps apart as in the main run
                other = runs.run(functional, domain, particles, step_size, steps, traced=traced, stream=name)
                metrics[f"{name}_distance"] = _distance(values, _statistics(domain, other))
                traces[name] = other.trace
            # Two independent samples of one law differ by more in some statistic with this chance at most.
            metrics["chance_distance"] = math.sqrt(math.log(2 * len(values) / _FALSE_ALARMS) / plan.particles)
        names = ["x_" + "_".join(str(i + 1) for i in index) for index in np.ndindex(domain.shape)]
        trace = pd.concat([each.assign(run=name) for name, each in traces.items()], ignore_index=True)
        return runs.result(metrics, particles=pd.DataFrame(values[:-1].T, columns=names), trace=trace)
