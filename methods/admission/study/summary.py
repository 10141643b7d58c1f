"""The `admission` study's answer and tables."""

from collections.abc import Sequence

import pandas as pd

from hwbed.core.display.headlines import Finding, over_sweep
from hwbed.core.display.number_text import plain_number
from hwbed.core.study import Outcome, Summary, by_point, first_point_note, metrics_table
from hwbed.methods.admission.study import claims
from hwbed.methods.admission.study.cells import CONTROL, Contest
from hwbed.methods.admission.study.gateways import GATE, LOGGED
from hwbed.methods.admission.study.policies import FIXED, LEARNER, ORACLE
from hwbed.methods.admission.study.settings import Admission

_COLUMNS = (
    *("ratio", "revenue_per_hour", "admitted_share", "on_time_share"),
    *("switches", "p99_ttft_ms", "p99_tpot_ms"),
)
_ASSUMPTIONS = (
    "The oracle knows how requests are distributed, and bounds what a policy can expect. A run may beat it.",
    "A configuration is chosen before its request is seen, and a rejected request is still observed.",
)
_OF_SERVING = (
    "A request is charged its share of a fully loaded server. A lightly loaded one is busy for longer than "
    "it is charged, and budgets hold on average, not at every moment.",
    "Each configuration has one whole server, even if those outnumber the budget's GPUs. A request that "
    "misses a latency target uses its budget and earns nothing. The oracle's reward ignores latency.",
    f"{LEARNER} is the paper's policy, which sees no queue. The gate is ours: it paces its budget, knows "
    "each server's load test, and hears of every answer.",
    "Revenue is at the scenario's prices. The shipped ones are examples.",
)
_OF_SWITCHING = (
    "A switch loses the requests that arrive during it, and the old server finishes those that it has. The "
    f"gate first observes {LOGGED:,} requests under each configuration, as from a log, and tries none.",
)
_FINDING = Finding("learning how to serve requests", "earn", "more than the best fixed set-up")
_VARIANTS = {
    GATE: "Our gate, which also sees its queues, earns {:.1%}.",
    f"{GATE}, unknown lengths": "With unknown lengths it earns {:.1%}.",
    claims.DELAYED: "With the switching delay the gate earns {:.1%},",
    f"{LEARNER}, switching delay": "and the paper's policy {:.1%}.",
}


def _conclusion(rows: pd.DataFrame, means: pd.DataFrame, mixture: pd.Series, pools: int) -> str:
    limit = f" on one of the {pools} kinds of GPU" if pools > 1 else ""
    ratio, fixed, rule = means["ratio"], claims.best_of(rows, fixed=True), claims.best_of(rows, rules=True)
    used = mixture.sort_values(ascending=False)
    shares = ", ".join(f"{share:.0%} {name}" for name, share in used.items() if share >= 0.005)
    money = ""
    if "revenue_per_hour" in means:
        revenue, band = means["revenue_per_hour"][LEARNER], means.loc[LEARNER].get("throughput_band")
        accuracy = f", on step times good to {band:.0%}" if revenue else ""
        money = f" (${plain_number(revenue)} an hour{accuracy})"
    sentences = [
        f"{LEARNER} earns {ratio[LEARNER]:.1%} of the oracle's reward{money}.",
        f"The best fixed configuration, {fixed.removeprefix(FIXED)}, earns {ratio[fixed]:.1%}{limit}.",
        *([f"The best operator's rule, {rule}, earns {ratio[rule]:.1%}."] if rule else []),
        f"The oracle's mixture is {shares}.",
        *(text.format(ratio[name]) for name, text in _VARIANTS.items() if name in ratio),
    ]
    return " ".join(sentences)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.admission.study import figures

    points = by_point(outcomes)
    first = next(iter(points.values()))
    settings: Admission = first[0].settings
    contests = [each for each in first if isinstance(each.cell.work, Contest)]
    rows = metrics_table([each for each in contests if not each.cell.work.is_crossover])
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
    serving, judged = settings.serving, list(claims.of_policies(rows, settings.matters))
    conclusion = _conclusion(rows, means, parts["mixture"], len(serving.budget) if serving else 1)
    charts = [figures.policies(rows[rows["policy"] != CONTROL])]
    if serving and serving.crossover:
        places = [
            {"delay_s": each.cell.work.delay_s, "budget_share": each.cell.work.budget_share}
            for each in contests
        ]
        every = metrics_table(contests).assign(**pd.DataFrame(places))
        tables["switching"] = claims.switching(
            every[every["budget_share"].isin(serving.crossover.budget_shares)]
        )
        conclusion = " ".join([conclusion, *claims.where_switching_pays(tables["switching"])])
        charts.append(figures.switching(tables["switching"]))
    charts.append(figures.learning(table(LEARNER, "paths"), oracle))
    if settings.scaling:
        growth = metrics_table([each for each in first if not isinstance(each.cell.work, Contest)])
        slopes, of_slopes = zip(*claims.slopes(growth), strict=True)
        tables["slopes"] = pd.DataFrame(slopes)
        judged += of_slopes
        charts.append(figures.regret(growth, tables["slopes"]))
    has_delay = serving and (serving.switching_delay_s or serving.crossover)
    plotted = [each for each in outcomes if isinstance(each.cell.work, Contest)]
    return Summary(
        conclusion + first_point_note(points),
        headline=over_sweep({next(iter(points)): _FINDING.headline(judged)}, len(points)),
        claims=judged,
        charts=charts,
        tables=tables,
        assumptions=[*_ASSUMPTIONS, *(_OF_SERVING if serving else ()), *(_OF_SWITCHING if has_delay else ())],
        plotted=[
            each for each in plotted if not each.cell.work.is_crossover and each.cell.work.policy != CONTROL
        ],
        plotted_labels=("policy",),
    )
