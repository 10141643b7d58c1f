"""`etf_lora.initialize` with its defaults on two real texts, beside peft's own start.

distilgpt2 gets peft's default LoRA, and takes five AdamW steps at 0.001, each on two pieces of 32 tokens.
Loss is in nats, on six pieces from later in the text. Seeds are paired on their batches.

It needs HWBED_DATA.
"""

import copy
import os
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwbed.core.claims import mean_of
from hwbed.methods.etf_lora import initialize
from hwbed.methods.mixfp4.study.perplexity import text_windows, window_losses
from hwbed.methods.shared.language.records import read_records

MODEL = "distilbert/distilgpt2"
TEXTS = {"WikiText-2": "wikitext2/test.raw.txt", "XQuAD": "xquad-en/xquad.en.json"}
SEEDS, STEPS, BATCH, TOKENS, HELD_OUT, RATE = 3, 5, 2, 32, 6, 1e-3


def trained(base: Any, pieces: torch.Tensor, seed: int, *, frame: bool) -> Any:
    torch.manual_seed(seed)
    batches = pieces[torch.randperm(len(pieces))[: STEPS * BATCH]].split(BATCH)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(fan_in_fan_out=True)).eval()
    if frame:
        initialize(model, seed=seed)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], RATE)
    for batch in batches:
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    base, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    print("text", "untrained", "peft", "frame", "the frame's gain", sep="\t")
    for name, file in TEXTS.items():
        texts = dict.fromkeys(each.text for each in read_records(Path(os.environ["HWBED_DATA"], file)))
        early, late = np.array_split(text_windows(tokenizer, "\n".join(texts)[:150_000], TOKENS), 2)
        held_out = late[:: len(late) // HELD_OUT][:HELD_OUT]
        losses = np.empty((2, SEEDS))
        for frame, seed in np.ndindex(losses.shape):
            model = trained(base, torch.tensor(early), seed, frame=bool(frame))
            losses[frame, seed] = window_losses(model, held_out).mean()
        means = (f"{each.mean():.3f}" for each in (window_losses(base, held_out), *losses))
        print(name, *means, mean_of(losses[0] - losses[1]).text("+.3f"), sep="\t", flush=True)


if __name__ == "__main__":
    main()
