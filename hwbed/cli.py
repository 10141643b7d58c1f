"""The `hwbed` command. Each command imports what it needs, so that `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hwbed.core.errors import InputError

app = typer.Typer(
    help="Will this method pay off on my GPU, with my workload?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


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
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated."),
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(help="Worker processes.", show_default="a core each, up to 8")
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda", help="For studies that run models.")
    ] = "auto",
) -> None:
    """Run a scenario, and write its tables, figures and report."""
    from hwbed import pool, runner, terminal
    from hwbed.core.scenario import parse_override

    folder = out or Path("results", Path(scenario).stem)
    with terminal.progress_bar() as progress:
        results = runner.run(
            scenario,
            out=folder,
            overrides=dict(map(parse_override, overrides or [])),
            jobs=pool.default_jobs() if jobs is None else jobs,
            device=device,
            progress=progress,
        )
    terminal.print_results(results, folder)
    raise typer.Exit(0 if results.ok else 1)


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # A legacy code page lacks some of our signs.
    try:
        app(prog_name="hwbed")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
