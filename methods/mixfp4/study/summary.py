"""The `mixfp4` study's conclusion and assumptions."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import Finding, counted, fitting, over_sweep
from hwbed.core.study import Basis, Outcome, Summary, by_point, first_point_note
from hwbed.methods.mixfp4.study.arms import TWO_PRODUCTS, UNQUANTIZED, Arm
from hwbed.methods.mixfp4.study.claims import claims_of
from hwbed.methods.mixfp4.study.evaluated import shared
from hwbed.methods.mixfp4.study.tables import Point, with_interval
from hwbed.methods.shared.experiment.outcomes import labelled, of_part
from hwbed.methods.shared.serving_notes import assumptions, trust_sentence

_MOST_TOLD = 3
_NO_HARDWARE = "No shipping tensor core decodes E1M2"
_FINDING = Finding(
    "MixFP4", "keep", "more of this model's quality at 4 bits than NVFP4", "MixFP4 .* than nvfp4"
)


def _span(changes: Collection[float]) -> str:
    return " to ".join(dict.fromkeys(f"{change:+.0%}" for change in (min(changes), max(changes))))


def _headline(point: Point, claims: Sequence[Claim]) -> str:
    if checkpoints := [arm for arm in point.arms if arm.checkpoint]:
        best = min(checkpoints, key=lambda arm: point.kl(arm).value)
        agrees = f"picks the same next token as its base model {point.scores[best]['agreement'].mean():.0%}"
        which = "The checkpoint" if len(checkpoints) == 1 else "The closest checkpoint"
        return fitting(f"{which}, {best.format}, {agrees} of the time.", f"{which} {agrees} of the time.")
    if judged := _FINDING.headline(claims):
        return judged
    if changes := [point.change(arm, Arm()).mean for arm in point.arms]:
        return f"Quantizing changes this model's perplexity, a measure of error, by {_span(changes)}."
    if len(point.gains):
        return f"Serving at 4 bits changes simulated throughput by {_span(list(point.gains['gain']))}."
    return "This run compares 4-bit formats on random numbers, and gives no verdict on a real model."


def _quality(point: Point) -> Iterator[str]:
    settings = point.settings
    yield (
        f"{settings.model.name} has a perplexity of {point.perplexity_of(Arm()):.2f} on "
        f"{len(point.scores[Arm()]):,} windows of {settings.window_tokens:,} tokens."
    )
    for arm in [arm for arm in point.arms if arm.checkpoint][:_MOST_TOLD]:
        yield (
            f"The checkpoint {arm.format} has a KL of {point.kl(arm).value:#.3g} nats a token from it, and "
            f"changes that perplexity by {point.change(arm, Arm()).mean:+.1%}."
        )
    plain = [arm for arm in point.arms if not arm.checkpoint and not arm.rotated and arm.bits is None]
    for way in dict.fromkeys(arm.way for arm in plain):
        own = {arm.format: arm for arm in plain if arm.way == way}
        shown = [own[name] for name in ("mixfp4", "nvfp4") if name in own] or list(own.values())[:2]
        costs = " and ".join(f"{point.kl(arm).value:#.3g} in {arm.format}" for arm in shown)
        versus = ""
        if [arm.format for arm in shown] == ["mixfp4", "nvfp4"]:
            versus = f"; mixfp4 saves {with_interval(point.kl_saved(*shown), '.0%')}"
        yield f"At {point.shown(shown[0])} the KL is {costs}{versus}."
    if len(point.costs):
        picks = point.costs[point.costs["pick"]]
        busiest = picks[picks["clients"] == picks["clients"].max()].head(_MOST_TOLD)
        told = ", and ".join(
            f"{arm.title} on {gpu}" for arm, gpu in zip(busiest["arm"], busiest["gpu"], strict=True)
        )
        load = counted(int(picks["clients"].max()), "client")
        yield f"Of those whose simulated cost ties with the cheapest at {load}, the most faithful is {told}."


def _conclusion(point: Point) -> Iterator[str]:
    changes = point.arms
    if changes:
        yield from _quality(point)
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


def _calibration(point: Point) -> Iterator[str]:
    if not any(arm.rounds_inputs or arm.method == "gptq" or arm.bits for arm in point.arms):
        return
    subject, own = point.part("perplexity")[0].cell.work.subject, point.settings.calibration
    spare = len(subject.text) - subject.windows
    if own.text:
        source = f"{counted(len(subject.calibration), 'window')} of {own.text.path.name}"
    elif spare > 0:
        source = f"{counted(min(own.windows, spare), 'other window')} of the same text"
    else:
        source = "the scored windows themselves, as the text has no others"
    yield f"Recipes are calibrated on {source}. That fixes each input's tensor scale, and larger inputs clip."


def _assumptions(point: Point) -> Iterator[str]:
    settings = point.settings
    yield (
        f"{_NO_HARDWARE}. The paper's 3.1% more area and 1.5% more power for one that does are its own "
        "synthesis figures, which hwbed does not check."
    )
    if point.part("perplexity"):
        text = settings.text.path.name if settings.text else "Python's language reference"
        yield (
            f"Scores are per token, for {settings.model.source} on windows drawn at random from {text}. "
            "KL is KL(base ‖ quantized), over the whole vocabulary. Intervals are t intervals over the "
            "windows, and a comparison pairs its two models window by window."
        )
        scales = "Each layer has its own tensor scale, as with `hwbed quantize --separate-scales`"
        if not settings.separate_scales:
            scales = "Layers that a server joins share their tensor scales, as in `hwbed quantize`"
        yield (
            "Recipes round linear layers and experts, to nearest unless they say GPTQ. Embeddings, the "
            "output head and attention are not quantized, nor is the KV cache, even if a checkpoint asks for "
            f"that. Arithmetic, and what W4A16 calls 16-bit, is float32. {scales}."
        )
        yield from _calibration(point)
    if len(point.costs):
        yield (
            "A cost counts input and output tokens, with each layer in the format that was scored. There is "
            "none where the GPU cannot multiply as was scored: W4A4 without FP4 tensor cores or with "
            "inputs that are not plain E2M1, and any rotation. W4A16 is timed as the engine's weight-only "
            "kernels are, also for formats that no engine reads. FP8 is weight-only on GPUs without FP8."
        )
    if settings.hadamard:
        yield "A repeat draws one set of Hadamard signs, so the intervals leave out the choice of signs."
    if served := point.part("serving"):
        yield (
            f"Served weights take {settings.served_bits:g} bits, under mixed "
            "batching. W4A16 multiplies in BF16 and is timed as the engine's weight-only kernels are. "
            f"W4A4 is simulated only on GPUs with FP4 tensor cores. {TWO_PRODUCTS.upper()} has half its rate "
            "of arithmetic, on RTX Blackwell alone."
        )
        caveats = labelled(served, "caveats").drop_duplicates(["served_model", "caveat"])
        yield from (f"{row.served_model!s}: {row.caveat!s}" for row in caveats.itertuples())
        yield from assumptions(each.cell.work.deployment for each in served)


def _warnings(point: Point) -> Iterator[str]:
    model, source = point.settings.model.name, point.settings.model.source
    uneven = next((each.cell.work.subject.uneven for each in point.part("perplexity")), ())
    if uneven:
        yield f"A format's blocks do not fit {len(uneven):,} layers, such as {uneven[0]}, so all keep them."
    if (uneven or point.settings.keep) and point.part("serving"):
        yield "The serving gain is for 4 bits in every layer, those that the perplexity keeps included."
    served = {each.cell.labels["served_model"] for each in point.outcomes}
    if "serving" in point.settings.parts and model not in served:
        yield f"No serving gain is shown for {model}. `hwbed run serving --set model={source}` says why."


def _tables(point: Point) -> Iterator[tuple[str, pd.DataFrame]]:
    if point.arms:
        yield "quality", point.quality()
        yield "perplexity", point.perplexity()
    if len(point.costs):
        yield "cost_of_a_million_tokens", point.cost_table()
    if len(qsnr := point.qsnr()):
        yield "signal_to_noise_in_decibels", qsnr.map("{:.2f}".format, na_action="ignore").reset_index()
    if len(point.gains):
        yield "serving_gain", point.serving()


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.mixfp4.study.figures import charts

    points = {name: Point(group) for name, group in by_point(outcomes).items()}
    shared.cache_clear()  # Cells may have run in this process.
    claims, headlines, tables = [], {}, dict[str, list[pd.DataFrame]]()
    for name, point in points.items():
        own = list(claims_of(point))
        headlines[name] = _headline(point, own)
        for claim in own:
            claims.append(replace(claim, statement=f"{claim.statement} ({name})") if name else claim)
        for title, table in _tables(point):
            swept = pd.DataFrame([point.outcomes[0].swept] * len(table))
            tables.setdefault(title, []).append(pd.concat([swept, table], axis=1))
    first = next(iter(points.values()))
    bases: dict[str, Basis] = {"serving_gain": "simulated"}
    if "cost_of_a_million_tokens" in tables:
        bases |= dict.fromkeys(("quality_and_cost", "cost_of_a_million_tokens"), "emulated and simulated")
    evaluated = of_part(outcomes, "perplexity")
    return Summary(
        headline=over_sweep(headlines),
        conclusion=" ".join(_conclusion(first)) + first_point_note(points),
        claims=claims,
        charts=list(charts(first)),
        tables={title: pd.concat(parts, ignore_index=True) for title, parts in tables.items()},
        bases=bases if "serving_gain" in tables else {},
        warnings=list(dict.fromkeys(warning for point in points.values() for warning in _warnings(point))),
        assumptions=list(_assumptions(first)),
        plotted=[o for o in evaluated if o.cell.labels["scheme"] != UNQUANTIZED] or of_part(outcomes, "qsnr"),
        plotted_labels=(
            "scheme" if evaluated else "distribution",
            "rotated",
            "method",
            "budget_bits",
            "format",
        ),
    )
