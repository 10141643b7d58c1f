"""The `mixfp4` study's conclusion, claims and assumptions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed.core.claims import Claim, claim_above, judge, mean_of, undecided
from hwbed.core.display.headlines import Finding, over_sweep
from hwbed.core.study import Basis, Outcome, Summary, by_point, first_point_note
from hwbed.methods.mixfp4.study.distributions import PAPER_CROSSOVER
from hwbed.methods.mixfp4.study.serving import TWO_PRODUCTS, UNQUANTIZED
from hwbed.methods.mixfp4.study.tables import Point, arm_name
from hwbed.methods.shared.experiment.outcomes import labelled, of_part
from hwbed.methods.shared.serving_notes import assumptions, trust_sentence

_CROSSOVER_TOLERANCE = 0.05
_PAPER_RIVALS = ("nvfp4", "nvint4", "4over6")
_NO_HARDWARE = "No shipping tensor core decodes E1M2"
_FINDING = Finding("MixFP4", "keep", "more of this model's quality at 4 bits than NVFP4", "than nvfp4")


def _perplexity_claims(point: Point) -> Iterator[Claim]:
    """The paper's table is for 4-bit weights and activations."""
    plain, rotated = arm_name("w4a4", False), arm_name("w4a4", True)
    findings = {
        f"At {arm}, MixFP4 has lower perplexity than {rival}": ((rival, arm), ("mixfp4", arm))
        for arm in (plain, rotated)
        for rival in _PAPER_RIVALS
    } | {
        "At W4A4, a Hadamard transform lowers nvint4's perplexity": (("nvint4", plain), ("nvint4", rotated)),
        "At W4A4, a Hadamard transform raises nvfp4's perplexity": (("nvfp4", rotated), ("nvfp4", plain)),
    }
    for statement, (worse, better) in findings.items():
        if worse in point.losses and better in point.losses:
            gaps = point.losses[worse] - point.losses[better]
            judged = claim_above(f"{statement} (gap in nats a token)", gaps, 0, "+.3f", over="windows")
            if count := point.unrounded_inputs:
                why = f"{judged.measured}, but the inputs of {count:,} layers were not rounded"
                judged = undecided(judged.statement, judged.expected, why)
            yield judged


def _crest_claim(point: Point) -> Iterator[Claim]:
    if not point.part("crest") or point.settings.format("mixfp4").block_size != 16:
        return
    found = labelled(point.part("crest"), "crossovers")["crossover"].dropna()
    least, most = PAPER_CROSSOVER * (1 - _CROSSOVER_TOLERANCE), PAPER_CROSSOVER * (1 + _CROSSOVER_TOLERANCE)
    statement = "On Gaussian blocks, integers beat E2M1 up to the crest factor that the paper's model gives"
    expected = f"{PAPER_CROSSOVER:.3f}, within {_CROSSOVER_TOLERANCE:.0%}"
    yield judge(statement, mean_of(found, "tensors"), ".3f", above=least, below=most, expected=expected)


def _span(changes: Collection[float]) -> str:
    return " to ".join(dict.fromkeys(f"{change:+.0%}" for change in (min(changes), max(changes))))


def _headline(point: Point) -> str:
    if judged := _FINDING.headline(_perplexity_claims(point)):
        return judged
    if changes := [change.mean for change in point.changes.values()]:
        return f"Rounding to 4 bits changes this model's perplexity, a measure of error, by {_span(changes)}."
    if len(point.gains):
        return f"Serving at 4 bits changes simulated throughput by {_span(list(point.gains['gain']))}."
    return "This run compares 4-bit formats on random numbers, and gives no verdict on a real model."


def _conclusion(point: Point) -> Iterator[str]:
    settings, changes = point.settings, point.changes
    if changes:
        yield (
            f"{settings.model.name} has a perplexity of {np.exp(point.baseline.mean()):.2f} on "
            f"{len(point.losses):,} windows of {settings.window_tokens:,} tokens."
        )
        for arm in (arm_name(scheme, False) for scheme in settings.schemes):
            own = {name: change for (name, its_arm), change in changes.items() if its_arm == arm}
            shown = [name for name in ("mixfp4", "nvfp4") if name in own] or list(own)[:2]
            costs = " and ".join(f"{own[name].mean:+.1%} in {name}" for name in shown)
            gap = point.against_nvfp4("mixfp4", arm) if "mixfp4" in own else None
            versus = f"; mixfp4 against nvfp4 is {gap}" if gap else ""
            if shown:
                yield f"At {point.shown(arm)} it changes by {costs}{versus}."
    elif point.part("qsnr"):
        rows = point.rows("qsnr").query("distribution == 'gaussian' and not rotated")
        figures = rows.groupby("format", sort=False)["qsnr_db"].mean()
        yield f"QSNR on Gaussian values: {', '.join(f'{name} {db:.2f} dB' for name, db in figures.items())}."
    if point.part("crest") and not changes:
        found = point.rows("crest")["crossover"].mean()
        yield (
            f"Integers beat E2M1 below a crest factor of {found:.2f}." if found > 0 else "No crossover shows."
        )
    if len(gains := point.gains):
        for model, rows in gains.groupby("served_model", sort=False):
            spans = " and ".join(
                f"{own.min():+.0%} to {own.max():+.0%} at {str(scheme).upper()}"
                for scheme, own in rows.groupby("scheme", sort=False)["gain"]
            )
            yield f"Simulated throughput of {model} changes by {spans}."
        quantized = point.rows("serving").query("scheme != @UNQUANTIZED")
        yield trust_sentence(quantized, {"throughput": "throughput"})
        if TWO_PRODUCTS in set(gains["scheme"]):
            yield (
                f"{_NO_HARDWARE}, so W4A4 is NVFP4's gain. {TWO_PRODUCTS.upper()} is that of MixFP4 weights "
                "with NVFP4 activations, which take two FP4 products."
            )
        elif "w4a4" in set(gains["scheme"]):
            yield f"{_NO_HARDWARE}, so W4A4 is NVFP4's gain, and not MixFP4's."


