"""Adds the hardware view to an experiment's summary."""

from collections.abc import Sequence
from dataclasses import replace

from hwbed.core.display.headlines import counted, fitting, over_sweep
from hwbed.core.display.number_text import plain_number
from hwbed.core.study import Basis, Chart, Outcome, Summary, describe
from hwbed.methods.shared.experiment.points import under_swept
from hwbed.sim.torch_step.estimate import OPERATION_US

NO_TENSOR_WORK = (
    "This method does no tensor work, so a GPU would not speed it up and it has no hardware view."
)
_BASES: dict[str, Basis] = {"hardware_view": "estimated", "hardware_view_check": "estimated against measured"}
_PARTS = ("compute", "memory", "launches")
_ASSUMPTION = (
    "The hardware view is an estimate. Each recorded torch operation takes the time of its FLOPs and bytes "
    "at the profile's rates, and Python takes a fixed time to launch it: the profile's `eager.operation_us`, "
    f"or a round {OPERATION_US:g} µs. Work outside torch is not counted. It has not been checked on the "
    "shipped GPUs."
)


def _sentence(view: Outcome) -> str:
    estimates = view.result.tables["hardware_view"]
    step = estimates["step"].iloc[0]
    rows = estimates[estimates["step"] == step]
    low, high = (plain_number(each) for each in rows["estimated_ms"].agg(["min", "max"]))
    gpus = f"the {len(rows)} GPUs" if len(rows) > 1 else rows["gpu"].iloc[0]
    text = (
        f"One step ({step}) is estimated at {low if low == high else f'{low} to {high}'} ms on {gpus}, "
        f"bound by {' or '.join(rows['bound_by'].value_counts().index)}"
    )
    if (checked := view.result.tables.get("hardware_view_check")) is not None:
        text += f"; on this machine the estimate is off by {checked['error_percent'].iloc[0]:+.0f}%"
    return f"{text}."


def _headline(view: Outcome) -> str:
    estimates = view.result.tables["hardware_view"]
    rows = estimates[estimates["step"] == estimates["step"].iloc[0]]
    time = f"{plain_number(rows['estimated_ms'].min())} ms"
    gpu = rows["gpu"].iloc[rows["estimated_ms"].argmin()]
    others = f", and no less on the other {counted(len(rows) - 1, 'GPU')}" if len(rows) > 1 else ""
    return fitting(
        f"One step of this method is estimated to take {time} on {gpu}{others}.",
        f"One step of this method is estimated to take {time} at best.",
    )


def _chart(view: Outcome) -> Chart:
    from hwbed.core.display import plotting

    steps = view.result.tables["hardware_view"].groupby("step", sort=False)
    height = 0.9 + 0.24 * steps.size().max()
    width = max(3.2, 6.4 / steps.ngroups)  # The legend needs two panels' width.
    figure, panels = plotting.wrapped_panels(steps.ngroups, width=width, height=height, sharey=True)
    for axes, (step, rows) in zip(panels, steps, strict=True):
        left = 0 * rows["estimated_ms"]
        for part, colour in zip(_PARTS, (*plotting.COLOURS[:2], "#c4c4c4"), strict=True):
            axes.barh(rows["gpu"], rows[f"{part}_ms"], left=left, color=colour, label=part, height=0.65)
            left = left + rows[f"{part}_ms"]
        axes.plot(rows["in_bf16_ms"], rows["gpu"], "k|", markersize=11, label="in BF16")
        axes.plot(rows["without_python_ms"], rows["gpu"], "ko", fillstyle="none", label="without Python")
        axes.set(title=str(step), xlabel="Estimated time (ms)", xlim=(0, 1.05 * left.max() or 1))
        axes.grid(visible=False, axis="y")
        axes.yaxis.set_inverted(True)
    plotting.legend_above(figure)
    caption = (
        "A step's estimated time on each GPU, as recorded. Launches are the kernels' fixed times and the "
        "waits for Python. The marks show it with float32 tensors in BF16, and with Python out of the way, "
        "as in a CUDA graph."
    )
    return Chart("hardware_view", caption + (f" For {describe(view.swept)}." if view.swept else ""), figure)


def with_hardware_view(summary: Summary, views: Sequence[Outcome]) -> Summary:
    tables = under_swept((view.swept, view.result.tables) for view in views)
    tables["hardware_view"] = tables["hardware_view"].drop(columns=[f"{part}_ms" for part in _PARTS])
    return replace(
        summary,
        headline=summary.headline or over_sweep({describe(view.swept): _headline(view) for view in views}),
        conclusion=f"{summary.conclusion} {_sentence(views[0])}".strip(),
        charts=[*summary.charts, _chart(views[0])],
        tables={**summary.tables, **{name: table for name, table in tables.items() if name in _BASES}},
        bases={**summary.bases, **_BASES},
        assumptions=[*summary.assumptions, _ASSUMPTION],
    )
