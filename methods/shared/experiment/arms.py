"""Runs the arms that share one cell's work, so that one arm's failure does not lose the others.

Arms that share nothing should be a cell each, which the front already keeps apart.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from hwbed.core.study import Result

Arm = TypeVar("Arm", bound=Hashable)
Value = TypeVar("Value")

EVERY_ARM_FINISHED = "Every arm finished"


@dataclass(frozen=True)
class ArmRuns(Generic[Arm, Value]):
    finished: dict[Arm, Value]
    failures: list[str]
    """A sentence for each arm that raised an error."""

    def reported(self, result: Result) -> Result:
        """Return the cell's result with a warning for each failure, and a check that any failure fails."""
        all_finished = result.checks.get(EVERY_ARM_FINISHED, True) and not self.failures
        return replace(
            result,
            checks={**result.checks, EVERY_ARM_FINISHED: all_finished},
            warnings=[*result.warnings, *self.failures],
        )


def run_arms(arms: Iterable[Arm], run: Callable[[Arm], Value]) -> ArmRuns[Arm, Value]:
    """Run each arm in turn. If all of them fail, nothing is left to keep, and the last error is raised."""
    finished, failures = {}, []
    chosen = list(arms)
    for arm in chosen:
        try:
            finished[arm] = run(arm)
        except Exception as error:
            failures.append(f"The arm {arm} failed, and is left out. {type(error).__name__}: {error}")
            if len(failures) == len(chosen):
                raise
    return ArmRuns(finished, failures)
