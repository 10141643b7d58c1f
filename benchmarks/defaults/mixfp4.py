"""`emu.quantize_model` in MixFP4, with its defaults, on two real texts, beside NVFP4 and no rounding.

The model is distilgpt2, and only weights are rounded. Each text gives 16 evenly spaced windows of 128
tokens. The figures are emulated, and brackets hold 95% intervals over the windows.

It needs HWBED_DATA.
"""

import copy
import os
from pathlib import Path

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwbed import emu
from hwbed.methods.mixfp4.study.perplexity import paired_change, text_windows, window_losses
from hwbed.methods.shared.language.records import read_records

MODEL = "distilbert/distilgpt2"
TEXTS = {"GSM8K": "gsm8k/test.jsonl", "XQuAD": "xquad-en/xquad.en.json"}
WINDOWS, TOKENS = 16, 128


def main() -> None:
    base, tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    models = [base, copy.deepcopy(base), copy.deepcopy(base)]
    emu.quantize_model(models[1], "mixfp4")
    emu.quantize_model(models[2], "nvfp4")
    print("text", "perplexity", "mixfp4", "nvfp4", "mixfp4 against nvfp4", sep="\t")
    for name, file in TEXTS.items():
        records = read_records(Path(os.environ["HWBED_DATA"], file))
        texts = dict.fromkeys(each.text or f"{each.question}\n{each.answer}" for each in records)
        windows = text_windows(tokenizer, "\n\n".join(texts), TOKENS)
        chosen = windows[:: len(windows) // WINDOWS][:WINDOWS]
        plain, mixed, nv = (window_losses(model, chosen) for model in models)
        changes = paired_change(mixed, plain), paired_change(nv, plain), paired_change(mixed, nv)
        print(name, f"{np.exp(plain.mean()):.2f}", *changes, sep="\t", flush=True)


if __name__ == "__main__":
    main()
