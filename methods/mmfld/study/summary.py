"""The `mmfld` study's answer and tables. Each part gives a summary, and they are joined."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries, metrics_table
from hwbed.methods.mmfld.names import CONTROL, SCHEMES
from hwbed.methods.mmfld.study import cells, claims, figures, problems
from hwbed.methods.shared.experiment.outcomes import by_part, labelled, over_seeds

_DISTANCE = (
    "A distance is the largest Kolmogorov-Smirnov distance over coordinates and the margin to the boundary. "
    "Sampling alone gives about 1.2/√N against an exact law. `value` is F, without the entropy."
)
_OWN = Finding("the solution to your problem", "look", "settled")
_FINDINGS = (
    Finding("MMFLD", "find", "the right distribution more exactly than projection", r"\(ours\) ends nearer"),
    Finding("the method", "reach", "the known answer to the paper's problem", "reach the exact mean"),
    Finding("MMFLD", "train", "a network faster than projection", r"\(ours\) lowers"),
)


def _best(runs: pd.DataFrame, measure: str, *keys: str) -> pd.DataFrame:
    """Keep the runs at each arm's best step size, judged by the mean over seeds."""
    means = over_seeds(runs, *keys, "step_size")
    chosen = means.loc[means.groupby(list(keys), sort=False)[measure].idxmin()]
    return runs.merge(chosen[[*keys, "step_size"]])


def _at_an_end(best: pd.DataFrame, sizes: Sequence[float], part: str) -> list[str]:
    ends = best[best["step_size"].isin([min(sizes), max(sizes)]) & (best["scheme"] != CONTROL)]
    arms = dict.fromkeys(f"{r['scheme']} on the {r['problem'] or part}" for r in ends.to_dict("records"))
    return [f"The best step size is at an end of {part}.step_sizes for: {'; '.join(arms)}."] if arms else []


def _advice(runs: pd.DataFrame, *, settled: bool) -> str:
    over = {name: runs[name].mean() >= limit for name, limit in claims.own_limits(runs).items()}
    stuck = f"{runs['on_boundary'].mean():.1%} of them are stuck on the boundary"
    if over["on_boundary"] and runs["scheme"][0] != "stable":
        return f"{stuck}: use own.scheme=stable."
    if over["tight_cloud_distance"]:
        return "A run from a tight cloud ended elsewhere: raise own.steps, or own.temperature for deep wells."
    if over["half_step_distance"]:
        half = runs["step_size"].mean() / 2
        return f"Half the step gave another law: lower own.step_size to {half:.2g}, and raise own.steps."
    if over["on_boundary"]:
        return f"{stuck}: raise own.temperature, unless the minimiser lies there."
    if settled:
        return "Runs from a tight cloud and at half the step agree with them."
    return "Runs from a tight cloud and at half the step agree on average, but a verdict needs more repeats."


def _own(outcomes: Sequence[Outcome]) -> Summary:
    runs, particles = metrics_table(outcomes), labelled(outcomes, "particles").filter(like="x_")
    spread = particles.describe(percentiles=[0.05, 0.5, 0.95]).T[["mean", "std", "5%", "50%", "95%"]]
    judged = []
    if any(each.result.warnings for each in outcomes):
        advice = "A run stopped early, so this is not the minimiser: see the warnings."
    else:
        judged = list(claims.of_own(runs))
        advice = _advice(runs, settled=all(each.verdict == "holds" for each in judged))
    return Summary(
        f"Your functional ends at F = {runs['value'].mean():.4g}, and tables/particles.csv has the "
        f"particles. {advice}",
        judged,
        [figures.own(labelled(outcomes[:1], "trace"), particles)],
        {"coordinates": spread.rename_axis("coordinate").reset_index()},
        headline=_OWN.headline(judged) or "Your problem is not solved yet.",
        assumptions=[_DISTANCE],
    )


def _simplex(outcomes: Sequence[Outcome]) -> Summary:
    runs, law = metrics_table(outcomes), problems.simplex().solve()
    table = over_seeds(runs[["scheme", "repeat", *outcomes[0].result.metrics]], "scheme")
    exact = {"scheme": "exact", "value": law.value, "near_boundary": law.near_boundary, "on_boundary": 0.0}
    exact |= {f"mean_{index + 1}": mean for index, mean in enumerate(law.mean)}
    shares = ", ".join(f"'{row['scheme']}' {row['near_boundary']:.2%}" for row in table.to_dict("records"))
    first = [each for each in outcomes if each.repeat == outcomes[0].repeat]
    return Summary(
        f"The paper's simplex problem has {law.near_boundary:.2%} of its mass near the boundary, and the "
        f"schemes put there: {shares}.",
        list(claims.of_simplex(runs, law)),
        [figures.simplex(labelled(first, "simplex_trace"), labelled(first, "simplex_particles"), law)],
        {"simplex": pd.concat([table, pd.DataFrame([exact])], ignore_index=True)},
        assumptions=[_DISTANCE],
    )


