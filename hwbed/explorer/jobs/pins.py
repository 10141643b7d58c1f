"""Pinned set-ups side by side. One wins a figure only by more than the `compare` study's band."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.study import Metric
from hwbed.core.winners import TIE, leading_rivals
from hwbed.explorer.allowed import SETUP
from hwbed.explorer.job import MOST_PINS, Answer, Job
from hwbed.explorer.jobs.figures import Figure, mean_metrics
from hwbed.explorer.jobs.overview import priced_figures
from hwbed.serving.compare.contest import difference_band
from hwbed.serving.compare.study import STUDY as COMPARE


def pins_in(job: Job) -> list[dict[str, Any]]:
    pins = job.request.get("pins")
    if not isinstance(pins, list) or len(pins) > MOST_PINS or not all(isinstance(pin, dict) for pin in pins):
        raise InputError(f"expected up to {MOST_PINS} pinned set-ups.", key=("pins",))
    return pins


def _column(job: Job, pin: dict[str, Any]) -> Answer:
    sweep = job.sweep({"study": "serving", **job.gate.checked(SETUP, pin.get("setup") or {})})
    # The compare study's cell is the serving study's, and also tells which kernels a result rests on.
    outcomes = job.outcomes(replace(sweep, scenario=replace(sweep.scenario, study=COMPARE)))
    return {"metrics": mean_metrics(outcomes), "figures": priced_figures(outcomes, pin.get("price"))}


def _verdict(name: str, columns: list[Answer]) -> Answer | None:
    """Return who leads in a figure, and the gap within which they tie. Every set-up must have the figure."""
    if len(columns) < 2 or not all(name in column["figures"] for column in columns):
        return None
    figures: list[Figure] = [column["figures"][name] for column in columns]
    higher_is_better, gap = name.endswith("throughput"), TIE
    if band := max(figure.band for figure in figures):
        rows = pd.DataFrame([column["metrics"] for column in columns])
        gap = difference_band(rows, Metric(name, name, higher_is_better, band))
    leading = leading_rivals(np.array([figure.value for figure in figures]), higher_is_better, gap)
    return {"leaders": np.flatnonzero(leading), "band": gap}


def answer(job: Job) -> Answer:
    columns = []
    for index, pin in enumerate(pins_in(job)):
        try:
            columns.append(_column(job, pin))
        except InputError as error:
            message = str(error) if error.where else error.message
            raise type(error)(message, key=("pins", index, *error.key)) from error
    names = dict.fromkeys(name for column in columns for name in column["figures"])
    return {"columns": columns, "verdicts": {name: _verdict(name, columns) for name in names}}
