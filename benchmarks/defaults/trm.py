"""`trm_loss` with its defaults on two real tasks, beside the paper's TRM-Max and no mask at all.

distilgpt2's last block is trained on responses to GSM8K's and XQuAD's questions, and rewarded for the share
of a response's tokens that its question has too. Responses come from a bfloat16 copy that is refreshed only
at the start, so it is also stale. All arms learn from the same responses, by the sampled estimators.

The gain is the rise in the mean log-probability of the question's own tokens along held-out responses: a
smooth stand-in for the reward. There is one seed. It needs HWBED_DATA.
"""

import copy
import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwbed.methods import trm
from hwbed.methods.shared.language.records import read_records
from hwbed.methods.trm.rollouts import Responses, Sampler, rollout_copy

MODEL = "distilbert/distilgpt2"
TASKS = {"GSM8K": "gsm8k/test.jsonl", "XQuAD": "xquad-en/xquad.en.json"}
STEPS, GROUP, TOKENS, PROMPT_TOKENS, RATE = 4, 4, 64, 16, 3e-5
ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "paper's max": {"region": "max"},
    "no mask": {"region": trm.TrustRegion(max_kl=1e9)},
}


def on_topic(model: Any, held_out: Responses) -> float:
    with torch.no_grad():
        chances = held_out.logits(model).softmax(-1)
    own = [row[:, sorted(set(prompt))].sum(-1) for row, prompt in zip(chances, held_out.prompts, strict=True)]
    return float(torch.stack(own).log().mean())


def train(model: Any, responses: Responses, options: dict[str, Any]) -> list[float]:
    """Take a step on each group, and return the shares accepted."""
    optimizer = torch.optim.Adam(model.transformer.h[-1].requires_grad_().parameters(), RATE)
    accepted = []
    for step in range(STEPS):
        group = responses[step * GROUP : (step + 1) * GROUP]
        rewards = torch.isin(group.tokens, torch.tensor(group.prompts[0])).float().mean(1)
        log_probs = trm.token_log_probs(group.logits(model), group.tokens, group.mask)
        loss, mask = trm.trm_loss(log_probs, group.log_probs, rewards - rewards.mean(), group.mask, **options)
        if mask.acceptance:
            torch.autograd.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        accepted.append(mask.acceptance)
    return accepted


def main() -> None:
    start = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), []
    for task, file in TASKS.items():
        records = read_records(Path(os.environ["HWBED_DATA"], file))[::50]
        prompts = [tokenizer(each.question)["input_ids"][-PROMPT_TOKENS:] for each in records]
        asked = [prompt for prompt in prompts[:STEPS] for _ in range(GROUP)] + prompts[STEPS:][:GROUP]
        sampler = Sampler(TOKENS, (), torch.Generator().manual_seed(0))
        responses = sampler.sample(rollout_copy(start, "bfloat16"), asked, len(asked))
        held_out = responses[STEPS * GROUP :]
        before = on_topic(start, held_out)
        for arm, options in ARMS.items():
            model = copy.deepcopy(start)
            accepted = train(model, responses, options)
            gain = on_topic(model, held_out) - before
            rows.append({"task": task, "arm": arm, "accepted": sum(accepted) / STEPS, "gain": gain})
    print(pd.DataFrame(rows).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
