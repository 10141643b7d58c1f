"""The `eco-moe` study's figures."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from hwbed.core.claims import mean_of
from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.eco_moe.study.claims import by_set
from hwbed.methods.eco_moe.study.settings import BRIEFER, DEMO_ARMS, FIXED_ARMS
from hwbed.methods.shared.experiment.comparison import lead

_PARTS = {"root": plotting.COLOURS[0], "limb": plotting.COLOURS[1], "ground": "#999999"}
_HALF_TURN = np.linspace(-np.pi / 2, np.pi / 2, 9)
_MOST_BODIES = 5
_STAGES = 6


def _first(table: pd.DataFrame, *keys: str) -> pd.DataFrame:
    """Keep the rows that share the first row's keys."""
    return table[(table[list(keys)] == table[list(keys)].iloc[0]).all(axis=1)]


def _draw(axes: Axes, strokes: pd.DataFrame, x: float = 0, z: float = 0) -> None:
    start, end = (strokes[[f"x{i}", f"z{i}"]].to_numpy() @ [1, 1j] + x + 1j * z for i in (0, 1))
    caps = strokes["radius"].to_numpy()[:, None] * np.exp(1j * (np.angle(end - start)[:, None] + _HALF_TURN))
    outlines = np.hstack([end[:, None] + caps, start[:, None] - caps])
    colours = [_PARTS[part] for part in strokes["piece"]]
    shapes = list(np.stack([outlines.real, outlines.imag], -1))
    axes.add_collection(PolyCollection(shapes, facecolors=colours, edgecolors="white", lw=0.3, alpha=0.9))


def _extent(strokes: pd.DataFrame, axis: str) -> tuple[float, float]:
    ends, radius = strokes[[f"{axis}0", f"{axis}1"]].to_numpy(), strokes[["radius"]].to_numpy()
    return float((ends - radius).min()), float((ends + radius).max())


def bodies(strokes: pd.DataFrame) -> Chart:
    run = _first(strokes, "terrain", "arm", "repeat")
    rows = {f"{name}\ngeneration": run[run["group"] == name].groupby("place") for name in ("first", "last")}
    shown = strokes[strokes["arm"].isin([run["arm"].iloc[0], *DEMO_ARMS])]
    demos_last = shown.sort_values("arm", key=lambda arms: arms.isin(DEMO_ARMS), kind="stable")
    for (terrain, arm), own in demos_last.groupby(["terrain", "arm"], sort=False):
        if len(demo := own[own["group"] == "demo"]) and "the demo" not in rows:
            rows["the demo"] = _first(demo, "repeat").groupby("repeat")
        rows[f"champions:\n{arm}, {terrain}"] = own[own["group"] == "champion"].groupby("repeat")
    width, height = 1.12 * np.ptp(_extent(strokes, "x")), 1.15 * _extent(strokes, "z")[1]
    figure, grid = plotting.panels(1, 1, width=8, height=min(1.3 * height / width, 1.2) * len(rows))
    axes = grid[0, 0]
    for row, groups in enumerate(rows.values()):
        axes.axhline(-row * height, color="#cccccc", lw=0.6)
        for place, (_, body) in zip(range(_MOST_BODIES), groups, strict=False):
            _draw(axes, body, (place + 0.5) * width, -row * height)
    axes.set(xlim=(0, _MOST_BODIES * width), ylim=((0.9 - len(rows)) * height, height))
    axes.set(aspect="equal", anchor="E", xlabel="Metres")
    axes.set_yticks((0.3 - np.arange(len(rows))) * height, list(rows))
    axes.grid(visible=False)
    caption = "Bodies at rest, facing right: designs of the first run, and the champion of each seed."
    return Chart("bodies", caption, figure)


