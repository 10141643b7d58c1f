"""The `admission` study's claims. Each compares shares of the oracle's reward, paired by seed."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, claim_above, mean_of
from hwbed.methods.admission.study.cells import CONTROL
from hwbed.methods.admission.study.gateways import GATE, RULES
from hwbed.methods.admission.study.policies import FIXED, GREEDY, LEARNER, RANDOM
from hwbed.methods.shared.experiment.comparison import Comparison, compare, decide, lead

DELAYED = f"{GATE}, switching delay"
_LEVEL = 0.01
"""Two policies this near are level."""


def best_of(rows: pd.DataFrame, *, fixed: bool = False, rules: bool = False) -> str:
    """Return the best on average of the fixed configurations, the operators' rules or both, if any ran."""
    names = rows["policy"]
    own = rows[(names.str.startswith(FIXED) & fixed) | (names.isin(RULES) & rules)]
    return str(own.groupby("policy")["ratio"].mean().idxmax()) if len(own) else ""


def _beats(statement: str, arm: str, rival: str) -> Comparison:
    return Comparison(statement, "ratio", arm, rival, by="policy")


def of_policies(rows: pd.DataFrame, matters: float) -> Iterator[Claim]:
    """The rival is picked in hindsight, which can only count against the headline."""
    rival, rule = best_of(rows, fixed=True, rules=True), best_of(rows, rules=True)
    among = "fixed configuration or operator's rule" if rule else "fixed configuration"
    headline = _beats(f"{LEARNER} earns more of the oracle's reward than the best {among}", LEARNER, rival)
    planted = f"The same policy is seen to earn less when {100 * matters:g}% of its requests go unpaid"
    yield from decide(rows, headline, _beats(planted, LEARNER, CONTROL), matters=matters)
    has_choice = rows.loc[rows["policy"].str.startswith(FIXED), "policy"].nunique() > 1
    others = [GREEDY, RANDOM] if has_choice else [RANDOM]  # Otherwise a bonus has nothing to choose between.
    details = [
        _beats(f"{LEARNER} earns more of the oracle's reward than {name}", LEARNER, name) for name in others
    ]
    details.append(_beats("The gate earns more than the best operator's rule", GATE, rule))
    yield from compare(rows, details)
    if len(leads := lead(rows, "ratio", DELAYED, best_of(rows, fixed=True), by="policy")):
        statement = "With the switching delay, the gate is level with the best fixed configuration, or ahead"
        yield claim_above(statement, leads, -_LEVEL)


def switching(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the gate's lead over the best fixed configuration, for each share of the budgets and delay."""
    found = []
    for share, own in rows.groupby("budget_share", sort=False):
        fixed = own[own["policy"] == best_of(own, fixed=True)].set_index("repeat")["ratio"]
        for delay_s, runs in own[own["policy"] == DELAYED].groupby("delay_s"):
            gain = mean_of((runs.set_index("repeat")["ratio"] - fixed).dropna())
            found.append(
                {"budget_share": share, "delay_s": delay_s, "ratio": runs["ratio"].mean()}
                | {"best_fixed_ratio": fixed.mean(), "lead": gain.value, "lead_low": gain.low}
                | {"lead_high": gain.high, "switches": runs["switches"].mean()}
            )
    return pd.DataFrame(found)


def where_switching_pays(table: pd.DataFrame) -> Iterator[str]:
    """Switching pays where its interval shows a lead, and the mean is more than level."""
    for share, own in table.groupby("budget_share", sort=False):
        budgets = "these budgets" if share == 1 else f"{share:g} times the budgets"
        paying = own.loc[(own["lead_low"] > 0) & (own["lead"] > _LEVEL), "delay_s"]
        later = own.loc[own["delay_s"] > paying.max(), "delay_s"]
        if paying.empty:
            yield f"With {budgets}, switching is not shown to pay even at {own['delay_s'].min():g} s."
        elif later.empty:
            yield f"With {budgets}, switching still pays at a delay of {paying.max():g} s."
        else:
            yield f"With {budgets}, switching stops paying between {paying.max():g} and {later.min():g} s."


def slopes(rows: pd.DataFrame) -> Iterator[tuple[dict[str, object], Claim]]:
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
