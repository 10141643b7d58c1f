"""The `trm` study's three kinds of cell."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.shared.experiment.arms import run_arms
from hwbed.methods.shared.threads import torch_threads
from hwbed.methods.trm.bounds import NAMES
from hwbed.methods.trm.region import REGIONS, TrustRegion
from hwbed.methods.trm.study.enumeration import random_pairs
from hwbed.methods.trm.study.settings import Arm, Enumeration, Rollout, Training, Trm

ON_POLICY = "on-policy"
_STEP_MEASURES = ("success", "lag", "rollout_reward", "acceptance", "log_perplexity_gap")
_CONTROL_TOKENS = 4
_CONTROL_KL = 1e-4  # A tenth of the paper's tightest limit


@dataclass(frozen=True)
class Enumerated:
    settings: Enumeration

    def run(self, context: Context) -> Result:
        pairs = random_pairs(self.settings.pairs, self.settings.longest, context.rng("pairs"))
        closest = {f"closest_to_{name}": float((pairs["worst_error"] / pairs[name]).max()) for name in NAMES}
        return Result(closest, {"pairs": pairs})


@dataclass(frozen=True)
class Measured:
    settings: Trm
    format: str
    prompts: Sequence[Sequence[int]]

    def run(self, context: Context) -> Result:
        from hwbed.methods.shared.torch_setup import seed_of
        from hwbed.methods.trm.mismatch import measure_mismatch
        from hwbed.methods.trm.rollouts import rollout_copy, round_weights

        plan, model = self.settings.mismatch, self.settings.model.load(context.device)
        short = [self.prompts[0][-length:] for length in (2, 8)]  # Their lengths differ, so one is padded.
        unrounded = measure_mismatch(model, model, short, new_tokens=min(_CONTROL_TOKENS, plan.new_tokens))
        rollout_model = rollout_copy(model, self.settings.dtype)
        round_weights(rollout_model, self.format)
        found = measure_mismatch(
            model,
            rollout_model,
            self.prompts,
            new_tokens=plan.new_tokens,
            stop_tokens=() if plan.ignore_eos else None,
            batch_size=plan.batch,
            seed=seed_of(context, "responses"),
            progress=context.progress,
        )
        lengths = found.by_length(regions={**REGIONS, "ours": TrustRegion(max_kl=plan.our_max_kl)})
        tokens = found.response_mask.sum(1)
        columns = {"tokens": tokens, "mean_kl": found.kl.sum(1) / tokens, "max_kl": found.kl.amax(1)}
        responses = pd.DataFrame({name: each.tolist() for name, each in columns.items()})
        metrics = {name: lengths[name].iloc[-1] for name in ("mean_kl", "max_kl")}
        metrics["unrounded_max_kl"] = float(unrounded.kl.max())
        is_small = bool(unrounded.kl.max() < _CONTROL_KL)
        checks = {f"Sampling and scoring one model give a token KL below {_CONTROL_KL:g}": is_small}
        return Result(metrics, {"lengths": lengths, "responses": responses}, checks=checks)


class Run(NamedTuple):
    """One arm under one kind of rollouts."""

    rollouts: str
    arm: str

    def __str__(self) -> str:
        return f"{self.arm} with {self.rollouts} rollouts"


def runs_of(training: Training, repeat: int) -> dict[Run, tuple[Rollout, Arm]]:
    rollouts, arms = list(training.rollouts), list(training.arms)
    if training.detail_repeats is not None and repeat >= training.detail_repeats:
        deciding = training.first_arm("trm"), training.first_arm("ppo")
        rollouts, arms = [training.stalest], [arm for arm in arms if arm in deciding]
    runs = {Run(ON_POLICY, ON_POLICY): (Rollout(), Arm(name=ON_POLICY, loss="unmasked"))}
    return runs | {Run(each.name, arm.name): (each, arm) for each in rollouts for arm in arms}


@dataclass(frozen=True)
class Trained:
    """Every arm of one repeat. They are one cell because they share its warm-up."""

    settings: Trm

    def run(self, context: Context) -> Result:
        with torch_threads(1) if self.settings.training.policy == "small" else nullcontext():
            return self._run(context)

    def _run(self, context: Context) -> Result:
        from hwbed.methods.trm.study import policy
        from hwbed.methods.trm.study.training import Learner

        training = self.settings.training
        task = policy.task_of(self.settings, context)
        start = policy.new_policy(self.settings, task, context)
        taken = policy.warm_up(start, task, training, context)
        before = policy.success(start, task.held_out, task, training, context)
        runs, warnings = runs_of(training, context.repeat), []

        def train(run: Run) -> list[dict[str, Any]]:
            dtype = "float32" if run.rollouts == ON_POLICY else self.settings.dtype
            learner = Learner(start, task, training, *runs[run], dtype, context)
            rows = [{"step": 0, "success": before}]
            for row in learner.run():
                rows.append(row)
                context.progress((list(runs).index(run) + row["step"] / training.steps) / len(runs))
            who = f"With {run.rollouts} rollouts, {run.arm}"
            if skipped := learner.skipped_updates:
                warnings.append(f"{who} skipped {skipped:,} of its updates for a NaN or infinite gradient.")
            if learner.divergence:
                warnings.append(f"{who} diverged, and its success counts as 0: {learner.divergence}")
            return [run._asdict() | row for row in rows]

        ran = run_arms(runs, train)
        steps = pd.DataFrame([row for rows in ran.finished.values() for row in rows])
        steps = steps.reindex(columns=["rollouts", "arm", "step", *_STEP_MEASURES])
        if 0 < taken == training.warm_up.most_steps:
            remedy = "If nothing is learned, raise training.warm_up.most_steps."
            warnings.append(f"The warm-up ran out of steps. {remedy}")
        metrics = {"warm_up_steps": taken, "first_success": before}
        if on_policy := ran.finished.get(Run(ON_POLICY, ON_POLICY)):
            metrics["on_policy_success"] = on_policy[-1]["success"]
        return ran.reported(Result(metrics, {"steps": steps}, warnings=warnings))
