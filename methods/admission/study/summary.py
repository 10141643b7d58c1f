"""The `admission` study's answer, tables and claims."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, claim_above
from hwbed.core.display.headlines import Finding, over_sweep
from hwbed.core.display.number_text import plain_number
from hwbed.core.study import Outcome, Summary, by_point, first_point_note, metrics_table
from hwbed.methods.admission.study.cells import Contest
from hwbed.methods.admission.study.episode import FIXED, GREEDY, LEARNER, ORACLE, RANDOM
from hwbed.methods.admission.study.settings import Admission

_COLUMNS = ("ratio", "revenue_per_hour", "admitted_share", "switches", "p99_ttft_ms", "p99_tpot_ms")
_ASSUMPTIONS = (
    "The oracle knows how requests are distributed, and bounds what a policy can expect. A run may beat it.",
    "A configuration is chosen before its request is seen, and a rejected request is still observed.",
)
_OF_SERVING = (
    "A request is charged its share of a fully loaded server. A lightly loaded one is busy for longer than "
    "it is charged, and budgets hold on average, not at every moment.",
    "Latencies come from a whole server for each configuration, even if those outnumber the budget's GPUs.",
    "Revenue is at the scenario's prices. The shipped ones are examples.",
)
_FINDING = Finding("learning how to serve requests", "earn", "more than the best fixed set-up", "best fixed")


def _slopes(rows: pd.DataFrame) -> Iterator[tuple[dict[str, object], Claim]]:
    for (varied, alpha), line in rows.groupby(["varied", "scaling_alpha"], sort=False):
        sizes = np.log(line[varied].astype(float))
        each = line.assign(x=sizes, y=np.log(line["adjusted_regret"])).groupby("repeat")
        slopes = np.array([np.polyfit(seed["x"], seed["y"], 1)[0] for _, seed in each if len(seed) > 1])
        bound = float(np.polyfit(sizes, (sizes + np.log(sizes) if varied == "T" else sizes) / 2, 1)[0])
        shape = "√(T log T)" if varied == "T" else "√K"
        statement = (
            f"With α = {alpha:g}, regret grows more slowly than {shape}, whose slope here is {bound:.2f}"
        )
        judged = claim_above(statement, bound - slopes, 0, "+.2f")
        yield {"varied": varied, "alpha": alpha, "slope": slopes.mean(), "slope_of_bound": bound}, judged


def _claims(ratios: pd.DataFrame) -> Iterator[Claim]:
    fixed = ratios.loc[:, ratios.columns.str.startswith(FIXED)]
    rivals = {"the best fixed configuration": fixed.mean().idxmax(), "greedy": GREEDY, "random": RANDOM}
    if len(fixed.columns) == 1:  # A bonus has nothing to choose between.
        del rivals["greedy"]
    for words, name in rivals.items():
        gains = (ratios[LEARNER] - ratios[name]).dropna()
        yield claim_above(f"SP-UCB–OLP earns more of the oracle's reward than {words}", gains, 0)


def _conclusion(means: pd.DataFrame, mixture: pd.Series, pools: int) -> str:
    limit = f" on one of the {pools} kinds of GPU" if pools > 1 else ""
    ratio, fixed = means["ratio"], means["ratio"][means.index.str.startswith(FIXED)]
    used = mixture.sort_values(ascending=False)
    shares = ", ".join(f"{share:.0%} {name}" for name, share in used.items() if share >= 0.005)
    money = ""
    if "revenue_per_hour" in means:
        revenue, band = means["revenue_per_hour"][LEARNER], means.loc[LEARNER].get("throughput_band")
        accuracy = f", on step times good to {band:.0%}" if revenue else ""
        money = f" (${plain_number(revenue)} an hour{accuracy})"
    text = (
        f"SP-UCB–OLP earns {ratio[LEARNER]:.1%} of the oracle's reward{money}. The best fixed configuration, "
        f"{str(fixed.idxmax()).removeprefix(FIXED)}, earns {fixed.max():.1%}{limit}. "
        f"The oracle's mixture is {shares}."
    )
    stressed = ratio[ratio.index.str.startswith(f"{LEARNER}, ") & (ratio.index.str.count(",") < 3)]
    return text + "".join(
        f" With {str(name).removeprefix(f'{LEARNER}, ').replace(', ', ' and ')} it earns {value:.1%}."
        for name, value in stressed.items()
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.admission.study import figures

    points = by_point(outcomes)
    first = next(iter(points.values()))
    settings: Admission = first[0].settings
    contests = [each for each in first if isinstance(each.cell.work, Contest)]
    rows = metrics_table(contests)
    groups = rows.groupby("policy", sort=False)
    means = groups.mean(numeric_only=True)
    policies = means[[name for name in _COLUMNS if name in means]].reset_index()
    policies.insert(2, "worst_ratio", groups["ratio"].min().to_numpy())

    def table(policy: str, name: str) -> pd.DataFrame:
        return next(each.result.tables[name] for each in contests if each.cell.work.name == policy)

    oracle = table(ORACLE, "oracles")
    parts = {str(what): own.set_index("of")["value"] for what, own in oracle.groupby("what")}
    mixture = pd.DataFrame({"share": parts["mixture"], "ratio_alone": parts["alone"]})
    prices = pd.DataFrame({"budget_a_period": parts["budget"], "price": parts["price"]})
    tables = {
        "policies": policies,
        "oracle_mixture": mixture.reset_index(names="configuration"),
        "oracle_prices": prices.reset_index(names="resource"),
        "oracle_certificate": pd.DataFrame([parts["certificate"].to_dict()]),
    }
    claims = list(_claims(rows.pivot_table("ratio", "repeat", "policy")))
    charts = [figures.policies(rows), figures.learning(table(LEARNER, "paths"), oracle)]
    if settings.scaling:
        growth = metrics_table([each for each in first if not isinstance(each.cell.work, Contest)])
        slopes, judged = zip(*_slopes(growth), strict=True)
        tables["slopes"] = pd.DataFrame(slopes)
        claims += judged
        charts.append(figures.regret(growth, tables["slopes"]))
    return Summary(
        _conclusion(means, parts["mixture"], len(settings.serving.budget) if settings.serving else 1)
        + first_point_note(points),
        headline=over_sweep({next(iter(points)): _FINDING.headline(claims)}, len(points)),
        claims=claims,
        charts=charts,
        tables=tables,
        assumptions=[*_ASSUMPTIONS, *(_OF_SERVING if settings.serving else ())],
        plotted=[each for each in outcomes if isinstance(each.cell.work, Contest)],
        plotted_labels=("policy",),
    )
