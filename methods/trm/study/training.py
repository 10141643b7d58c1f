"""Policy-gradient training on responses from a quantized or stale copy of the policy.

Arms differ only in `arm_loss`. They start from the same weights and draw the same problems.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.methods.shared.torch_setup import torch_generator
from hwbed.methods.trm.logits import token_kl, token_log_probs
from hwbed.methods.trm.masking import MOST_LOG_RATIO, trm_loss
from hwbed.methods.trm.rollouts import Responses, Sampler, rollout_copy, round_weights
from hwbed.methods.trm.study.policy import adam, descend, success
from hwbed.methods.trm.study.settings import Arm, Rollout, Training
from hwbed.methods.trm.study.tasks import Problem, Task


def arm_loss(
    arm: Arm, log_probs: Tensor, batch: Responses, advantages: Tensor, kl: Tensor | None
) -> tuple[Tensor, int]:
    """Return the loss per response, and how many responses it keeps."""
    if arm.loss == "trm":
        loss, verdict = trm_loss(log_probs, batch.log_probs, advantages, batch.mask, region=arm.region, kl=kl)
        return loss, int(verdict.accepted.sum())
    weights = advantages[:, None] * batch.mask
    ratio = (log_probs - batch.log_probs).clamp(max=MOST_LOG_RATIO).exp()
    terms = weights * (log_probs if arm.loss == "uncorrected" else ratio)
    if arm.loss == "ppo":
        terms = torch.minimum(terms, weights * ratio.clamp(1 - arm.clip, 1 + arm.clip))
    return -terms.sum() / len(batch), len(batch)


@dataclass
class Learner:
    """One arm's run: the trainer, its optimizer, and the rollout model that lags or rounds it."""

    start: Any
    task: Task
    training: Training
    rollout: Rollout
    arm: Arm
    dtype: str
    context: Context

    def __post_init__(self) -> None:
        self.model, self.rollout_model = copy.deepcopy(self.start), rollout_copy(self.start, self.dtype)
        self._optimizer = adam(self.model, self.training.learning_rate * self.arm.rate_factor)
        self._ramp = torch.optim.lr_scheduler.LinearLR(self._optimizer, 0.2, total_iters=4)
        generator = torch_generator(self.context, "rollouts")
        self._sampler = Sampler(self.task.new_tokens, self.task.codec.stop_tokens, generator)
        self._behind = True
        self.skipped_updates = 0
        """Updates whose gradient was NaN or infinite."""
        self.divergence = ""
        """Why the policy could no longer be run. It is empty while the policy is sound."""

    def sync(self) -> None:
        if self._behind:
            self.rollout_model.load_state_dict(self.model.state_dict())
            round_weights(self.rollout_model, self.rollout.format)
        self._behind = False

    def sample(self, problems: Sequence[Problem]) -> tuple[Responses, Tensor]:
        """Return a group of responses to each problem, and their rewards."""
        asked = [problem for problem in problems for _ in range(self.training.group)]
        prompts = [problem.prompt for problem in asked]
        responses = self._sampler.sample(self.rollout_model, prompts, self.training.sampling_batch)
        rewards = self.task.rewards(asked, responses.lists())
        return responses, torch.tensor(rewards, device=self.context.device)

    def update(self, batch: Responses, rewards: Tensor) -> dict[str, float]:
        """Take one step, unless nothing is accepted: momentum alone would then move the policy."""
        groups = rewards.view(-1, self.training.group)
        advantages = (groups - groups.mean(1, keepdim=True)).flatten()
        accepted, gap = 0, 0.0
        for start in range(0, len(batch), self.training.micro_batch):
            rows = slice(start, start + self.training.micro_batch)
            part, kl = batch[rows], None
            logits = part.logits(self.model)
            if self.arm.loss == "trm" and not self.arm.sampled:
                # The rollout model has not changed since it sampled, so its logits need not be stored.
                kl = token_kl(logits, part.logits(self.rollout_model), part.mask)
            log_probs = token_log_probs(logits, part.tokens, part.mask)
            loss, kept = arm_loss(self.arm, log_probs, part, advantages[rows], kl)
            if kept:
                torch.autograd.backward(loss * len(part) / len(batch))
            accepted += kept
            gap += float(((part.log_probs - log_probs.detach()).sum(1) / part.mask.sum(1)).abs().sum())
        if accepted and descend(self._optimizer):
            self._ramp.step()
            self._behind = True
        elif accepted:
            self.skipped_updates += 1
        return {
            "rollout_reward": float(rewards.mean()),
            "acceptance": accepted / len(batch),
            "log_perplexity_gap": gap / len(batch),
        }

    def run(self) -> Iterator[dict[str, float]]:
        """Train, and yield a row for each step. Those that end with an evaluation have a `success`.

        A policy whose weights or logits are no longer finite answers nothing: from then on its success is 0.
        """
        steps, done = self.training.steps, 0
        evaluated = set(np.ceil(np.linspace(0, steps, self.training.evaluations + 1)).tolist())
        try:
            for row in self._steps(evaluated):
                done += 1
                yield row
        except InputError as error:  # The settings and the starting policy have passed their checks.
            self.divergence = f"at step {done + 1}, {error.message}"
            for step in range(done + 1, steps + 1):
                yield {"step": step, "success": 0.0} if step in evaluated else {"step": step}

    def _steps(self, evaluated: Collection[float]) -> Iterator[dict[str, float]]:
        training, task, rng = self.training, self.task, self.context.rng("problems")
        plan = [task.draw(training.prompts, rng) for _ in range(training.steps)]
        size = training.prompts * training.group
        for first in range(0, training.steps, self.rollout.sync_every):
            self.sync()
            batches = plan[first : first + self.rollout.sync_every]
            responses, rewards = self.sample([problem for batch in batches for problem in batch])
            for lag in range(len(batches)):
                rows, step = slice(lag * size, (lag + 1) * size), first + lag + 1
                row = {"step": step, "lag": lag} | self.update(responses[rows], rewards[rows])
                if step in evaluated:
                    row["success"] = success(self.model, task.held_out, task, training, self.context)
                yield row
