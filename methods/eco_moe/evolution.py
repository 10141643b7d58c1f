"""The loop: CMA-ES proposes bodies, PPO trains their controller, and their walks rank them.

Fitness is the mean distance along +x in the later half of a generation's rounds. The paper's predecessor
takes the best episode, which rewards luck. An episode that ends in a fall gains nothing: before any robot
can walk, evolution would otherwise breed bodies that topple forwards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import entr

from hwbed.core.arguments import require_count
from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import unwatched
from hwbed.methods.eco_moe.champion import Champion, outcomes
from hwbed.methods.eco_moe.demo import Demo, shaped
from hwbed.methods.eco_moe.episodes import Episodes
from hwbed.methods.eco_moe.plan import CONTROLLERS, Search, Task, Training, or_default
from hwbed.methods.eco_moe.population import Population
from hwbed.methods.eco_moe.robots import Decoder, Robot, as_latent, decoded, require_some_body, with_bodies
from hwbed.methods.eco_moe.search import Strategy, ranks
from hwbed.methods.eco_moe.streams import Streams

_CHAMPION_TRIALS = 8


@dataclass(frozen=True)
class Evolution:
    """What `evolve` returns."""

    champion: Champion
    """The fittest robot of the last generation that had a stable one. With a demo, by shaped fitness."""
    mean: Floats
    """The final mean of CMA-ES."""
    robots: pd.DataFrame
    """A row for each robot of each generation: its status, fitness, gate weights w_k and latent z_i."""
    fresh: pd.DataFrame
    """Unshaped means on seeds that neither trained nor chose anything, indexed by who walked."""


def require_fitting(controller: str, dimension: int, training: Training, demo: Demo | None) -> None:
    require_choice("controller", controller, CONTROLLERS)
    require_count("dimension", dimension, least=2)
    if not isinstance(demo, Demo | None):
        raise InputError("demo must be an eco_moe.Demo, as Demo(champion.latent, champion) is.")
    if demo and (size := len(as_latent(demo.latent))) != dimension:
        raise InputError(f"the demo's latent has {size} numbers, and the decoder takes {dimension}.")
    if demo and demo.expert and (controller != "mixture" or training.experts < 2):
        raise InputError("a frozen expert needs a mixture of two or more experts.")


def credited(walked: Episodes) -> Floats:
    """Return each episode's distance, or NaN if it was unstable. A fall forfeits any gain."""
    distance = walked.progress_m[-1]
    distance = np.where(walked.experience.running[-1], distance, np.minimum(distance, 0))
    return np.where(walked.unstable, np.nan, distance)


def _table(robots: list[Robot], walked: Population, fitness: Floats, bonus: float) -> pd.DataFrame:
    gates, places = walked.gates(), [robots.index(robot) for robot in walked.robots]
    figures: dict[str, Any] = {
        "actuators": [robot.body.model.nu for robot in walked.robots if robot.body],
        "fitness_m": fitness,
        "shaped_fitness": shaped(fitness, gates[:, 0], bonus),
        "gate_entropy": entr(gates).sum(1),
    }
    table = pd.DataFrame(figures | {f"w_{k}": w for k, w in enumerate(gates.T)}, index=places)
    table.insert(0, "status", np.where(np.isnan(fitness), "unstable", "ok"))
    table = table.reindex(range(len(robots))).fillna({"status": "invalid"})
    table.insert(1, "fault", [robot.fault for robot in robots])
    return table.join(pd.DataFrame(np.array([robot.latent for robot in robots])).add_prefix("z_"))


def _judged(population: Population, seeds: list[int], new: list[Robot]) -> dict[str, float]:
    """Return means over the new designs. Elites are left out, as the first generation has none."""
    counted = [robot in new for robot in population.robots]
    if not any(counted):
        return {}
    figures = outcomes(population.walk(seeds, watch=True))
    return {name: float(values[counted].mean()) for name, values in figures.items()}


def evolve(
    decoder: Decoder,
    dimension: int,
    *,
    controller: str = "mixture",
    task: Task | None = None,
    search: Search | None = None,
    training: Training | None = None,
    demo: Demo | None = None,
    fixed_bodies: bool = False,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Evolution:
    """Evolve bodies and their controller together.

    `controller` is "mixture"; "single", one network with as many parameters that also sees the latent;
    "one-expert"; or "per-robot". With `fixed_bodies`, the first generation trains for the whole run, which
    shows what training alone gains. Runs of one seed start from the same bodies, and are judged on the same
    seeds. Invalid bodies and unstable simulations rank last. If the whole first generation is such, this
    raises `InputError` with the cause.
    """
    task, search = or_default("task", task, Task), or_default("search", search, Search)
    training = or_default("training", training, Training)
    require_fitting(controller, dimension, training, demo)
    streams = Streams(seed, device)
    fresh_seeds = streams.fresh_seeds(search.trials * (1 + _CHAMPION_TRIALS))
    trials, champion_trials = fresh_seeds[: search.trials], fresh_seeds[search.trials :]
    start = as_latent(demo.latent) if demo and demo.start else np.zeros(dimension)
    strategy = Strategy(start, search.population, streams.search)
    population = Population(controller, dimension, task, training, demo, streams)
    bonus = demo.bonus if demo and demo.expert else 0.0

    new = first = [decoded(decoder, latent, task) for latent in strategy.ask()]
    require_some_body(first)
    tables, fresh = [], {}
    elites: list[Robot] = []
    for generation in range(search.generations):
        if generation and not fixed_bodies:
            new = [decoded(decoder, latent, task) for latent in strategy.ask()]
        # Where all new designs are invalid and there are no elites, the last robots go on training.
        kept = [e for e in elites if e not in new] if with_bodies(new + elites) else population.robots
        robots = new + kept
        population.replace(with_bodies(robots))
        distances = []
        for done in range(search.rounds):
            walked = population.practise(search.episodes)
            distances.append(credited(walked).mean(1))
            progress((generation + (done + 1) / search.rounds) / search.generations)
        unstable = np.isnan(distances).any(0)
        fitness = np.where(unstable, np.nan, np.mean(distances[search.rounds // 2 :], axis=0))
        table = _table(robots, population, fitness, bonus)
        table.insert(0, "elite", table.index >= len(new))
        table.insert(0, "generation", generation)
        tables.append(table)
        if not generation:
            if unstable.all():
                raise InputError(
                    "every simulation of the first generation is unstable. Shorten the MJCF's time step, "
                    "weaken its actuators, or raise the task's max_speed_m_s."
                )
            fresh["first generation"] = _judged(population, trials, first)
        scores = table["shaped_fitness"].tolist()
        if not fixed_bodies:
            strategy.tell(scores[: len(new)])
        order = [place for place in np.argsort(ranks(scores)) if np.isfinite(scores[place])]
        elites = [robots[place] for place in order[: search.elites]]
        if order:
            champion = population.champion(population.robots.index(robots[order[0]]))

    fresh["last generation"] = _judged(population, trials, new)
    if controller != "per-robot":
        population.replace(with_bodies(first))
        fresh["first generation, final controller"] = _judged(population, trials, first)
    for who, refine in (("champion", 1), ("champion, a quarter of the time step", 4)):
        walks = champion.walk(champion_trials, refine=refine).episodes.drop(columns="seed")
        fresh[who] = {str(name): float(mean) for name, mean in walks.mean().items()}
    judged = pd.DataFrame(fresh).T.rename_axis("who")
    return Evolution(champion, strategy.mean, pd.concat(tables, ignore_index=True), judged)
