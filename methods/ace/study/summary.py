"""The `ace` study's answer and tables. Each environment gives a summary, and they are joined."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries, metrics_table
from hwbed.methods.ace.names import BEST_OBJECTS, CONTROL, DRAWS, METHODS, PLACES
from hwbed.methods.ace.study import claims, sharpness
from hwbed.methods.shared.experiment.outcomes import by_part, labelled, of_part

_SHOWN = ("modes", "sampled_modes", "total_variation", "log_z_error", "top_log_reward", "weight")
_ASSUMPTIONS = (
    "An environment's table gives medians over seeds, and the main measure's range. The sweep's gives means. "
    "A claim gives the mean lead, as a share of the rival's mean. Every method has the same networks, "
    "learning rates and seeds, and every explorer the same β. The control has other random numbers.",
    "If log Z falls far behind a sharp reward, only ace, tempered and ace-even lift it. Their lead over the "
    "others may then come from the lift: compare ace with tempered, and ace-paper with the rest.",
    "An evaluation is one object given to the reward in training, repeats included. The environment's check "
    "and the exact distribution are not counted, and no method sees them. Times leave out the metrics.",
    f"`modes` were evaluated in training, by either network. `sampled_modes` are in {DRAWS:,} draws from the "
    f"trained sampler. `top_log_reward` is the mean of the best {BEST_OBJECTS} distinct objects. `weight` is "
    "w at the end: the share of the sampler's loss that is on its own samples. `log_z_bound` is log ΣR less "
    "the sampler's KL divergence from its target, so higher is better.",
)
_FINDINGS = (
    Finding("ACE", "explore", "better than a simple tempered explorer", "than the tempered explorer$"),
    Finding("ACE", "explore", "better than training with no explorer", "TB$"),
)


def _medians(runs: pd.DataFrame, measure: str) -> pd.DataFrame:
    methods = runs.groupby("method", sort=False)
    others = [name for name in (*_SHOWN, "evaluations", "seconds", "cpu_seconds") if name in runs]
    spread = methods[measure].agg(["median", "min", "max"]).set_axis([measure, "least", "most"], axis=1)
    return spread.join(methods[others].median().drop(columns=measure)).reset_index()


def _sentence(runs: pd.DataFrame, place: str) -> str:
    measure = claims.main_measure(runs)
    medians = runs.groupby("method", sort=False)[measure.name].median()
    figures = "; ".join(f"{METHODS[str(name)]} {value:{measure.style}}" for name, value in medians.items())
    budget = runs["evaluations"].max()
    return f"On {place}, after {budget:,} evaluations, the median {measure.words} is: {figures}."


def _finished(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Leave out runs that stopped early, each of which has a warning."""
    return [each for each in outcomes if not each.result.warnings]


def _part(part: str, outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.ace.study import figures

    settings = outcomes[0].settings
    place, plan = PLACES[part], getattr(settings, part)
    if part == "grid":
        place = f"the {'×'.join([str(plan.side)] * plan.dimensions)} grid"
    finished = _finished(outcomes)
    of_ace = (each for each in (*finished, *outcomes) if each.cell.labels["method"] == "ace")
    files = next((each.result.files for each in of_ace), {})
    saved = (
        " sampler.safetensors is ACE's, and tables/best_objects.csv has the best objects." if files else ""
    )
    compared = [each for each in finished if each.cell.labels["method"] != CONTROL]
    if not compared:
        return Summary(f"On {place}, no method's run finished: see the warnings.{saved}", files=files)
    runs, rivals = metrics_table(finished), [name for name in plan.methods if name != "ace"]
    judged = []
    if part == settings.places[0]:
        judged = claims.of_headline(runs, place, settings.control)
        rivals.remove("tempered")
    judged += claims.of_rivals(runs, place, rivals)
    charts = [figures.curves(part, labelled(compared, "trace"), place)]
    if any("distribution" in each.result.tables for each in compared):
        draw = figures.grid if part == "grid" else figures.ranked
        charts.insert(0, draw(part, labelled(compared, "distribution")))
    text = _sentence(runs[runs["method"] != CONTROL], place) + saved
    return Summary(text, judged, charts, {part: _medians(runs, claims.main_measure(runs).name)}, files)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    parts = [_part(name, own) for name, own in by_part(outcomes, PLACES).items()]
    if swept := _finished(of_part(outcomes, "sharpness")):
        runs = metrics_table(swept).assign(repeat=lambda table: table["sweep_seed"])
        parts.append(sharpness.summary(runs, swept[0].settings.knapsack.sharpness))
    whole = joined_summaries(" ".join(part.conclusion for part in parts), parts)
    headline = first_finding(whole.claims, _FINDINGS) or "This run cannot tell whether ACE helps."
    return replace(whole, headline=headline, assumptions=_ASSUMPTIONS)
