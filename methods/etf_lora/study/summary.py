"""The `etf-lora` study's answer, tables and figures."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import Finding, counted, first_finding, listed
from hwbed.core.study import Chart, Outcome, Result, Summary, metrics_table
from hwbed.methods.etf_lora.study import claims
from hwbed.methods.etf_lora.study.settings import ARMS, UNTRAINED, EtfLora
from hwbed.methods.shared.experiment.outcomes import labelled, stacked

_COLUMNS = ("learning_rate", "norm", "held_out_loss", "accuracy", "first_capture", "last_capture")
_LABELS = ("learning_rate", "arm")
_START = "ETF-LoRA's start"
_FINDINGS = (
    Finding(_START, "fine-tune", "better than a random one", "^A frame .* beats (peft's|a Gaussian).*loss"),
    Finding(_START, "fine-tune", "better than the other starts", "^A frame .* beats .*loss"),
    Finding(_START, "capture", "more of the training signal than a random one", "^A frame captures more"),
)


def _each_run(outcomes: Sequence[Outcome]) -> Iterator[Outcome]:
    """Yield an outcome for each seed, arm and rate, whether they had a cell each or shared one."""
    for each in outcomes:
        if "arm" in each.cell.labels:
            yield each
        for row in each.result.tables.get("runs", pd.DataFrame()).to_dict("records"):
            metrics = {str(name): value for name, value in row.items()}
            labels = {name: metrics.pop(name) for name in _LABELS}
            yield replace(each, cell=replace(each.cell, labels=labels), result=Result(metrics))


def _arms(best: pd.DataFrame, untrained: pd.DataFrame) -> pd.DataFrame:
    groups = pd.concat([untrained, best]).groupby("arm", sort=False)
    table = groups[[name for name in _COLUMNS if name in best]].mean()
    table.insert(0, "seeds", groups.size())
    return table.reset_index()


def _warnings(settings: EtfLora, runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    rates = settings.learning_rates
    if lost := [arm for arm in runs["arm"].unique() if arm not in set(best["arm"])]:
        yield f"At every learning rate a run diverged, so these arms are left out: {', '.join(lost)}."
    ends = best.loc[best["learning_rate"].isin([min(rates), max(rates)]), "arm"].unique()
    if len(rates) > 1 and len(ends):
        yield f"The best learning rate is at an end of `learning_rates` for: {', '.join(ends)}. Widen them."
    if absent := [arm for arm in ("default", claims.CONTROL) if arm not in settings.arms]:
        yield f"The run has no control, so it cannot settle the headline. Add {listed(absent)} to `arms`."


def _assumptions(settings: EtfLora) -> Iterator[str]:
    yield "The frame's construction and its scale are ours: we did not have the paper's."
    yield (
        "In a seed, every arm meets the same batches. Intervals cover the start and the order of the data, "
        "and not the choice of held-out records."
    )
    if len(settings.learning_rates) == 1:
        yield "All arms share one learning rate. Give several to compare frames with starts of another norm."
    if settings.top_layers:
        yield f"The experiment adapts the last {counted(settings.top_layers, 'layer')}. Prices are for all."
    if settings.vocabulary == "answers" and not settings.accuracy:
        yield "Losses are over the tokens that the answers use, and so below those over the whole vocabulary."


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.etf_lora.study import figures

    settings: EtfLora = outcomes[0].settings
    each_run = list(_each_run(outcomes))
    plotted = [each for each in each_run if each.cell.labels["arm"] in ARMS]
    rows = metrics_table(each_run) if each_run else pd.DataFrame(columns=[*_LABELS, "repeat", "first_loss"])
    rows = rows.astype({"learning_rate": float})
    runs = rows[rows["arm"] != UNTRAINED]
    best = claims.at_best_rates(runs) if len(runs) else runs
    tuned = len(settings.learning_rates) > 1
    conclusion = "No arm finished its training."
    judged: list[Claim] = list(claims.same_start(rows, settings.dtype))
    charts: list[Chart] = []
    tables = {}
    if len(best):
        tables["arms"] = _arms(best, rows[rows["arm"] == UNTRAINED])
        losses = ", ".join(f"{row.arm} {row.held_out_loss:.3f}" for row in tables["arms"].itertuples())
        conclusion = f"Held-out loss: {losses}."
        judged += claims.training_claims(best, tuned=tuned, matters=settings.matters)
        for each in judged:
            if each.role == "headline":
                conclusion += f" Over a random start of its norm, the frame gains {each.measured}."
        curves = best.loc[best["arm"] != claims.CONTROL, [*_LABELS, "repeat"]].merge(
            labelled(outcomes, "curves")
        )
        _, rival = claims.main_pair(best) or (None, best["arm"].iloc[0])
        if len(curves):
            charts.append(figures.convergence(curves, rival, settings.matters))
        if tuned:
            means = runs.groupby(["arm", "learning_rate"], sort=False)[["tuning_loss", "held_out_loss"]]
            tables["rates"] = means.mean().where(means.count().eq(means.size(), axis=0)).reset_index()
            charts.append(figures.rates(tables["rates"], best))
    if len(draws := stacked(outcomes, "draws")):
        tables["capture"] = claims.capture_table(draws)
        judged += claims.capture_claims(draws)
    return Summary(
        conclusion,
        headline=first_finding(judged, _FINDINGS),
        claims=judged,
        charts=charts,
        tables=tables,
        warnings=list(_warnings(settings, runs, best)),
        assumptions=list(_assumptions(settings)),
        plotted=plotted,
        plotted_labels=_LABELS if plotted else (),
    )
