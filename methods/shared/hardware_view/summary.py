"""Puts the hardware view's verdict at the head of an experiment's summary."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import listed, over_sweep, tally
from hwbed.core.io.documents import inline
from hwbed.core.study import Basis, Chart, Outcome, Summary, describe
from hwbed.methods.shared.experiment.points import under_swept
from hwbed.methods.shared.hardware_view.jobs import Terms
from hwbed.methods.shared.hardware_view.payoff import Payoff, crossover_sentences, gain_claim, priced
from hwbed.methods.shared.hardware_view.stored import FINDING, RECORD, StoredExperiment

NO_TENSOR_WORK = "No GPU pays off here: the method does no tensor work, so run it on a CPU."
_BASES: dict[str, Basis] = {
    **dict.fromkeys(("payoff", "job_costs", "crossover", "hardware_view"), "estimated"),
    "hardware_view_check": "estimated against measured",
}
_PARTS = ["compute_ms", "memory_ms", "launches_ms"]
_JUDGED = {"holds": "holds", "fails": "fails", "inconclusive": "is inconclusive"}
_ASSUMPTIONS = (
    "The hardware view is an estimate, from each step's torch operations, run one by one from Python. Its "
    "bands are 90% ranges from published steps of other models, and not from this method's.",
    "The break-even gain is the method's price over its baseline's, less 1: what the gain must be worth to "
    "you. The measured gain is in its claim's own units, and at the experiment's size.",
    "The largest batch and the crossover are extended from recordings at two batches, with as many steps.",
)
_SPLIT = (
    "A job that does not fit is priced on the fewest GPUs whose memory adds up to it. They hold a share of "
    "the layers each, and take turns. An uneven split may need one more."
)


def _claims_at(claims: Sequence[Claim], point: str) -> list[Claim]:
    """Return those of one point of a sweep. An experiment that was not swept speaks for every point."""
    label = f" [{point}]"
    own = [each for each in claims if each.statement.endswith(label) or not each.statement.endswith("]")]
    return [replace(each, statement=each.statement.removesuffix(label)) for each in own]


def _payoff(view: Outcome, claims: Sequence[Claim]) -> Payoff:
    hardware, details = view.settings.hardware, view.result.details
    terms = Terms(**details["terms"])
    if hardware.experiment:
        claims = hardware.experiment.claims
    gain = gain_claim(terms, _claims_at(claims, describe(view.swept)))
    return Payoff(terms, hardware, priced(details["jobs"], hardware), gain)


def _crossover(view: Outcome) -> pd.DataFrame:
    return priced(view.result.details["crossover"], view.settings.hardware)


def _tables(view: Outcome, payoff: Payoff) -> dict[str, pd.DataFrame]:
    tables = {
        "payoff": payoff.table(),
        "job_costs": payoff.costs(),
        "hardware_view": view.result.tables["hardware_view"].drop(columns=_PARTS),
    }
    if len(curves := _crossover(view)):
        tables["crossover"] = curves[["batch", "gpu"]].assign(
            gpus=curves["gpus"].astype(int),
            hours=curves["seconds"] / 3600,
            dollars=curves["price"],
            break_even_gain_percent=100 * curves["overhead"],
        )
    if (checked := view.result.tables.get("hardware_view_check")) is not None:
        tables["hardware_view_check"] = checked
    return tables


def _sentences(view: Outcome, payoff: Payoff) -> list[str]:
    terms, gain, hardware = payoff.terms, payoff.gain, payoff.hardware
    sentences = [f"The job that is priced is {terms.job}, against {terms.baseline}."]
    if terms.left_out:
        sentences.append(f"It leaves out {terms.left_out}.")
    if gain:
        sentences.append(f'The gain is that of the claim "{gain.statement}", which {_JUDGED[gain.verdict]}.')
    elif hardware.only and not hardware.experiment and terms.gain:
        sentences.append("For its gain, set hardware.experiment to an earlier run's folder.")
    else:
        sentences.append("No claim of the experiment compares these two jobs, so no gain is given.")
    sentences += crossover_sentences(payoff, _crossover(view))
    if payoff.best is not None and payoff.best["device_s"] < payoff.best["seconds"] / 2:
        sentences.append("The GPU mostly waits for Python, so a faster one would hardly shorten the job.")
    if (checked := view.result.tables.get("hardware_view_check")) is not None:
        sentences.append(
            f"On this machine the first step's estimate is off by {checked['error_percent'].iloc[0]:+.0f}%."
        )
    return sentences


def _prices(payoff: Payoff) -> list[str]:
    notes, hardware = [], payoff.hardware
    prices = {gpu: hardware.price_of(gpu) for gpu in payoff.jobs["gpu"]}
    if examples := [
        f"{gpu} ${price:.2f}" for gpu, price in prices.items() if price and gpu not in hardware.prices
    ]:
        notes.append(
            f"These prices for a GPU-hour are examples, and nobody's quote: {listed(examples)}. "
            "Give yours in hardware.prices."
        )
    return notes + ([_SPLIT] if any(payoff.jobs["gpus"] > 1) else [])


def _price_warnings(payoff: Payoff) -> list[str]:
    hardware, names = payoff.hardware, list(payoff.jobs["gpu"])
    warnings = []
    if unpriced := [name for name in names if not hardware.price_of(name)]:
        warnings.append(f"There is no price for {listed(unpriced)}. Give it in hardware.prices.")
    if hardware.prices and (
        examples := [name for name in names if name not in (*hardware.prices, *unpriced)]
    ):
        warnings.append(f"Your prices are compared with examples for {listed(examples)}.")
    return warnings


def stored_summary(stored: StoredExperiment) -> Summary:
    """Return what a report keeps of an experiment that it did not run."""
    scenario: Mapping[str, Any] = stored.record.get("scenario", {})
    shown = ", ".join(
        f"{key} = {inline(value)}" for key, value in scenario.items() if key != "hardware" and value != {}
    )
    return Summary(
        f"The experiment was not run again: its claims are from {stored.folder}.",
        headline=stored.record.get("finding") or tally(stored.claims),
        claims=stored.claims,
        files={RECORD: json.dumps(stored.record, indent=1).encode()} if scenario else {},
        assumptions=[f"The stored experiment ran with {shown}."] if scenario else [],
    )


def without_gpu(summary: Summary) -> Summary:
    return replace(
        summary, headline=NO_TENSOR_WORK, card={FINDING: summary.headline} if summary.headline else {}
    )


def with_hardware_view(summary: Summary, views: Sequence[Outcome]) -> Summary:
    from hwbed.methods.shared.hardware_view.figure import CAPTION, figure_of

    if not any(view.result.details["jobs"]["seconds"].any() for view in views):  # as with a remote judge
        return without_gpu(summary)
    payoffs = [_payoff(view, summary.claims) for view in views]
    pairs, first, payoff = list(zip(views, payoffs, strict=True)), views[0], payoffs[0]
    tables = under_swept((view.swept, _tables(view, each)) for view, each in pairs)
    point = f" For {describe(first.swept)}." if first.swept else ""
    chart = Chart("hardware_view", CAPTION + point, figure_of(payoff, _crossover(first)))
    return replace(
        summary,
        headline=over_sweep({describe(view.swept): each.headline() for view, each in pairs}),
        card=payoff.card() | ({FINDING: summary.headline} if summary.headline else {}),
        conclusion=" ".join([summary.conclusion, *_sentences(first, payoff)]).strip(),
        charts=[chart, *summary.charts],
        tables={"payoff": tables["payoff"], "job_costs": tables["job_costs"], **summary.tables, **tables},
        bases={**summary.bases, **_BASES},
        warnings=[
            *summary.warnings,
            *dict.fromkeys(text for each in payoffs for text in _price_warnings(each)),
        ],
        assumptions=[*summary.assumptions, *_ASSUMPTIONS, *_prices(payoff)],
    )
