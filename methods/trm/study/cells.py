"""The `trm` study's three kinds of cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.trm.bounds import NAMES
from hwbed.methods.trm.region import REGIONS, TrustRegion
from hwbed.methods.trm.study.enumeration import random_pairs
from hwbed.methods.trm.study.settings import Arm, Enumeration, Rollout, Trm

CONTROL = "on-policy"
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


@dataclass(frozen=True)
class Trained:
    """Every arm of one repeat. They are one cell because they share its warm-up."""

    settings: Trm

    def run(self, context: Context) -> Result:
        from hwbed.methods.trm.study import policy
        from hwbed.methods.trm.study.training import Learner

        training, dtype = self.settings.training, self.settings.dtype
        task = policy.task_of(self.settings, context)
        start = policy.new_policy(self.settings, task, context)
        taken = policy.warm_up(start, task, training, context)
        before = policy.success(start, task.held_out, task, training, context)
        runs = [(CONTROL, Rollout(), Arm(name=CONTROL, loss="unmasked"), "float32")]
        runs += [(each.name, each, arm, dtype) for each in training.rollouts for arm in training.arms]
        rows: list[dict[str, Any]] = []
        warnings = []
        for name, rollout, arm, rollout_dtype in runs:
            keys = {"rollouts": name, "arm": arm.name}
            rows.append(keys | {"step": 0, "success": before})
            learner = Learner(start, task, training, rollout, arm, rollout_dtype, context)
            for row in learner.run():
                rows.append(keys | row)
                context.progress(len(rows) / (len(runs) * (training.steps + 1)))
            who = f"With {name} rollouts, {arm.name}"
            if skipped := learner.skipped_updates:
                warnings.append(f"{who} skipped {skipped:,} of its updates for a NaN or infinite gradient.")
            if learner.divergence:
                warnings.append(f"{who} diverged, and its success counts as 0: {learner.divergence}")
            del learner  # Its models go before the next arm's are made.
        steps = pd.DataFrame(rows).reindex(columns=["rollouts", "arm", "step", *_STEP_MEASURES])
        on_policy = steps.loc[steps["rollouts"] == CONTROL, "success"].iloc[-1]
        if 0 < taken == training.warm_up.most_steps:
            remedy = "If nothing is learned, raise training.warm_up.most_steps."
            warnings.append(f"The warm-up ran out of steps. {remedy}")
        metrics = {"warm_up_steps": taken, "first_success": before, "on_policy_success": on_policy}
        return Result(metrics, {"steps": steps}, warnings=warnings)
