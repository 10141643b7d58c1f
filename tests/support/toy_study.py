"""A study from outside hwbed, whose cells fail, wait or leave a mark on request."""

import os
import time
from pathlib import Path

import pandas as pd

from hwbed.core.settings import FileSetting, Settings
from hwbed.core.study import Metric, Result, Study, Summary


class Toy(Settings):
    x: int = 1
    fault: str = ""
    faulty_x: int | None = None
    marks: str = ""
    """A folder. Each cell logs itself there, and from x = 3 on waits while it has a file named `hold`."""
    file: FileSetting | None = None


def run(toy, context):
    if toy.marks:
        with Path(toy.marks, "ran").open("a") as log:
            log.write(f"{toy.x} {os.getpid()} {os.getppid()}\n")
        while toy.x >= 3 and Path(toy.marks, "hold").exists():
            time.sleep(0.02)
    fault = toy.fault if toy.faulty_x in (None, toy.x) else ""
    if fault == "raise":
        raise RuntimeError("the toy broke")
    if fault == "die":
        os._exit(1)
    context.progress(0.5)
    return Result(
        metrics={"square": toy.x**2, "draw": context.rng("draw").random()},
        tables={"steps": pd.DataFrame({"step": [1, 2]})},
        files={"note.txt": context.path(toy.file).read_bytes() if toy.file else str(toy.x).encode()},
        checks={"The toy is sound": fault != "check"},
        warnings=[f"It read {toy.file.path}."] if toy.file else [],
    )


def where(work, context):
    return Result({"square": 0, "process": os.getpid(), "time": time.time()})


def summarize(outcomes):
    if outcomes[0].settings.fault == "summary":
        raise RuntimeError("no summary")
    return Summary(f"<b>{len(outcomes)}</b> cells ran.")


STUDY = Study(Toy, run, summarize, "measured", metrics=[Metric("square", "Square", higher_is_better=True)])
