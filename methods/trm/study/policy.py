"""The policy before reinforcement learning: its model, its task, and its supervised warm-up."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from hwbed.core.errors import InputError
from hwbed.core.study import Context
from hwbed.methods.shared.language.model import bare_tokens, end_tokens, prompt_tokens
from hwbed.methods.shared.torch_setup import seeded, torch_generator
from hwbed.methods.trm.logits import token_log_probs
from hwbed.methods.trm.rollouts import Responses, Sampler
from hwbed.methods.trm.study.settings import Training, Trm
from hwbed.methods.trm.study.tasks import Codec, Problem, Task, character_codec, make_task, problems_of

_PROBE_EVERY = 10


def task_of(settings: Trm, context: Context) -> Task:
    training = settings.training
    records = problems_of(training, context.rng("task"))
    codec = character_codec(records) if training.policy == "small" else _model_codec(settings)
    return make_task(records, codec, training.new_tokens)


def _model_codec(settings: Trm) -> Codec:
    tokenizer = settings.model.tokenizer()
    if not (stops := end_tokens(tokenizer, settings.model.config().get_text_config())):
        raise InputError("it has no end-of-sequence token, so a response could not end.", key=("model",))
    return Codec(
        prompt=lambda text: prompt_tokens(tokenizer, text),
        answer=lambda text: [*bare_tokens(tokenizer, text), stops[0]],
        text=lambda tokens: str(tokenizer.decode(tokens, skip_special_tokens=True)),
        stop_tokens=stops,
        vocabulary=len(tokenizer),
    )


def new_policy(settings: Trm, task: Task, context: Context) -> Any:
    """Return it in float32. It stays in evaluation mode, since dropout would be a mismatch of its own."""
    if settings.training.policy == "model":
        return settings.model.load(context.device)
    from transformers import GPT2Config, GPT2LMHeadModel

    width = settings.training.width
    config = GPT2Config(
        vocab_size=task.codec.vocabulary,
        n_positions=task.longest,
        n_embd=width,
        n_layer=2,
        n_head=width // 16,
        activation_function="gelu",
        initializer_range=0.5 / width**0.5,
        bos_token_id=0,
        eos_token_id=0,
    )
    with seeded(context, "policy"):
        return GPT2LMHeadModel(config).to(context.device).eval()


def success(
    model: Any, problems: Sequence[Problem], task: Task, training: Training, context: Context
) -> float:
    """Return the share of sampled responses that are right. Every call draws the same random numbers."""
    chosen = [problems[index % len(problems)] for index in range(training.evaluation_responses)]
    sampler = Sampler(task.new_tokens, task.codec.stop_tokens, torch_generator(context, "evaluation"))
    responses = sampler.sample(model, [each.prompt for each in chosen], training.sampling_batch)
    return float(np.mean(task.rewards(chosen, responses.lists())))


def adam(model: Any, learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), learning_rate, foreach=True)


def descend(optimizer: torch.optim.Optimizer) -> bool:
    """Take a step, unless the gradient is NaN or infinite. Return whether it was taken."""
    parameters = optimizer.param_groups[0]["params"]
    finite = bool(torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True).isfinite())
    if finite:
        optimizer.step()
    optimizer.zero_grad()
    return finite


def demonstrations(problems: Sequence[Problem], device: str) -> Responses:
    answers = [torch.tensor(each.answer) for each in problems]
    padded = torch.nn.utils.rnn.pad_sequence(answers, batch_first=True, padding_value=-1).to(device)
    prompts = [each.prompt for each in problems]
    return Responses(prompts, padded.clamp(min=0), padded >= 0, torch.zeros(padded.shape, device=device))


def garbled(problems: Sequence[Problem], share: float, rng: np.random.Generator) -> list[Problem]:
    """Replace a share of the answers' tokens, the stop token aside, by others from these answers."""
    tokens = np.array([token for each in problems for token in each.answer[:-1]])
    shown = iter(np.where(rng.random(len(tokens)) < share, rng.permutation(tokens), tokens).tolist())
    return [
        replace(each, answer=[*islice(shown, len(each.answer) - 1), each.answer[-1]]) for each in problems
    ]


def warm_up(model: Any, task: Task, training: Training, context: Context) -> int:
    """Teach the task in part, and return the steps taken. Held-out problems have no say in when it stops."""
    plan, rng = training.warm_up, context.rng("warm-up")
    optimizer = adam(model, plan.learning_rate)
    for step in range(plan.most_steps):
        if step % _PROBE_EVERY == 0 and success(model, task.train, task, training, context) >= plan.success:
            return step
        shown = garbled(task.draw(plan.batch, rng), plan.noise, rng)
        batch = demonstrations(shown, context.device)
        for start in range(0, len(batch), training.micro_batch):
            part = batch[start : start + training.micro_batch]
            loss = -token_log_probs(part.logits(model), part.tokens, part.mask).sum() / batch.mask.sum()
            torch.autograd.backward(loss)
        if not descend(optimizer):  # Every arm starts from this policy, so there is nothing to save.
            message = f"the warm-up's gradient is NaN or infinite at step {step + 1}. Lower this."
            raise InputError(message, key=("training", "warm_up", "learning_rate"))
    return plan.most_steps
