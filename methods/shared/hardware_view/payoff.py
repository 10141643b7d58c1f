"""Prices the two jobs on each GPU, sets the gain that was measured beside them, and gives the verdict."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import fitting
from hwbed.core.display.number_text import plain_number
from hwbed.methods.shared.experiment.settings import HardwareView
from hwbed.methods.shared.hardware_view.jobs import Terms

_HOUR_S = 3600
_LEAST_SHARE = 1e-4
_BREAK_EVEN = "Breaks even at a gain worth"


def gain_claim(terms: Terms, claims: Iterable[Claim]) -> Claim | None:
    made = [each for each in claims if each.kind == "claim" and each.role != "control"]
    found = [each for each in made if terms.gain and re.search(terms.gain, each.statement)]
    return min(found, key=lambda each: each.role != "headline", default=None)


def dollars(amount: float) -> str:
    if 0 < amount < 1:
        return f"${amount:.{max(2, 1 - math.floor(math.log10(amount)))}f}"
    return f"${amount:,.2f}" if amount < 100 else f"${amount:,.0f}"


def duration(seconds: float) -> str:
    unit, size = next((each for each in (("h", _HOUR_S), ("min", 60)) if seconds >= 2 * each[1]), ("s", 1))
    return f"{plain_number(seconds / size)} {unit}"


def percent(share: float) -> str:
    if share < _LEAST_SHARE:
        return f"under {_LEAST_SHARE:.2%}"
    return f"{share:,.0%}" if share >= 0.0995 else f"{100 * share:.2g}%"


def against(overhead: float, baseline: str) -> str:
    """Say what the method costs, as in "an estimated 12% more than plain LoRA"."""
    if math.isnan(overhead):
        return f"a GPU's time, which {baseline} does not need,"
    if overhead >= 0.995:
        return f"an estimated {plain_number(1 + overhead)} times as much as {baseline}"
    if abs(overhead) < _LEAST_SHARE:
        return f"about the same as {baseline}"
    return f"an estimated {percent(abs(overhead))} {'more' if overhead > 0 else 'less'} than {baseline}"


def priced(jobs: pd.DataFrame, hardware: HardwareView) -> pd.DataFrame:
    """Add each job's price, and `overhead`: the method's GPU time over the baseline's, less 1."""
    a_second = jobs["gpu"].map(hardware.price_of).astype(float) / _HOUR_S
    own, theirs = a_second * jobs["gpus"], a_second * jobs["baseline_gpus"]
    baseline_s = jobs["baseline_gpus"] * jobs["baseline_s"]
    return jobs.assign(
        price=own * jobs["seconds"],
        low_price=own * jobs["low_s"],
        high_price=own * jobs["high_s"],
        baseline_price=theirs * jobs["baseline_s"],
        overhead=jobs["gpus"] * jobs["seconds"] / baseline_s.where(baseline_s > 0) - 1,
    )


def best_of(jobs: pd.DataFrame) -> Any:
    """Return the row of the cheapest single GPU, or else of the cheapest few. With no prices, the fastest."""
    possible = jobs[jobs["gpus"] == 1] if any(jobs["gpus"] == 1) else jobs.dropna(subset="gpus")
    return possible.sort_values(["price", "seconds"], kind="stable").iloc[0] if len(possible) else None


