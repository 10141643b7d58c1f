"""The `antic` study's answer and tables. Each part gives a summary, and they are joined."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries
from hwbed.methods.antic.study.claims import (
    best_modes,
    of_selections,
    of_sizes,
    of_solver,
    of_starts,
    of_updates,
)
from hwbed.methods.shared.experiment.outcomes import by_part, labelled, of_part, over_seeds

_ERRORS = (
    "Errors cover every snapshot, with skipped ones interpolated. `relative_l2` is the mean over snapshots "
    "and channels. `max_error` is the largest at any point, over its channel's largest magnitude."
)
_BYTES = (
    "ANTIC's bytes are its file's size. SZ3 and ZFP compress each kept frame alone, or eight in a block, and "
    "are charged their streams, the times and the scalings. "
    "Claims take the smaller of the two ways. A matched row is the smallest found that is no less accurate."
)
_FINDINGS = (
    Finding("ANTIC", "make", "smaller files than SZ3", "is smaller than SZ3"),
    Finding("choosing which frames to keep", "beat", "keeping evenly spaced ones", "evenly spaced frames"),
    Finding("reusing the last frame's network", "cut", "the error by half or more", "^A warm start"),
)


def _tally(claims: Sequence[Claim]) -> str:
    verdicts = [each.verdict for each in claims]
    text = f"in {verdicts.count('holds')} of {len(verdicts)} comparisons"
    if unsettled := verdicts.count("inconclusive"):
        text += f", with {unsettled} inconclusive"
    return text


def _reached(runs: pd.DataFrame) -> str:
    """Say what one arm and its rivals reached."""
    table = over_seeds(best_modes(runs), "codec").set_index("codec")
    rivals = ", ".join(f"{codec} {ratio:,.1f}×" for codec, ratio in table["ratio"].drop("ANTIC").items())
    own = table.loc["ANTIC"]
    text = (
        f"ANTIC ({runs['arm'].iloc[0]}) compresses {own['ratio']:,.1f}×, with an L2 error of "
        f"{100 * own['relative_l2']:.3g}% and a largest error of {100 * own['max_error']:.3g}% of the peak"
    )
    return f"{text}; at the same error, {rivals}." if rivals else f"{text}."


def _codecs(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.antic.study import figures

    settings, runs = outcomes[0].settings, labelled(outcomes, "matched")
    table, curves = over_seeds(runs, "arm", "codec"), labelled(outcomes, "curves")
    arms = table[table["codec"] == "ANTIC"]
    conclusion = " ".join(_reached(runs[runs["arm"] == name]) for name in arms["arm"][:2])
    frames = {arm.name: "all" if arm.target else arm.selector for arm in settings.arms}
    rivals = table[table["codec"] != "ANTIC"].assign(selector=table["arm"].map(frames))
    points = pd.concat([over_seeds(curves, "codec", "selector", "setting"), rivals])
    charts = [figures.rate_distortion(arms, points.sort_values(["codec", "ratio"]))]
    if first := [each for each in outcomes if "picture" in each.result.tables]:
        charts.append(figures.frames(labelled(first, "frame_errors"), labelled(first, "picture")))
    counts = runs.groupby(["arm", "codec"]).size()
    unmatched = [
        f"With some seed, {codec} could not reach the error of '{arm}', and is left out there."
        for arm in arms["arm"]
        for codec in curves["codec"].unique()
        if counts.get((arm, codec), 0) < counts[arm, "ANTIC"]
    ]
    return Summary(
        f"{conclusion} Its files are under files/." if settings.data else conclusion,
        [*of_sizes(runs, settings.arms), *of_updates(runs, settings.arms)],
        charts,
        {"codecs": table},
        warnings=unmatched,
        assumptions=[_ERRORS, _BYTES],
    )


def _grids(others: Sequence[Outcome], main: Sequence[Outcome]) -> Summary:
    """Set the other sizes beside the main one, for the same seed and arm."""
    from hwbed.methods.antic.study import figures

    settings, runs = others[0].settings, labelled(others, "matched")
    if same := [each for each in main if each.repeat == others[0].repeat]:
        own = labelled(same, "matched").assign(size=settings.binary.size)
        runs = pd.concat([runs, own[own["arm"] == settings.arms[0].name]], ignore_index=True)
    columns = ["size", "codec", "bytes", "ratio", "relative_l2", "max_error"]
    table = best_modes(runs, "size").sort_values("size", kind="stable")[columns].reset_index(drop=True)
    return Summary("", charts=[figures.grids(table)], tables={"grids": table}, assumptions=[_ERRORS, _BYTES])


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
    conclusion = " ".join(part.conclusion for part in parts[:3])
    if others := of_part(outcomes, "grids"):
        parts.append(_grids(others, of_part(outcomes, "codecs")))
    whole = joined_summaries(conclusion, parts)
    return replace(whole, headline=first_finding(whole.claims, _FINDINGS))
