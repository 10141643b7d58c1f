"""The `etf-lora` study's answer, tables and figures."""

from collections.abc import Iterator, Sequence

import pandas as pd

from hwbed.core.claims import Claim, mean_of
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Chart, Outcome, Summary, metrics_table
from hwbed.methods.etf_lora.study import claims
from hwbed.methods.etf_lora.study.settings import ARMS, UNTRAINED, EtfLora
from hwbed.methods.shared.experiment.comparison import lead
from hwbed.methods.shared.experiment.outcomes import labelled

_COLUMNS = ("learning_rate", "norm", "held_out_loss", "accuracy", "first_capture", "last_capture")
_ASSUMPTIONS = (
    "The frame's construction and its scale are ours: we did not have the paper's.",
    "In a seed, every arm meets the same batches. Intervals cover the start and the order of the data, and "
    "not the choice of held-out records.",
    "The paper's O(1/T) rate has conditions that we do not know, so its slope is reported and not judged.",
)
_ONE_RATE = "All arms share one learning rate, so those of different norms get no verdict. Give several."
_START = "ETF-LoRA's start"
_FINDINGS = (
    Finding(
        _START, "fine-tune", "better than a random one of equal scale", "^A frame .* beats a Gaussian .*loss"
    ),
    Finding(_START, "fine-tune", "better than the usual ones", "^A frame .* beats .*loss"),
    Finding(_START, "capture", "more of the training signal than a random one", "^A frame captures more"),
)


def _curves(outcomes: Sequence[Outcome], best: pd.DataFrame) -> pd.DataFrame:
    """Return the steps of the runs in `best`, with each loss less the untrained model's on the same batch."""
    curves = labelled(outcomes, "curves")
    untrained = curves.loc[curves["arm"] == UNTRAINED, ["repeat", "step", "loss"]]
    keys = ["arm", "learning_rate", "repeat"]
    kept = best[keys].merge(curves.astype({"learning_rate": float}), on=keys)
    kept = kept.merge(untrained, how="left", on=["repeat", "step"], suffixes=("", "_untrained"))
    return kept.assign(against_untrained=kept["loss"] - kept["loss_untrained"])


def _arms(best: pd.DataFrame, untrained: pd.DataFrame, curves: pd.DataFrame) -> pd.DataFrame:
    groups = pd.concat([untrained, best]).groupby("arm", sort=False)
    table = groups[[name for name in _COLUMNS if name in best]].mean()
    table.insert(0, "seeds", groups.size())
    return table.assign(gradient_slope=claims.gradient_slopes(curves)).reset_index()


def _training_sentences(best: pd.DataFrame, arms: pd.DataFrame, *, tuned: bool) -> Iterator[str]:
    losses = ", ".join(f"{row.arm} {row.held_out_loss:.3f}" for row in arms.itertuples())
    yield f"Held-out loss: {losses}."
    found = {
        "at the default's norm": lead(best, "held_out_loss", "gaussian", "frame"),
        "at unit columns": lead(best, "held_out_loss", "gaussian-unit", "frame-unit"),
    }
    if parts := [f"{mean_of(own).text('+.4f')} {where}" for where, own in found.items() if len(own)]:
        yield f"Over a Gaussian of the same norm, the frame gains {' and '.join(parts)}."
    if len(scale := lead(best, "held_out_loss", "default", "gaussian-unit")):
        rates = "At each arm's best learning rate" if tuned else "At one learning rate for both"
        yield f"{rates}, scale alone gains {mean_of(scale).text('+.4f')}."


def _rate_warnings(settings: EtfLora, runs: pd.DataFrame, best: pd.DataFrame) -> Iterator[str]:
    rates = settings.learning_rates
    if lost := [arm for arm in runs["arm"].unique() if arm not in set(best["arm"])]:
        yield f"At every learning rate a run diverged, so these arms are left out: {', '.join(lost)}."
    ends = best.loc[best["learning_rate"].isin([min(rates), max(rates)]), "arm"].unique()
    if len(rates) > 1 and len(ends):
        yield f"The best learning rate is at an end of `learning_rates` for: {', '.join(ends)}. Widen them."


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.etf_lora.study import figures

    settings: EtfLora = outcomes[0].settings
    rows = metrics_table(outcomes).astype({"learning_rate": float})
    runs = rows[rows["arm"].isin(list(ARMS))]
    best = claims.at_best_rates(runs) if len(runs) else runs
    tuned = len(settings.learning_rates) > 1
    sentences: list[str] = []
    judged: list[Claim] = []
    charts: list[Chart] = []
    tables = {}
    if len(best):
        curves = _curves(outcomes, best)
        tables["arms"] = _arms(best, rows[rows["arm"] == UNTRAINED], curves)
        sentences += _training_sentences(best, tables["arms"], tuned=tuned)
        judged += claims.same_start(curves, settings.dtype)
        judged += claims.training_claims(best, tuned=tuned)
        charts.append(figures.convergence(curves))
        if tuned:
            means = runs.groupby(["arm", "learning_rate"], sort=False)[["tuning_loss", "held_out_loss"]]
            tables["rates"] = means.mean().where(means.count().eq(means.size(), axis=0)).reset_index()
            charts.append(figures.rates(tables["rates"], best))
    else:
        sentences.append("No arm finished its training.")
    if survey := next((each.result.tables for each in outcomes if "draws" in each.result.tables), None):
        sizes, draws = survey["sizes"], survey["draws"]
        tables["frames"] = sizes[sizes["in_model"]].drop(columns="in_model")
        tables["capture"] = claims.capture_table(draws)
        widest = sizes[sizes["kind"] == "frame"].iloc[-1]
        sentences.append(
            f"The {widest['rank']} × {widest['width']:,} frame ({widest['construction']}) has coherence "
            f"{widest['coherence']:.3f}, against a Welch bound of {widest['welch_bound']:.3f}."
        )
        judged += claims.capture_claims(draws, sizes)
        charts += [figures.capture(draws, best), figures.coherence(sizes)]
    return Summary(
        " ".join(sentences),
        headline=first_finding(judged, _FINDINGS),
        claims=judged,
        charts=charts,
        tables=tables,
        warnings=list(_rate_warnings(settings, runs, best)),
        assumptions=_ASSUMPTIONS if tuned else [*_ASSUMPTIONS, _ONE_RATE],
        plotted=[each for each in outcomes if each.cell.labels["arm"] in ARMS],
        plotted_labels=("learning_rate", "arm"),
    )
