"""Stage 4: put the cells' answers together, and let the study draw its conclusion."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, fields, replace
from typing import Any, get_args

import pandas as pd

from hwbed.core.claims import Claim, Role, check
from hwbed.core.collector import loading
from hwbed.core.display.join_tables import joined_tables
from hwbed.core.scenario import shadowed
from hwbed.core.study import Outcome, Result, Study, Summary, describe, metrics_table
from hwbed.execution.tasks import Failure
from hwbed.results import ALL_FAILED, NOT_SUMMARIZED, Results
from hwbed.sweep.execute import Execution
from hwbed.sweep.expand import Sweep

_NUMBER = re.compile(r"(?<![\w-])\d[\d,.]*")
_MOST_ALIKE = 5


def summarize(sweep: Sweep, execution: Execution, wall_time_s: float) -> Results:
    study, rows, finished, failed, faults = sweep.scenario.study, [], [], [], []
    for (point, cell, repeat), answer in zip(sweep.planned, execution.answers, strict=True):
        result = Result({"error": answer.message}) if isinstance(answer, Failure) else answer
        rows.append(Outcome(point.swept, point.settings, cell, repeat, result))
        if isinstance(answer, Failure):
            faults.append(answer)
            failed.append(rows[-1])
        else:
            finished.append(rows[-1])
    failures = _stated_once(failed, rows, lambda result: [result.metrics["error"]])
    failures += [
        f"{path} changed during the run, so the cells may mix two versions. Run again."
        for path in execution.changed_inputs
    ]
    try:
        summary = _study_summary(study, finished) if finished else Summary(ALL_FAILED)
    except Exception as error:  # The cells' results are still worth saving.
        faults.append(Failure.of(error))
        failures.append(f"The summary failed with {faults[-1].message}")
        summary = Summary(NOT_SUMMARIZED)
    warnings = [*shadowed(sweep.scenario.document, sweep.scenario.common), *execution.warnings]
    claims = sorted([*_checks(finished), *summary.claims], key=lambda each: get_args(Role).index(each.role))
    if summary.headline and (doubt := _doubt(study, claims, len(failed), len(rows), failures)):
        summary = replace(summary, headline=doubt, card={})
    return Results(
        headline=summary.headline or summary.conclusion,
        card=dict(summary.card),
        conclusion=summary.conclusion,
        basis=study.basis,
        bases=dict(summary.bases),
        summary=metrics_table(rows),
        claims=pd.DataFrame(map(asdict, claims), columns=[field.name for field in fields(Claim)]),
        overview=dict(summary.tables) | ({"failed_cells": metrics_table(failed)} if failed else {}),
        tables=_joined_tables(finished),
        charts=list(summary.charts),
        files={
            f"files/{i}/{name}": data for i, row in enumerate(rows) for name, data in row.result.files.items()
        }
        | dict(summary.files),
        listings=list(summary.listings),
        warnings=[*warnings, *summary.warnings, *_stated_once(rows, rows, lambda result: result.warnings)],
        failures=failures,
        checks_are_the_answer=study.checks_are_the_answer,
        assumptions=list(summary.assumptions),
        record=execution.record
        | {"wall_time_s": round(wall_time_s, 3), "finished_cells": len(finished)}
        | {"tracebacks": list({fault.message: fault.details for fault in faults if fault.details}.values())},
    )


def _doubt(study: Study, claims: Sequence[Claim], failed: int, cells: int, failures: list[str]) -> str:
    """Return the headline of a run that cannot bear the study's own, or nothing if it can."""
    if failed:
        return f"{failed:,} of this run's {cells:,} parts failed, so its results are incomplete."
    if failures:
        return "An input file changed during the run, so do not rely on its results."
    checks = [claim.verdict for claim in claims if claim.kind == "check"]
    if study.checks_are_the_answer or set(checks) <= {"holds"}:
        return ""
    return "This run did not pass its own checks, so do not rely on its results."


def _study_summary(study: Study, outcomes: Sequence[Outcome]) -> Summary:
    with loading():
        from hwbed.core.display import plotting
        from hwbed.report.sweep_plots import with_sweep_plots

    with plotting.style():
        return with_sweep_plots(study.summarize(outcomes), study, outcomes)


def _checks(outcomes: Sequence[Outcome]) -> list[Claim]:
    verdicts: dict[str, list[bool]] = {}
    for outcome in outcomes:
        for statement, holds in outcome.result.checks.items():
            verdicts.setdefault(statement, []).append(holds)
    return [
        check(statement, "in every cell", f"in {sum(held):,} of {len(held):,}", holds=all(held))
        for statement, held in verdicts.items()
    ]


def _stated_once(
    speaking: Sequence[Outcome], outcomes: Sequence[Outcome], messages: Callable[[Result], Iterable[str]]
) -> list[str]:
    """Return each message once, with the keys that its cells share, unless all cells have them.

    Of many messages that differ only in their numbers, the first speaks for the rest.
    """
    cells: dict[str, list[dict[str, Any]]] = {}
    for outcome in speaking:
        for message in messages(outcome.result):
            cells.setdefault(message, []).append(outcome.keys)
    common = _shared([outcome.keys for outcome in outcomes])
    stated = []
    for message, *others in _grouped(cells):
        keys = cells[message]
        scope = describe({name: value for name, value in _shared(keys).items() if name not in common})
        if 1 < len(keys) < len(outcomes):
            scope = f"{len(keys):,} cells" + (f" with {scope}" if scope else "")
        if more := sum(len(cells[other]) for other in others):
            scope = "; ".join(filter(None, (scope, f"and {more:,} like it, with other numbers")))
        stated.append(f"{message} [{scope}]" if scope else message)
    return stated


def _grouped(messages: Collection[str]) -> list[list[str]]:
    """Keep their order. Each stands alone, unless many differ from it only in their numbers."""
    forms = {message: _NUMBER.sub("0", message) for message in messages}
    counts, groups = Counter(forms.values()), dict[tuple[str, str], list[str]]()
    for message, form in forms.items():
        groups.setdefault((form, "" if counts[form] > _MOST_ALIKE else message), []).append(message)
    return list(groups.values())


def _shared(keys: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in keys[0].items() if all(other.get(name) == value for other in keys)}


def _joined_tables(outcomes: Sequence[Outcome]) -> dict[str, pd.DataFrame]:
    return joined_tables(
        (name, {key: value for key, value in outcome.keys.items() if value is not None}, table)
        for outcome in outcomes
        for name, table in outcome.result.tables.items()
    )
