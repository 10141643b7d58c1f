"""From a scenario to its results: validate, run the cells, summarize, save."""

import platform
import time
from collections.abc import Mapping
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hwbed import catalog, output
from hwbed.core import scenario as scenarios
from hwbed.core.documents import Document, read_yaml
from hwbed.core.errors import InputError, require_choice
from hwbed.core.settings import Sources
from hwbed.core.study import Context
from hwbed.gathering import gather
from hwbed.pool import Failure, Progress, Task, default_jobs, run_tasks
from hwbed.results import Results
from hwbed.usage import usage_record

RESULTS_FORMAT_VERSION = 1
_DEVICES = ("auto", "cpu", "cuda")
_PACKAGES = ("hwbed", "numpy", "numba", "pandas", "scipy", "simpy")
_EXTRAS = (
    *("torch", "transformers", "peft", "scikit-learn", "quantile-forest", "zuko"),
    *("stable-baselines3", "gymnasium", "mujoco", "cma", "ase", "pysz", "zfpy", "diffusers"),
)


def run(
    scenario: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    jobs: int | None = 1,
    device: str = "auto",
    progress: Progress = lambda done, total: None,
) -> Results:
    """Run a scenario: a file, a shipped name, or a mapping of its keys.

    `overrides` maps dotted keys to values, as `--set` does. Nothing is written unless `out` names
    a folder. With `jobs` above 1, call this under `if __name__ == "__main__":`. None takes a worker
    for each core, but only one where the cells use a GPU, or every core themselves.

    Raises `InputError` for bad input. A failed cell or check raises nothing: see `Results.ok`.
    """
    started = time.monotonic()
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs must be at least 1; got {jobs}.")
    document, sources = _read(scenario)
    document = scenarios.overridden(document, overrides or {})
    common = scenarios.read_common(document)
    with document.blamed():
        study = catalog.load_study(common.study)
    if device == "cuda" and not study.uses_device:
        raise InputError(f"the {common.study} study runs no torch model. Leave out --device cuda.")
    device = choose_device("cpu" if device == "auto" and not study.uses_device else device)
    points = scenarios.expand(document, common, study.settings, sources)
    planned = []
    for point in points:
        with point.document.blamed():
            cells = study.cells(point.settings)
        planned += [(point, cell, n) for cell in cells for n in range(1 if cell.once else common.repeats)]
    if out is not None:
        output.claim_folder(Path(out))

    tasks = [
        Task(study.run, cell.work, Context(common.seed, repeat, device), cell.timed)
        for _, cell, repeat in planned
    ]
    shares_cores = not study.uses_device or (study.one_thread and device == "cpu")
    answers, peaks = run_tasks(tasks, jobs or (default_jobs() if shares_cores else 1), progress)
    refusals = [
        answer.input_error for answer in answers if isinstance(answer, Failure) and answer.input_error
    ]
    if refusals and len(refusals) == len(answers):
        with points[0].document.blamed():
            raise refusals[0]
    extras = [name for name in _EXTRAS if study.uses_device and any(metadata.distributions(name=name))]
    record = {
        "format_version": RESULTS_FORMAT_VERSION,
        "scenario": common.model_dump() | scenarios.as_written(document.data, study.settings),
        "points": [{"swept": p.swept, "settings": p.settings.model_dump(mode="json")} for p in points],
        "inputs": {str(path.resolve()): file.sha256 for path, file in sources.files.items()},
        "versions": {"python": platform.python_version()}
        | {n: metadata.version(n) for n in (*_PACKAGES, *extras)},
        **usage_record(device, peaks),
        "wall_time_s": round(time.monotonic() - started, 3),
    }
    results = gather(study, planned, answers, record, scenarios.shadowed(document, common))
    if out is not None:
        output.save(results, Path(out))
    return results


def _read(scenario: str | Path | Mapping[str, Any]) -> tuple[Document, Sources]:
    if isinstance(scenario, Mapping):
        return scenarios.caller_document(scenario, ""), Sources()
    path = catalog.find_scenario(scenario)
    sources = Sources(path.parent)
    sources.record(path)
    return read_yaml(path), sources


def choose_device(asked: str) -> str:
    require_choice("device", asked, _DEVICES)
    if asked == "cpu":
        return "cpu"
    found = find_spec("torch") is not None and import_module("torch").cuda.is_available()
    if asked == "cuda" and not found:
        raise InputError("--device cuda needs a GPU and a CUDA build of torch. Use --device cpu.")
    return "cuda" if found else "cpu"
