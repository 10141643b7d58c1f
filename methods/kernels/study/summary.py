"""The `kernels` study's checks, tables and figure."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, check
from hwbed.core.display.headlines import counted
from hwbed.core.study import Basis, Chart, Outcome, Summary
from hwbed.methods.kernels.validation import Validation
from hwbed.methods.shared.experiment.outcomes import stacked

_MOST_MOVED = 1.1
_ASSUMPTIONS = (
    "The interpreter runs PTX, not the machine code that the assembler makes from it. It cannot see a fault "
    "of the assembler, or a fragment layout that it and a kernel both misread.",
    "Tensor cores add as MMA-Sim's model has it. We checked that model against captures from an H200 only.",
    "Sectors are counted for each warp's request, with no cache, so a GPU moves no more. They are not times.",
)


def _checks(found: Validation, ours: Sequence[Outcome], resources: pd.DataFrame) -> Iterator[Claim]:
    table = found.table
    faults = (table["result"] == "FAULT").sum()
    measured = (
        f"{table['mismatches'].sum():,} mismatches and {faults} faults in {table['cases'].sum():,} cases"
    )
    yield check("Every kernel matches the emulator", "no mismatch or fault", measured, holds=found.ok)
    if not ours:
        return
    spilled = resources["spilled_bytes"].sum()
    measured = f"{spilled:,} bytes in {len(resources)} compiled kernels"
    yield check("No shipped kernel spills registers", "0 bytes", measured, holds=not spilled)
    traffic = Validation(stacked(ours, "verdicts")).traffic
    for operation in ("quantize", "gemm-w4a16"):
        if len(moved := traffic["moved_over_least"][traffic["kernel"].str.startswith(operation)]):
            statement = f"{operation} moves little more than its large operand's bytes, in whole sectors"
            holds = moved.max() <= _MOST_MOVED
            yield check(statement, f"at most {_MOST_MOVED} times", f"{moved.max():.3f} times", holds=holds)


def _headline(found: Validation, checks: Sequence[Claim]) -> str:
    table = found.table
    count, wrong = table["kernel"].nunique(), table.loc[table["result"] != "ok", "kernel"].nunique()
    if wrong:
        which = "The kernel" if count == 1 else f"{wrong:,} of {counted(count, 'kernel')}"
        if set(table["result"]) <= {"ok", "INEXACT"}:
            return f"{which} gave results that are right only within rounding."
        return f"{which} gave wrong results or could not run safely."
    which = "The kernel" if count == 1 else f"All {count:,} kernels"
    where = "" if found.gpu_ran or "python" in set(table["backend"]) else ", though no GPU ran"
    if any(each.verdict != "holds" for each in checks):
        where = ", but a check of efficiency failed"
    return f"{which} gave the right results in every test{where}."


def _chart(traffic: pd.DataFrame) -> Chart:
    from hwbed.core.display import plotting

    worst = traffic.groupby("kernel", sort=False)[["moved_over_least", "bank_conflicts"]].max()
    count = 2 if worst["bank_conflicts"].any() else 1
    figure, grid = plotting.panels(
        1, count, width=6 if count == 1 else 4.2, height=0.6 + 0.22 * len(worst), sharey=True
    )
    labels = {
        "moved_over_least": ("Bytes moved, over the least", "{:.2f}"),
        "bank_conflicts": ("Bank conflicts", "{:,.0f}"),
    }
    for axes, (column, (label, style)) in zip(grid[0], labels.items(), strict=False):
        bars = axes.barh(np.arange(len(worst)), worst[column], color=plotting.COLOURS[0])
        axes.bar_label(bars, fmt=style, padding=3, fontsize=8)
        axes.set(xlabel=label, xlim=(0, 1.2 * max(worst[column].max(), 1)), ylim=(len(worst) - 0.4, -0.6))
        axes.grid(visible=False, axis="y")
    grid[0, 0].set_yticks(np.arange(len(worst)), worst.index)
    caption = (
        "The 32-byte sectors that each kernel asks for, over the size of its large operand. Each bar is the "
        "worst architecture, at the sizes in the table of traffic."
    )
    if count == 1:
        caption += " No kernel has a bank conflict."
    return Chart("traffic", caption, figure)


def _coverage_of_yours(outcomes: Sequence[Outcome]) -> list[str]:
    yours = [each for each in outcomes if "resources" not in each.result.tables]
    return Validation(stacked(yours, "verdicts")).coverage if yours else []


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    found = Validation(stacked(outcomes, "verdicts"))
    ours = [each for each in outcomes if "resources" in each.result.tables]
    resources = stacked(ours, "resources").drop_duplicates()
    # Architectures with the same results share a row.
    tables = {"kernels": _merged(found.table), "traffic": _merged(found.traffic)}
    if ours:
        registers = resources.pivot_table("registers", "symbol", "compiled_for", sort=False).astype("Int64")
        tables["registers"] = registers.rename_axis(columns=None).reset_index()
    bases: dict[str, Basis] = {"registers": "compiled"} if ours else {}
    if found.gpu_ran:
        bases["kernels"] = "emulated and measured" if len(found.traffic) else "measured"
    checks = list(_checks(found, ours, resources))
    return Summary(
        found.conclusion,
        headline=_headline(found, checks),
        claims=checks,
        charts=[_chart(found.traffic)] if len(found.traffic) else [],
        tables={name: table for name, table in tables.items() if len(table)},
        listings=[*found.findings, *_coverage_of_yours(outcomes)],
        assumptions=_ASSUMPTIONS,
        bases=bases,
    )


def _merged(table: pd.DataFrame) -> pd.DataFrame:
    others = [name for name in table.columns if name != "architecture"]
    groups = table.fillna({"architecture": "–"}).groupby(others, sort=False)["architecture"]
    return groups.agg(lambda names: ", ".join(names.unique())).reset_index()[table.columns]