def _rate(outcomes: Sequence[Outcome]) -> Summary:
    runs, exact = metrics_table(outcomes), 3 * problems.TEMPERATURE
    free, rate = runs["free_rate"].mean(), runs["interacting_rate"].mean()
    answer = f"The mean relaxes at the rate {rate:.3f}, and at {free:.3f} with F = 0 (exactly {exact:g})."
    curves = over_seeds(labelled(outcomes, "relaxation"), "case", "time")
    return Summary(answer, list(claims.of_rates(runs, exact)), [figures.rate(curves, exact, rate)])


def _scaling(outcomes: Sequence[Outcome]) -> Summary:
    runs = labelled(outcomes, "scaling_runs")
    table = over_seeds(runs, "step_size", "particles").sort_values(["step_size", "particles"])
    finest = runs[runs["step_size"] == runs["step_size"].min()]
    slope = np.mean(claims.slopes(finest, "particles", "squared_error"))
    answer = "One number of particles gives no slope."
    if np.isfinite(slope):
        answer = f"The stable step's squared error goes as N to the power {slope:.2f}."
    tables = {"scaling": table.reset_index(drop=True)}
    return Summary(answer, list(claims.of_scaling(runs)), [figures.scaling(table)], tables)


def _comparison(outcomes: Sequence[Outcome]) -> Summary:
    runs = labelled(outcomes, "comparison_runs")
    best = _best(runs, "distance", "problem", "scheme")
    table = over_seeds(best, "problem", "scheme", "step_size")
    settings, lowest = outcomes[0].settings, _best(runs, "value", "problem", "scheme")
    first = next(iter(cells.compared_problems(settings.comparison)))
    judged = list(claims.of_comparison(best, lowest, first, decides=settings.deciding == "comparison"))
    own = table[(table["problem"] == first) & (table["scheme"] != CONTROL)].to_dict("records")
    distances = "; ".join(f"{SCHEMES[row['scheme']]} {row['distance']:.3f}" for row in own) or "not known"
    return Summary(
        f"On the {first}, with each step at its best size, the distance from the exact law is: {distances}.",
        judged,
        [figures.comparison(over_seeds(runs, "problem", "scheme", "step_size"))],
        {"comparison": table.drop(columns=["first_value", "particles"])},
        warnings=_at_an_end(table, outcomes[0].settings.comparison.step_sizes, "comparison"),
        assumptions=[
            _DISTANCE,
            "Exact laws are by quadrature on the simplex, and from about 200,000 weighted uniform draws "
            "elsewhere. With β > 0, the projected scheme's barrier is softened, and so is its `value`.",
        ],
    )


def _network(outcomes: Sequence[Outcome]) -> Summary:
    plan, runs = outcomes[0].settings.network, labelled(outcomes, "network_runs")
    best = _best(runs, "mean_loss", "scheme")
    table = over_seeds(best, "scheme", "step_size")
    losses = over_seeds(labelled(outcomes, "network_losses"), "scheme", "step_size", "step")
    by_size = over_seeds(runs, "scheme", "step_size")
    top = table.assign(is_control=table["scheme"] == CONTROL).sort_values(["is_control", "mean_loss"]).iloc[0]
    label = SCHEMES.get(top["scheme"], CONTROL)
    return Summary(
        f"On {plan.data.name if plan.data else 'noisy XOR'} the network's mean loss was lowest by the "
        f"{label} step at η = {top['step_size']:g}, with {top['held_out_accuracy']:.1%} "
        f"held-out accuracy (the commonest class has {top['commonest_class']:.1%}).",
        claims.of_network(best, decides=outcomes[0].settings.deciding == "network"),
        [figures.network(losses.merge(table[["scheme", "step_size"]]), by_size)],
        {"network": table},
        warnings=_at_an_end(best, plan.step_sizes, "network"),
    )


_PARTS: dict[str, Callable[[Sequence[Outcome]], Summary]] = {
    "own": _own,
    "comparison": _comparison,
    "simplex": _simplex,
    "scaling": _scaling,
    "rate": _rate,
    "network": _network,
}


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    grouped = by_part(outcomes, _PARTS)
    parts = [_PARTS[name](own) for name, own in grouped.items()]
    concluding = parts[: 2 if "own" in grouped else 3]
    whole = joined_summaries(" ".join(part.conclusion for part in concluding), parts)
    return replace(whole, headline=whole.headline or first_finding(whole.claims, _FINDINGS))
