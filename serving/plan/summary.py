"""The `plan` study's answer and tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from hwbed.core.display.number_text import plain_number
from hwbed.core.study import Outcome, Summary, by_point, first_point_note, metrics_table
from hwbed.methods.shared.serving_notes import assumptions, band_text, fleet_notes
from hwbed.serving.plan.settings import Plan, Shape
from hwbed.serving.plan.trials import OVERLOAD, REFUSED, described
from hwbed.serving.simulate.targets import in_words, lost_to_failures
from hwbed.sim import Deployment
from hwbed.sim.stacks.stack import load_stack

_SHOWN = {
    "cost_per_hour": "cost/h",
    "cost_per_million_tokens": "cost/M tokens",
    "sustainable_rate": "sustains req/s",
    "safe_cost_per_hour": "cost/h to be safe",
}
_METHOD = (
    "A candidate's strain is its worst metric over that metric's target, or its overload if it cannot keep "
    "up with the mean rate. Finalists are rerun with every step "
    "slower, and faster, by their throughput's error band. Safe ones meet the targets in all three runs, "
    "failing ones in none, and the rest are marginal. The band is the simulator's error, not the traffic's.",
    "The sustainable rate replays the same traffic faster or slower until a target is missed, and is at most "
    "the saturated rate. Cost per token is at the traffic as given, and counts input and output.",
)


def _standing(row: Mapping[Any, Any], plan: Plan, name: str) -> str:
    return f"{in_words(name)} is {plain_number(row[name])} ms against {plain_number(plan.targets[name])}"


def _no_winner(best: Mapping[str, Any], candidates: pd.DataFrame, plan: Plan) -> str:
    head = f"No deployment of up to {plan.search.max_gpus} GPUs meets the targets."
    if lost := lost_to_failures(plan.targets, 1 - best["requests_left_out"] / best["requests"]):
        return (
            f"{head} A request that fails misses its target, so the {in_words(lost[0])} cannot be met. Raise "
            "engine.max_model_len, or take those requests out of the workload."
        )
    if best["binding"] == REFUSED:
        budget = " and the token budget" if plan.engine.enable_chunked_prefill is False else ""
        return f"{head} None has the KV memory{budget} for the longest requests."
    if best["binding"] == OVERLOAD:
        return (
            f"{head} The closest is {described(best)}. Its latencies pass only because the traffic ends: "
            f"requests come {best['load'] - 1:.0%} faster than it serves them."
        )
    served = candidates[candidates["refused"] == 0]
    never = [in_words(name) for name, limit in plan.targets.items() if served[name].min() > limit]
    cause = "Each can be met, but not all at once."
    if never:
        cause = f"No candidate reaches the {' or the '.join(never)}."
    chance = " It would meet them at the fast end of its error band." if best["verdict"] == "marginal" else ""
    return (
        f"{head} {cause} The closest is {described(best)}, whose {_standing(best, plan, best['binding'])}: "
        f"{best['strain'] - 1:.0%} over.{chance}"
    )


def _winner(best: Mapping[str, Any], finalists: pd.DataFrame, plan: Plan) -> str:
    money = "an hour, at example prices" if any(offer.example for offer in plan.gpus) else "an hour"
    sentences = [
        f"For {plan.model.name} at {plain_number(best['offered_rate'])} requests a second, the cheapest "
        f"deployment that meets the targets is {described(best)}: {best['cost_per_hour']:,.2f} {money}, or "
        f"{plain_number(best['cost_per_million_tokens'])} a million tokens.",
        f"Its {_standing(best, plan, best['binding'])}, and it sustains "
        f"{plain_number(best['sustainable_rate'])} requests a second.",
        f"It is {best['verdict']} with step times {band_text(best['throughput_band'])} ({best['basis']}).",
    ]
    if best["verdict"] != "safe":
        safe = finalists.dropna(subset="safe_deployment").sort_values("safe_cost_per_hour", kind="stable")
        if safe.empty:
            sentences.append("No finalist can be made safe within search.max_gpus.")
        else:
            name, cost = safe.iloc[0][["safe_deployment", "safe_cost_per_hour"]]
            sentences.append(f"The cheapest safe finalist is {name}, at {cost:,.2f}.")
    if not best["in_stock_vllm"]:
        stock = finalists.query("in_stock_vllm and meets_targets").head(1).to_dict("records")
        other = "".join(f", where {described(row)} costs {row['cost_per_hour']:,.2f}" for row in stock)
        sentences.append(f"The winner is not in stock {load_stack(plan.stack).title}{other}.")
    return " ".join(sentences)


def _server(shapes: Sequence[Shape], row: Mapping[Any, Any]) -> Deployment:
    """Return a finalist's server, whose notes, such as on its longest request, are its own."""
    same = (shape for shape in shapes if shape.choices().items() <= row.items())
    return next(same).serving.deployment()


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.serving.plan.figures import charts

    points = by_point(outcomes)
    repeats = next(iter(points.values()))
    plan, result = repeats[0].settings, repeats[0].result
    finalists, candidates = result.tables["finalist_details"], result.tables["candidates"]
    best = {**result.metrics, **{name: finalists[name].iloc[0] for name in plan.targets}}
    meets = best["meets_targets"]
    conclusion = _winner(best, finalists, plan) if meets else _no_winner(best, candidates, plan)
    if best["requests_left_out"]:
        conclusion = (
            f"{best['requests_left_out']:,} of {best['requests']:,} requests fail on any deployment, being "
            f"empty or over {plan.longest:,} tokens. {conclusion}"
        )
    if len(repeats) > 1:
        same = sum(described(each.result.metrics) == described(best) for each in repeats)
        conclusion += f" {same} of {len(repeats)} repeats give this answer."
    names = pd.Series([described(row) for row in finalists.to_dict("records")], name="deployment")
    shown = finalists[["verdict", *plan.targets, *_SHOWN]]
    words = {name: f"{in_words(name)} ms" for name in plan.targets}
    tables = {"finalists": pd.concat([names, shown.rename(columns=_SHOWN | words)], axis=1)}
    if len(outcomes) > 1:
        rows = metrics_table(outcomes)
        rows["deployment"] = [described(each.result.metrics) for each in outcomes]
        columns = [*outcomes[0].keys, "deployment", "meets_targets", "verdict", *_SHOWN]
        tables["plans"] = rows[columns].rename(columns=_SHOWN)
    quantized = (
        f"The winner is in {best['quantization']}, and a plan does not judge the model's answers. Check "
        "them, or set search.quantization to [none]."
    )
    searched = (
        f"Of {best['configurations']:,} configurations, each with any number of replicas, "
        f"{best['candidates_simulated']:,} candidates were simulated in full (tables/candidates.csv). "
        f"{best['candidates_stopped_early']:,} more were stopped once they were sure to miss."
    )
    if not plan.search.exhaustive:
        searched += " The search takes it that more replicas never do worse; search.exhaustive does not."
    if plan.model.quantization:
        searched += f" {plan.model.name} is quantized already, so no other format is tried."
    has_pd = any(candidates["prefill_replicas"])
    shapes = plan.shapes()[0]
    servers = (_server(shapes, row) for row in finalists.drop_duplicates("gpu").to_dict("records"))
    return Summary(
        conclusion + first_point_note(points),
        charts=charts(candidates, finalists.assign(deployment=names), plan.targets),
        tables=tables,
        files=result.files,
        listings=[content.decode() for name, content in result.files.items() if name.endswith(".sh")],
        warnings=[quantized] if meets and best["quantization"] != "none" else [],
        assumptions=[
            searched,
            *_METHOD,
            *assumptions(servers, list_servers=False),
            *fleet_notes(has_router=candidates["replicas"].max() > 1, has_pd=has_pd),
        ],
        plotted=[each for each in outcomes if each.result.metrics["meets_targets"]],
    )
