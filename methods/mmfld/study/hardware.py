"""The hardware view's jobs: a run of mirror steps, and as many projected ones."""

from functools import partial
from typing import NamedTuple

from hwbed.core.study import Context
from hwbed.methods.mmfld.domain import Domain, gaussians
from hwbed.methods.mmfld.schemes import Functional, advance
from hwbed.methods.mmfld.study import own, problems, training
from hwbed.methods.mmfld.study.cells import compared_problems
from hwbed.methods.mmfld.study.settings import Mmfld
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.torch_setup import torch_generator


class _Run(NamedTuple):
    name: str
    functional: Functional
    domain: Domain
    key: str
    particles: int
    steps: int
    gain: str = ""


def _first_run(settings: Mmfld, context: Context) -> _Run:
    """The user's own problem comes before the shipped ones."""
    parts = settings.chosen
    if (mine := settings.own) and "own" in parts:
        functional, domain = mine.functional.load(), own.domain_of(mine)
        return _Run("your functional", functional, domain, "own.particles", mine.particles, mine.steps)
    if settings.deciding == "network":
        plan, network = settings.network, training.prepared(settings.network, context)[0]
        gain = "^The stable step .* lowers the network's"
        return _Run("the network", network, network.domain, "network.neurons", plan.neurons, plan.steps, gain)
    name, problem = "simplex", problems.simplex()
    if "comparison" in parts:
        name, problem = next(iter(compared_problems(settings.comparison).items()))
        count = "matrices" if name == "spectraplex" else "particles"
        key, particles, steps = (
            f"comparison.{count}",
            getattr(settings.comparison, count),
            settings.comparison.steps,
        )
    elif "simplex" in parts:
        key, particles, steps = "simplex.particles", settings.simplex.particles, settings.simplex.steps
    elif "rate" in parts:
        key, particles, steps = "rate.particles", settings.rate.particles, settings.rate.steps
    else:
        key, particles = "scaling.particles", max(settings.scaling.particles)
        steps = max(round(settings.scaling.time / min(settings.scaling.step_sizes)), 1)
    functional = problem.functional(context.device, projected_step=0.003)
    gain = f"^On the {name}, the stable step .* ends nearer the exact law than projection"
    return _Run(f"the {name}", functional, problem.domain, key, particles, steps, gain)


def jobs(settings: Mmfld, context: Context) -> Jobs:
    run = _first_run(settings, context)
    scheme = settings.own.scheme if settings.own and run.key == "own.particles" else "stable"

    def stepping(scheme: str, count: int) -> Call:
        normal = gaussians(torch_generator(context, "steps"))
        x = run.domain._inset(run.domain._uniform(count, normal))
        gradient = x.new_zeros(x.shape)
        return Call(lambda: advance(run.functional, run.domain, scheme, x, gradient, 0.003, 0.0003, normal))

    terms = Terms(
        method="MMFLD",
        baseline="projection",
        job=f"{run.steps:,} steps of {run.particles:,} particles on {run.name}",
        batch_key=run.key,
        batch=run.particles,
        gain=run.gain,
        left_out="the search for a step size, and the trace",
    )
    return Jobs(
        terms,
        [
            Step(f"{scheme} step", partial(stepping, scheme), method=run.steps),
            Step("baseline's projected step", partial(stepping, "projected"), baseline=run.steps),
        ],
    )
