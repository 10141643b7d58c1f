"""The `hwbed` command. Each command imports what it needs, so that `--help` is quick."""

import atexit
import gc
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hwbed.core.collector import loading
from hwbed.core.errors import InputError, require_packages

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
    """List the shipped scenarios, studies, GPUs, models and 4-bit formats."""
    from hwbed.cli import list_show, terminal

    terminal.print_listing(list_show.listing())


@app.command()
def show(name: Annotated[str, typer.Argument(help="A name from `hwbed list`.")]) -> None:
    """Print a shipped scenario, GPU or model to copy and edit, or a study's settings."""
    from hwbed.cli import layout, list_show

    print(list_show.show(name, layout.screen_width()), end="")


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help="A scenario file, or a shipped scenario's name.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder for results.", show_default="results/NAME")
    ] = None,
    overrides: _Overrides = None,
    jobs: Annotated[
        int | None,
        typer.Option(help="Worker processes.", show_default="a core each, up to 8; one for large models"),
    ] = None,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda", help="For studies that run models.")
    ] = "auto",
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the cells on this Dask scheduler's workers.")
    ] = None,
) -> None:
    """Run a scenario, and write its tables, figures and report. After a stop, it resumes."""
    folder = out or Path("results", Path(scenario).stem)
    _run(scenario, overrides, folder, jobs=jobs, device=device, cluster=cluster)


@app.command("import", context_settings={"ignore_unknown_options": True})
def import_(
    command: Annotated[
        list[str] | None,
        typer.Argument(help="The command in quotes, or a file that has it.", show_default="standard input"),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(help="A shipped name, or a profile.", show_default="h100-sxm, if it fits")
    ] = None,
    as_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Simulate this model in place of the command's.")
    ] = None,
) -> None:
    """Print the scenario for a vLLM, SGLang or TensorRT-LLM command. It is parsed, and never run."""
    from hwbed.cli.importing import command_text
    from hwbed.serving.commands import import_command

    text, folder = command_text(command or [])
    imported = import_command(text, gpu, model=as_model, folder=folder)
    print(imported.text(), end="")
    if imported.problem:
        raise InputError(f"this scenario would not run: {imported.problem}")


@app.command()
def explore(
    scenario: Annotated[
        str | None, typer.Argument(help="A serving, compare or plan scenario.", show_default="an example")
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="On 127.0.0.1.", show_default="8642, or a free one")
    ] = None,
    no_browser: Annotated[bool, typer.Option("--no-browser", help="Only print the address.")] = False,
) -> None:
    """Ask what-if questions about serving in the browser, with sliders."""
    require_packages("hwbed explore needs", "starlette", "uvicorn", "plotly")
    import threading
    import webbrowser

    with loading():
        from hwbed.explorer.server import serve

    def ready(address: str) -> None:
        print(f"hwbed explore is at {address} (Ctrl-C stops it)", flush=True)
        if not no_browser:  # Some browsers' commands return only when they are closed.
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()

    serve(scenario, port, ready)


@app.command()
def calibrate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Files or folders: kernel tables, timed steps, load generators' results.",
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
            help="Their engine and release, such as vllm-0.19 or sglang.",
            show_default="as the files say, or the newest vLLM",
        ),
    ] = None,
    overrides: _Overrides = None,
    out: Annotated[Path, typer.Option(help="The folder for profile.yaml and the report.")] = Path(
        "results/calibration"
    ),
) -> None:
    """Fit a GPU profile to measurements. `hwbed show calibration` lists the keys of --set."""
    from hwbed.cli.measure import calibration_scenario

    _run(calibration_scenario(files or [], gpu, model, stack), overrides, out, device="cpu")


@app.command()
def measure(
    out: Annotated[Path, typer.Option(help="The folder for the tables.")] = Path("results/measurements"),
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="What to measure.")] = "auto",
    quick: Annotated[bool, typer.Option("--quick", help="Time a few small shapes, to try the loop.")] = False,
) -> None:
    """Time copies, matrix products and attention on this machine, for `hwbed calibrate`."""
    from hwbed.cli import terminal
    from hwbed.cli.measure import measure_into

    with terminal.share_bar("Timing kernels") as progress:
        measured = measure_into(out, device, quick, progress)
    print(f"Measured {sum(map(len, measured.tables.values()))} shapes on {measured.gpu.name}.")
    for note in measured.notes:
        print(f"Warning: {note}")
    print(f"Next: hwbed calibrate {shlex.quote(str(out))}")


