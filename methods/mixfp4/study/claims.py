"""The `mixfp4` study's claims."""

from collections.abc import Iterator
from dataclasses import replace

from hwbed.core.claims import Claim, claim_above, control_claim, headline_claim, judge, mean_of, undecided
from hwbed.methods.mixfp4.study.arms import Arm
from hwbed.methods.mixfp4.study.distributions import PAPER_CROSSOVER
from hwbed.methods.mixfp4.study.tables import Point
from hwbed.methods.shared.experiment.outcomes import labelled

_CROSSOVER_TOLERANCE = 0.05
_PAPER_RIVALS = ("nvfp4", "nvint4", "4over6")
_KL_THAT_MATTERS = 0.05
_SHARE = "(share of its KL saved)"


def claims_of(point: Point) -> Iterator[Claim]:
    yield from _kl_claims(point)
    yield from _perplexity_claims(point)
    yield from _crest_claim(point)


def _if_rounded(point: Point, judged: Claim, arm: Arm) -> Claim:
    if not (count := point.unrounded_inputs(arm)):
        return judged
    why = f"{judged.measured}, but the inputs of {count:,} layers were not rounded"
    return replace(undecided(judged.statement, judged.expected, why), role=judged.role)


def _kl_claims(point: Point) -> Iterator[Claim]:
    """The headline is at the paper's W4A4, and gives both formats GPTQ if the run has that."""
    contests = [arm for arm in point.arms if arm.format == "mixfp4" and point.nvfp4_beside(arm)]
    plain = [arm for arm in contests if not arm.rotated and arm.bits is None]
    main = max(plain, key=lambda arm: (arm.scheme == "w4a4", arm.method == "gptq"), default=None)
    for arm in sorted(contests, key=lambda arm: arm != main):
        statement = f"At {arm.way}, MixFP4 is closer to the base model than nvfp4 {_SHARE}"
        saved = point.kl_saved(arm, replace(arm, format="nvfp4"))
        if arm == main:
            control = _control(point, arm)
            judged = headline_claim(statement, saved, "+.1%", matters=_KL_THAT_MATTERS, control=control)
            yield from (_if_rounded(point, judged, arm), control)
        else:
            yield _if_rounded(point, judge(statement, saved, "+.1%", above=0), arm)
    for arm in point.arms:
        if arm.method == "gptq" and (nearest := replace(arm, method="rtn")) in point.arms:
            statement = f"At {nearest.way}, GPTQ brings {arm.format} closer than rounding to nearest {_SHARE}"
            yield _if_rounded(point, judge(statement, point.kl_saved(arm, nearest), "+.1%", above=0), arm)


def _control(point: Point, main: Arm) -> Claim:
    """Take the smallest known gain that the run has. 4-over-6 adds a choice to NVFP4's, as MixFP4 does."""
    nvfp4s = [Arm("nvfp4", main.scheme), replace(main, format="nvfp4")]
    pairs = [
        *((replace(each, format="4over6"), each) for each in nvfp4s),
        *((each, replace(each, format="mxfp4")) for each in nvfp4s),
        (Arm("fp8", "w8a8"), nvfp4s[-1]),
    ]
    for better, worse in pairs:
        if better in point.arms and worse in point.arms:
            statement = f"{better.title} is closer to the base model than {worse.title} {_SHARE}"
            return control_claim(statement, point.kl_saved(better, worse), "+.1%")
    missing = undecided("A known gain is detected", "above +0.0%", "the run has no 4over6, mxfp4 or fp8")
    return replace(missing, role="control")


def _perplexity_claims(point: Point) -> Iterator[Claim]:
    """The paper's tables are for 4-bit weights and activations."""
    findings = {
        f"At {arm.way}, MixFP4 has lower perplexity than {rival}": (arm, replace(arm, format=rival))
        for arm in point.arms
        if (arm.format, arm.scheme, arm.bits) == ("mixfp4", "w4a4", None)
        for rival in _PAPER_RIVALS
    }
    integers, floats = (Arm(name, "w4a4", point.settings.method) for name in ("nvint4", "nvfp4"))
    start = f"At {floats.way}, a Hadamard transform"
    findings[f"{start} lowers nvint4's perplexity"] = replace(integers, rotated=True), integers
    findings[f"{start} raises nvfp4's perplexity"] = floats, replace(floats, rotated=True)
    for statement, (better, worse) in findings.items():
        if better in point.arms and worse in point.arms:
            gaps = point.scores[worse]["loss"] - point.scores[better]["loss"]
            judged = claim_above(f"{statement} (gap in nats a token)", gaps, 0, "+.3f", over="windows")
            yield _if_rounded(point, judged, better)


def _crest_claim(point: Point) -> Iterator[Claim]:
    if not point.part("crest") or point.settings.format("mixfp4").block_size != 16:
        return
    found = labelled(point.part("crest"), "crossovers")["crossover"].dropna()
    least, most = PAPER_CROSSOVER * (1 - _CROSSOVER_TOLERANCE), PAPER_CROSSOVER * (1 + _CROSSOVER_TOLERANCE)
    statement = "On Gaussian blocks, integers beat E2M1 up to the crest factor that the paper's model gives"
    expected = f"{PAPER_CROSSOVER:.3f}, within {_CROSSOVER_TOLERANCE:.0%}"
    yield judge(statement, mean_of(found, "tensors"), ".3f", above=least, below=most, expected=expected)
