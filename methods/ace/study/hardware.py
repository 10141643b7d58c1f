"""The hardware view's jobs: ACE and trajectory balance, on equally many reward evaluations."""

from functools import partial

import torch

from hwbed.core.study import Context
from hwbed.methods.ace.environment import Space
from hwbed.methods.ace.names import METHODS, PLACES
from hwbed.methods.ace.study.cells import environment_of
from hwbed.methods.ace.study.settings import Ace
from hwbed.methods.ace.trainer import Recipe, Trainer
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.torch_setup import seed_of


def jobs(settings: Ace, context: Context) -> Jobs:
    part = next(iter(settings.places), "knapsack")
    plan, place = getattr(settings, part), PLACES[part]
    space, rival = Space(environment_of(plan)), "tempered"

    def iteration(method: str, batch: int) -> Call:
        recipe = Recipe(method, **plan.recipe)
        trainer = Trainer(space, recipe, seed_of(context, "training"), torch.device(context.device))

        def step() -> object:
            drawn, objects = trainer.draw(batch)
            return trainer.update(drawn, space.log_reward(objects))

        return Call(step)

    named = r"the [\d×]+ grid" if part == "grid" else place
    terms = Terms(
        method="ACE",
        baseline=METHODS[rival],
        job=f"{plan.evaluations:,} reward evaluations on {place}, at a new policy's trajectory lengths",
        batch_key=f"{part}.batch",
        batch=plan.batch,
        least_batch=16,  # The longest trajectory sets the number of operations, and varies in a small batch.
        gain=f"^On {named}, ACE (ends|finds) .* than {METHODS[rival]}$",
        left_out="the environment and its rewards, which are equally many in both jobs",
    )
    count = plan.evaluations / plan.batch
    return Jobs(
        terms,
        [
            Step(f"ACE on {place}", partial(iteration, "ace"), method=count),
            Step(f"{METHODS[rival]} on {place}", partial(iteration, rival), baseline=count),
        ],
    )
