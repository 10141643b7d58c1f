"""The Fatigue monitor's default alert on two models, beside the published one and an entropy threshold.

Each model is made to write sound text (GSM8K's worked answers, XQuAD's paragraphs) and loops (the start of
such a paragraph, over and over). It also answers GSM8K's questions greedily; one of those replies counts as
a loop if half its token trigrams are repeats. The plain baseline alerts when the mean entropy of five
probes is under 1 nat. Each figure is the number of texts in which the alert ever came on.

The default alert depends on tokens alone, so it is also run, with no model, on every answer and paragraph,
on DetailMaster's long image prompts, and on pieces of Python's own source.

It needs HWBED_DATA.
"""

import argparse
import inspect
import json
import os
import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hwbed.methods import fatigue
from hwbed.methods.fatigue.loops import LOOP_ON, LoopMeter
from hwbed.methods.shared.language.decoding import left_padded
from hwbed.methods.shared.language.model import prompt_tokens
from hwbed.methods.shared.language.records import read_records

MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXTS, TOKENS = 12, 80
LOW_ENTROPY = 1.0


def alerts(model: Any, prompts: Sequence[list[int]], forced: Sequence[list[int]]) -> pd.DataFrame:
    """Return a row for each prompt. The first rows write the `forced` replies, and the rest their own."""
    tokens, mask = left_padded(prompts, model.device)
    script, rows = torch.tensor(forced), torch.arange(len(forced))

    def force(written: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores = scores.clone()
        scores[rows, script[:, written.shape[1] - tokens.shape[1]]] = torch.inf
        return scores

    with fatigue.Monitor(model) as monitor:
        model.generate(
            tokens, attention_mask=mask, max_new_tokens=TOKENS, logits_processor=[force], pad_token_id=0
        )
    table = monitor.table()
    entropy = table.groupby("row")["entropy"].transform(lambda own: own.rolling(5).mean())
    on = {
        "default": table["alert"],
        "published": fatigue.PUBLISHED.score(table)["alert"],
        "low entropy": entropy < LOW_ENTROPY,
    }
    found = pd.DataFrame(on).groupby(table["row"]).any()
    ends = table.groupby("row")["step"].max()
    replies = monitor.output[:, tokens.shape[1] :]
    return found.assign(repetition=[fatigue.repetition(replies[row, :end]) for row, end in ends.items()])


def trial(name: str, data: Path) -> pd.DataFrame:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def encoded(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])

    problems = read_records(data / "gsm8k/test.jsonl")
    problems = [each for each in problems if len(each.question) < 200 and len(encoded(each.answer)) >= TOKENS]
    questions = [prompt_tokens(tokenizer, f"{each.question}\n") for each in problems[:TEXTS]]
    texts = dict.fromkeys(each.text for each in read_records(data / "xquad-en/xquad.en.json"))
    paragraphs = [each for each in map(encoded, texts) if len(each) >= 8 + TOKENS][::15][:TEXTS]
    starts = [each[:8] for each in paragraphs]
    forced = {
        "GSM8K answers": [encoded(each.answer) for each in problems[:TEXTS]],
        "XQuAD paragraphs": [each[8:] for each in paragraphs],
        "forced loops": [each[8 : 9 + 2 * index] * TOKENS for index, each in enumerate(paragraphs)],
    }
    replies = [reply[:TOKENS] for own in forced.values() for reply in own]
    prose = alerts(model, starts * 2, replies[TEXTS:])
    sums = alerts(model, questions * 2, replies[:TEXTS])
    own = ["own replies that loop" if each >= 0.5 else "own other replies" for each in sums["repetition"]]
    found = pd.concat(
        [
            prose.assign(text=["XQuAD paragraphs"] * TEXTS + ["forced loops"] * TEXTS),
            sums.assign(text=["GSM8K answers"] * TEXTS + own[TEXTS:]),
        ]
    )
    return found.drop(columns="repetition").assign(texts=1).groupby("text").sum()


def false_alerts(name: str, data: Path) -> dict[str, str]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = json.loads((data / "detailmaster/mini_200.json").read_text())
    sets = {
        "GSM8K answers": [each.answer for each in read_records(data / "gsm8k/test.jsonl")],
        "XQuAD paragraphs": list({each.text for each in read_records(data / "xquad-en/xquad.en.json")}),
        "DetailMaster prompts": [each["polished_prompt"] for each in prompts],
    }
    for module in (argparse, tarfile):
        code = inspect.getsource(module)
        sets[f"{module.__name__}.py"] = [code[start : start + 1000] for start in range(0, len(code), 1000)]
    counts = {}
    for title, texts in sets.items():
        alerted = 0
        for tokens in tokenizer(texts, add_special_tokens=False)["input_ids"]:
            meter = LoopMeter()
            alerted += any(meter.update([token]) >= LOOP_ON for token in tokens)
        counts[title] = f"{alerted} of {len(texts):,}"
    return counts


def main() -> None:
    data = Path(os.environ["HWBED_DATA"])
    for name in MODELS:
        print(name, trial(name, data), false_alerts(name, data), sep="\n", flush=True)


if __name__ == "__main__":
    main()
