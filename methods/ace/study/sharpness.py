"""Where ACE starts to pay: its lead over each rival, as the knapsack's reward gets sharper."""

from itertools import product

import pandas as pd

from hwbed.core.claims import mean_of
from hwbed.core.display.headlines import listed
from hwbed.core.study import Summary
from hwbed.methods.ace.names import METHODS, ONE_NETWORK
from hwbed.methods.ace.study import claims
from hwbed.methods.shared.experiment.comparison import lead


def _table(runs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for (sharpness, own), method in product(runs.groupby("sharpness"), METHODS):
        if len(mine := own[own["method"] == method]):
            row = {"sharpness": sharpness, "method": method, "seeds": len(mine)}
            row |= {name: mine[name].mean() for name in ("modes", "log_z_bound")}
            if method != "ace":
                gain = mean_of(lead(own, "modes", "ace", method, by="method"))
                row |= {"ace_lead": gain.value, "lead_low": gain.low, "lead_high": gain.high}
            rows.append(row)
    columns = ["sharpness", "method", "seeds", "modes", "ace_lead", "lead_low", "lead_high", "log_z_bound"]
    return pd.DataFrame(rows, columns=columns)


def _against(table: pd.DataFrame, rival: str) -> str:
    own = table[table["method"] == rival]
    sides = {"more": own["lead_low"] > 0, "fewer": own["lead_high"] < 0}
    clear = [
        f"{side} at {listed(f'{value:g}' for value in own.loc[chosen, 'sharpness'])}"
        for side, chosen in sides.items()
        if chosen.any()
    ]
    found = f"clearly {', and '.join(clear)}" if clear else "no clearly different number"
    return f"against {METHODS[rival]}, {found}"


def summary(runs: pd.DataFrame, usual: float) -> Summary:
    """`usual` is the knapsack's own sharpness, at which the claims are judged."""
    from hwbed.methods.ace.study import figures

    table, place = _table(runs), f"the knapsack at sharpness {usual:g}"
    found = "; ".join(_against(table, rival) for rival in ONE_NETWORK[::-1])
    return Summary(
        f"By the reward's sharpness, ACE finds these modes: {found}.",
        list(claims.of_rivals(runs[runs["sharpness"] == usual], place, list(ONE_NETWORK))),
        [figures.sharpness(runs, table)],
        {"sharpness": table},
    )
