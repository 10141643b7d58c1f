"""The `batching-paper` study: the EB paper's findings, simulated and set beside its figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, claim, claim_gain, judge, mean_of, undecided
from hwbed.core.display.headlines import tally
from hwbed.core.settings import Settings
from hwbed.core.study import Cell, Context, Outcome, Result, Study, Summary, by_point, metrics_table
from hwbed.core.winners import is_tie
from hwbed.methods.batching.schedulers import Scheduler
from hwbed.methods.batching.study import PAPER_STACK
from hwbed.methods.batching.study.paper.experiments import (
    DEARER_SHARES,
    H200,
    RTX,
    STAND_IN,
    Experiment,
    experiments,
)
from hwbed.methods.batching.study.paper.slopes import SHARES, first_dearer_share, slopes_by_share
from hwbed.methods.shared.serving_notes import assumptions, trust_sentence
from hwbed.sim import deploy, simulate
from hwbed.sim.cost.probe import probe_step
from hwbed.sim.stacks.stack import StackName

_STEP_TOKENS, _STEP_CONTEXT = (640, 1280, 2560), 32
_LOOSE = "direction only"
_PUBLISHED_TIE = 0.02  # The authors' own reruns differ by more than this.


class Paper(Settings):
    """Repeat the experiments of the EB paper, and report each finding beside its published figure."""

    stack: StackName = PAPER_STACK
    """By default the vLLM that the paper ran. vllm, sglang and trtllm are the newest releases."""


@dataclass(frozen=True)
class Trial:
    experiment: Experiment
    scheduler: Scheduler
    stack: str


def cells(settings: Paper) -> list[Cell]:
    return [
        Cell(Trial(each, scheduler, settings.stack), {"experiment": each.label, "scheduler": scheduler.name})
        for each in experiments()
        for scheduler in (Scheduler(name="mb"), each.rival)
    ]


def run(trial: Trial, context: Context) -> Result:
    experiment, policy = trial.experiment, trial.scheduler.policy()
    traffic, gpu, model = experiment.workload.traffic(context), experiment.gpu, experiment.model
    servers = (
        deploy(gpu, model, stack=trial.stack, max_num_batched_tokens=budget, max_num_seqs=slots)
        for budget, slots in experiment.engines
    )
    runs = (simulate(server, traffic, policy, timeline_rows=2) for server in servers)
    best = max(runs, key=lambda run: run.metrics()["request_throughput"])
    limits, trust = best.deployment.limits, best.trust()
    engine = {"max_num_batched_tokens": limits.max_num_batched_tokens, "max_num_seqs": limits.max_num_seqs}
    metrics = best.metrics() | engine | trust.columns()
    return Result(metrics, checks=best.invariants(), warnings=trust.warnings)


def step_slopes(gpu: str, stack: str) -> "pd.Series[float]":
    """Time the paper's steps: Qwen3-4B without CUDA graphs, one prompt beside short decodes."""
    cost = deploy(gpu, "qwen3-4b", stack=stack, enforce_eager=True).cost
    steps = np.array(
        [(round(share * total), round((1 - share) * total)) for share in SHARES for total in _STEP_TOKENS]
    )
    seconds = [probe_step(cost, decodes, _STEP_CONTEXT, prompt, prompt) for decodes, prompt in steps]
    return slopes_by_share(steps[:, 0], steps[:, 1], seconds)


def _gains(rows: pd.DataFrame, experiment: Experiment) -> "pd.Series[float]":
    own = rows[rows["experiment"] == experiment.label]
    rates = own.set_index(["scheduler", "repeat"])["request_throughput"]
    return pd.Series(rates.loc[experiment.rival.name] / rates.loc["mb"] - 1)


def _comparison(rows: pd.DataFrame) -> pd.DataFrame:
    table = []
    for each in experiments():
        own = rows[rows["experiment"] == each.label]
        band, basis = max(zip(own["throughput_band"], own["basis"], strict=True))
        gains = {"published": each.published_gain, "simulated": _gains(rows, each).mean(), "band": band}
        labels = {"experiment": each.label, "rival": each.rival.name, "traffic": each.traffic, "basis": basis}
        table.append(labels | gains)
    return pd.DataFrame(table)


