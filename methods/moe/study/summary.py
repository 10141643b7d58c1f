"""The `moe-top-k` study's conclusion, warnings and assumptions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hwbed.core.display.headlines import counted, fitting, listed, over_sweep
from hwbed.core.display.join_tables import joined_tables
from hwbed.core.display.number_text import plain_number
from hwbed.core.errors import InputError
from hwbed.core.io.csv_writer import csv_bytes
from hwbed.core.study import Basis, Outcome, Summary, by_point, first_point_note
from hwbed.methods.moe.bound import PAPER_EXPERTS, PAPER_K, Bound
from hwbed.methods.moe.fit import Fit, noise_ratio
from hwbed.methods.moe.step.search import is_checked
from hwbed.methods.moe.step.timing import fitted
from hwbed.methods.moe.study.choice import Choice, Offer
from hwbed.methods.moe.study.claims import claims
from hwbed.methods.moe.study.constants import NOT_CARRIED
from hwbed.methods.moe.study.tables import likely, span, tables

_FAR = 3
_POOR_FIT = 0.2
_SOURCES = {
    "paper": "the paper's constants",
    "given": "assumed constants",
    "logs": "constants from your logs",
    "language model": "a small model's constants",
}


def _headline(choice: Choice) -> str:
    if not choice.offers:
        return fitting(
            *(f"{name} fits on none of these clusters." for name in (choice.settings.model.name, "The model"))
        )
    if not choice.constants.bound or not (fastest := choice.fastest):
        return "These runs do not settle how many experts a token to train with."
    if len(choice.settings.candidates) == 1:
        step = f"At K = {fastest.k}, a step takes about {plain_number(fastest.best['step_s'])} s"
        return fitting(f"{step} on {fastest.cluster.name}.", f"{step} on the fastest cluster.")
    low, high = fastest.k_range
    advice = f"trains fastest with about {counted(fastest.k, 'expert')} a token"
    advice += f" (perhaps {span(low, high)})" if low < high else ""
    advice += f", by a theory with {_SOURCES[choice.constants.source]}."
    return fitting(f"{choice.settings.model.name} {advice}", f"This model {advice}")


def _dollars(offer: Offer) -> str:
    example = "" if offer.cluster.hourly_price else " at an example price"
    return f"${plain_number(offer.best['dollars'])}{example}"


def _plan(offer: Offer) -> str:
    cost = f" and {_dollars(offer)}" if offer.cluster.price else ""
    hours = f"{plain_number(offer.best['hours'])} hours (likely {likely(offer, 'hours')})"
    return f"K = {offer.k} on {offer.cluster.name}, laid out as {offer.best['layout']}, takes {hours}{cost}"


def _card(choice: Choice) -> dict[str, str]:
    if not (offer := choice.fastest):
        return {}
    card = {"Cluster": offer.cluster.name}
    if choice.constants.bound and len(offer.ks) > 1:
        card["K*"] = f"{offer.k} ({span(*offer.k_range)})"
    else:
        card["K"] = str(offer.k)
    card |= {
        "Layout": offer.best["layout"],
        "Hours": f"{plain_number(offer.best['hours'])} ({likely(offer, 'hours')})",
    }
    return card | ({"Cost": _dollars(offer)} if offer.cluster.price else {})


def _origin(choice: Choice, bound: Bound) -> str:
    constants, ratio = choice.constants, f"The constants (b/a = {noise_ratio(bound):.3g})"
    if constants.source == "given":
        return f"{ratio} were assumed, not fitted. The range is for half to twice that."
    if constants.source == "logs":
        return f"{ratio} were fitted to your logs."
    if constants.source == "language model":
        return f"{ratio} were fitted to a small language model with {constants.experts} experts."
    origin = f"{ratio} are from the paper's K* = {PAPER_K} at M = {PAPER_EXPERTS}."
    if choice.evidence.is_trained and choice.settings.training.task == "language":
        return f"{origin} Those of the model trained here are not used: {choice.evidence.failure}."
    return origin


def _advice(choice: Choice, bound: Bound, fastest: Offer) -> Iterator[str]:
    own = choice.settings.model.experts_per_token
    at_own = fastest.by_k["hours"].get(own)
    yield f"By the bound, the fastest way to train {choice.settings.model.name} is this: {_plan(fastest)}."
    if at_own and own != fastest.k:
        yield f"Its own K = {own} takes {plain_number(at_own)} hours there."
    if (cheapest := choice.cheapest) and cheapest is not fastest:
        yield f"For the least cost, {_plan(cheapest)}."
    times = listed(f"{offer.k} on {offer.cluster.name}" for offer in choice.offers)
    if len(choice.settings.candidates) > 1:
        yield f"K* is {choice.flops_k(bound)} by FLOPs; by time, {times}."
    yield _origin(choice, bound)
    low, high = fastest.k_range
    if low < high:
        carried = NOT_CARRIED in choice.constants.readings
        untested = f", since nothing tests how they carry to M = {bound.experts}" if carried else ""
        yield f"K* could be from {span(low, high)} on {fastest.cluster.name}{untested}."
        k, safest = fastest.k, fastest.safest_k
        yield f"At worst, K = {k} then takes {fastest.worst_regret(k):.0%} longer than the best K."
        if safest != k:
            yield f"The safest is K = {safest}, which loses at most {fastest.worst_regret(safest):.0%}."


def _conclusion(choice: Choice) -> Iterator[str]:
    bound, fastest = choice.constants.bound, choice.fastest
    if not bound:
        yield f"No K* follows from your logs: {choice.evidence.failure}."
        if fastest:
            yield f"The model's own {_plan(fastest)}."
        yield "To use the paper's constants, give `constants: paper` in place of `logs`."
    elif fastest:
        yield from _advice(choice, bound, fastest)
    if not choice.offers:
        yield from choice.refusals.values()
    elif choice.refusals:
        yield f"The model does not fit {listed(choice.refusals)}."


def _fit_warnings(choice: Choice, fit: Fit) -> Iterator[str]:
    settings, fastest, ks = choice.settings, choice.fastest, fit.points["k"]
    if fit.held_out_error > _POOR_FIT:
        yield f"The bound fits these runs loosely: it misses a held-out K by {fit.held_out_error:.0%}."
    if fastest and fit.bound.experts == settings.model.expert_count and not ks.min() <= fastest.k <= ks.max():
        yield f"K* is outside the K that were run ({span(ks.min(), ks.max())}), so it is an extrapolation."
    target = settings.budget_tokens / choice.job.step_tokens
    if settings.logs and target > _FAR * (logged := fit.points["steps"].max()):
        yield f"Hours are for {target:,.0f} steps, extrapolated from logs of about {logged:,.0f}."


def _rate_warnings(choice: Choice) -> Iterator[str]:
    runs = choice.evidence.main
    if diverged := sorted(set(runs["rate"][np.isinf(runs["loss" if "loss" in runs else "gradient"])])):
        rates = ", ".join(f"{rate:g}" for rate in diverged)
        yield f"Some runs diverged at η₀ = {rates}. A rate is not chosen where any of its seeds diverged."
    edges = {runs["rate"].min(), runs["rate"].max()}
    for name, chosen in choice.evidence.chosen_runs.items():
        if len(edges) > 1 and (used := sorted(edges & set(chosen["rate"]))):
            yield f"A best {name} rate, {used[-1]:g}, is at an end of those tried. One beyond may be better."


def _cluster_warnings(choice: Choice, offer: Offer) -> Iterator[str]:
    settings, job, name, largest = choice.settings, offer.job, offer.cluster.name, offer.ks[-1]
    if largest < settings.candidates[-1]:
        bound_by = ", and K* is at that limit" if offer.k == largest else ""
        yield f"On {name}, no K above {largest} of those tried fits in memory{bound_by}."
    ends = {settings.candidates[0], settings.candidates[-1]} - {1, job.model.expert_count}
    if choice.constants.bound and len(settings.candidates) > 1 and offer.k in ends:
        yield f"On {name}, K* is at an end of `ks`. One beyond may be better."
    if job.recipe.sequences % job.gpus:
        yield f"{job.recipe.sequences} sequences do not divide among {name}, which rules out some layouts."
    link = offer.cluster.gpu.link
    if link and job.gpu.link and job.gpus > link.gpus_per_node and not link.between_nodes_gb_s:
        network = f"{job.gpu.link.between_nodes_gb_s:g} GB/s a GPU between hosts"
        yield f"{name} is taken to have {network}. Give link.between_nodes_gb_s."
    if not is_checked(job):
        yield f"No published step ran on {job.gpu.arch.title}, so we widen the band for {name}."
    if not offer.cluster.price:
        yield f"{name} has no `hourly_price`, so it is left out of the choice by cost."
    if settings.kernels and job.gpu.name not in set(choice.kernel_errors.get("GPU", ())):
        yield f"{settings.kernels.path.name} has no BF16 rows to check {job.gpu.name}'s experts against."


def _warnings(choice: Choice) -> Iterator[str]:
    if choice.offers:
        yield from choice.refusals.values()
    if choice.evidence.fit and choice.constants.source in ("logs", "language model"):
        yield from _fit_warnings(choice, choice.evidence.fit)
    if len(choice.evidence.main):
        yield from _rate_warnings(choice)
    for offer in choice.offers:
        yield from _cluster_warnings(choice, offer)


def _assumptions(choice: Choice) -> Iterator[str]:
    settings, job, step, accuracy = choice.settings, choice.job, choice.settings.step, fitted()
    yield (
        "We have the paper's bound, gate and result at second hand. K* minimises an upper bound on the "
        "gradient under SGD, which need not minimise the loss, and it ignores what K costs at inference."
    )
    yield (
        f"Hours and dollars are to reach the bound that K = {settings.model.experts_per_token} reaches after "
        f"{settings.budget_tokens:,.0f} tokens, with no time lost to checkpoints or failures. On one cluster "
        "cost is time multiplied by a price, so the two share a K*; cost chooses between clusters."
    )
    yield f"Work outside the routed experts costs as many FLOPs as c = {job.fixed_cost:.3g} experts."
    yield (
        f"A step is {job.step_tokens:,} tokens in {step.precision}, run by {step.framework} with no dropped "
        f"tokens{' and with the MTP layers' if job.heads > 1 else ''}. Experts' popularity is taken to "
        f"vary by {step.imbalance:.0%}, and a GPU's pace by {step.jitter:.0%}."
    )
    yield (
        f"The step is fitted to {accuracy['steps']} published ones, most of them tuned and with balanced "
        f"routing. With each of their {accuracy['models']} models left out, the median error is "
        f"{accuracy['median_error']:.0%}, and nine in ten are within a factor of {accuracy['band']:g}. "
        "Likely hours are that band alone. No published step changes a model's K."
    )
    if settings.logs:
        yield (
            "Logs are read as if each logged step ended a run, though the bound is for a rate set by the "
            "run's length. A logged gradient norm is a mini-batch's, which includes its noise."
        )
    if choice.evidence.is_trained:
        yield "In the claims, each seed takes the rate, the K and the gate that are best on the other seeds."
        if settings.training.task == "clusters":
            yield "The toy tries the paper's claims. It is no language model, so its constants are not used."
    yield from settings.model.notes


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.moe.study.figures import charts

    choices = {name: Choice(group) for name, group in by_point(outcomes).items()}
    first = next(iter(choices.values()))
    if not first.steps:
        raise InputError("no cluster's step was simulated, so there is no answer.")
    joined = joined_tables(
        (title, each.outcomes[0].swept, table) for each in choices.values() for title, table in tables(each)
    )
    bases: dict[str, Basis] = {
        **dict.fromkeys(("training", "fit", "constants"), "measured"),
        "expert_layer_error": "simulated against measured",
    }
    drawn, files = list(charts(first)), {}
    if first.evidence.is_trained and first.settings.fit_rates in first.evidence.chosen_runs:
        runs = first.evidence.chosen_runs[first.settings.fit_rates].drop_duplicates(["k", "steps", "seed"])
        files["fitted_runs.csv"] = csv_bytes(runs.assign(experts=first.settings.fitted_experts))
    return Summary(
        headline=over_sweep({name: _headline(choice) for name, choice in choices.items()}),
        card=_card(first) if len(choices) == 1 else {},
        conclusion=" ".join(_conclusion(first)) + first_point_note(choices),
        claims=[
            replace(each, statement=f"{each.statement} ({name})" if name else each.statement)
            for name, choice in choices.items()
            for each in claims(choice)
        ],
        charts=drawn,
        tables=joined,
        files=files,
        bases={name: bases[name] for name in (*joined, *(chart.name for chart in drawn)) if name in bases},
        warnings=list(dict.fromkeys(line for choice in choices.values() for line in _warnings(choice))),
        assumptions=list(_assumptions(first)),
    )
