"""The hardware view's figure: each GPU's price for the two jobs, and the crossover as the batch grows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hwbed.core.display import plotting
from hwbed.methods.shared.hardware_view.payoff import Payoff, dollars, duration

CAPTION = (
    "Above: the job on each GPU, with its 90% band. Below: the same steps at other batches, each line for as "
    "long as they fit. The dotted lines mark the scenario's batch, and `hardware.worth`."
)


def _bars(axes: Axes, payoff: Payoff, is_priced: bool) -> None:
    jobs, terms = payoff.jobs, payoff.terms
    names = (
        ("price", "low_price", "high_price", "baseline_price")
        if is_priced
        else ("seconds", "low_s", "high_s", "baseline_s")
    )
    own, low, high, theirs = (jobs[name].where(jobs["gpus"].notna()) for name in names)
    places = pd.Series(range(len(jobs)))
    band: Any = [own - low, high - own]
    axes.barh(places - 0.19, own, 0.38, color="#44546a", label=terms.method)
    axes.errorbar(own, places - 0.19, xerr=band, fmt="none", ecolor="black", linewidth=0.8)
    axes.barh(places + 0.19, theirs, 0.38, color="#c4c4c4", label=terms.baseline)
    for place, (_, job) in enumerate(jobs.iterrows()):
        if pd.isna(own[place]):
            text, end = "does not fit" if pd.isna(job["gpus"]) else "no price", 0
        else:
            text, end = duration(job["seconds"]), high[place]
            text = f"{dollars(job['price'])}, {text}" if is_priced else text
        axes.text(end, place - 0.19, f" {text}", va="center", fontsize=8)
    labels = [payoff.place(job) if job["gpus"] > 1 else job["gpu"] for _, job in jobs.iterrows()]
    axes.set_yticks(places, labels)
    widest = pd.concat([high, theirs]).max()
    axes.set(xlim=(0, 1.4 * widest if widest > 0 else 1), ylim=(len(jobs) - 0.4, -0.6))
    axes.set_xlabel("Price of the job ($)" if is_priced else "Time of the job (s)")
    axes.grid(visible=False, axis="y")
    plotting.legend(axes, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)


def _overheads(axes: Axes, payoff: Payoff, crossover: pd.DataFrame) -> None:
    for style, _, curve in _curves(payoff, crossover):
        axes.plot(curve["batch"], 100 * curve["overhead"], **style)
    axes.axhline(100 * payoff.hardware.worth, color="#555555", linewidth=0.8, linestyle=":")
    axes.set(ylabel="Break-even gain (%)", title="Where the overhead matters")
    if crossover["overhead"].min() > 0 and crossover["overhead"].max() > 20 * crossover["overhead"].min():
        plotting.log_scale(axes, "y")


def _prices(axes: Axes, payoff: Payoff, crossover: pd.DataFrame, is_priced: bool) -> None:
    for style, gpu, curve in _curves(payoff, crossover):
        same_work = curve["price" if is_priced else "seconds"] * payoff.terms.batch / curve["batch"]
        axes.plot(curve["batch"], same_work, label=gpu, **style)
    axes.set_ylabel("Price for as much work ($)" if is_priced else "Time for as much work (s)")
    axes.set_title(f"Which GPU is {'cheapest' if is_priced else 'fastest'}")
    plotting.log_scale(axes, "y")
    axes.yaxis.set_major_formatter(lambda value, _: np.format_float_positional(value, 12, trim="-"))


def _curves(payoff: Payoff, crossover: pd.DataFrame) -> Iterator[tuple[Any, Any, pd.DataFrame]]:
    order = list(payoff.jobs["gpu"])
    for gpu, curve in crossover.groupby("gpu", sort=False):
        yield plotting.line_style(order.index(gpu)), gpu, curve


def figure_of(payoff: Payoff, crossover: pd.DataFrame) -> Figure:
    is_priced, height = bool(payoff.jobs["price"].notna().any()), 0.9 + 0.3 * len(payoff.jobs)
    if crossover["batch"].nunique() < 2:
        figure = Figure(figsize=(7.6, height + 0.3), layout="constrained")
        _bars(figure.subplots(), payoff, is_priced)
        return figure
    lower = 2.9 + 0.2 * -(-len(payoff.jobs) // 4)
    figure = Figure(figsize=(7.6, height + lower), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=(height, lower), squeeze=False).flat
    _bars(above.subplots(), payoff, is_priced)
    has_overhead = crossover["overhead"].notna().any()  # A baseline that needs no GPU gives none.
    panels = below.subplots(1, 2 if has_overhead else 1, squeeze=False)[0]
    if has_overhead:
        _overheads(panels[0], payoff, crossover)
    _prices(panels[-1], payoff, crossover, is_priced)
    for axes in panels:
        axes.axvline(payoff.terms.batch, color="#555555", linewidth=0.8, linestyle=":")
        axes.set_xlabel(payoff.terms.batch_key)
        plotting.log_scale(axes, "x", sorted(set(crossover["batch"])))
    below.legend(
        panels[-1].lines[: crossover["gpu"].nunique()],
        list(crossover["gpu"].unique()),
        loc="outside upper center",
        ncols=4,
    )
    return figure
