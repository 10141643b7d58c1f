"""A study from outside hwbed, whose cells fail on request."""

import os
import time

import pandas as pd

from hwbed.core.settings import Settings
from hwbed.core.study import Metric, Result, Study, Summary


class Toy(Settings):
    x: int = 1
    fault: str = ""


def run(toy, context):
    if toy.fault == "raise":
        raise RuntimeError("the toy broke")
    if toy.fault == "die":
        os._exit(1)
    context.progress(0.5)
    return Result(
        metrics={"square": toy.x**2, "draw": context.rng("draw").random()},
        tables={"steps": pd.DataFrame({"step": [1, 2]})},
        files={"note.txt": str(toy.x).encode()},
        checks={"The toy is sound": toy.fault != "check"},
    )


def where(work, context):
    return Result({"square": 0, "process": os.getpid(), "time": time.time()})


def summarize(outcomes):
    if outcomes[0].settings.fault == "summary":
        raise RuntimeError("no summary")
    return Summary(f"<b>{len(outcomes)}</b> cells ran.")


STUDY = Study(Toy, run, summarize, "measured", metrics=[Metric("square", "Square", higher_is_better=True)])
