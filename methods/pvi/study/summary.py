"""The `pvi` study's answer and tables."""

from collections.abc import Sequence

from hwbed.core.display.join_tables import joined_tables
from hwbed.core.study import Outcome, Summary
from hwbed.methods.pvi.study import claims, comparison

_FINDINGS = {  # The conclusion takes them in this order.
    "regressions": comparison.regressions,
    "gaussian": claims.gaussian,
    "slopes": claims.slopes,
    "simulator": claims.simulator,
    "golf": claims.golf,
    "control": claims.control,
    "bias": claims.bias,
}
_ASSUMPTIONS = (
    "Higher scores are better, so CRPS and the 90% interval score are negated losses. The arm vi is ordinary "
    "VI, with the same family, starting point, steps and draws. Other arms are PVI, by that score. The "
    "shipped experiments use the paper's objective, with no regulariser.",
    "PVI's spread describes differences between rows, or a wrong model. It is not a credible interval.",
    "A parameter is flagged if holding it fixed lowers the held-out score, both before and after refitting "
    "the others: one-sided paired t tests at 5%, with Bonferroni's correction. In a regression this reads "
    "the first score's fit, with the prior as its regulariser or in the paper's protocol with none, and a "
    "parameter must be flagged in most splits.",
    "Rows are taken to be independent. With clustered rows or a time series, intervals are too narrow.",
)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.pvi.study import figures

    raw = joined_tables(
        (name, {"repeat": each.repeat, "set": each.cell.labels["set"]}, table)
        for each in outcomes
        for name, table in each.result.tables.items()
    )
    ran = {each.cell.labels["part"] for each in outcomes}
    found = {part: find(raw) for part, find in _FINDINGS.items() if part in ran}
    tables = {name: table for each in found.values() for name, table in each.tables.items()}
    sentences = [each.sentence for each in found.values()]
    alone = "regressions" in found and tables["regressions"]["set"].nunique() == 1
    return Summary(
        " ".join(sentences[: 1 if alone else 3]),
        claims=[claim for each in found.values() for claim in each.claims],
        charts=figures.charts(raw, tables),
        tables=tables,
        assumptions=_ASSUMPTIONS,
    )
