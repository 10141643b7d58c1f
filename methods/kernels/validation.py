"""Checks kernels on the best back end present, and says what was found."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import unwatched
from hwbed.emu.cuda.compiler import checked_architecture, nvrtc_version
from hwbed.methods.kernels.description import read_description
from hwbed.methods.kernels.shipped import shipped_for
from hwbed.methods.kernels.targets import BACKENDS, Target, choose_target
from hwbed.methods.kernels.task import Subject
from hwbed.methods.kernels.user_kernels import described

_COUNTS = ["bytes", "sectors", "bank_conflicts"]


class Validation:
    """What `validate` found."""

    def __init__(self, records: pd.DataFrame) -> None:
        self.records = records

    @property
    def ok(self) -> bool:
        """Whether every kernel passed."""
        return not self.findings

    @property
    def gpu_ran(self) -> bool:
        """Whether a GPU ran any of the CUDA kernels."""
        return bool((self.records["backend"] == "cuda").any())

    @property
    def table(self) -> pd.DataFrame:
        """A row for each kernel and architecture. `compared` counts a quantizer's blocks, or values."""
        columns = ["kernel", "backend", "architecture", "check", "cases", "compared", "mismatches", "result"]
        return self.records[columns]

    @property
    def traffic(self) -> pd.DataFrame:
        """The interpreter's counts in one aligned case. Bytes and sectors are the large operand's."""
        columns = ["kernel", "architecture", "sizes", "operand", *_COUNTS, "moved_over_least"]
        counted = self.records.dropna(subset="sectors")[columns]
        return counted.astype(dict.fromkeys(_COUNTS, int) | {"moved_over_least": float})

    @property
    def findings(self) -> list[str]:
        """For each kernel that failed: its first wrong block and the likely cause, or its fault."""
        return [f"{name} fails. {text}" for name, text in self._stated("finding")]

    @property
    def warnings(self) -> list[str]:
        """Why a GPU's bits may differ from the interpreter's, and what a kernel's pass does not cover."""
        differing = [f"A GPU's bits may differ for {name}: {text}." for name, text in self._stated("caveats")]
        gaps = [f"For {name}, {gap}" for name, text in self._stated("gaps") for gap in text.splitlines()]
        return differing + gaps

    @property
    def coverage(self) -> list[str]:
        """For each kernel that passed: the sizes that its cases reached, and the lines that none did."""
        return [f"{name} passes {text}" for name, text in self._stated("coverage")]

    @property
    def conclusion(self) -> str:
        """The outcome, and what ran the kernels."""
        count, failed = len(self.records), (self.records["result"] != "ok").sum()
        checks = set(self.records["check"])
        ways = {
            "bit-exact": "to the bit",
            "error bound": "within the error bound",
            "rounding": "within rounding",
        }
        how = ", or ".join(way for check, way in ways.items() if check in checks)
        inexact = (self.records["result"] == "INEXACT").sum()
        if count == 1 and inexact:
            outcome = "The kernel is right within rounding, and fails the stricter match that is asked for."
        elif count == 1:
            outcome = "The kernel fails." if failed else f"The kernel matches the emulator {how}."
        elif failed:
            only = f", {inexact} of them only by rounding" if inexact else ""
            outcome = f"{failed} of {count} checks fail{only}."
        else:
            outcome = f"In all {count} checks, the kernel matches the emulator {how}."
        return " ".join([outcome, *self._where()])

    def _stated(self, column: str) -> Iterator[tuple[str, str]]:
        """Yield a kernel's name and its text once, for all the architectures that share them."""
        stated = self.records[self.records[column] != ""]
        for (kernel, text), rows in stated.groupby(["kernel", column], sort=False):
            architectures = ", ".join(rows["architecture"].dropna().unique())
            yield f"{kernel} for {architectures}" if architectures else str(kernel), str(text)

    def _where(self) -> Iterator[str]:
        by_backend = dict(iter(self.records.groupby("backend")))
        if self.gpu_ran:
            yield f"A GPU ran the cuda rows: {by_backend['cuda']['about'].iloc[0]}."
        if (rows := by_backend.get("ptx")) is not None:
            lead = "For the ptx rows," if self.gpu_ran else f"No GPU ran, since {rows['about'].iloc[0]}:"
            architectures = ", ".join(rows["architecture"].unique())
            yield f"{lead} the CPU interpreted the PTX for {architectures}."
            yield f"CUDA sources are compiled with NVRTC {nvrtc_version()}."
        if "python" in by_backend:
            yield "The python rows used a GPU only if the function itself did."


def check_all(
    planned: Sequence[tuple[Subject, Target]], seed: int, progress: Callable[[float], None]
) -> Validation:
    from hwbed.methods.kernels.checking import check

    verdicts = []
    for subject, target in planned:
        try:
            verdicts.append(asdict(check(subject, target, seed)))
        except InputError:
            raise
        except Exception as error:
            error.add_note(f"It was checking {subject.name}.")
            raise
        progress(len(verdicts) / len(planned))
    return Validation(pd.DataFrame(verdicts))


def validate(
    *files: str | Path,
    backend: str = "auto",
    architectures: Sequence[str] = (),
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> Validation:
    """Check the kernels that these YAML files describe against the emulator; with none, the shipped ones.

    `backend` is cuda, ptx, or auto for the GPU where there is one. By default code is compiled for the
    file's architecture, or else the GPU's, or else sm_90. A wrong kernel raises nothing: see `Validation.ok`.
    """
    require_choice("backend", backend, BACKENDS)
    if seed < 0:
        raise InputError(f"the seed must not be negative; got {seed}.")
    named = [architectures] if isinstance(architectures, str) else architectures
    wanted: list[str | None] = [*dict.fromkeys(map(checked_architecture, named))] or [None]
    subjects = [described(*read_description(Path(file).expanduser())) for file in files]
    planned = [
        (subject, choose_target(subject, backend, architecture))
        for architecture in wanted
        for subject in subjects or shipped_for(backend, architecture)
        if architecture == wanted[0] or not subject.is_python
    ]
    return check_all(planned, seed, progress)
