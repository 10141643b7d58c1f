"""The hardware view's jobs: an evolution under the mixture, and under one controller of as many weights."""

from functools import partial

import torch

from hwbed.core.study import Context
from hwbed.methods.eco_moe.population import Population
from hwbed.methods.eco_moe.study.cells import sample_of
from hwbed.methods.eco_moe.study.settings import EcoMoe
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms


def jobs(settings: EcoMoe, context: Context) -> Jobs:
    search = settings.search
    sample = sample_of(settings, context, search.population + search.elites)
    seen = sample.walk(range(search.episodes)).experience
    latents = sample.learner.tensor(sample.latents)

    def population(kind: str, batch: int) -> Population:
        plan = settings.training.model_copy(update={"batch": batch, "updates": 1})
        return Population(kind, sample.dimension, sample.task, plan, None, sample.streams)

    def updating(kind: str, batch: int) -> Call:
        learner = population(kind, batch).learner
        first = next(learner.batches(seen, latents, context.rng("batch")))
        return Call(lambda: learner.step(first, latents))

    def acting(kind: str, batch: int) -> Call:
        learner = population(kind, batch).learner
        features = learner.tensor(seen.features[0]).flatten(1, 2)
        return Call(torch.no_grad()(lambda: learner.policy(features, latents).cpu()))

    rounds = search.generations * search.rounds
    updates, actions = rounds * settings.training.updates, rounds * settings.task.steps
    terms = Terms(
        method="ECo-MoE",
        baseline="a single controller",
        job=f"{search.generations:,} generations of {search.population:,} robots",
        batch_key="training.batch",
        batch=settings.training.batch,
        gain="than one controller of equal size|than a parameter-matched single controller's",
        left_out="MuJoCo, which runs on the CPU and takes most of a real run's time, and the final trials",
    )
    return Jobs(
        terms,
        [
            Step("PPO update", partial(updating, "mixture"), method=updates),
            Step("PPO update, single", partial(updating, "single"), baseline=updates),
            Step("population's action", partial(acting, "mixture"), method=actions, grows="not"),
            Step("population's action, single", partial(acting, "single"), baseline=actions, grows="not"),
        ],
    )
