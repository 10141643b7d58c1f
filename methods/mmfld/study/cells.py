"""The cells that run problems whose minimisers are known."""

import math
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from torch import Tensor

from hwbed.core.study import Context, Result
from hwbed.methods.mmfld.names import CONTROL
from hwbed.methods.mmfld.study import problems
from hwbed.methods.mmfld.study.problems import TEMPERATURE, Problem
from hwbed.methods.mmfld.study.runs import Runs
from hwbed.methods.mmfld.study.settings import Comparison, PaperRun, Rate, Scaling

_MEANS = ["mean_1", "mean_2", "mean_3"]
_CORNER = (0.8, 0.1, 0.1)


def _means(x: Tensor) -> dict[str, float]:
    return dict(zip(_MEANS, x.mean(0).tolist(), strict=True))


@dataclass(frozen=True)
class Paper:
    plan: PaperRun
    scheme: str

    def run(self, context: Context) -> Result:
        plan, problem, runs = self.plan, problems.simplex(), Runs(context, 1, TEMPERATURE, self.scheme)
        count, law = plan.particles if self.scheme == "stable" else plan.baseline_particles, problem.solve()

        def observe(x: Tensor) -> dict[str, float]:
            return _means(x) | {"distance": problem.distance(x)}

        functional = problem.functional(context.device)
        run = runs.run(functional, problem.domain, count, plan.step_size, plan.steps, observe=observe)
        late = run.trace.iloc[2 * len(run.trace) // 3 :].mean()
        figures = late[[*_MEANS, "value", "distance", "near_boundary", "on_boundary"]]
        metrics = {"particles": count, "mean_error": float(np.abs(late[_MEANS].to_numpy() - law.mean).max())}
        shown = pd.DataFrame(run.particles[:2000].cpu().numpy(), columns=["x_1", "x_2", "x_3"])
        metrics |= {str(name): value for name, value in figures.items()}
        return runs.result(metrics, simplex_trace=run.trace, simplex_particles=shown)


@dataclass(frozen=True)
class Relaxed:
    plan: Rate

    def run(self, context: Context) -> Result:
        plan, problem, runs = self.plan, problems.simplex(), Runs(context, 2, TEMPERATURE)
        cases = {
            "free": (lambda x: 0 * x.sum(), np.full(3, 1 / 3)),
            "interacting": (problem.functional(context.device), problem.solve().mean),
        }
        curves, rates, start = [], {}, np.tile(_CORNER, (plan.particles, 1))
        size, steps = plan.step_size, plan.steps
        for name, (functional, limit) in cases.items():
            trace = runs.run(functional, problem.domain, start, size, steps, traced=40, observe=_means).trace
            curve = pd.DataFrame({"case": name, "time": trace["time"], "gap": trace["mean_1"] - limit[0]})
            # A coordinate's spread is about 1/4. Fit until the gap is five of its standard errors.
            clear = curve[(curve["gap"] > 1.25 / math.sqrt(plan.particles)).cummin()]
            slope = np.polyfit(clear["time"], np.log(clear["gap"]), 1)[0] if len(clear) > 2 else math.nan
            rates[f"{name}_rate"] = -slope
            curves.append(curve)
        return runs.result(rates, relaxation=pd.concat(curves, ignore_index=True))


@dataclass(frozen=True)
class Scaled:
    plan: Scaling

    def run(self, context: Context) -> Result:
        plan, problem = self.plan, problems.simplex()
        runs, rows = Runs(context, len(plan.particles) * len(plan.step_sizes), TEMPERATURE), []
        functional = problem.functional(context.device)
        for step_size, count in product(plan.step_sizes, plan.particles):
            steps = max(round(plan.time / step_size), 4)
            trace = runs.run(functional, problem.domain, count, step_size, steps, observe=_means).trace
            errors = trace[_MEANS].to_numpy()[len(trace) // 4 :] - problem.solve().mean
            squared_error, variance = (errors**2).sum(1).mean(), errors.var(0).sum()
            rows.append((step_size, count, squared_error, variance, np.linalg.norm(errors.mean(0))))
        columns = ["step_size", "particles", "squared_error", "variance", "bias"]
        return runs.result({}, scaling_runs=pd.DataFrame(rows, columns=columns))


def compared_problems(plan: Comparison) -> dict[str, Problem]:
    named: dict[str, Problem] = {}
    for domain in plan.domains:
        if domain == "simplex":
            named |= {f"simplex, β = {b:g}" if b else domain: problems.simplex(b) for b in plan.barriers}
        elif domain == "spectraplex":
            named[domain] = problems.spectraplex(plan.order)
        else:
            named[domain] = problems.ball() if domain == "ball" else problems.box()
    return named


@dataclass(frozen=True)
class Compared:
    plan: Comparison
    problem: str
    scheme: str

    def run(self, context: Context) -> Result:
        plan, problem = self.plan, compared_problems(self.plan)[self.problem]
        count, scheme = plan.matrices if self.problem == "spectraplex" else plan.particles, self.scheme
        if scheme == CONTROL:  # Sampling noise goes as 1/√N, so this nearly triples it.
            count, scheme = math.ceil(count / 8), "stable"
        runs, rows, law = Runs(context, len(plan.step_sizes), TEMPERATURE, scheme), [], problem.solve()
        for step_size in plan.step_sizes:
            projected_step = step_size if self.scheme == "projected" else 0.0
            functional = problem.functional(context.device, projected_step=projected_step)
            run = runs.run(functional, problem.domain, count, step_size, plan.steps, traced=1)
            first, last = run.trace.iloc[0], run.trace.iloc[-1]
            rows.append(
                {
                    "step_size": step_size,
                    "particles": count,
                    "distance": problem.distance(run.particles),
                    "on_boundary": last["on_boundary"],
                    "near_boundary": last["near_boundary"],
                    "exact_near_boundary": law.near_boundary,
                    "first_value": first["value"],
                    "value": last["value"],
                    "exact_value": law.value,
                }
            )
        return runs.result({}, comparison_runs=pd.DataFrame(rows))
