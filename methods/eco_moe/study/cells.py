"""The cell that runs one arm on one terrain."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from hwbed.core.errors import InputError, about
from hwbed.core.study import Context, Result
from hwbed.methods.eco_moe.bodies import compile_body
from hwbed.methods.eco_moe.champion import Champion
from hwbed.methods.eco_moe.controller import routing_loss
from hwbed.methods.eco_moe.demo import Demo, frozen_alone, pretrain
from hwbed.methods.eco_moe.evolution import Evolution, evolve, require_fitting
from hwbed.methods.eco_moe.plan import CONTROLLERS, Search, Task
from hwbed.methods.eco_moe.population import Population
from hwbed.methods.eco_moe.robots import Decoder, as_latent, decoded, require_some_body, with_bodies
from hwbed.methods.eco_moe.streams import Streams
from hwbed.methods.eco_moe.study.settings import DEMO_ARMS, FROZEN_ARMS, EcoMoe
from hwbed.methods.eco_moe.study.sketches import sketch
from hwbed.methods.eco_moe.walkers import GENES, walker
from hwbed.methods.shared.torch_setup import seed_of

_SKETCHED = 5
_PROBES = 64
_WALKS = range(7)
_STAGES = {
    "first generation": "first",
    "first generation, final controller": "first_retried",
    "last generation": "last",
    "champion": "champion",
    "champion, a quarter of the time step": "champion_refined",
}


def decoder_of(settings: EcoMoe) -> tuple[Decoder, int]:
    if settings.decoder and settings.dimension:
        return settings.decoder.load(), settings.dimension
    return walker, len(GENES)


def _given_demo(settings: EcoMoe, context: Context) -> Demo:
    with about("demo", "expert"):
        expert = Champion.load(context.path(settings.demo.expert)) if settings.demo.expert else None
    latent = expert.latent if expert and settings.demo_latent is None else settings.demo_latent or ()
    with about("demo"):
        return Demo(latent, expert)


def sample_of(settings: EcoMoe, context: Context, count: int) -> Population:
    """Return the valid ones among up to `count` latents from the prior, under a new mixture."""
    (decoder, dimension), streams = decoder_of(settings), Streams(seed_of(context, "sample"), context.device)
    task = settings.task_on("flat" if settings.arms["flat"] else "rough")
    for _ in range(0, _PROBES, count):
        robots = [decoded(decoder, z, task) for z in streams.search.standard_normal((count, dimension))]
        if with_bodies(robots):
            break
    require_some_body(robots)
    population = Population("mixture", dimension, task, settings.training, None, streams)
    population.replace(with_bodies(robots))
    return population


def require_usable(settings: EcoMoe) -> None:
    with about("decoder" if settings.decoder else "task"):
        sample = sample_of(settings, Context(), 2)
    if not settings.runs(*DEMO_ARMS):
        return
    demo = _given_demo(settings, Context())
    with about("demo"):
        require_fitting("mixture", sample.dimension, settings.training, demo)
        if fault := decoded(decoder_of(settings)[0], as_latent(demo.latent), sample.task).fault:
            raise InputError(f"its latent has no valid body: {fault}")
    if settings.runs(*FROZEN_ARMS) and settings.training.experts < 2:
        raise InputError("a frozen expert needs a mixture of two or more.", key=("training", "experts"))


def _exported(champion: Champion) -> tuple[dict[str, bytes], Champion]:
    """Return its files, and the champion that they load as."""
    with tempfile.TemporaryDirectory() as folder:
        champion.save(path := Path(folder, "champion.safetensors"))
        return {file.name: file.read_bytes() for file in sorted(Path(folder).iterdir())}, Champion.load(path)


def _gait(champion: Champion, qpos: np.ndarray) -> pd.DataFrame:
    body, steps = compile_body(champion.mjcf, champion.task), len(qpos) - 1
    views = {"walk": range(0, steps + 1, -(-steps // 4)), "stride": range(steps // 2, steps + 1)[:7]}
    sketches = [
        sketch(body, qpos[step]).assign(view=view, time_s=round(step * champion.task.step_s, 6))
        for view, shown in views.items()
        for step in shown
    ]
    frames = pd.concat(sketches, ignore_index=True)
    robot = frames[frames["piece"] != "ground"]
    near = frames["x0"].between(robot["x0"].min() - 1, robot["x1"].max() + 1) & (frames["time_s"] == 0)
    return frames[(frames["piece"] != "ground") | near]


def _bodies(run: Evolution, decoder: Decoder, task: Task, demo: Demo | None) -> pd.DataFrame:
    valid = run.robots.query("status != 'invalid' and not elite")
    ends = {"first": valid["generation"].min(), "last": valid["generation"].max()}
    groups = {
        name: valid[valid["generation"] == generation].filter(regex="^z_").to_numpy()[:_SKETCHED]
        for name, generation in ends.items()
    }
    groups["champion"] = run.champion.latent[None]
    if demo:
        groups["demo"] = as_latent(demo.latent)[None]
    sketches = []
    for name, latents in groups.items():
        for place, latent in enumerate(latents):
            if body := decoded(decoder, latent, task).body:
                sketches.append(sketch(body).assign(group=name, place=place))
    return pd.concat(sketches, ignore_index=True)


def _metrics(run: Evolution, search: Search) -> dict[str, Any]:
    robots, fresh = run.robots, run.fresh
    last = robots[robots["generation"] == search.generations - 1]
    metrics: dict[str, Any] = {f"{_STAGES[str(who)]}_m": m for who, m in fresh["distance_m"].items()}
    metrics |= {f"champion_{name}": fresh[name]["champion"] for name in ("second_half_m", "fell", "dragging")}
    metrics |= {
        "peak_fitness_m": robots["fitness_m"].max(),
        "episodes": int((robots["status"] != "invalid").sum()) * search.rounds * search.episodes,
        "parameters": sum(each.numel() for each in run.champion.controller.parameters()),
        "invalid": int((robots["status"] == "invalid").sum()),
        "unstable": int((robots["status"] == "unstable").sum()),
    }
    if last.filter(regex="^w_").shape[1] > 1:
        first = robots.query("generation == 0").filter(regex="^z_").to_numpy()
        spread = -routing_loss(torch.tensor(run.champion.routing(first)), torch.tensor(first))
        metrics |= {
            "gate_entropy": last["gate_entropy"].mean(),
            "top_expert_use": last.filter(regex="^w_").mean().max(),
            "routing_spread": float(spread),
        }
    return metrics


def _faults(robots: pd.DataFrame) -> list[str]:
    causes = robots.loc[robots["status"] == "invalid", "fault"].value_counts().index[:1]
    faults = [f"Some bodies were invalid, and ranked last. Most often, {cause}" for cause in causes]
    if any(robots["status"] == "unstable"):
        faults.append("Some simulations were unstable, and ranked last.")
    return faults


@dataclass(frozen=True)
class Arm:
    settings: EcoMoe
    terrain: str
    name: str

    def _demo(self, decoder: Decoder, context: Context) -> Demo:
        plan, given = self.settings.demo, _given_demo(self.settings, context)
        if self.name not in FROZEN_ARMS:
            return Demo(given.latent)
        expert = given.expert or pretrain(
            decoder,
            given.latent,
            rounds=plan.rounds,
            episodes=plan.episodes,
            task=self.settings.task_on(self.terrain),
            training=self.settings.training,
            seed=seed_of(context, "demo"),
            device=context.device,
        )
        bonus = 0.0 if self.name == "demo-unshaped" else plan.bonus
        return Demo(given.latent, expert, start=self.name == "demo", bonus=bonus)

    def run(self, context: Context) -> Result:
        settings, (decoder, dimension) = self.settings, decoder_of(self.settings)
        task, training = settings.task_on(self.terrain), settings.training
        search = settings.search_of(self.name)
        if self.name == "no-routing":
            training = training.model_copy(update={"routing_weight": 0.0})
        demo = self._demo(decoder, context) if self.name in DEMO_ARMS else None
        run = evolve(
            decoder,
            dimension,
            controller=self.name if self.name in CONTROLLERS else "mixture",
            task=task,
            search=search,
            training=training,
            demo=demo,
            fixed_bodies=self.name == "no-evolution",
            seed=seed_of(context, "evolution"),
            device=context.device,
            progress=context.progress,
        )
        metrics, robots, controller = _metrics(run, search), run.robots, run.champion.controller
        if settings.runs(*DEMO_ARMS):
            target = as_latent(_given_demo(settings, context).latent)
            metrics["from_demo"] = float(np.linalg.norm(run.mean - target))
            robots = robots.assign(from_demo=np.linalg.norm(robots.filter(regex="^z_") - target, axis=1))

        (files, loaded), walk = _exported(run.champion), run.champion.walk(_WALKS)
        median = walk.episodes["distance_m"].argsort()[len(_WALKS) // 2]
        weights = robots.filter(regex="^w_").dropna().sum(axis=1)
        repeats = np.array_equal(loaded.walk(_WALKS).qpos, walk.qpos)
        checks = {
            "Every robot's gate weights sum to 1": bool(np.allclose(weights, 1, atol=1e-5)),
            "An exported champion repeats its walk exactly": repeats,
        }
        if demo and (given := frozen_alone(demo)):
            pairs = zip(given.controller.experts.parameters(), controller.expert(0).parameters(), strict=True)
            checks["The frozen expert stays bit-identical"] = all(torch.equal(*pair) for pair in pairs)
            metrics["expert_m"] = given.walk().episodes["distance_m"].mean()
            metrics["frozen_use"] = robots.query("generation == generation.max()")["w_0"].mean()
        tables = {
            "robots": robots,
            "body_strokes": _bodies(run, decoder, task, demo),
            "gait_strokes": _gait(run.champion, walk.qpos[median]),
        }
        return Result(metrics, tables, files, checks, _faults(robots))
