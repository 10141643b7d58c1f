"""The headline's cell: one controller learns to walk a fixed set of diverse bodies.

With no evolution the bodies stay diverse, so no expert takes over, and every arm walks the same ones. The
bodies of one set share a controller and its luck, so the independent samples are sets, and not bodies.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.eco_moe.evolution import credited
from hwbed.methods.eco_moe.population import Population
from hwbed.methods.eco_moe.robots import decoded, require_some_body, with_bodies
from hwbed.methods.eco_moe.streams import Streams
from hwbed.methods.eco_moe.study.cells import decoder_of
from hwbed.methods.eco_moe.study.settings import BRIEFER, BRIEFER_SHARE, JUDGED_SHARE, EcoMoe
from hwbed.methods.shared.torch_setup import seed_of

_MOST_DRAWS = 16
"""Of a whole set of latents, in search of enough valid bodies."""


@dataclass(frozen=True)
class OnFixedBodies:
    settings: EcoMoe
    arm: str
    set: int

    def population(self, context: Context) -> Population:
        """Every arm of a set gets the same bodies and episodes, and first weights of its own."""
        settings, plan = self.settings, self.settings.fixed_bodies
        (decoder, dimension), task = decoder_of(settings), settings.task_on(settings.fixed_ground)
        streams = Streams(seed_of(context, f"set {self.set}"), context.device)
        streams.weights.manual_seed(seed_of(context, f"weights of {self.arm} in set {self.set}"))
        robots = []
        for latent in streams.search.standard_normal((_MOST_DRAWS * plan.bodies, dimension)):
            robots.append(decoded(decoder, latent, task))
            if len(with_bodies(robots)) == plan.bodies:
                break
        require_some_body(robots)
        kind = "mixture" if self.arm == "mixture" else "single"
        population = Population(kind, dimension, task, plan.training(settings.training, kind), None, streams)
        population.replace(with_bodies(robots))
        return population

    def run(self, context: Context) -> Result:
        population, rounds = self.population(context), self.settings.fixed_bodies.rounds
        rounds = int(rounds * BRIEFER_SHARE) if self.arm == BRIEFER else rounds
        walks = []
        for done in range(rounds):
            walks.append(credited(population.practise(1, own_seeds=True))[:, 0])
            context.progress((done + 1) / rounds)
        distances = np.nan_to_num(walks)  # [rounds, bodies]. An unstable episode has walked nowhere.
        # Each episode has a new seed, and is walked before it is learnt from, so these are fresh.
        final = distances[-max(int(rounds * JUDGED_SHARE), 1) :].mean(0)
        metrics = {
            "distance_m": final.mean(),
            "episodes": distances.size,
            "parameters": sum(each.numel() for each in population.learner.policy.parameters()),
            "unstable": int(np.isnan(walks).sum()),
        }
        if (gates := population.gates()).shape[1] > 1:
            metrics |= {"top_expert_use": gates.mean(0).max(), "own_expert_use": gates.max(1).mean()}
        tables = {
            "rounds": pd.DataFrame({"round": np.arange(rounds) + 1, "distance_m": distances.mean(1)}),
            "each_body": pd.DataFrame({"body": range(len(final)), "distance_m": final}),
        }
        warnings = ["Some episodes on the fixed bodies were unstable, and count as 0 m."]
        return Result(metrics, tables, warnings=warnings if metrics["unstable"] else [])
