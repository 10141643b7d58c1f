"""The conclusion of a crossover run, and the paper's findings as claims."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from hwbed.core.claims import (
    Claim,
    claim_above,
    claim_gain,
    control_claim,
    headline_claim,
    mean_of,
    unless_tied,
)
from hwbed.core.display.headlines import fitting, listed, over_sweep, qualified
from hwbed.core.display.join_tables import joined_tables
from hwbed.core.study import Outcome, Summary, by_point, first_point_note, metrics_table
from hwbed.core.winners import TIE, is_tie
from hwbed.methods.batching.study.crossover.claims import Findings
from hwbed.methods.shared.serving_notes import assumptions, band_text, failure_sentence, trust_sentence
from hwbed.sim.results.trust import CALIBRATED

_LOW_BANDWIDTH_GB_S = 2000
_GAIN_THAT_MATTERS = 0.05
_CLEAR_GAP = 0.02
_FINE_GRID = 2.5
_MOST_STACKS_STATED = 3


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.batching.study.crossover.figures import charts

    findings = {name: Findings(group) for name, group in by_point(outcomes).items()}
    first = next(iter(findings.values()))
    scope = first_point_note(findings)
    rows = pd.concat(found.rows("clients", gpu) for found in findings.values() for gpu in found.gpus)
    if list(outcomes[0].swept) == ["stack"] and len(findings) <= _MOST_STACKS_STATED:
        answer = _by_stack(list(findings.values()))
    else:
        answer = _conclusion(first) + scope + _across_the_sweep(list(findings.values()))
    trust = trust_sentence(rows, {"throughput": "throughput"})
    return Summary(
        headline=over_sweep({name: _headline(found) for name, found in findings.items()}),
        conclusion=f"{failure_sentence(metrics_table(outcomes))}{answer} {trust}",
        claims=[
            dataclasses.replace(claim, statement=f"{claim.statement} ({name})" if name else claim.statement)
            for name, found in findings.items()
            for claim in _claims(found)
        ],
        charts=[dataclasses.replace(chart, caption=chart.caption + scope) for chart in charts(first)],
        tables=joined_tables(
            ("tokens_per_second", {**found.outcomes[0].swept, "gpu": gpu}, _overview(found, gpu))
            for found in findings.values()
            for gpu in found.gpus
        ),
        warnings=list(dict.fromkeys(line for found in findings.values() for line in _warnings(found))),
        assumptions=[
            "Every run is a closed loop, with one token budget and slot count for all schedulers. "
            "Throughput counts input and output tokens over the whole run. EB trades TTFT for it: the "
            "serving study shows how much.",
            *assumptions(f.settings.deployment(gpu) for f in findings.values() for gpu in f.settings.gpus),
        ],
        plotted=[outcome for found in findings.values() for outcome in found.at_most_clients()],
        plotted_labels=("gpu", "scheduler"),
    )


def _headline(found: Findings) -> str:
    ahead, shown = [], []
    for gpu in found.gpus:
        gains, bands = found.gains("clients", gpu), found.bands(gpu)
        leading = gains[gains.mean(axis=1) > bands]
        if len(leading):
            ahead.append(gpu)
        if any(claim_above("", own, 0).verdict == "holds" for _, own in leading.iterrows()):
            shown.append(gpu)
    if not ahead:
        sentences = ["Exclusive batching is not clearly faster than mixed batching at any load tried."]
    else:
        lead = f"Exclusive batching {'beats' if shown else 'seems to beat'} mixed batching at some loads on"
        winners, others = shown or ahead, [gpu for gpu in found.gpus if gpu not in ahead]
        named = f"{lead} {listed(winners)}"
        sentences = [f"{named}, but not on {listed(others)}."] if others else []
        sentences += [f"{named}.", f"{lead} {len(winners)} of {len(found.gpus)} GPUs."]
    if any(each.result.metrics.get("failed") for each in found.outcomes):
        sentences = [qualified(each, "; some requests failed") for each in sentences]
    return fitting(*sentences)


def _listed(parts: Sequence[str]) -> str:
    return ", and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _verdicts(found: Findings) -> str:
    best_first = sorted(found.gpus, key=lambda gpu: -found.gains("clients", gpu).mean(axis=1).max())
    return _listed([_verdict(found, gpu) for gpu in best_first])


def _conclusion(found: Findings) -> str:
    mean_input, mean_output = found.mean_lengths
    return (
        f"For {found.settings.model.name} with {mean_input:,.0f} input and {mean_output:,.0f} output tokens "
        f"a request on {found.stack}, exclusive batching (EB) "
        f"{_verdicts(found).replace(' MB ', ' mixed batching (MB) ', 1)}.{_against_its_own(found)}"
    )


def _against(found: Findings, scheduler: str, rival: Findings, gpus: Sequence[str]) -> str:
    """Set a scheduler against a stack's own, at the most clients."""
    parts = []
    for gpu in gpus:
        gain = (
            found.by_clients(gpu)[scheduler].iloc[-1] / rival.by_clients(gpu)[rival.own_scheduler].iloc[-1]
            - 1
        )
        band = max(found.bands(gpu).iloc[-1], rival.bands(gpu).iloc[-1])
        verdict = "ties" if is_tie(gain, band) else "wins" if gain > 0 else "loses"
        parts.append(f"{verdict} on {gpu} ({round(100 * gain):+d}%)")
    return " and ".join(parts)