@app.command()
def quantize(
    model: Annotated[
        str, typer.Argument(help="A safetensors checkpoint: its folder, index or file, or a Hugging Face id.")
    ],
    out: Annotated[Path, typer.Option(help="A new or empty folder for the packed checkpoint.")],
    format: Annotated[str, typer.Option(help="A format from `hwbed list`.")] = "mixfp4",
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Leave these layers alone: down_proj, layers.0 or *_proj, say."),
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            metavar="TEXT", help="Text like the model's work: a text file, JSONL, a table or a folder."
        ),
    ] = None,
    activations: Annotated[
        bool, typer.Option("--activations", help="Have servers round the layers' inputs too: W4A4.")
    ] = False,
    method: Annotated[
        str, typer.Option(metavar="rtn|gptq", help="Round to nearest, or by GPTQ on the calibration text.")
    ] = "rtn",
    bits: Annotated[
        float | None,
        typer.Option(help="A budget of bits a weight. The most sensitive layers get FP8 or 16 bits."),
    ] = None,
    samples: Annotated[int, typer.Option(help="Windows of the calibration text to read.")] = 128,
    sample_tokens: Annotated[int, typer.Option(help="Tokens in each window.")] = 512,
    device: Annotated[
        str | None, typer.Option(help="Where to calibrate.", show_default="cuda if there is one")
    ] = None,
    block_size: Annotated[
        int | None, typer.Option(help="Values under one scale.", show_default="the format's")
    ] = None,
    hadamard_seed: Annotated[
        int | None, typer.Option(help="Rotate each block first, with signs from this seed.")
    ] = None,
    separate_scales: Annotated[
        bool, typer.Option("--separate-scales", help="Share no tensor scale among layers that vLLM joins.")
    ] = False,
) -> None:
    """Pack a checkpoint's linear layers into a 4-bit format, and report each layer's error."""
    from hwbed import emu
    from hwbed.cli import terminal
    from hwbed.cli.quantize import account
    from hwbed.methods.shared.language.records import calibration_texts

    chosen = emu.get_format(format, block_size=block_size, hadamard_seed=hadamard_seed)
    texts = None if calibration is None else calibration_texts(calibration.expanduser())
    with terminal.share_bar("Quantizing") as progress:
        report = emu.quantize_checkpoint(
            model,
            chosen,
            out,
            keep=keep or (),
            separate_scales=separate_scales,
            calibration=texts,
            activations=activations,
            method=method,
            bits=bits,
            samples=samples,
            sample_tokens=sample_tokens,
            device=device,
            progress=progress,
        )
    print(*account(report, chosen, out.expanduser(), had_text=texts is not None), sep="\n")


@app.command()
def validate(
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="YAML files that describe your kernels.", show_default="the shipped kernels"),
    ] = None,
    backend: Annotated[
        str,
        typer.Option(
            metavar="auto|ptx|cuda", help="ptx needs no GPU, and also finds memory faults and races."
        ),
    ] = "auto",
    arch: Annotated[
        list[str] | None,
        typer.Option(
            help="What to compile for; may be repeated.", show_default="the file's, the GPU's, or sm_90"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Draws other values for the cases.")] = 0,
) -> None:
    """Check CUDA kernels against the emulator, to the bit or within rounding, with or without a GPU."""
    from hwbed.cli import terminal
    from hwbed.methods import kernels

    try:
        with terminal.share_bar("Validating") as progress:
            found = kernels.validate(
                *files or (), backend=backend, architectures=arch or (), seed=seed, progress=progress
            )
        terminal.print_validation(found, with_traffic=bool(files))
    except (InputError, BrokenPipeError):
        raise
    except Exception as error:
        terminal.print_our_fault(error, "This is no verdict on the kernel.")
        raise typer.Exit(3) from None
    raise typer.Exit(0 if found.ok else 1)


def _run(scenario: str | dict[str, Any], overrides: list[str] | None, out: Path, **options: Any) -> None:
    with loading():
        from hwbed.cli import terminal
        from hwbed.core.scenario import parse_override
        from hwbed.sweep.run import run as run_scenario

    keys = dict(map(parse_override, overrides or []))
    try:
        with terminal.progress_bar(
            "Waiting for a worker" if options.get("cluster") else "Reading"
        ) as progress:
            results = run_scenario(scenario, out=out, overrides=keys, progress=progress, **options)
    except KeyboardInterrupt as stop:
        print("Stopped.", *getattr(stop, "__notes__", ()), file=sys.stderr)
        raise typer.Exit(130) from None
    terminal.print_results(results)
    if results.checks_are_the_answer and results.failures:  # 1 would call the user's work wrong.
        raise typer.Exit(3 if results.record["tracebacks"] else 2)
    raise typer.Exit(0 if results.ok else 1)


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")  # A legacy code page lacks some of our signs.
    atexit.register(gc.freeze)  # Collecting every module on the way out takes half a second.
    try:
        app(prog_name="hwbed")
    except InputError as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        sys.exit(2)