def gait(runs: pd.DataFrame, strokes: pd.DataFrame) -> Chart:
    walks = []
    for _, own in runs.groupby("terrain"):
        seeds = _first(own, "arm").sort_values("champion_m")[["terrain", "arm", "repeat"]]
        walks.append(strokes.merge(seeds.iloc[[(len(seeds) - 1) // 2]]))
    figure, grid = plotting.panels(2 * len(walks), 1, width=8, height=1.25)
    for walk, (whole, close) in zip(walks, grid.reshape(-1, 2), strict=True):
        robot, ground = walk[walk["piece"] != "ground"], walk[walk["piece"] == "ground"]
        (left, right), top = _extent(robot, "x"), _extent(robot, "z")[1]
        _draw(whole, ground, -left)
        taken: list[tuple[float, float]] = []
        for time, frame in robot[robot["view"] == "walk"].groupby("time_s"):
            low, high = _extent(frame, "x")
            if all(high < start or low > end for start, end in taken):
                taken.append((low, high))
                _draw(whole, frame, -left)
                whole.text((low + high) / 2 - left, 1.05 * top, f"{time!s} s", ha="center", fontsize=8)
        whole.set(xlim=(-0.2, max(right - left, 9 * top)), xlabel="Metres")
        whole.set_title(f"On {walk['terrain'].iloc[0]!s} ground", loc="left")
        stride = dict(list(robot[robot["view"] == "stride"].groupby("time_s")))
        width = 1.05 * max(np.ptp(_extent(frame, "x")) for frame in stride.values())
        for place, frame in enumerate(stride.values()):
            low, high = _extent(frame, "x")
            scene = pd.concat([ground[ground["x0"].between(low, high)], frame])
            _draw(close, scene, place * width - (low + high) / 2)
        close.set_xticks(width * np.arange(len(stride)), [f"{time!s} s" for time in stride])
        close.set_xlim(-0.6 * width, (len(stride) - 0.4) * width)
        for axes in (whole, close):
            axes.set(aspect="equal", ylim=(0, 1.25 * top), yticks=[])
            axes.spines["left"].set_visible(False)
            axes.grid(visible=False)
    caption = (
        "The first arm's median champion, on its median of 7 fresh walks. Under each are successive steps."
    )
    return Chart("gait", caption, figure)


def _curves(axes: Axes, robots: pd.DataFrame, measure: str, arms: list[str]) -> None:
    """Plot each arm's mean over new designs and seeds, against the share of its budget."""
    for arm, own in robots[~robots["elite"]].groupby("arm", sort=False):
        if (means := own.groupby("generation")[measure].mean()).any():
            style = plotting.line_style(arms.index(str(arm)))
            style.update(linewidth=1.4, markersize=3.5)
            axes.plot((means.index + 1) / len(means), means, label=arm, **style)
    axes.set(xlabel="Share of the episodes spent", xlim=(0, 1.03))


def distances(runs: pd.DataFrame, robots: pd.DataFrame) -> Chart:
    arms, terrains = list(runs["arm"].unique()), runs["terrain"].unique()
    figure, grid = plotting.panels(len(terrains), 2, width=4, height=2.5)
    for terrain, (curves, champions) in zip(terrains, grid, strict=True):
        _curves(curves, robots[robots["terrain"] == terrain], "fitness_m", arms)
        curves.set(title=f"New designs on {terrain} ground", ylabel="Unshaped fitness (m)")
        for arm, own in runs[runs["terrain"] == terrain].groupby("arm", sort=False):
            colour = plotting.line_style(arms.index(arm))["color"]
            champions.barh(arm, own["champion_m"].mean(), color=colour, alpha=0.35, height=0.65)
            champions.plot(own["champion_m"], own["arm"], "o", color=colour)
        champions.set(title="Champions on fresh seeds", xlabel="Distance (m)")
        champions.yaxis.set_inverted(True)
    plotting.legend_above(figure)
    return Chart("distances", "Lines and bars are means over seeds, and each dot is a seed.", figure)


def fixed_bodies(rounds: pd.DataFrame, each_body: pd.DataFrame) -> Chart:
    figure, ((curves, leads, pairs),) = plotting.panels(1, 3, width=3.1, height=2.8)
    for index, arm in enumerate(FIXED_ARMS):
        means = rounds[rounds["arm"] == arm].groupby("round")["distance_m"].mean()
        curves.plot(means, label=arm, **plotting.line_style(index, markers=False))
    curves.set(title="Learning", xlabel="Round", ylabel="Distance (m)")
    grey = {"color": "#555555", "lw": 0.9}
    rounds = by_set(rounds[rounds["arm"] != BRIEFER])
    for _, stage in rounds.groupby((rounds["round"] - 1) * _STAGES // rounds["round"].max()):
        sets = stage.groupby(["repeat", "arm"])["distance_m"].mean().reset_index()
        gain, middle = mean_of(lead(sets, "distance_m", "mixture", "single")), stage["round"].mean()
        leads.plot([middle] * 3, gain[:3], "o-", markevery=[0], color=plotting.COLOURS[0])
    leads.axhline(0, **grey)
    leads.set(title="The mixture's lead", xlabel="Round", ylabel="Metres, with 95% intervals")
    both = each_body.pivot(index=["repeat", "set", "body"], columns="arm", values="distance_m")
    both = both.reindex(columns=["single", "mixture"])
    pairs.scatter(both["single"], both["mixture"], s=8, lw=0, alpha=0.6, color=plotting.COLOURS[0])
    pairs.axline((0, 0), slope=1, **grey)
    pairs.set(title="Each body, at the end", xlabel="Single (m)", ylabel="Mixture (m)")
    plotting.legend_above(figure)
    caption = "The same bodies under each controller. The mixture walks a body above the diagonal farther."
    return Chart("fixed_bodies", caption, figure)


def steering(robots: pd.DataFrame, arms: list[str]) -> Chart:
    figure, grid = plotting.panels(1, robots["terrain"].nunique(), width=4)
    for axes, (terrain, own) in zip(grid[0], robots.groupby("terrain"), strict=True):
        _curves(axes, own, "from_demo", arms)
        axes.set(title=f"On {terrain} ground", ylabel="Distance from the demo's latent", ylim=(0, None))
    plotting.legend_above(figure)
    return Chart("steering", "How far new designs lie from the demo, on average over seeds.", figure)


def charts(runs: pd.DataFrame, tables: Mapping[str, pd.DataFrame]) -> Iterator[Chart]:
    robots = tables["robots"]
    yield distances(runs, robots)
    yield bodies(tables["body_strokes"])
    yield gait(runs, tables["gait_strokes"])
    steered = robots["terrain"].isin(runs.loc[runs["arm"].isin(DEMO_ARMS), "terrain"])
    if steered.any():
        shown = robots[steered & robots["arm"].isin(["mixture", *DEMO_ARMS])]
        yield steering(shown, list(runs["arm"].unique()))
