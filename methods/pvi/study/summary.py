"""The `pvi` study's answer and tables."""

from collections.abc import Sequence
from dataclasses import replace

from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries
from hwbed.methods.pvi.study import claims, comparison
from hwbed.methods.shared.experiment.outcomes import by_part, labelled_tables

_PARTS = {  # The conclusion takes them in this order.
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
_FINDINGS = (
    Finding("PVI", "predict", "new data better than the usual method", "score beats VI's"),
    Finding(
        "our diagnosis", "find", "an effect that varies between rows more often than not", "usually finds"
    ),
)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.pvi.study import figures

    raw = labelled_tables(outcomes)
    parts = [_PARTS[name](raw) for name in by_part(outcomes, _PARTS)]
    is_one_table = "test_scores" in raw and raw["test_scores"]["set"].nunique() == 1
    whole = joined_summaries(" ".join(part.conclusion for part in parts[: 1 if is_one_table else 3]), parts)
    headline, charts = first_finding(whole.claims, _FINDINGS), figures.charts(raw, whole.tables)
    return replace(whole, headline=headline, charts=charts, assumptions=_ASSUMPTIONS)
