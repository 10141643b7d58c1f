"""The `plan` study's report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from hwbed.core.study import Outcome, Summary, by_point, first_point_note, metrics_table
from hwbed.methods.shared.serving_notes import band_text, fleet_notes
from hwbed.serving.plan import answer
from hwbed.serving.plan.decision import RECOMMENDED
from hwbed.serving.plan.errors import band_name
from hwbed.serving.plan.files import SETTLE
from hwbed.serving.plan.settings import Plan
from hwbed.serving.simulate.targets import in_words

_COSTS = {"cost_per_hour": "cost/h", "cost_per_million_tokens": "cost/M tokens"}


def _finalists(details: pd.DataFrame, plan: Plan) -> pd.DataFrame:
    words = {name: f"{in_words(name)} ms" for name in plan.targets}
    table = details[["deployment", "role", "verdict", "chance", "cost_per_hour", *plan.targets]]
    table = table.assign(
        chance=details["chance"].map(answer.percent), headroom=details["headroom"].map(answer.floored)
    )
    table.insert(0, "no.", range(1, len(table) + 1))
    return table.rename(columns=_COSTS | words)


def _changes(changes: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "change": changes["change"],
            "deployment": changes["deployment"].replace("", "nothing cheaper"),
            "cost/h": changes["cost_per_hour"],
            "saves": ["" if pd.isna(share) else f"{share:.0%}" for share in changes["saving"]],
            "to choose it, under search": changes["search"],
        }
    )


def _plans(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    rows = metrics_table(outcomes)
    rows["chance"] = rows["chance"].map(answer.percent)
    return rows[[*outcomes[0].keys, "deployment", "meets_targets", "verdict", "chance", *_COSTS]].rename(
        columns=_COSTS
    )


def _warnings(best: Mapping[str, Any], tables: Mapping[str, pd.DataFrame]) -> Iterator[str]:
    if best["role"] != RECOMMENDED:
        return
    if best["quantization"] != "none" or best["kv_cache_dtype"].startswith("fp8"):
        yield "This deployment is quantized, as you allowed. A plan does not judge the model's answers."
    if "hour_details" in tables and len(short := tables["hour_details"].query("not is_enough")):
        hours = ", ".join(map(str, short["hour"][:24]))
        yield (
            f"Your targets are judged over the whole traffic. In hour {hours} alone, even the whole fleet "
            "lacks the chance. To hold them in every hour, plan on the busiest."
        )


def _method(best: Mapping[str, Any], plan: Plan, has_hours: bool) -> Iterator[str]:
    bands = [f"{band_text(best['throughput_band'])} in throughput"]
    bands += [f"{band_text(best[f'{band_name(name)}_band'])} in {in_words(name)}" for name in plan.targets]
    yield (
        "A chance counts the simulator's error. Each metric must have room for its own, and the fleet must "
        "hold with servers that are slower throughout, by the error in throughput. The first finalist's "
        f"bands are {', '.join(bands)} ({best['basis']}). A chance also counts the traffic's "
        f"randomness, over {best['draws']} draws. It takes the rate and the lengths as you gave them."
    )
    yield (
        f"Safe means a chance of {answer.percent(plan.confidence)} or more. Marginal means less, though the "
        "targets are met as simulated. Headroom is how much faster the same traffic can come before a "
        "simulated metric misses its target."
    )
    yield "A token's cost is at the traffic as given, and counts input and output. A month has 730 hours."
    searched = (
        f"The search covered {best['configurations']:,} configurations, each with any number of replicas. "
        f"{best['candidates_simulated']:,} candidates were simulated in full (tables/candidates.csv), and "
        f"{best['candidates_stopped_early']:,} in part."
    )
    if not plan.search.exhaustive:
        searched += (
            " The others cost more, or could not be fast enough. More replicas are taken never to do worse."
        )
    yield searched
    if plan.model.quantization:
        yield f"{plan.model.name} is quantized already. To price another format, give a checkpoint in it."
    if has_hours:
        yield (
            f"By the hour, a replica is paid for {plan.startup_minutes:g} minutes before it serves "
            "(startup_minutes). Each hour is simulated alone, from an empty cache, and the hours repeat."
        )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.plan.figures import charts

    points = by_point(outcomes)
    repeats = next(iter(points.values()))
    plan, result = repeats[0].settings, repeats[0].result
    details, candidates = result.tables["finalist_details"], result.tables["candidates"]
    best = {**result.metrics, **{name: details[name].iloc[0] for name in plan.targets}}
    conclusion = answer.conclusion(best, result.tables, plan)
    if len(repeats) > 1:
        same = sum(each.result.metrics["deployment"] == best["deployment"] for each in repeats)
        conclusion += f" {same} of {len(repeats)} repeats give this answer."
    tables = {"finalists": _finalists(details, plan)}
    if "changes" in result.tables:
        tables["what_a_change_would_save"] = _changes(result.tables["changes"])
    if has_hours := "hour_details" in result.tables:
        tables["replicas_by_hour"] = result.tables["hour_details"][
            ["hour", "requests_per_s", "replicas", "cost"]
        ]
    if len(outcomes) > 1:
        tables["plans"] = _plans(outcomes)
    shown = [*(details["script"][:1] if result.files else ()), SETTLE]
    return Summary(
        conclusion + first_point_note(points),
        headline=answer.headline(best, plan),
        card=answer.card(best, plan),
        charts=charts(best, result.tables, plan),
        tables=tables,
        files=result.files,
        listings=[result.files[name].decode() for name in shown if name in result.files],
        warnings=list(_warnings(best, result.tables)),
        assumptions=[
            *_method(best, plan, has_hours),
            *result.details["assumptions"],
            *fleet_notes(
                has_router=candidates["replicas"].max() > 1, has_pd=any(details["prefill_replicas"])
            ),
        ],
        plotted=[each for each in outcomes if each.result.metrics["role"] == RECOMMENDED],
    )
