"""The `moe-top-k` study's figures."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.patches import Rectangle

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.fit import Fit, noise_ratio
from hwbed.methods.moe.step.timing import PARTS
from hwbed.methods.moe.study.choice import Choice
from hwbed.methods.moe.study.tables import training_table
from hwbed.methods.moe.study.training import MAIN, PLAIN_GATE

_K = "K, experts per token"
_GREY = "#555555"
_PART_COLOURS = (*plotting.COLOURS, "#882255")


def charts(choice: Choice) -> Iterator[Chart]:
    if choice.offers:
        if bound := choice.constants.bound:
            yield from (_best_k(choice, bound), _crossover(choice, bound))
        yield from (_sensitivity(choice), _step(choice))
    if choice.evidence.is_trained and choice.evidence.chosen_runs:
        yield _training(choice)
    if fit := choice.evidence.fit:
        yield _fit(fit)


def _k_axis(axes: Axes, most: int, which: str = "x") -> None:
    powers = [2**power for power in range(int(most).bit_length())]
    plotting.log_scale(axes, which, powers[::2] if most > 2048 else powers)


def _best_k(choice: Choice, bound: Bound) -> Chart:
    own, job = choice.settings.model.experts_per_token, choice.offers[0].job
    columns = ["hours", "dollars"] if choice.cheapest else ["hours"]
    figure, grid = plotting.panels(1, 1 + len(columns), width=3.1, sharex=True)
    ks, best = np.arange(1, bound.experts + 1), choice.flops_k(bound)
    flops = bound.steps_to_match(ks, own) * (job.fixed_cost + ks) / (job.fixed_cost + own)
    grid[0, 0].plot(ks, flops, color=_GREY)
    grid[0, 0].plot(best, flops[best - 1], "*", color=_GREY, markersize=11)
    grid[0, 0].set(title="By FLOPs", ylabel=f"FLOPs, over those at K = {own}")
    for axes, column in zip(grid[0, 1:], columns, strict=True):
        axes.set(title="By time" if column == "hours" else "By cost", ylabel=column.capitalize())
        for index, offer in enumerate(choice.offers):
            style = plotting.line_style(index, markers=False)
            axes.plot(offer.by_k[column], label=offer.cluster.name, **style)
            axes.plot(offer.k, offer.best[column], "*", color=style["color"], markersize=11)
    for axes in grid.flat:
        axes.axvline(own, color=_GREY, linewidth=0.8, linestyle=":")
        axes.set_xlabel(_K)
        _k_axis(axes, bound.experts)
        plotting.log_scale(axes, "y")
    plotting.legend_above(figure, 3)
    caption = (
        "What it takes to reach the same bound at each K. Stars mark K*, and the dotted line the model's "
        "own K. Each K has its own fastest layout, so a line can bend."
    )
    return Chart("best_k", caption, figure)


def _crossover(choice: Choice, bound: Bound) -> Chart:
    figure, panels = plotting.wrapped_panels(len(choice.offers), width=3.5, height=2.9)
    maps = [offer.crossover(bound) for offer in choice.offers]
    ks = np.concatenate([each.to_numpy() for each in maps], axis=None)
    norm = LogNorm(ks.min(), 1.01 * ks.max())
    for axes, offer, best in zip(panels, choice.offers, maps, strict=True):
        axes.imshow(best, origin="lower", aspect="auto", cmap="cividis", norm=norm)
        for (row, column), k in np.ndenumerate(best.to_numpy()):
            colour = "black" if norm(float(k)) > 0.55 else "white"
            axes.text(column, row, k, ha="center", va="center", color=colour, fontsize=8)
        if link := offer.job.gpu.link:
            x = best.columns.to_numpy().tolist().index(link.bandwidth_gb_s)
            y = list(best.index).index(offer.job.step_tokens)
            axes.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, fill=False, color="#D55E00", lw=2))
        axes.set_xticks(range(best.shape[1]), [f"{each:g}" for each in best.columns])
        axes.set_yticks(range(best.shape[0]), [f"{each:,}" for each in best.index])
        axes.set(title=offer.cluster.name, xlabel="Link bandwidth (GB/s)", ylabel="Tokens in a step")
        axes.grid(visible=False)
    caption = (
        f"K* by time, against the link and the batch; by FLOPs it is {choice.flops_k(bound)} "
        "everywhere. The box is the cluster as given. Each link keeps the cluster's latency and network, "
        "and each square has its own layout but the same constants."
    )
    return Chart("crossover", caption, figure)


def _sensitivity(choice: Choice) -> Chart:
    figure, grid = plotting.panels(1, 1, width=6, height=3)
    axes, experts = grid[0, 0], choice.settings.model.expert_count
    ratios = np.geomspace(0.05 / experts, 4, 200)
    bounds = [Bound(1, ratio, experts) for ratio in ratios]
    axes.plot(ratios, [choice.flops_k(bound) for bound in bounds], color=_GREY, label="by FLOPs")
    for index, offer in enumerate(choice.offers):
        ks = [offer.k_for(bound) for bound in bounds]
        axes.plot(ratios, ks, label=offer.cluster.name, **plotting.line_style(index, markers=False))
    ends = ratios[0], ratios[-1]
    if used := choice.constants.bound:
        ratio = np.clip(noise_ratio(used), *ends)
        axes.axvline(ratio, color="black", linewidth=1, linestyle=":", label="b/a in use")
        allowed = [noise_ratio(each) for each in choice.constants.readings.values()]
        low, high = np.clip([min(allowed), max(allowed)], *ends)
        axes.axvspan(low, high, color="black", alpha=0.07, linewidth=0, label="what it may be")
    axes.set(xlabel="b/a", ylabel="K*")
    plotting.log_scale(axes, "x", [10.0**power for power in range(int(np.log10(ends[0])), 1)])
    _k_axis(axes, experts, "y")
    plotting.legend(axes, fontsize=7.5)
    caption = (
        "How far the answer depends on the constants: K* by FLOPs, and by time on each cluster, for any b/a."
    )
    return Chart("sensitivity", caption, figure)


def _step(choice: Choice) -> Chart:
    figure, panels = plotting.wrapped_panels(len(choice.offers), width=3.1, sharey=True)
    for axes, offer in zip(panels, choice.offers, strict=True):
        steps = offer.by_k
        shares = [100 * steps[f"{part}_s"] / steps["step_s"] for part in PARTS]
        names = [part.replace("_to_", "-to-").replace("_", " ") for part in PARTS]
        axes.stackplot(steps.index, shares, labels=names, colors=_PART_COLOURS)
        axes.set(title=offer.cluster.name, xlabel=_K, ylabel="Share of a step (%)", ylim=(0, 100), xmargin=0)
        _k_axis(axes, steps.index.max())
    plotting.legend_above(figure, 5 if len(panels) > 1 else 3)
    caption = (
        "Where a step's time goes, in each K's fastest layout. Waiting is for a GPU with more tokens or a "
        "slower pace, and host for kernels to be launched."
    )
    return Chart("step", caption, figure)


def _training(choice: Choice) -> Chart:
    table, training = training_table(choice), choice.settings.training
    budgets = list(table.groupby("Equal", sort=False))
    figure, panels = plotting.wrapped_panels(len(budgets), sharey=True)
    for axes, (budget, rows) in zip(panels, budgets, strict=True):
        for index, (rates, own) in enumerate(rows[rows["Arm"] == MAIN].groupby("Rates")):
            label = "one shared rate" if rates == "shared" else "a rate tuned for each K"
            style = plotting.line_style(index)
            axes.errorbar(own["K"], own["Validation loss"], own["± (95%)"].fillna(0), label=label, **style)
        if len(plain := rows[rows["Arm"] == PLAIN_GATE].nsmallest(1, "Validation loss")):
            style, label = plotting.line_style(2) | {"markersize": 6}, "K = 1 with the plain gate"
            axes.errorbar(
                plain["K"], plain["Validation loss"], plain["± (95%)"].fillna(0), label=label, **style
            )
        axes.set(title=f"Equal {budget!s}".replace("flops", "FLOPs"), xlabel=_K, ylabel="Validation loss")
        plotting.log_scale(axes, "x", sorted(rows["K"].unique()))
    plotting.legend_above(figure, 2)
    caption = (
        f"The small model, trained here with {training.experts} experts. Bars are 95% intervals over seeds; "
        "the claims compare within each seed."
    )
    return Chart("training", caption, figure)


def _fit(fit: Fit) -> Chart:
    figure, grid = plotting.panels(1, 1, width=5.5, height=3)
    axes, points = grid[0, 0], fit.points
    ks = np.geomspace(points["k"].min(), points["k"].max())
    axes.plot(ks, fit.bound.at_steps(ks, 1), color=_GREY, label="the bound")
    observed = (points["observed"] - fit.floor) * np.sqrt(points["steps"])
    held_out = (points["held_out"] - fit.floor) * np.sqrt(points["steps"])
    runs = axes.scatter(points["k"], observed, c=points["steps"], cmap="cividis", label="runs")
    axes.plot(points["k"], held_out, "x", color=plotting.COLOURS[1], label="predicted with this K held out")
    figure.colorbar(runs, label="T, steps")
    name = "Mean squared gradient" if fit.quantity == "gradient" else "Loss above its floor"
    axes.set(xlabel=_K, ylabel=f"{name} × √T")
    plotting.log_scale(axes, "x", sorted(points["k"].unique()))
    plotting.legend(axes, fontsize=7.5)
    caption = (
        "The fit to the runs. If the bound were tight, runs of every length T would lie on the line. "
        f"A held-out K is missed by {fit.held_out_error:.1%}, and by {fit.blind_error:.1%} when K is ignored."
    )
    return Chart("fit", caption, figure)
