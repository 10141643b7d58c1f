"""The `antic` study's answer and tables. Each part gives a summary, and they are joined."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries
from hwbed.methods.antic.study.claims import of_selections, of_sizes, of_solver, of_starts, of_updates
from hwbed.methods.shared.experiment.outcomes import by_part, labelled, over_seeds

_ERRORS = (
    "Errors cover every snapshot, with skipped ones interpolated. `relative_l2` is the mean over snapshots "
    "and channels. `max_error` is the largest at any point, over its channel's largest magnitude."
)
_BYTES = (
    "ANTIC's bytes are its file's size. SZ3 and ZFP compress each kept frame alone, or eight in a block, and "
    "are charged their streams, the times and the scalings. "
    "A matched row is the smallest found that is no less accurate."
)
_FINDINGS = (
    Finding("ANTIC", "make", "smaller files than standard compressors", "is smaller than"),
    Finding("choosing which frames to keep", "beat", "keeping evenly spaced ones", "evenly spaced frames"),
    Finding("reusing the last frame's network", "cut", "the error by half or more", "^A warm start"),
)


def _tally(claims: Sequence[Claim]) -> str:
    verdicts = [each.verdict for each in claims]
    text = f"in {verdicts.count('holds')} of {len(verdicts)} comparisons"
    if unsettled := verdicts.count("inconclusive"):
        text += f", with {unsettled} inconclusive"
    return text


def _codecs(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.antic.study import figures

    settings, runs = outcomes[0].settings, labelled(outcomes, "matched")
    table, curves = over_seeds(runs, "arm", "codec"), labelled(outcomes, "curves")
    arms = table[table["codec"] == "ANTIC"]
    best = arms.sort_values("relative_l2").iloc[0]
    rivals = table[(table["arm"] == best["arm"]) & (table["codec"] != "ANTIC")].to_dict("records")
    sizes = list(of_sizes(runs))
    conclusion = (
        f"ANTIC's most accurate arm ({best['arm']}) compresses {best['ratio']:.3g}× at an error of "
        f"{100 * best['relative_l2']:.3g}%."
    )
    if rivals:
        reached = ", ".join(f"{row['codec']} {row['ratio']:.3g}×" for row in rivals)
        conclusion += f" With the same frames and error: {reached}."
    if sizes:
        conclusion += f" ANTIC is shown to be smaller than a rival {_tally(sizes)}."
    charts = [figures.rate_distortion(arms, over_seeds(curves, "codec", "selector", "setting"))]
    if first := [each for each in outcomes if "picture" in each.result.tables]:
        charts.append(figures.frames(labelled(first, "frame_errors"), labelled(first, "picture")))
    counts = runs.groupby(["arm", "codec"]).size()
    unmatched = [
        f"With some seed, {codec} could not reach the error of '{arm}', and that seed is left out."
        for arm, codec in product(arms["arm"], curves["codec"].unique())
        if codec != "exact" and counts.get((arm, codec), 0) < len(outcomes)
    ]
    return Summary(
        f"{conclusion} Its files are under files/." if settings.data else conclusion,
        [*sizes, *of_updates(runs, settings.arms)],
        charts,
        {"codecs": table},
        warnings=unmatched,
        assumptions=[_ERRORS, _BYTES],
    )


def _warm(outcomes: Sequence[Outcome]) -> Summary:
    runs = labelled(outcomes, "starts")
    table = over_seeds(runs, "start", "learning_rate")
    best = table.loc[table.groupby("start")["error"].idxmin()]
    errors, rates = best.set_index("start")["error"], table["learning_rate"]
    ends = best.loc[best["learning_rate"].isin([rates.min(), rates.max()]), "start"]
    return Summary(
        f"In {outcomes[0].settings.codec.steps} steps a warm start reaches {errors['warm']:.1%}, "
        f"and a cold one {errors['cold']:.1%}.",
        [of_starts(runs.merge(best[["start", "learning_rate"]]))],
        tables={"warm_start": table},
        warnings=[f"The {start} start's best rate is at an end of warm.learning_rates." for start in ends],
    )


def _selectors(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.antic.study import figures

    runs = labelled(outcomes, "selections")
    first = [each for each in outcomes if each.repeat == outcomes[0].repeat]
    claims = list(of_selections(runs))
    return Summary(
        f"A selector is shown to beat evenly spaced frames {_tally(claims)}.",
        claims,
        [figures.selections(labelled(first, "activity"), labelled(first, "kept"))],
        {"selectors": over_seeds(runs, "flow", "selector")},
        assumptions=[_ERRORS],
    )


def _solver(outcomes: Sequence[Outcome]) -> Summary:
    checks = list(of_solver(labelled(outcomes, "solver")))
    passed = sum(each.verdict == "holds" for each in checks)
    return Summary(f"The solver passes {passed} of {len(checks)} analytic checks.", checks)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    makers = {"codecs": _codecs, "warm": _warm, "selectors": _selectors, "solver": _solver}
    parts = [makers[name](own) for name, own in by_part(outcomes, makers).items()]
    whole = joined_summaries(" ".join(part.conclusion for part in parts[:3]), parts)
    return replace(whole, headline=first_finding(whole.claims, _FINDINGS))
