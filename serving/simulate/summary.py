"""The conclusion, table and figures of a `serving` run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.display.number_text import plain_number
from hwbed.core.study import Outcome, Summary, by_point, describe, metrics_table
from hwbed.core.winners import barred_leaders, leading_rivals, rival_key
from hwbed.methods.shared.serving_notes import assumptions, failure_sentence, fleet_notes, trust_sentence
from hwbed.serving.simulate import breakdown, opening, targets
from hwbed.serving.simulate.settings import Serving
from hwbed.sim.deployment import Deployment, DeploymentSettings
from hwbed.sim.results.trust import BASES

_SHOWN = {
    "request_throughput": "req/s",
    "saturated_request_throughput": "capacity req/s",
    "total_token_throughput": "tokens/s",
    "median_ttft_ms": "median TTFT ms",
    "p99_ttft_ms": "p99 TTFT ms",
    "mean_tpot_ms": "mean TPOT ms",
    "p99_tpot_ms": "p99 TPOT ms",
    "prefix_hit_rate": "prefix hits",
    "spec_decode_acceptance_length": "tokens a step",
    "request_goodput": "goodput req/s",
    "meets_targets": "meets targets",
    "gpus": "GPUs",
    "kv_cache_tokens": "KV tokens",
    "failed": "failed",
    "overloaded": "overloaded",
    "basis": "basis",
    "throughput_band": "throughput ±%",
}
_FLAGS = ["overloaded", "closed_loop", "all_at_once", "near_capacity"]
"""A point of the sweep has one of these if any of its repeats does."""
_BANDS = {"throughput": "throughput", "mean_tpot": "mean TPOT", "p99_ttft": "p99 TTFT"}


def rows_and_means(outcomes: Sequence[Outcome]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a row for each repeat, and one for each point: means, the widest bands, the worst verdicts."""
    swept = list(outcomes[0].swept)
    rows = metrics_table(outcomes)
    rows["closed_loop"] = rows["saturated_request_throughput"].isna()
    offered = pd.Series([outcome.result.details.get("offered_per_s") for outcome in outcomes], dtype=float)
    rows["all_at_once"] = np.isinf(offered)
    rows["load"] = offered.mask(rows["all_at_once"]) / rows["saturated_request_throughput"]
    rows["near_capacity"] = rows["load"] * (1 + rows["throughput_band"]) >= 1
    points = rows.groupby(swept or (lambda _: 0), sort=False)
    means = points.mean(numeric_only=True)
    means["basis"] = points["basis"].agg(lambda bases: max(bases, key=BASES.index))
    bands = [str(name) for name in rows if str(name).endswith("_band")]
    means[bands] = points[bands].max()
    means[_FLAGS] = means[_FLAGS] > 0
    if "meets_targets" in rows:
        means["meets_targets"] = points["meets_targets"].all()
    return rows, means.reset_index(drop=not swept)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.simulate import breakdown_figures, figures

    swept, (rows, means) = list(outcomes[0].swept), rows_and_means(outcomes)
    firsts = [group[0] for group in by_point(outcomes).values()]
    shown = means.reindex(columns=[*swept, *_SHOWN]).dropna(axis=1, how="all")
    shown["throughput_band"] = 100 * means["throughput_band"]
    shown[["gpus", "kv_cache_tokens"]] = shown[["gpus", "kv_cache_tokens"]].astype(int)
    if not any(outcome.settings.workload.has_prefixes() for outcome in firsts):
        shown = shown.drop(columns="prefix_hit_rate", errors="ignore")
    step_time, gpu_memory = breakdown.step_time(firsts), breakdown.gpu_memory(firsts)
    tables = {"overview": shown.rename(columns=_SHOWN), "gpu_memory_gib": gpu_memory}
    if not step_time.empty:
        tables["step_time_percent"] = step_time if swept else step_time.drop(columns="cell")
    fleets = fleet_notes(
        has_router=any(outcome.settings.replicas > 1 for outcome in firsts),
        has_pd=any(outcome.settings.scheduler.name == "pd" for outcome in firsts),
    )
    settings, standings = outcomes[0].settings, _standings(means[means["completed"] > 0], swept)
    if len(means) == 1:
        headline, verdict = opening.of_one(means, settings), _targets_of_one(means, rows, settings)
    else:
        headline, verdict = opening.of_sweep(means, standings.wins, standings.contests), _targets(means)
    answer = failure_sentence(rows) + _conclusion(means, swept, settings, standings.text) + verdict
    return Summary(
        headline=headline,
        card=opening.card(means),
        conclusion=f"{answer} {trust_sentence(means, _BANDS)}",
        charts=[*figures.charts(firsts), *breakdown_figures.charts(step_time, gpu_memory, len(firsts))],
        tables=tables,
        assumptions=[*assumptions(_deployments(firsts)), *fleets],
    )


def _deployments(outcomes: Sequence[Outcome]) -> Iterator[Deployment]:
    for outcome in outcomes:
        yield outcome.settings.deployment()
        if outcome.settings.prefiller() is not outcome.settings:
            yield outcome.settings.prefiller().deployment()


def _targets(means: pd.DataFrame) -> str:
    if "meets_targets" not in means:
        return ""
    met = means["meets_targets"]
    remark = "; an overloaded one counts as a miss" if means["overloaded"].any() else ""
    return f" The targets are met in {met.sum():,} of {len(met):,} cells{remark}."


