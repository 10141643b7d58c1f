"""The `eco-moe` study's figures."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from scipy.special import softmax

from hwbed.core.display import plotting
from hwbed.core.study import Chart
from hwbed.methods.eco_moe.study.settings import DEMO_ARMS

_PARTS = {"root": plotting.COLOURS[0], "limb": plotting.COLOURS[1], "ground": "#999999"}
_HALF_TURN = np.linspace(-np.pi / 2, np.pi / 2, 9)
_MOST_BODIES = 5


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


def experts(robots: pd.DataFrame, gates: pd.DataFrame) -> Chart:
    run = _first(robots, "terrain", "arm", "repeat").query("not elite")
    gate = gates.merge(run[["terrain", "arm", "repeat"]].head(1))
    latents, weight = run.filter(regex="^z_").to_numpy(), gate.filter(regex="^z_").to_numpy()
    colours = to_rgba_array([plotting.line_style(k)["color"] for k in range(len(gate))])
    centre = latents.mean(0)
    plane = np.linalg.svd(latents - centre, full_matrices=False)[2][:2]
    points = (latents - centre) @ plane.T
    low, high = points.min(0) - 0.5, points.max(0) + 0.5
    mesh = np.stack(np.meshgrid(*np.linspace(low, high, 80).T), -1)

    def blend(z: np.ndarray) -> np.ndarray:
        return np.asarray(softmax(z @ weight.T + gate["bias"].to_numpy(), axis=-1) @ colours).clip(0, 1)

    figure, ((space, use, entropy),) = plotting.panels(1, 3, width=3.2, height=3)
    extent = (low[0], high[0], low[1], high[1])
    space.imshow(blend(centre + mesh @ plane), extent=extent, origin="lower", alpha=0.35, aspect="auto")
    sizes = 6 + 34 * run["generation"] / max(run["generation"].max(), 1)
    space.scatter(*points.T, c=blend(latents), s=sizes, edgecolors="black", linewidths=0.3)
    space.set(title="The final gate", xlabel="First principal axis of z", ylabel="Second axis")
    space.grid(visible=False)
    shares = run.groupby("generation")[[f"w_{k}" for k in range(len(gate))]].mean()
    use.stackplot(shares.index + 1, shares.to_numpy().T, colors=colours)
    use.set(title="Each expert's use", xlabel="Generation", ylabel="Mean gate weight", ylim=(0, 1))
    use.margins(x=0)
    for index, ((terrain, arm), own) in enumerate(robots.groupby(["terrain", "arm"], sort=False)):
        means = own.groupby("generation")["gate_entropy"].mean()
        entropy.plot(means.index + 1, means, label=f"{arm}, {terrain}", **plotting.line_style(index))
    entropy.set(title="Gate entropy, over seeds", xlabel="Generation", ylabel="Nats", ylim=(0, None))
    plotting.legend(entropy, fontsize=7)
    caption = (
        "The first two panels show one run, with a colour for each expert. Dots are its designs, larger in "
        "later generations, and the background is the gate on the plane through their mean."
    )
    return Chart("experts", caption, figure)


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
    if "w_1" in robots:
        gated = robots[robots["w_1"].notna()]
        plain = gated[gated["arm"].isin(["mixture", "no-routing", "demo"])]
        yield experts(plain if len(plain) else gated, tables["gate"])
    steered = robots["terrain"].isin(runs.loc[runs["arm"].isin(DEMO_ARMS), "terrain"])
    if steered.any():
        shown = robots[steered & robots["arm"].isin(["mixture", *DEMO_ARMS])]
        yield steering(shown, list(runs["arm"].unique()))