@dataclass(frozen=True)
class Payoff:
    terms: Terms
    hardware: HardwareView
    jobs: pd.DataFrame
    """A row for each GPU, from `priced`."""
    gain: Claim | None

    @cached_property
    def best(self) -> Any:
        return best_of(self.jobs)

    @property
    def subject(self) -> str:
        """The method's name at the start of a sentence."""
        return re.sub("^the ", "The ", self.terms.method)

    def _verdict(self, job: Any) -> str:
        if job["gpus"] != 1:
            return "does not fit" if math.isnan(job["gpus"]) else f"does not fit: needs {job['gpus']:,.0f}"
        if self.gain and self.gain.verdict != "holds":
            return "does not pay off" if self.gain.verdict == "fails" else "cannot tell"
        if math.isnan(job["overhead"]):
            return "pays off if worth its price"
        if job["overhead"] <= self.hardware.worth:
            return "pays off" if self.gain else "pays off if it gains"
        return f"pays off if worth +{percent(job['overhead'])}"

    def table(self) -> pd.DataFrame:
        """The answer for each GPU. The card has the measured gain's interval."""
        jobs, costs = self.jobs, self.costs()
        return pd.DataFrame(
            {
                "gpu": jobs["gpu"],
                "verdict": [self._verdict(job) for _, job in jobs.iterrows()],
                "fits": jobs["gpus"] == 1,
                "largest_batch": jobs["largest_batch"],
                "hours": costs["hours"],
                "dollars": costs["dollars"],
                "break_even_gain_percent": 100 * jobs["overhead"],
                "measured_gain": self.gain.measured.partition(" (")[0] if self.gain else "not measured",
            }
        )

    def costs(self) -> pd.DataFrame:
        jobs = self.jobs
        hours = jobs[["seconds", "low_s", "high_s"]].where(jobs["gpus"].notna(), axis=0) / _HOUR_S
        return pd.DataFrame(
            {
                "gpu": jobs["gpu"],
                "peak_gb": jobs["peak_bytes"] / 1e9,
                "gpus": jobs["gpus"].astype("Int64"),
                "hours": hours["seconds"],
                "low_hours": hours["low_s"],
                "high_hours": hours["high_s"],
                "dollars": jobs["price"],
                "low_dollars": jobs["low_price"],
                "high_dollars": jobs["high_price"],
                "baseline_hours": jobs["baseline_s"].where(jobs["baseline_gpus"].notna()) / _HOUR_S,
                "baseline_dollars": jobs["baseline_price"],
            }
        )

    def place(self, job: Any) -> str:
        return str(job["gpu"]) if job["gpus"] == 1 else f"{job['gpus']:,.0f} × {job['gpu']}"

    def is_example(self, job: Any) -> bool:
        return job["gpu"] not in self.hardware.prices and not math.isnan(job["price"])

    def headline(self) -> str:
        best, name, count = self.best, self.subject, len(self.jobs)
        if best is None or best["gpus"] != 1:
            fits = (
                f"fits on none of these {count} GPUs"
                if count > 1
                else f"does not fit on one {self.jobs['gpu'][0]}"
            )
            needs = f"it needs an estimated {plain_number(self.jobs['peak_bytes'].min() / 1e9)} GB"
            split = "" if best is None else f", which {self.place(best)} would hold"
            return fitting(f"{name} {fits}: {needs}{split}.", f"{name} does not fit: {needs}.")
        cost, verdict = against(best["overhead"], self.terms.baseline), self.gain and self.gain.verdict
        if verdict == "holds" and best["overhead"] <= self.hardware.worth:
            opening = f"{name} pays off: a clear gain, for {cost}"
        elif verdict == "holds":
            opening = f"{name} pays off if its gain is worth paying {cost}"
        elif verdict == "fails":
            opening = f"{name} does not pay off: it fails its test, for {cost}"
        elif verdict == "inconclusive":
            opening = f"This run cannot tell whether {self.terms.method} pays off, for {cost}"
        else:
            opening = f"{name} costs {cost}"
        is_priced, fitted = not math.isnan(best["price"]), int((self.jobs["gpus"] == 1).sum())
        rank = f", the {'cheapest' if is_priced else 'fastest'} GPU{' that fits' if fitted < count else ''}"
        if fitted == 1:
            rank = ", the only GPU that fits" if count > 1 else ""
        on = f"{opening} on {best['gpu']}"
        return fitting(f"{on}{rank}.", f"{on}.", f"{opening.rstrip(',')}.")

    def card(self) -> dict[str, str]:
        card = {"Fits on": f"{(self.jobs['gpus'] == 1).sum()} of {len(self.jobs)} GPUs"}
        if (best := self.best) is not None:
            low, high = (duration(best[name]) for name in ("low_s", "high_s"))
            card[f"Time on {self.place(best)}, estimated"] = f"{duration(best['seconds'])} ({low} to {high})"
            if not math.isnan(best["price"]):
                low, high = (dollars(best[name]) for name in ("low_price", "high_price"))
                rate = "an example rate" if self.is_example(best) else "your rate"
                card[f"Price, estimated at {rate}"] = f"{dollars(best['price'])} ({low} to {high})"
            overhead = best["overhead"]
            if overhead <= 0:
                card[_BREAK_EVEN] = "nothing: it costs no more"
            else:
                card[_BREAK_EVEN] = "its price" if math.isnan(overhead) else percent(overhead)
        return card | {"Measured gain": self.gain.measured.partition(";")[0] if self.gain else "not measured"}


def crossings(curve: pd.DataFrame, worth: float) -> list[float]:
    """Return the batches at which one GPU's overhead passes `worth`, between those that were estimated."""
    batches, excess = np.log(curve["batch"].to_numpy(float)), curve["overhead"].to_numpy() - worth
    passed = np.flatnonzero((excess[:-1] > 0) != (excess[1:] > 0))
    shares = excess[passed] / (excess[passed] - excess[passed + 1])
    found: list[float] = np.exp(batches[passed] + shares * np.diff(batches)[passed]).tolist()
    return found


def crossover_sentences(payoff: Payoff, crossover: pd.DataFrame) -> list[str]:
    """Say where the overhead stops mattering on the best GPU, and which GPU is cheapest at each batch."""
    if payoff.best is None:
        return []
    curve, worth = crossover[crossover["gpu"] == payoff.best["gpu"]], payoff.hardware.worth
    curve = curve.dropna(subset="overhead")  # At a large batch, the baseline may not fit.
    if len(curve) < 2:
        return []
    passes, key = crossings(curve, worth), f"`{payoff.terms.batch_key}`"
    is_under = curve["overhead"].iloc[-1] <= worth
    if not passes:
        span = f"{curve['batch'].iloc[0]:,} to {curve['batch'].iloc[-1]:,}"
        reach = f"is {'within' if is_under else 'over'} {100 * worth:g}% at every {key} from {span}"
    else:
        about = f"{max(float(f'{passes[-1]:.2g}'), 1):,.0f}"
        reach = f"{'falls below' if is_under else 'rises above'} {100 * worth:g}% at about {about} for {key}"
    sentences = [f"On {payoff.best['gpu']} the overhead {reach}."]
    cheapest: list[tuple[str, int]] = []
    for _, jobs in crossover.dropna(subset="price").groupby("batch"):
        best = best_of(jobs)
        if not cheapest or cheapest[-1][0] != payoff.place(best):
            cheapest.append((payoff.place(best), best["batch"]))
    if len(cheapest) > 1:
        later = ", ".join(f"{place} from {batch:,}" for place, batch in cheapest[1:])
        sentences.append(f"As that grows, the cheapest is {cheapest[0][0]}, then {later}.")
    return sentences
