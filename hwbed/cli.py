"""The `hwbed` command. Each command imports what it needs, so that `--help` is quick."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hwbed.core.errors import InputError

app = typer.Typer(
    help="Will this method pay off on my GPU, with my workload?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated.")
]


@app.command("list")
def list_names() -> None:
    """List the shipped scenarios, studies, GPUs and models."""
    from hwbed import manual, terminal

    terminal.print_listing(manual.listing())


@app.command()
def show(name: Annotated[str, typer.Argument(help="A name from `hwbed list`.")]) -> None:
    """Print a shipped scenario, GPU or model to copy and edit, or a study's settings."""
    from hwbed import manual

    print(manual.show(name), end="")


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help="A scenario file, or a shipped scenario's name.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder for results.", show_default="results/NAME")
    ] = None,
    overrides: _Overrides = None,
    jobs: Annotated[
        int | None, typer.Option(help="Worker processes.", show_default="a core each, up to 8")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda", help="For studies that run models.")
    ] = "auto",
) -> None:
    """Run a scenario, and write its tables, figures and report."""
    from hwbed import pool

    _run(
        scenario,
        overrides,
        out or Path("results", Path(scenario).stem),
        pool.default_jobs() if jobs is None else jobs,
        device,
    )


@app.command()
def calibrate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files or folders: kernel tables, timed steps, `vllm bench serve` results.",
            show_default="those published, under HWBED_DATA",
        ),
    ] = None,
    gpu: Annotated[
        str | None,
        typer.Option(
            help="A shipped name, or a profile with the datasheet's figures.",
            show_default="the one that `hwbed measure` wrote",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model of steps and runs.", show_default="as the files say")
    ] = None,
    stack: Annotated[
        str | None,
        typer.Option(
            help="Their vLLM release: vllm-2025-12 or vllm-0.19. For a later one, give vllm-0.19.",
            show_default="vllm-2025-12",
        ),
    ] = None,
    overrides: _Overrides = None,
    out: Annotated[Path, typer.Option(help="The folder for profile.yaml and the report.")] = Path(
        "results/calibration"
    ),
) -> None:
    """Fit a GPU profile to measurements. `hwbed show calibration` lists the keys of --set."""
    from hwbed.measuring import calibration_scenario

    _run(calibration_scenario(files or [], gpu, model, stack), overrides, out, 1, "cpu")


@app.command()
def measure(
    out: Annotated[Path, typer.Option(help="The folder for the tables.")] = Path("results/measurements"),
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="What to measure.")] = "auto",
    quick: Annotated[bool, typer.Option("--quick", help="Time a few small shapes, to try the loop.")] = False,
) -> None:
    """Time copies, matrix products and attention on this machine, for `hwbed calibrate`."""
    from hwbed import measuring, terminal

    with terminal.progress_bar("Timing kernels") as progress:
        measured = measuring.measure_into(out, device, quick, lambda done: progress(100 * done, 100))
    print(f"Measured {sum(map(len, measured.tables.values()))} shapes on {measured.gpu.name}.")
    for note in measured.notes:
        print(f"Warning: {note}")
    print(f"Next: hwbed calibrate {shlex.quote(str(out))}")


def _run(
    scenario: str | dict[str, Any], overrides: list[str] | None, out: Path, jobs: int, device: str
) -> None:
    from hwbed import runner, terminal
    from hwbed.core.scenario import parse_override

    keys = dict(map(parse_override, overrides or []))
    with terminal.progress_bar() as progress:
        results = runner.run(scenario, out=out, overrides=keys, jobs=jobs, device=device, progress=progress)
    terminal.print_results(results, out)
    raise typer.Exit(0 if results.ok else 1)


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # A legacy code page lacks some of our signs.
    try:
        app(prog_name="hwbed")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