def _targets_of_one(means: pd.DataFrame, repeats: pd.DataFrame, settings: Serving) -> str:
    row, limits = means.iloc[0], settings.targets
    if not limits:
        return ""
    if row["overloaded"]:
        return " Its latency depends on how long the overload lasts, so it misses the targets."
    values = repeats[list(limits)].max()
    shares = targets.shares({name: values[name] for name in limits}, limits)
    name = max(shares, key=shares.__getitem__)
    worst = " in the worst repeat" if len(repeats) > 1 else ""
    figure = f"{targets.in_words(name)} is {plain_number(values[name])} ms{worst}"
    figure += f", against a limit of {limits[name]:,.10g}"
    if row["meets_targets"]:
        return f" It meets the targets: {figure}." if shares[name] else " It meets the targets."
    return f" It misses the targets: {figure if shares[name] > 1 else 'a failed request counts as late'}."


def _hardware(settings: Serving) -> str:
    def servers(own: DeploymentSettings, count: int) -> str:
        gpus = own.placement().gpus
        replica = f"{gpus} × {own.gpu.name}" if gpus > 1 else own.gpu.name
        return f"{count} replicas of {replica}" if count > 1 else replica

    if (prefiller := settings.prefiller()) is settings:
        return servers(settings, settings.replicas)
    prefills = settings.fleet().prefill_replicas
    decoders = servers(settings, settings.replicas - prefills)
    return f"{servers(prefiller, prefills)} for prefill and {decoders} for decode"


def _conclusion(means: pd.DataFrame, swept: list[str], settings: Serving, of_schedulers: str) -> str:
    overloaded, count = int(means["overloaded"].sum()), len(means)
    if not (means["completed"] > 0).any():
        return "No request could be served; the warnings say why."
    if count == 1:
        row = means.iloc[0]
        tpot_ms = row["p99_tpot_ms"]
        tpot = "" if pd.isna(tpot_ms) else f" and a p99 TPOT of {plain_number(tpot_ms)} ms"
        scheduler = "" if settings.scheduler.name == "default" else f" with {settings.scheduler.title}"
        return (
            f"{settings.model.name} on {_hardware(settings)} "
            f"under {settings.rules.title}{scheduler} "
            f"{'is overloaded: it serves' if overloaded else 'serves'} "
            f"{plain_number(row['request_throughput'])} requests a second, with a p99 TTFT of "
            f"{plain_number(row['p99_ttft_ms'])} ms{tpot}."
        )
    means = means[means["completed"] > 0]
    sentence = of_schedulers
    if not sentence:
        quickest = describe(means.nsmallest(1, "p99_ttft_ms")[swept].to_dict("records")[0])
        rates, delays = means["request_throughput"], means["p99_ttft_ms"]
        sentence = (
            f"Throughput runs from {plain_number(rates.min())} to {plain_number(rates.max())} requests a "
            f"second, and p99 TTFT from {plain_number(delays.min())} ms ({quickest}) to "
            f"{plain_number(delays.max())} ms."
        )
    if overloaded:
        sentence += f" The server is overloaded in {overloaded:,} of {count:,} cells."
    return sentence


class _Standings(NamedTuple):
    text: str
    wins: Counter[Any]
    """For each scheduler, the contests in which it is best or tied."""
    contests: int


def _standings(means: pd.DataFrame, swept: list[str]) -> _Standings:
    """Compare schedulers by throughput where the server sets the pace, and elsewhere by latency."""
    rivals = rival_key("scheduler", swept)
    if not rivals or means[rivals].nunique() < 2:
        return _Standings("", Counter(), 0)
    others = [key for key in swept if key != rivals]
    wins = Counter(dict.fromkeys(means[rivals], 0))
    widest, sentence = 1.0, "The schedulers tie, being closer than the error band"
    measures, has_barred = set(), False
    groups = means.groupby(others or (lambda _: 0), sort=False)
    columns = {name: means[name].to_numpy() for name in means}  # A sweep may have thousands of groups.
    for rows in sorted(np.asarray(each).tolist() for each in groups.indices.values()):
        names, rates, delays, overloaded = (
            columns[name][rows] for name in (rivals, "request_throughput", "mean_e2el_ms", "overloaded")
        )
        paced = columns["closed_loop"][rows].all() or overloaded.all()
        rate_band, delay_band = (
            columns[name][rows].max() for name in ("throughput_difference_band", "mean_e2el_difference_band")
        )
        by_rate = bool(paced or (overloaded.any() and rates.max() > (1 + rate_band) * rates.min()))
        values, band = (rates, rate_band) if by_rate else (delays, delay_band)
        measures.add("throughput" if by_rate else "mean latency")
        standing = ~barred_leaders(values, overloaded, by_rate, band)
        names, values, has_barred = names[standing], values[standing], has_barred or not standing.all()
        best = names[leading_rivals(values, by_rate, band)].tolist()
        wins.update(best)
        if (ratio := values.max() / values.min()) > max(widest, 1 + band):
            widest = ratio
            gap = f"{ratio - 1:.0%} more throughput" if by_rate else f"{1 - 1 / ratio:.0%} less mean latency"
            worst = names[values.argmin() if by_rate else values.argmax()]
            verb = "lead" if len(best) > 1 else "leads"
            sentence = f"{' and '.join(map(str, best))} {verb}, with {gap} than {worst}"
            where = describe(means.iloc[rows[0]][others].to_dict())
            sentence = f"The scheduler matters most at {where}: {sentence}" if others else f"Here {sentence}"
    if has_barred:
        sentence = f"{sentence}, of those that keep up" if widest > 1 else "The schedulers that keep up lead"
    if not others:
        return _Standings(f"{sentence}.", wins, 1)
    tally = ", ".join(f"{name} in {count:,}" for name, count in wins.most_common())
    judged = " or ".join(sorted(measures))
    text = f"{sentence}. Best or tied on {judged}, of {groups.ngroups:,} settings: {tally}."
    return _Standings(text, wins, groups.ngroups)
