"""Refits the MoE training step to the published steps under HWBED_DATA, and scores it on models left out.

`python3 run.py reference moe-steps` runs this. It writes methods/moe/step/fitted.json.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from hwbed.methods.moe import simulate_step
from hwbed.methods.moe.step.published import published_steps
from hwbed.methods.moe.step.recipe import LayoutSetting
from hwbed.methods.moe.step.refit import Corpus, refitted, scored
from hwbed.methods.moe.step.timing import Tuning, fitted

FITTED = Path(__file__).resolve().parents[1] / "methods/moe/step/fitted.json"


def scores(steps: pd.DataFrame) -> dict[str, object]:
    error = steps["error"]
    shares = {
        "median error": error.abs().median(),
        "bias": error.median(),
        "in band": steps["covered"].mean(),
    }
    return {"steps": len(steps)} | {name: f"{share:.1%}" for name, share in shares.items()}


def remake(data: Path) -> None:
    published = list(published_steps(data))
    corpus = Corpus.of(published)
    steps = scored(corpus)
    found = refitted(corpus, steps)
    FITTED.write_text(json.dumps(found, indent=2) + "\n", encoding="utf-8")
    fitted.cache_clear()

    print(f"All {len(steps)} steps fit in memory. With each model left out of the fit, and of the band:")
    groups = [*steps.groupby("model"), *steps.groupby("gpu"), ("all", steps)]
    print(pd.DataFrame({name: scores(rows) for name, rows in groups}).T.to_string())
    print(f"The band is a factor of {found['band']} either way.")
    others = {
        "each family of models left out": corpus.held_out("family"),
        "each GPU left out": corpus.held_out("gpu"),
        "nothing fitted": corpus.log_errors(Tuning()),
        "nothing left out": corpus.log_errors(Tuning(**found["tuning"])),
    }
    for name, errors in others.items():
        print(f"Median error with {name}: {np.median(np.abs(np.expm1(errors))):.1%}")
    memory = (steps["predicted_gb"] / steps["measured_gb"] - 1).dropna()
    print(f"Peak memory, on {len(memory)} steps: {memory.min():+.0%} to {memory.max():+.0%}")

    gains = []
    for job, *_ in published:
        free = job.recipe.model_copy(update={"layout": LayoutSetting(), "micro_batch": None})
        given, searched = (
            simulate_step(each, job.model.experts_per_token) for each in (job, replace(job, recipe=free))
        )
        gains.append(1 - searched.seconds / given.seconds)
    print(
        f"The searched layout is simulated {np.median(gains):.0%} faster than the published, at the median."
    )
