"""The conclusion, table and figures of a `serving` run."""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from hwbed.core.contest import leaders, rival_key
from hwbed.core.study import Outcome, Summary, by_point, describe, metrics_table
from hwbed.core.text import plain_number
from hwbed.methods.serving.assumptions import assumptions

_SHOWN = {
    "request_throughput": "req/s",
    "total_token_throughput": "tokens/s",
    "median_ttft_ms": "median TTFT ms",
    "p99_ttft_ms": "p99 TTFT ms",
    "mean_tpot_ms": "mean TPOT ms",
    "p99_tpot_ms": "p99 TPOT ms",
    "failed": "failed",
    "overloaded": "overloaded",
}


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.serving.figures import charts

    swept = list(outcomes[0].swept)
    rows = metrics_table(outcomes)
    rows["closed_loop"] = rows["saturated_request_throughput"].isna()
    means = rows.groupby(swept or (lambda _: 0), sort=False).mean(numeric_only=True)
    means[["overloaded", "closed_loop"]] = means[["overloaded", "closed_loop"]] > 0
    means = means.reset_index(drop=not swept)
    firsts = [group[0] for group in by_point(outcomes).values()]
    return Summary(
        conclusion=_conclusion(means, swept, outcomes[0]),
        charts=charts(firsts),
        tables={"overview": means[[*swept, *_SHOWN]].rename(columns=_SHOWN)},
        assumptions=assumptions(outcome.settings.deployment() for outcome in firsts),
    )


def _conclusion(means: pd.DataFrame, swept: list[str], first: Outcome) -> str:
    overloaded, count = int(means["overloaded"].sum()), len(means)
    if not (means["completed"] > 0).any():
        return "No request could be served; the warnings say why."
    if count == 1:
        row, settings = means.iloc[0], first.settings
        tpot = (
            "" if pd.isna(row["p99_tpot_ms"]) else f" and a p99 TPOT of {plain_number(row['p99_tpot_ms'])} ms"
        )
        return (
            f"{settings.model.name} on {settings.gpu.name} under {settings.scheduler.name} "
            f"{'is overloaded: it serves' if overloaded else 'serves'} {plain_number(row['request_throughput'])} "
            f"requests a second, with a p99 TTFT of {plain_number(row['p99_ttft_ms'])} ms{tpot}."
        )
    means = means[means["completed"] > 0]
    rivals = rival_key("scheduler", swept)
    if rivals and means[rivals].nunique() > 1:
        sentence = _compare_schedulers(means, rivals, [key for key in swept if key != rivals])
    else:
        rates, delays = means["request_throughput"], means["p99_ttft_ms"]
        sentence = (
            f"Throughput runs from {plain_number(rates.min())} to {plain_number(rates.max())} requests a second, "
            f"and p99 TTFT from {plain_number(delays.min())} ms ({describe(means.loc[delays.idxmin(), swept].to_dict())}) "
            f"to {plain_number(delays.max())} ms."
        )
    return sentence + (f" The server is overloaded in {overloaded} of {count} cells." if overloaded else "")


def _compare_schedulers(means: pd.DataFrame, rivals: str, others: list[str]) -> str:
    """Compare by throughput where the server sets the pace, and by latency where the traffic does."""
    wins: dict[str, Counter[str]] = {}
    widest, example = 0.0, ""
    for _, group in means.groupby(others or (lambda _: 0), sort=False):
        by_rate = bool(group["closed_loop"].all() or group["overloaded"].all())
        what = "highest throughput" if by_rate else "lowest mean latency"
        values = group.set_index(rivals)["request_throughput" if by_rate else "mean_e2el_ms"]
        best = leaders(values, higher_is_better=by_rate)
        wins.setdefault(what, Counter())[
            "a tie" if len(best) == len(values) else " level with ".join(map(str, best))
        ] += 1
        if (ratio := values.max() / values.min()) > widest and len(best) < len(values):
            where = f" at {describe(group.iloc[0][others].to_dict())}" if others else ""
            measure = "throughput" if by_rate else "mean latency"
            widest = ratio
            example = f" The widest gap is{where or ' this'}: {values.idxmax()} has {ratio:.2f} times the {measure} of {values.idxmin()}."
    sentences = []
    for what, counts in wins.items():
        tally = [
            f"{name} ({n} of {counts.total()} settings)" if others else name
            for name, n in counts.most_common()
        ]
        sentences.append(f"{what.capitalize()}: {'; '.join(tally)}.")
    return " ".join(sentences) + example