def _against_its_own(found: Findings) -> str:
    if found.own_scheduler == "mb":
        return ""
    eb, hybrid = (_against(found, name, found, found.gpus) for name in ("eb", "eb+"))
    return (
        f" Against {found.stack}'s own scheduler, which prefills first, at {found.most:,} clients "
        f"EB {eb}, and EB+ {hybrid}."
    )


def _by_stack(findings: Sequence[Findings]) -> str:
    first, *others = findings
    sentences = [_conclusion(first)]
    for found in others:
        sentences.append(f"On {found.stack}, EB {_verdicts(found)}.{_against_its_own(found)}")
        across = _against(first, "eb", found, first.gpus)
        sentences.append(f"EB on {first.stack}, against {found.stack} as it comes, {across}.")
    return " ".join(sentences)


def _verdict(found: Findings, gpu: str) -> str:
    gains = found.gains("clients", gpu).mean(axis=1)
    last = f"{round(100 * gains.iloc[-1]):+d}% throughput at {found.most:,} clients"
    wins, ties = gains > found.bands(gpu), is_tie(gains, found.bands(gpu))
    if not wins.any():
        return f"{'at best ties with' if ties.any() else 'loses to'} MB on {gpu} ({last})"
    if wins.all():
        return f"beats MB on {gpu} at every load tried ({last})"
    first_win = gains.index[wins].min()
    if not wins.iloc[-1] or (gains[gains.index > first_win] <= TIE).any():
        last += ", a tie" if np.asarray(ties)[-1] else ""
        winning = " and ".join(f"{clients:,.0f}" for clients in gains.index[wins])
        return f"beats MB on {gpu} at {winning} clients (by up to {gains[wins].max():.0%}; {last})"
    crossings = [change.at for change in found.changes(gpu) if change.after == "eb" and change.at < first_win]
    if not crossings:
        return f"beats MB on {gpu} from {first_win:,.0f} clients ({last})"
    below = gains.index[gains.index <= crossings[-1]].max()
    above = gains.index[gains.index > crossings[-1]].min()
    if above > _FINE_GRID * below:
        return f"beats MB on {gpu} from somewhere between {below:,.0f} and {above:,.0f} clients ({last})"
    return f"beats MB on {gpu} from about {float(f'{crossings[-1]:.2g}'):,.0f} clients ({last})"


def _across_the_sweep(findings: Sequence[Findings]) -> str:
    if len(findings) == 1:
        return ""
    gains: dict[str, list[float]] = {}
    for found in findings:
        for gpu in found.gpus:
            gains.setdefault(gpu, []).append(found.gains("clients", gpu).iloc[-1].mean())
    spans = " and ".join(f"from {min(at):+.0%} to {max(at):+.0%} on {gpu}" for gpu, at in gains.items())
    return f" Over the sweep, the gain at the most clients runs {spans}."


def _warnings(found: Findings) -> Iterator[str]:
    loaded = found.at_most_clients()
    if (served := min(outcome.result.metrics["completed"] for outcome in loaded)) < 1.5 * found.most:
        yield (
            f"{served:,} requests are too few to keep {found.most:,} clients busy, so the largest batches "
            "show mostly filling and draining. Use more requests or fewer clients."
        )
    for outcome in loaded:
        metrics, labels = outcome.result.metrics, outcome.cell.labels
        tokens = metrics["total_input_tokens"] + metrics["total_output_tokens"]
        if metrics["recomputed_tokens"] > 0.25 * tokens:
            yield (
                f"On {labels['gpu']}, {labels['scheduler']} recomputes over a quarter of its tokens after "
                "preemptions. A lower engine.max_num_seqs may change the comparison."
            )
    for gpu in found.settings.gpus:
        throughput = found.by_clients(gpu.name).iloc[-1]
        if (lead := throughput["prefill-first"] / throughput["eb"] - 1) > found.bands(gpu.name).iloc[-1]:
            yield (
                f"On {gpu.name} at {found.most:,} clients, prefill-first is {lead:.0%} faster than EB. It "
                "keeps the phases apart too, so that much is lost to EB's threshold and memory-safe batch."
            )
        yield from found.settings.sized_deployments(gpu)[1]
    sized = pd.concat(found.rows("model", gpu) for gpu in found.gpus)
    exact = [gpu for gpu in found.gpus if (found.rows("clients", gpu)["basis"] == CALIBRATED).any()]
    if len(wider := sized[sized["gpu"].isin(exact) & (sized["basis"] != CALIBRATED)]):
        yield (
            f"In the model-size figure, {', '.join(wider['model'].unique())} leave the calibrated range. "
            f"Their throughput is known to {band_text(wider['throughput_band'].max())}."
        )