def _assumptions(point: Point) -> Iterator[str]:
    settings = point.settings
    yield (
        f"{_NO_HARDWARE}. The paper's 3.1% more area and 1.5% more power for one that does are its own "
        "synthesis figures, which hwbed does not check."
    )
    if point.part("perplexity"):
        text = settings.text.path.name if settings.text else "Python's language reference"
        yield (
            f"Perplexity is per token, for {settings.model.source} on windows drawn at random from {text}. "
            "Intervals are t intervals on the differences between two models' losses, window by window."
        )
        yield (
            "Linear layers are rounded to nearest, with no calibration. Embeddings, the output head, "
            "attention and the KV cache are not quantized. Arithmetic, and what W4A16 calls 16-bit, is "
            "float32. At W4A4, each layer's input takes a tensor scale from the whole window. Each "
            "weight has its own tensor scale, as with `hwbed quantize --separate-scales`."
        )
    if settings.hadamard:
        yield "A repeat draws one set of Hadamard signs, so the intervals leave out the choice of signs."
    if served := point.part("serving"):
        yield (
            f"Served weights take {settings.served_bits:g} bits, under mixed "
            "batching. W4A16 multiplies in BF16 and is timed as the engine's weight-only kernels are. "
            f"W4A4 is simulated only on GPUs with FP4 tensor cores. {TWO_PRODUCTS.upper()} has half its rate "
            "of arithmetic, on RTX Blackwell alone, and its perplexity is not taken."
        )
        caveats = labelled(served, "caveats").drop_duplicates(["served_model", "caveat"])
        yield from (f"{row.served_model!s}: {row.caveat!s}" for row in caveats.itertuples())
        yield from assumptions(each.cell.work.deployment for each in served)


def _warnings(point: Point) -> Iterator[str]:
    model, source = point.settings.model.name, point.settings.model.source
    keep = next((each.cell.work.keep for each in point.part("perplexity")), ())
    if uneven := keep[len(point.settings.keep) :]:
        yield f"A format's blocks do not fit {len(uneven):,} layers, such as {uneven[0]}, so all keep them."
    if keep and point.part("serving"):
        yield "The serving gain is for 4 bits in every layer, those that the perplexity keeps included."
    served = {each.cell.labels["served_model"] for each in point.outcomes}
    if "serving" in point.settings.parts and model not in served:
        yield f"No serving gain is shown for {model}. `hwbed run serving --set model={source}` says why."


def _tables(point: Point) -> Iterator[tuple[str, pd.DataFrame]]:
    if len(point.losses):
        yield "perplexity", point.perplexity()
    if len(qsnr := point.qsnr()):
        yield "signal_to_noise_in_decibels", qsnr.map("{:.2f}".format, na_action="ignore").reset_index()
    if len(point.gains):
        yield "serving_gain", point.serving()


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.mixfp4.study.figures import charts

    points = {name: Point(group) for name, group in by_point(outcomes).items()}
    claims, tables = [], dict[str, list[pd.DataFrame]]()
    for name, point in points.items():
        for claim in (*_perplexity_claims(point), *_crest_claim(point)):
            claims.append(replace(claim, statement=f"{claim.statement} ({name})") if name else claim)
        for title, table in _tables(point):
            swept = pd.DataFrame([point.outcomes[0].swept] * len(table))
            tables.setdefault(title, []).append(pd.concat([swept, table], axis=1))
    first = next(iter(points.values()))
    bases: dict[str, Basis] = {"serving_gain": "simulated", "cost_and_gain": "emulated and simulated"}
    evaluated = of_part(outcomes, "perplexity")
    return Summary(
        headline=over_sweep({name: _headline(point) for name, point in points.items()}),
        conclusion=" ".join(_conclusion(first)) + first_point_note(points),
        claims=claims,
        charts=list(charts(first)),
        tables={title: pd.concat(parts, ignore_index=True) for title, parts in tables.items()},
        bases=bases if "serving_gain" in tables else {},
        warnings=list(dict.fromkeys(warning for point in points.values() for warning in _warnings(point))),
        assumptions=list(_assumptions(first)),
        plotted=[o for o in evaluated if o.cell.labels["scheme"] != UNQUANTIZED] or of_part(outcomes, "qsnr"),
        plotted_labels=("scheme" if evaluated else "distribution", "rotated", "format"),
    )
