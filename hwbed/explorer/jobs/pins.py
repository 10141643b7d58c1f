"""Pinned set-ups side by side. One wins a figure only by more than the `compare` study's band."""

from typing import Any

import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.study import Metric
from hwbed.core.winners import TIE, is_tie
from hwbed.explorer.allowed import SETUP
from hwbed.explorer.job import MOST_PINS, Answer, Job
from hwbed.explorer.jobs.figures import figures_of, means_of
from hwbed.explorer.jobs.overview import price_for
from hwbed.serving.compare.contest import difference_band
from hwbed.serving.compare.study import STUDY as COMPARE


def pins_in(job: Job) -> list[dict[str, Any]]:
    pins = job.request.get("pins")
    if not isinstance(pins, list) or len(pins) > MOST_PINS or not all(isinstance(pin, dict) for pin in pins):
        raise InputError(f"expected up to {MOST_PINS} pinned set-ups.", key=("pins",))
    return pins


def _column(job: Job, pin: dict[str, Any]) -> Answer:
    made = {"study": "serving", **job.gate.checked(SETUP, pin.get("setup") or {})}
    # The compare study's cell is the serving study's, and also tells which kernels a result rests on.
    outcomes = job.run(made, COMPARE.run)
    metrics = means_of(outcomes)[0] | {"kernels": outcomes[0].result.metrics["kernels"]}
    return {
        "metrics": metrics,
        "figures": figures_of(metrics, price_for(outcomes[0].settings, pin.get("price"))),
    }


def _gap(name: str, pair: list[Answer]) -> float:
    """Return the gap within which two set-ups tie. A third, however uncertain, does not widen it."""
    if not (band := max(column["figures"][name].band for column in pair)):
        return TIE
    return difference_band(
        pd.DataFrame([column["metrics"] for column in pair]), Metric(name, name, True, band)
    )


def _verdict(name: str, columns: list[Answer]) -> Answer | None:
    """Return who leads in a figure, and the widest gap within which they tie.

    A set-up is not cheap or quick for leaving requests unserved, so it leads only if all the others do too.
    """
    known = [at for at, column in enumerate(columns) if name in column["figures"]]
    if len(known) < 2:
        return None
    serving = [
        at for at in known if not (columns[at]["metrics"]["overloaded"] or columns[at]["metrics"]["failed"])
    ]
    values = {at: columns[at]["figures"][name].value for at in serving or known}
    best = (max if name.endswith("throughput") else min)(values, key=values.__getitem__)
    gaps = {at: _gap(name, [columns[best], columns[at]]) for at in values}
    leaders = [at for at in values if is_tie(values[at] / values[best] - 1, gaps[at])]
    return {"leaders": leaders, "band": max(gaps[at] for at in leaders)}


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
