"""One question from the page, as a worker sees it: the way to run a study, and to be stopped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.study import Context, Outcome, Result
from hwbed.execution.tasks import Failure, Watcher, attempt
from hwbed.explorer.gate import Gate
from hwbed.sim.traffic.workload import Workload
from hwbed.sweep.expand import Sweep, expand
from hwbed.sweep.read import read

MOST_REQUESTS = 1_000_000
MOST_CELLS = 2000
MOST_PINS = 4

Answer = dict[str, Any]


class Stopped(BaseException):
    """Nobody waits for the answer any more. It is no `Exception`, so that no study catches it."""


def _require_few(requests: float) -> None:
    if requests > MOST_REQUESTS:
        problem = f"the page simulates up to {MOST_REQUESTS:,} requests, and this is {requests:,.0f}."
        raise InputError(f"{problem} Give fewer here, or use `hwbed run`.", key=("workload", "requests"))


@dataclass(frozen=True)
class Job:
    request: Mapping[str, Any]
    gate: Gate
    stop_file: Path
    """The server makes this file to ask for a stop."""
    watch: Watcher

    def progress(self, done: float) -> None:
        if self.stop_file.exists():
            raise Stopped
        self.watch(done)

    def sweep(self, scenario: Mapping[str, Any], *, pins_hub: bool = True) -> Sweep:
        """Check a scenario as `hwbed run` does, and then against the page's limits."""
        runnable = self.gate.runnable(scenario, pins_hub=pins_hub)
        # Some studies draw their traffic while they are checked, so a stated count is refused before that.
        traffic = runnable.get("workload") or {}
        counts = (each.get("requests") for each in (traffic, *(traffic.get("phases") or ())) if each)
        _require_few(max((each for each in counts if isinstance(each, int | float)), default=0))
        sweep = expand(read(runnable, {}))
        if len(sweep.planned) > MOST_CELLS:
            problem = f"this makes {len(sweep.planned):,} runs, and the page's limit is {MOST_CELLS:,}."
            raise InputError(problem, key=("repeats",))
        for _, cell, _ in sweep.planned:
            if isinstance(workload := getattr(cell.work, "workload", None), Workload):
                _require_few(workload.request_count())
        return sweep

    def outcomes(self, sweep: Sweep) -> list[Outcome]:
        """Run every cell. The page shows no part of an answer, so the first failure ends the job."""
        tasks, outcomes = sweep.tasks("cpu"), list[Outcome]()

        def under_way(share: float) -> None:
            self.progress((len(outcomes) + share) / len(tasks))

        for (point, cell, repeat), task in zip(sweep.planned, tasks, strict=True):
            under_way(0)
            answer = attempt(task, under_way)
            if isinstance(answer, Failure):
                raise answer.input_error or RuntimeError(answer.details)
            if broken := [statement for statement, holds in answer.checks.items() if not holds]:
                raise RuntimeError(f"A check failed: {broken[0]}.")
            outcomes.append(Outcome(point.swept, point.settings, cell, repeat, answer))
        return outcomes

    def run(
        self, scenario: Mapping[str, Any], cell: Callable[[Any, Context], Result] | None = None
    ) -> list[Outcome]:
        """`cell` replaces the study's own, where the page needs less or more of each simulation."""
        sweep = self.sweep(scenario)
        if cell:
            study = replace(sweep.scenario.study, run=cell)
            sweep = replace(sweep, scenario=replace(sweep.scenario, study=study))
        return self.outcomes(sweep)

    def warnings(self, outcomes: list[Outcome], *more: str) -> list[str]:
        texts = [*more, *(text for outcome in outcomes for text in outcome.result.warnings)]
        return [self.gate.without_paths(text) for text in dict.fromkeys(texts)]


Function = Callable[[Job], Answer]
