"""Where the steps' time goes and what fills a GPU's memory, as tables."""

from collections.abc import Sequence

import pandas as pd

from hwbed.core.display.spread import spread
from hwbed.core.study import Outcome, describe
from hwbed.sim import Run
from hwbed.sim.server.sizing import GIB, MEMORY_TITLES

MOST_CELLS = 12
STEPS = {"decode_s": "decode only", "prefill_s": "with prefill"}
SHARE = "% of all step time"


def memory_table(run: Run) -> pd.DataFrame:
    """Return the GiB of one GPU, by part. A prefill pool with settings of its own has its own column."""
    pools = {"gib": run.deployment, "prefill_gib": run.fleet.prefill}
    sizes = {name: [size / GIB for size in each.memory] for name, each in pools.items() if each}
    return pd.DataFrame({"part": MEMORY_TITLES, **sizes})


def _without_empty_parts(table: pd.DataFrame) -> pd.DataFrame:
    return table.loc[:, (table != 0).any()]


def step_time(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Return a row for each kind of step of some cells, with each part's percentage of that kind's time."""
    served = {describe(each.swept): each for each in outcomes if each.result.metrics["completed"]}
    rows = []
    for name, outcome in spread(served, MOST_CELLS).items():
        table = outcome.result.tables["step_parts"]
        seconds = {kind: table[column].to_numpy() for column, kind in STEPS.items()}
        total_s = sum(own.sum() for own in seconds.values())
        for kind, own in seconds.items():
            if own.any():
                parts = dict(zip(table["part"], 100 * own / own.sum(), strict=True))
                rows.append({"cell": name, "steps": kind, SHARE: 100 * own.sum() / total_s, **parts})
    return _without_empty_parts(pd.DataFrame(rows))


def gpu_memory(outcomes: Sequence[Outcome]) -> pd.DataFrame:
    """Return a row of GiB for each different server, named by the swept keys that tell them apart."""
    servers: dict[bytes, list[Outcome]] = {}
    for outcome in outcomes:
        table = outcome.result.tables["memory"]
        sizes = b"".join(table[column].to_numpy().tobytes() for column in table.columns[1:])
        servers.setdefault(sizes, []).append(outcome)
    rows = []
    for first, *others in spread(servers, MOST_CELLS).values():
        shared = {k: v for k, v in first.swept.items() if all(each.swept[k] == v for each in others)}
        name = describe(shared) if len(servers) > 1 else ""
        table = first.result.tables["memory"].set_index("part")
        pools = {"prefill_gib": "prefill", "gib": "decode"} if "prefill_gib" in table else {"gib": ""}
        for column, pool in pools.items():
            label = ", ".join(filter(None, (name, pool))) or first.settings.gpu.name
            rows.append({"server": label, **table[column].to_dict()})
    return _without_empty_parts(pd.DataFrame(rows))
