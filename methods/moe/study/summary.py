"""The `moe-top-k` study's conclusion, warnings and assumptions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hwbed.core.display.headlines import counted, fitting, over_sweep
from hwbed.core.display.join_tables import joined_tables
from hwbed.core.display.number_text import plain_number
from hwbed.core.io.csv_writer import csv_bytes
from hwbed.core.study import Basis, Outcome, Summary, by_point, first_point_note
from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.fit import Fit, noise_ratio
from hwbed.methods.moe.study.choice import Choice
from hwbed.methods.moe.study.claims import claims
from hwbed.methods.moe.study.tables import span, tables

_FAR = 3
_POOR_FIT = 0.2


def _headline(choice: Choice) -> str:
    fit, experts = choice.fit, counted(choice.fastest.k, "expert")
    if fit and (fit.misfit or not fit.knows_k):
        return "These runs do not settle how many experts a token to train with."
    rests_on = "assumed constants" if not fit else "your logs" if choice.settings.logs else "a toy model"
    advice = f"trains fastest with about {experts} a token, by a theory that rests on {rests_on}."
    return fitting(f"{choice.settings.model.name} {advice}", f"This model {advice}")


def _conclusion(choice: Choice) -> Iterator[str]:
    settings, fastest, cheapest = choice.settings, choice.fastest, choice.cheapest
    own = settings.model.experts_per_token
    at_own = fastest.by_k["hours"].get(own)
    against = f", against {plain_number(at_own)} at its own K = {own}" if at_own and own != fastest.k else ""
    yield (
        f"By the bound, train {settings.model.name} with K = {fastest.k} on {fastest.cluster.name}: "
        f"{plain_number(fastest.best['hours'])} hours{against}."
    )
    times = ", ".join(f"{offer.k} on {offer.cluster.name}" for offer in choice.offers)
    yield f"K* is {choice.flops_k(choice.bound)} by FLOPs; by time, {times}."
    if cheapest:
        examples = any(offer.cluster.price and not offer.cluster.hourly_price for offer in choice.offers)
        yield (
            f"By cost it is {cheapest.k} on {cheapest.cluster.name}, for "
            f"${plain_number(cheapest.best['dollars'])}{' at example prices' if examples else ''}."
        )
    ratio = f"b/a = {noise_ratio(choice.bound.a, choice.bound.b):.3g}"
    if not choice.fit:
        yield f"The constants ({ratio}) were assumed, not fitted."
        return
    source = "your logs" if settings.logs else f"a toy with {settings.fitted_experts} experts"
    caveat = "" if settings.logs else ", which says little about a real model"
    failed = "" if choice.fit.knows_k else "; they predict a held-out K no better than ignoring K"
    yield f"The constants ({ratio}) were fitted to {source}{caveat}{failed}."
    if choice.fit.misfit:
        yield f"Do not rely on this: the runs do not have the bound's form, since {choice.fit.misfit}."
    ends = (Bound(1, min(ratio, 1e9), choice.bound.experts) for ratio in choice.ratios)
    others = [fastest.k_for(bound) for bound in ends]
    if min(others) < max(others):
        yield f"The same runs allow any K* from {span(min(others), max(others))} on {fastest.cluster.name}."


def _fit_warnings(choice: Choice, fit: Fit) -> Iterator[str]:
    settings, runs, ks = choice.settings, choice.runs, fit.points["k"]
    if not fit.knows_k:
        yield (
            f"The bound predicts the {fit.quantity} at a held-out K no better than ignoring K does "
            f"({fit.held_out_error:.1%} off, against {fit.blind_error:.1%}). Do not rely on K*."
        )
    elif fit.held_out_error > _POOR_FIT:
        yield f"The bound fits these runs loosely: it misses a held-out K by {fit.held_out_error:.0%}."
    if settings.fitted_experts != choice.bound.experts:
        yield (
            f"b/a was fitted at M = {settings.fitted_experts} and is carried to M = {choice.bound.experts}, "
            "untested. For an answer to act on, give `logs` of runs like yours."
        )
    elif not ks.min() <= choice.fastest.k <= ks.max():
        yield f"K* is outside the K that were run ({span(ks.min(), ks.max())}), so it is an extrapolation."
    target = settings.budget_tokens / choice.fastest.job.step_tokens
    if settings.logs and target > _FAR * (logged := fit.points["steps"].max()):
        yield f"Hours are for {target:,.0f} steps, extrapolated from logs of about {logged:,.0f}."
    if diverged := sorted(set(runs["rate"][np.isinf(runs[fit.quantity])])):
        rates = ", ".join(f"{rate:g}" for rate in diverged)
        yield f"Some runs diverged at η₀ = {rates}. A rate is not chosen where any of its seeds diverged."
    edges = {runs["rate"].min(), runs["rate"].max()}
    for name, chosen in choice.chosen_runs.items():
        if len(edges) > 1 and (used := sorted(edges & set(chosen["rate"]))):
            yield f"A best {name} rate, {used[-1]:g}, is at an end of those tried. One beyond may be better."


def _warnings(choice: Choice) -> Iterator[str]:
    settings = choice.settings
    if choice.fit:
        yield from _fit_warnings(choice, choice.fit)
    compared = set(choice.kernel_errors.get("GPU", ()))
    for offer in choice.offers:
        job, name, largest = offer.job, offer.cluster.name, offer.by_k.index.max()
        if largest < settings.candidates[-1]:
            bound_by = ", and K* is at that limit" if offer.k == largest else ""
            yield f"On {name}, no K above {largest} of those tried fits in memory{bound_by}."
        if offer.k in {settings.candidates[0], settings.candidates[-1]} - {1, choice.bound.experts}:
            yield f"On {name}, K* is at an end of `ks`. One beyond may be better."
        if offer.by_k["recomputed_layers"].loc[offer.k :].head(2).any():
            yield f"On {name}, a K near K* recomputes layers, so K* rests on an estimate of memory."
        link = job.gpu.link
        if link and job.gpus > link.gpus_per_node and not link.between_nodes_gb_s:
            yield f"{name} is taken to have its link between every pair. Give link.between_nodes_gb_s."
        if job.gpu.measured_on is None:
            yield f"{job.gpu.name} has only its datasheet, so its kernels are timed like similar GPUs'."
        if not offer.cluster.price:
            yield f"{name} has no `hourly_price`, so it is left out of the choice by cost."
        if settings.kernels and job.gpu.name not in compared:
            yield f"{settings.kernels.path.name} has no BF16 rows to check {job.gpu.name}'s experts against."


def _assumptions(choice: Choice) -> Iterator[str]:
    settings, job, step = choice.settings, choice.offers[0].job, choice.settings.step
    yield (
        "The paper gives the rate (1 + M/K)/√T. The constants a and b, the fixed cost and the experiments "
        "are our reconstruction. K* minimises an upper bound on the gradient under SGD, which need not "
        "minimise the loss, and it ignores what K costs at inference."
    )
    yield (
        f"Hours and dollars are to reach the bound that K = {settings.model.experts_per_token} reaches after "
        f"{settings.budget_tokens:,.0f} tokens. On one cluster cost is time multiplied by a price, so the "
        "two share a K*; cost chooses between clusters."
    )
    yield (
        f"Work outside the routed experts costs as many FLOPs as c = {job.fixed_cost:.3g} experts. "
        f"The real-valued K* by FLOPs is {choice.bound.continuous_k(job.fixed_cost):.4g}."
    )
    yield (
        f"A step is {job.step_tokens:,} tokens, in passes of {job.pass_tokens:,} a GPU: BF16, Adam with "
        "sharded state, expert and data parallelism, no dropped tokens, and all-to-alls that do not overlap "
        f"arithmetic. Experts' popularity is taken to vary by {step.imbalance:.0%}, and a GPU's pace by "
        f"{step.jitter:.0%}."
    )
    yield (
        "No whole training step has been checked against a real one. Kernels are timed as in vLLM's forward "
        "pass, the backward pass is derived from that, and all-to-alls from measured all-reduces."
    )
    if len(choice.kernel_errors):
        yield (
            "A shipped GPU's own constants were fitted to aiconfigurator's balanced rows (on A100, to skewed "
            "ones). On that table, only the error from other GPUs' constants is wholly held out."
        )
    else:
        yield "This run compared no expert kernels with measured ones. Set `kernels` or HWBED_DATA for that."
    if choice.fit and settings.logs:
        yield (
            "Logs are read as if each logged step ended a run, though the bound is for a rate set by the "
            "run's length. A logged gradient norm is a mini-batch's, which includes its noise."
        )
    if choice.tables("runs"):
        yield "Learning rates, and the K in each claim, are chosen on the same seeds that are reported."
    yield from settings.model.notes


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.moe.study.figures import charts

    choices = {name: Choice(group) for name, group in by_point(outcomes).items()}
    first = next(iter(choices.values()))
    joined = joined_tables(
        (title, each.outcomes[0].swept, table) for each in choices.values() for title, table in tables(each)
    )
    bases: dict[str, Basis] = {
        "training": "measured",
        "fit": "measured",
        "constants": "measured and simulated",
        "expert_layer_error": "simulated against measured",
    }
    drawn, files = list(charts(first)), {}
    if first.tables("runs"):
        runs = first.chosen_runs[first.settings.fit_rates].drop_duplicates(["k", "steps", "seed"])
        files["fitted_runs.csv"] = csv_bytes(runs.assign(experts=first.settings.fitted_experts))
    return Summary(
        headline=over_sweep({name: _headline(choice) for name, choice in choices.items()}),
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
