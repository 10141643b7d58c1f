"""The `kernels` study: `hwbed validate` on several architectures, as a report."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import pandas as pd
from pydantic import AfterValidator, ValidationInfo

from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document
from hwbed.core.io.files import InputFile
from hwbed.core.settings import Distinct, FileSetting, Settings, Sources, one_of, require_distinct
from hwbed.core.study import Cell, Context, Result, Study
from hwbed.emu.cuda.kernels import program
from hwbed.methods.kernels.description import Architecture, Description, read_description
from hwbed.methods.kernels.shipped import files_of, shipped
from hwbed.methods.kernels.study.summary import summarize
from hwbed.methods.kernels.targets import BACKENDS, Target, choose_target
from hwbed.methods.kernels.task import OPERATIONS, Subject
from hwbed.methods.kernels.user_kernels import described
from hwbed.methods.kernels.validation import check_all

_Operation = Annotated[str, one_of("operation", *OPERATIONS)]
_Source = str | tuple[Description, Document]


def _with_its_source(file: InputFile, info: ValidationInfo) -> InputFile:
    read_description(file.path, Sources.of(info))  # so that the run records the source's hash too
    return file


class Kernels(Settings):
    """Check CUDA kernels against the emulator, and count their memory traffic."""

    shipped: Annotated[tuple[_Operation, ...], AfterValidator(require_distinct)] = tuple(OPERATIONS)
    """The operations whose shipped kernels are checked. An empty list leaves only yours."""
    kernels: tuple[Annotated[FileSetting, AfterValidator(_with_its_source)], ...] = ()
    """YAML files that describe your kernels, as for `hwbed validate`."""
    architectures: Distinct[Architecture] = ("sm_80", "sm_90", "sm_120")
    """What to compile for. A file that names its own is compiled for that alone."""
    backend: Annotated[str, one_of("backend", *BACKENDS)] = "auto"
    """ptx interprets, and cuda needs a GPU. auto interprets, and also runs on a GPU what it can."""


@dataclass(frozen=True)
class Work:
    source: _Source
    """A shipped operation, or a user's description."""
    target: Target


def _subjects(source: _Source, architecture: str | None = None) -> list[Subject]:
    if isinstance(source, str):
        return [each for each in shipped(architecture=architecture) if each.task.operation == source]
    return [described(*source)]


def _targets(subject: Subject, settings: Kernels) -> Iterator[Target]:
    has_its_own = subject.architecture or subject.is_python
    for architecture in [subject.architecture] if has_its_own else settings.architectures:
        target = choose_target(subject, settings.backend, architecture)
        yield target
        if target.backend == "cuda" and settings.backend == "auto":
            yield choose_target(subject, "ptx", architecture)  # A GPU counts no traffic, and hides races.


def cells(settings: Kernels) -> list[Cell]:
    sources: list[tuple[str, _Source]] = [(name, name) for name in settings.shipped]
    sources += [(file.path.name, read_description(file.path)) for file in settings.kernels]
    if not sources:
        raise InputError(
            "nothing is left to check. List an operation, or files under `kernels`.", key=("shipped",)
        )
    return [
        Cell(
            Work(source, target),
            {"checked": name, "ran_on": target.backend, "target": target.architecture or None},
        )
        for name, source in sources
        for target in _targets(_subjects(source)[0], settings)
    ]


def run(work: Work, context: Context) -> Result:
    architecture = work.target.architecture
    planned = [(subject, work.target) for subject in _subjects(work.source, architecture)]
    found = check_all(planned, int(context.rng("cases").integers(2**32)), context.progress)
    tables = {"verdicts": found.records}
    if isinstance(work.source, str):
        programs = (program(file, architecture) for file in files_of(work.source, architecture))
        used = {name: resources for each in programs for name, resources in each.resources.items()}
        tables["resources"] = pd.DataFrame(
            {"symbol": name, "compiled_for": architecture, **used[name]._asdict()} for name in sorted(used)
        )
    totals = {name: int(found.table[name].sum()) for name in ("cases", "compared", "mismatches")}
    return Result(totals, tables, warnings=found.warnings)


STUDY = Study(
    settings=Kernels, cells=cells, run=run, summarize=summarize, basis="emulated", checks_are_the_answer=True
)