def _overview(found: Findings, gpu: str) -> pd.DataFrame:
    table = found.by_clients(gpu).rename_axis(index="clients", columns=None).reset_index()
    table["EB gain %"] = (100 * (table["eb"] / table["mb"] - 1)).round(1)
    table["band %"] = (100 * found.bands(gpu)).round(1).to_numpy()
    return table.astype({"clients": int})


def _claims(found: Findings) -> Iterator[Claim]:
    by_bandwidth = sorted(found.settings.gpus, key=lambda gpu: gpu.memory_bandwidth_gb_s)
    narrow, wide = by_bandwidth[0], by_bandwidth[-1]
    if narrow.memory_bandwidth_gb_s < wide.memory_bandwidth_gb_s:
        lead = found.gains("clients", narrow.name).iloc[-1] - found.gains("clients", wide.name).iloc[-1]
        statement = f"EB gains more on {narrow.name} than on {wide.name}, which has more bandwidth"
        yield claim_above(statement, lead, 0)
    for gpu in found.settings.gpus:
        name = gpu.name
        gains, bands = found.gains("clients", name), found.bands(name)
        mb_gains = 1 / (1 + gains.iloc[0]) - 1
        few, many = (
            f"{name}: MB beats EB at {found.fewest:,} clients",
            f"{name}: EB beats MB at {found.most:,} clients",
        )
        is_narrow = gpu.memory_bandwidth_gb_s < _LOW_BANDWIDTH_GB_S
        if is_narrow and gpu is narrow:  # The paper's main finding. MB's lead at light load is well known.
            control = unless_tied(
                control_claim(few, mean_of(mb_gains), "+.1%"), mb_gains.mean(), bands.iloc[0]
            )
            gain = mean_of(gains.iloc[-1])
            main = headline_claim(many, gain, "+.1%", matters=_GAIN_THAT_MATTERS, control=control)
            yield from (unless_tied(main, gain.value, bands.iloc[-1]), control)
        else:
            yield claim_gain(few, mb_gains, bands.iloc[0])
            if is_narrow:
                yield claim_gain(many, gains.iloc[-1], bands.iloc[-1])
        yield from _trend_claims(found, name)
        yield from _hybrid_claims(found, name)


def _trend_claims(found: Findings, gpu: str) -> Iterator[Claim]:
    gains = found.gains("bandwidth", gpu)
    if len(gains) > 1:
        statement = f"{gpu}: EB gains more at {gains.index[0]:,.0f} GB/s than at {gains.index[-1]:,.0f}"
        yield claim_above(statement, gains.iloc[0] - gains.iloc[-1], 0)
    gains = found.gains("model", gpu)
    names = [model.name for model in found.settings.models_by_size if model.name in gains.index]
    if len(names) > 1:
        statement = f"{gpu}: EB gains more with {names[0]} than with the larger {names[-1]}"
        yield claim_above(statement, gains.loc[names[0]] - gains.loc[names[-1]], 0)
    agreement, gains = [], found.gains("map", gpu)
    for repeat, table in zip(gains, found.tables("closed_form", gpu=gpu), strict=True):
        clear = gains[repeat][gains[repeat].abs() > _CLEAR_GAP]
        predicted = table.set_index(["share", "clients"])["eb_gain"].loc[clear.index]
        if len(clear):
            agreement.append(((predicted.to_numpy() > 0) == (clear.to_numpy() > 0)).mean())
    if agreement:
        statement = f"{gpu}: the closed form names the map's winner, where the gap is over {_CLEAR_GAP:.0%}"
        yield claim_above(statement, agreement, 0.9, ".0%")


def _hybrid_claims(found: Findings, gpu: str) -> Iterator[Claim]:
    for panel, when in (("clients", "at every number of clients"), ("shift", "under shifting traffic")):
        throughput = found.throughput(panel, gpu)
        shortfall = throughput["eb+"] / throughput[["mb", "eb"]].max(axis=1) - 1
        statement = f"{gpu}: EB+ is within 3% of the better of MB and EB {when}"
        worst = shortfall.groupby("repeat").min()
        judged, band = (
            claim_above(statement, worst, -0.03),
            found.rows(panel, gpu)["throughput_difference_band"].max(),
        )
        yield unless_tied(judged, worst.mean(), band) if judged.verdict == "fails" else judged