def _gain_claim(each: Experiment, gains: "pd.Series[float]", band: float) -> Claim:
    name = each.label + ("" if each.traffic == "as published" else f" ({each.traffic}; {_LOOSE})")
    published, rival, mean = each.published_gain, each.rival.name.upper(), gains.mean()
    if abs(published) <= _PUBLISHED_TIE:
        statement, expected = f"{name}: {rival} and MB tie", f"published {published:+.1%}"
        within = judge(statement, mean_of(gains), "+.1%", above=1 / (1 + band) - 1, below=band)
        measured = f"{within.measured}, with a band of {band:.0%}"
        if is_tie(mean, band) and not is_tie(mean, 2.5 * _PUBLISHED_TIE):  # A wide band proves no tie.
            return undecided(statement, expected, measured)
        return replace(within, expected=expected, measured=measured)
    statement = f"{name}: {rival} beats MB"
    if published < 0:
        statement = f"{name}: MB beats {rival}"
        gains, published = 1 / (1 + gains) - 1, 1 / (1 + published) - 1
    return replace(claim_gain(statement, gains, band), expected=f"published {published:+.1%}")


def _claims(rows: pd.DataFrame, stack: str) -> Iterator[Claim]:
    for gpu, published in DEARER_SHARES.items():
        share = first_dearer_share(step_slopes(gpu, stack))
        statement = (
            f"{gpu}: the decode share from which a mixed token costs more than a decode (the profile is "
            "fitted to these steps)"
        )
        yield claim(statement, f"published {published:.0%}", f"{share:.0%}", holds=share == published)
    bands = _comparison(rows).set_index("experiment")["band"]
    for each in experiments():
        yield _gain_claim(each, _gains(rows, each), bands[each.label])
    stand_ins = [each for each in experiments() if each.traffic == "stand-in lengths"]
    for gpu in (H200, RTX):
        small, large = (each for each in stand_ins if each.gpu == gpu)
        statement = (
            f"{gpu} (stand-in lengths; {_LOOSE}): EB gains more with {small.model} than with {large.model}"
        )
        lead = mean_of(_gains(rows, small) - _gains(rows, large))
        expected = f"published {small.published_gain - large.published_gain:+.1%}"
        yield judge(statement, lead, "+.1%", above=0, expected=expected)


def _tally(claims: Sequence[Claim], *, loose: bool) -> str:
    verdicts = [each.verdict for each in claims if (_LOOSE in each.statement) == loose]
    return (
        f"{verdicts.count('holds')} of {len(verdicts)} hold, {verdicts.count('fails')} fail and "
        f"{verdicts.count('inconclusive')} are inconclusive"
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.batching.study.paper import figures

    claims, tables = list[Claim](), []
    for name, group in by_point(outcomes).items():
        rows = metrics_table(group)
        claims += [
            replace(c, statement=f"{c.statement} [{name}]") if name else c
            for c in _claims(rows, group[0].settings.stack)
        ]
        tables.append(_comparison(rows).assign(**group[0].swept))
    table, stack = pd.concat(tables, ignore_index=True), outcomes[0].settings.stack
    points = 100 * (table["simulated"] - table["published"]).abs()
    exact = table["traffic"] == "as published"
    percent = {name: (100 * table.pop(name)).round(1) for name in ("published", "simulated", "band")}
    return Summary(
        headline=tally(claims, "the exclusive batching paper's findings"),
        conclusion=(
            f"Of the EB paper's findings on published traffic, {_tally(claims, loose=False)}. The "
            f"simulated gain over MB is within {points[exact].max():.0f} points of the paper's. "
            f"On stand-in traffic only the direction is judged: {_tally(claims, loose=True)}, and the "
            f"gain is up to {points[~exact].max():.0f} points away. "
            + trust_sentence(metrics_table(outcomes), {"throughput": "throughput"})
        ),
        claims=claims,
        charts=[
            figures.published(tables[0]),
            figures.slopes({gpu: step_slopes(gpu, stack) for gpu in DEARER_SHARES}),
        ],
        tables={"gains_over_mb": table.assign(**{f"{name} %": values for name, values in percent.items()})},
        assumptions=[
            "Steady runs have 4,000 requests from 2,048 clients. EB has θ = 0.8, and each scheduler takes "
            "its best of 20 token budgets and slot counts. Under shifts, EB+ has θ ≥ 0.7, with 2,048 slots "
            "and a budget of 18,432.",
            "The lengths of the paper's real data sets are not published. In their place are {} input and "
            "{} output tokens, ±50%, so the size of those gains is not comparable. The concurrency shift is "
            "given 2,000 requests a phase.".format(*STAND_IN),
            *assumptions(deploy(each.gpu, each.model, stack=stack) for each in experiments())[:2],
        ],
        plotted=(),
    )


STUDY = Study(settings=Paper, cells=cells, run=run, summarize=summarize, basis="simulated")
