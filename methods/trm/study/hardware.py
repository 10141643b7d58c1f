"""The hardware view's jobs: reinforcement learning with TRM's mask, and with PPO's clipping."""

import math
from functools import partial
from typing import Any

import torch

from hwbed.core.study import Context
from hwbed.methods.shared.hardware_view.jobs import Call, Jobs, Step, Terms
from hwbed.methods.shared.language.model import bare_tokens, prompt_tokens
from hwbed.methods.shared.language.steps import Generation, ragged
from hwbed.methods.trm.logits import token_kl, token_log_probs
from hwbed.methods.trm.rollouts import Responses, rollout_copy
from hwbed.methods.trm.study import policy
from hwbed.methods.trm.study.settings import Arm, Trm
from hwbed.methods.trm.study.tasks import problems_of
from hwbed.methods.trm.study.training import arm_loss

_SAMPLED_PROBLEMS = 200


def _policy(settings: Trm, context: Context) -> tuple[Any, str, int, int]:
    """Return the policy and its name, and the tokens of a prompt and of a response.

    The small policy only stands in for `model`, so it is priced only where the scenario has no other.
    """
    training = settings.training
    if (
        training.policy == "small"
        and "mismatch" not in settings.parts
        and "model" not in settings.model_fields_set
    ):
        task = policy.task_of(settings, context)
        prompt = max(len(each.prompt) for each in task.train)
        return policy.new_policy(settings, task, context), "the small policy", prompt, task.new_tokens
    tokenizer, name = settings.counting_tokenizer()
    problems = problems_of(training, context.rng("task"))[:_SAMPLED_PROBLEMS]
    prompt = max(len(prompt_tokens(tokenizer, each.request)) for each in problems)
    response = training.new_tokens or 1 + max(len(bare_tokens(tokenizer, each.answer)) for each in problems)
    settings.require_room(prompt + response, "training.new_tokens")
    return (
        settings.model.load(context.device),
        name.replace(" in ", ", which samples in ", 1),
        prompt,
        response,
    )


def jobs(settings: Trm, context: Context) -> Jobs:
    training, device = settings.training, context.device
    model, name, prompt, response = _policy(settings, context)
    rollout_model, optimizer = rollout_copy(model, settings.dtype), policy.adam(model, training.learning_rate)
    masked = training.first_arm("trm") or Arm.model_validate("trm-wide")
    responses = training.prompts * training.group
    passes, rounds = (math.ceil(responses / most) for most in (training.micro_batch, training.sampling_batch))
    generation, sampled = Generation(rollout_model, prompt, response), math.ceil(responses / rounds)

    def updating(arm: Arm, rows: int) -> Call:
        def step() -> None:
            tokens = torch.zeros(rows, response, dtype=torch.long, device=device)
            mask, advantages = torch.ones_like(tokens, dtype=torch.bool), torch.ones(rows, device=device)
            batch = Responses(ragged(rows, prompt), tokens, mask, torch.zeros(tokens.shape, device=device))
            logits, is_exact = batch.logits(model), arm.loss == "trm" and not arm.sampled
            kl = token_kl(logits, batch.logits(rollout_model), mask) if is_exact else None
            log_probs = token_log_probs(logits, tokens, mask)
            torch.autograd.backward(arm_loss(arm, log_probs, batch, advantages, kl)[0])
            policy.descend(optimizer)

        return Call(step, [rollout_model])

    def sampling(_: int) -> Call:
        call = generation.decoding(sampled, lambda logits: torch.multinomial(logits.softmax(-1), 1).tolist())
        return Call(call.run, [*call.resident, model, optimizer])

    steps, batches = training.steps, training.steps * rounds
    tokens = batches * (response - 1)
    terms = Terms(
        method="TRM",
        baseline="PPO clipping",
        job=f"{steps:,} updates on {responses:,} responses of {response:,} tokens from {name}",
        batch_key="training.micro_batch",
        batch=math.ceil(responses / passes),
        gain=" beats PPO clipping",
        left_out="loading the model, the warm-up, evaluations, rewards, and syncing the rollout model",
        splits=True,
    )
    kl = "sampled" if masked.sampled else "exact"
    return Jobs(
        terms,
        [
            Step(f"update, {kl} KL", partial(updating, masked), method=steps, passes=passes),
            Step("update, PPO", partial(updating, Arm.model_validate("ppo")), baseline=steps, passes=passes),
            Step("reading prompts", lambda _: generation.reading(sampled), batches, batches, "in number"),
            Step("sampling a token", sampling, tokens, tokens, "in number"),
        ],
    )
