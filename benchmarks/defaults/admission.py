"""The admission gate with its defaults, on the lengths of two real traces, beside first come, first served.

A request earns 0.05 for each input token and 0.4 for each output token. It uses its prompt's length and its
KV token-steps. Of two configurations, the second earns 0.8 as much and halves the KV. The budget covers half
of the traffic under the first. Rewards are over the fluid oracle's, and are means of five seeds.
Needs HWBED_DATA.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from hwbed import sim
from hwbed.methods import admission

TRACES = {"Mooncake": "mooncake_conversation_trace.jsonl", "arXiv summaries": "vidur_arxiv_summarization.csv"}


def trial(traffic: sim.Traffic) -> dict[str, float]:
    inputs, outputs = traffic.input_tokens.astype(float), traffic.output_tokens.astype(float)
    rewards, used = 0.05 * inputs + 0.4 * outputs, np.column_stack([inputs, (inputs + outputs / 2) * outputs])
    offers = {"full": (rewards, used), "lean": (0.8 * rewards, used * [1, 0.5])}
    budget = used.sum(axis=0) / 2
    best = len(traffic) * admission.fluid_oracle(offers, budget / len(traffic)).value
    earned = np.zeros(5)
    for seed in range(len(earned)):
        most = {"most_reward": rewards.max(), "most_consumption": used.max(axis=0)}
        gate = admission.Gate(list(offers), budget, len(traffic), seed=seed, **most)
        for row in range(len(traffic)):
            reward, use = (each[row] for each in offers[gate.choose()])
            earned[seed] += reward * gate.offer(reward, use)
    plain = []
    for own_rewards, own_use in offers.values():
        left, total = budget, 0.0
        for reward, use in zip(own_rewards, own_use, strict=True):
            if (use <= left).all():
                left, total = left - use, total + reward
        plain.append(total)
    return {"gate": earned.mean() / best, "first come, best configuration": max(plain) / best}


if __name__ == "__main__":
    folder = Path(os.environ["HWBED_DATA"], "traces")
    print(
        pd.DataFrame({name: trial(sim.read_trace(folder / file)) for name, file in TRACES.items()}).T.round(3)
    )
