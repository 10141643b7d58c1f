"""A plan's answer in words: its headline, its card and its conclusion."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from hwbed.core.display.headlines import counted
from hwbed.core.display.number_text import plain_number
from hwbed.serving.plan.decision import MIGHT_WORK, RECOMMENDED
from hwbed.serving.plan.files import SETTLE
from hwbed.serving.plan.finalists import HOURS_A_MONTH
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.trials import OVERLOAD, REFUSED
from hwbed.serving.simulate.targets import in_words, lost_to_failures
from hwbed.sim.stacks.stack import load_stack

Row = Mapping[Any, Any]


def floored(share: float) -> str:
    return f"{math.floor(100 * share + 1e-6)}%"


def percent(chance: float) -> str:
    """Round down, so that a chance under `confidence` never reads as if it reached it."""
    return floored(chance) if chance >= 0.01 else "under 1%"


def _standing(row: Row, plan: Plan, name: str) -> str:
    return f"{in_words(name)} is {plain_number(row[name])} ms against {plain_number(plan.targets[name])}"


def headline(best: Row, plan: Plan) -> str:
    if best["role"] != RECOMMENDED:
        return (
            f"No deployment of up to {counted(plan.search.max_gpus, 'GPU')} is likely to meet your targets."
        )
    rent = f"{best['gpus_rented']} × {best['gpu']} for {plan.money(best['cost_per_hour'])} an hour"
    if best["verdict"] == "safe":
        return f"Rent {rent}: its chance of meeting your targets is {percent(best['chance'])}."
    wanted, reached = percent(plan.confidence), percent(best["chance"])
    return f"Nothing reaches a chance of {wanted} of meeting your targets; {rent} has {reached}."


def card(best: Row, plan: Plan) -> dict[str, str]:
    if best["role"] != RECOMMENDED:
        return {}
    each, idle = best["gpus_in_all"] // best["replicas"], best["gpus_rented"] - best["gpus_in_all"]
    hosts = f" on {best['hosts_a_replica']} hosts" if best["hosts_a_replica"] > 1 else ""
    example = " (example prices)" if any(offer.example for offer in plan.gpus) else ""
    replicas = f"{counted(best['replicas'], 'replica')} of {counted(each, 'GPU')}{hosts}"
    return {
        "Rent": f"{best['gpu']}, as {replicas}",
        "GPUs in all": f"{best['gpus_rented']}" + (f", of which {idle} idle" if idle else ""),
        "An hour": plan.money(best["cost_per_hour"]) + example,
        "A month": plan.money(best["cost_per_month"]),
        "A million tokens": plan.money(best["cost_per_million_tokens"]),
        "Chance of meeting the targets": percent(best["chance"]),
        "Headroom": f"{floored(best['headroom'])} more traffic",
    }


def _no_winner(best: Row, candidates: pd.DataFrame, plan: Plan) -> str:
    if lost := lost_to_failures(plan.targets, 1 - best["requests_left_out"] / best["requests"]):
        return (
            f"A request that fails misses its target, so the {in_words(lost[0])} cannot be met. Raise "
            "engine.max_model_len, or take those requests out of the workload."
        )
    if best["binding"] == REFUSED:
        budget = " and the token budget" if plan.engine.enable_chunked_prefill is False else ""
        return f"None has the KV memory{budget} for the longest requests."
    closest = f"The closest is {best['deployment']}"
    if best["binding"] == OVERLOAD:
        cause = "It is overloaded, and its latencies pass only because the traffic ends."
        return f"{closest}. {cause} Raise search.max_gpus."
    if best["meets_targets"]:
        return f"{closest}. It meets them as simulated, but too narrowly for a real server on another day."
    served = candidates.query("refused == 0 and change == ''")
    never = [in_words(name) for name, limit in plan.targets.items() if served[name].min() > limit]
    cause = (
        f"No candidate reaches the {' or the '.join(never)}."
        if never
        else "Each can be met, but not all at once."
    )
    over = f"{best['strain'] - 1:.0%} over"
    return f"{cause} {closest}, whose {_standing(best, plan, best['binding'])}: {over}."


def _winner(best: Row, finalists: pd.DataFrame, plan: Plan) -> Iterator[str]:
    engine = load_stack(best["stack"]).title
    rate = plain_number(best["offered_rate"])
    yield (
        f"This serves {plan.model.name} at {rate} request{'' if rate == '1' else 's'} a second, on "
        f"{engine}, as {best['deployment']}. As simulated, its {_standing(best, plan, best['binding'])}."
    )
    if not best["in_stock_vllm"]:
        yield f"It is not in stock {engine}."
    for row in finalists[finalists["role"] == MIGHT_WORK].to_dict("records"):
        yield (
            f"The cheapest that might work is {row['deployment']}, at {plan.money(row['cost_per_hour'])} an "
            f"hour, with a chance of {percent(row['chance'])}. To find out, run {SETTLE} on one replica."
        )
    if best["verdict"] != "safe" and MIGHT_WORK not in finalists["role"].tolist():
        yield f"To be surer, run {SETTLE} against one replica, and plan again with the calibrated profile."
    if absent := [each.name for each in plan.gpus if each.name not in finalists["gpu"].tolist()]:
        yield f"Nothing on {' or '.join(absent)} is as likely within {plan.search.reach:g} times the cost."
    if best["hourly_saving"] > 0:
        month = plan.money(best["hourly_saving"] * best["cost_per_hour"] * HOURS_A_MONTH)
        yield f"Changing the replicas by the hour would save {best['hourly_saving']:.0%}, or {month} a month."
    elif best["hourly_saving"] <= 0:
        yield "Changing the replicas by the hour would save nothing."


def conclusion(best: Row, tables: Mapping[str, pd.DataFrame], plan: Plan) -> str:
    sentences = []
    if best["requests_left_out"]:
        sentences.append(
            f"{best['requests_left_out']:,} of {best['requests']:,} requests fail on any deployment, being "
            f"empty or over {plan.longest:,} tokens."
        )
    if best["role"] == RECOMMENDED:
        sentences += _winner(best, tables["finalist_details"], plan)
    else:
        sentences.append(_no_winner(best, tables["candidates"], plan))
    cheaper = tables["changes"].dropna(subset="cost_per_hour") if "changes" in tables else pd.DataFrame()
    for row in cheaper.nsmallest(1, "cost_per_hour").to_dict("records") if len(cheaper) else ():
        gain = (
            f"save {row['saving']:.0%}"
            if row["saving"] > 0
            else f"meet them for {plan.money(row['cost_per_hour'])} an hour"
        )
        sentences.append(f"Of the changes that are yours to choose, “{row['change']}” would {gain}.")
    return " ".join(sentences)
