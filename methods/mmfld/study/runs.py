"""How the study's cells call the library."""

import math
import warnings
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.mmfld.domain import Domain
from hwbed.methods.mmfld.dynamics import Run, RunStopped, StepWarning, minimize
from hwbed.methods.mmfld.schemes import Functional
from hwbed.methods.shared.torch_setup import torch_generator

FINISHED = "Every run reaches its last step, with every particle strictly inside the domain at every step"


@dataclass
class Runs:
    """A cell's runs, `count` in all. One that stops fails the cell's check, and what it had is kept."""

    context: Context
    count: int
    temperature: float
    scheme: str = "stable"
    done: int = 0
    faults: list[str] = field(default_factory=list)

    def run(
        self,
        functional: Functional,
        domain: Domain,
        particles: Any,
        step_size: float | None,
        steps: int,
        *,
        traced: int = 100,
        stream: str = "",
        **options: Any,
    ) -> Run:
        """Minimise, with about `traced` rows in the trace. `options` go to `minimize`."""

        def progress(share: float) -> None:
            self.context.progress((self.done + share) / self.count)

        generator = torch_generator(self.context, f"particles {stream}")
        options |= {"temperature": self.temperature, "scheme": self.scheme, "step_size": step_size}
        options |= {"steps": steps, "trace_every": math.ceil(steps / traced), "progress": progress}
        try:
            with warnings.catch_warnings(action="ignore", category=StepWarning):  # The tables show it.
                run = minimize(functional, domain, particles, generator=generator, **options)
        except RunStopped as stopped:
            self.faults.append(f"A run stopped {stopped.message.partition(' This error')[0]}")
            run = stopped.run
        self.done += 1
        return run

    def result(self, metrics: dict[str, Any], **tables: pd.DataFrame) -> Result:
        return Result(metrics, tables, checks={FINISHED: not self.faults}, warnings=self.faults)
