"""The hardware view's jobs: a predictive fit, with the trials that choose it, and ordinary VI."""

import re
from dataclasses import replace
from functools import partial

import torch

from hwbed.core.study import Context
from hwbed.methods.pvi.choice import family_for, trial_steps
from hwbed.methods.pvi.model import validating
from hwbed.methods.pvi.plan import ALPHA, DRAWS, Plan
from hwbed.methods.pvi.study.cells import gaussian_rows, images
from hwbed.methods.pvi.study.examples import GAUSSIAN, HINGE
from hwbed.methods.pvi.study.regressions import planned
from hwbed.methods.pvi.study.settings import Budget, Fitting, Pvi
from hwbed.methods.pvi.training import new_trainer
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms


def jobs(settings: Pvi, context: Context) -> Jobs:
    budget: Budget
    fits, trials = 1, 0
    if "regressions" in settings.parts:
        work = planned(settings)[0]
        data, part, budget, score = work.dataset(context), "regressions", work.plan, work.scores[0]
        rows, name = data.rows(context.device), work.name
        model, family = data.model_for(rows), work.plan.family
        gain = f"^For {re.escape(name)}, PVI's held-out {score} score beats VI's"
        if work.plan.uses_paper_protocol:
            fits = len(work._choices)
        else:
            trials = trial_steps(len(rows), budget.steps)
    elif settings.parts == ("simulator",):
        part, name, budget, score = "simulator", "the simulator", settings.simulator, "crps"
        model, rows, family = HINGE, images(settings.simulator.rows, context)[0], "flow"
        gain = "^The flow is nearer the true angles than a Gaussian"
    else:
        part, name, budget, score = "gaussian", "the misspecified Gaussian", settings.gaussian, "log"
        model, rows, family = GAUSSIAN, gaussian_rows(settings.gaussian, context)[0], "diagonal"
        gain = f"^On {name}, PVI's held-out log score beats VI's"
    sizes = {"draws": DRAWS} | budget.model_dump(include=set(Fitting.model_fields), exclude_none=True)
    family = family_for(family, model, rows)
    plan = Plan(score=score, family=family, regulariser=None, weight=0, alpha=ALPHA, seed=0, **sizes)
    if part == "regressions":
        plan = replace(plan, regulariser="prior", weight=1)
    # A simulator has no likelihood, and so no ordinary VI.
    rival, plain = "ordinary VI", plan.ordinary()
    if model.likelihood is None:
        rival, plain = "a plain Gaussian fit", replace(plan, family="diagonal", regulariser=None, weight=0)

    def stepping(plan: Plan, batch: int) -> Call:
        enough = rows[torch.arange(max(batch, len(rows)), device=context.device) % len(rows)]
        return Call(validating(False)(new_trainer(model, enough, replace(plan, batch_size=batch)).step))

    terms = Terms(
        method="PVI",
        baseline=rival,
        job=f"a fit of {budget.steps:,} steps to {len(rows):,} rows of {name}"
        + (", with the fits that choose its regulariser" if trials or fits > 1 else ""),
        batch_key=f"{part}.batch_size",
        batch=min(budget.batch_size, len(rows)),
        most_batch=len(rows),
        gain=gain,
        left_out="finding a start, scoring held-out rows, and any second fit with more draws",
    )
    return Jobs(
        terms,
        [
            Step(f"PVI, {score} score", partial(stepping, plan), method=fits * budget.steps + trials),
            Step(rival, partial(stepping, plain), method=trials, baseline=budget.steps),
        ],
    )
