"""The `ace` study's answer and tables. Each environment gives a summary, and they are joined."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.display.headlines import Finding
from hwbed.core.study import Outcome, Summary, joined_summaries, metrics_table
from hwbed.methods.ace.names import BEST_OBJECTS, DRAWS, METHODS, PLACES
from hwbed.methods.ace.study.claims import best_method, main_measure, of_comparison, of_target
from hwbed.methods.shared.experiment.outcomes import by_part, labelled

_SHOWN = ("modes", "sampled_modes", "total_variation", "log_z_error", "top_log_reward", "weight")
_WORDS = {
    "total_variation": ("exact total variation", ".3f"),
    "modes": ("count of modes found", "g"),
    "top_log_reward": (f"mean log reward over its best {BEST_OBJECTS} objects", ".4g"),
}
_ASSUMPTIONS = (
    "Tables give medians over seeds, and the main measure's range. A claim gives the mean lead over "
    "seeds. Every method has the same networks, learning rates and seeds, and every explorer the same β.",
    "If log Z falls far behind a sharp reward, only ace, tempered and ace-even lift it. Their lead over the "
    "others may then come from the lift: compare ace with tempered, and ace-paper with the rest.",
    "An evaluation is one object given to the reward in training, repeats included. The environment's check "
    "and the exact distribution are not counted, and no method sees them. Times leave out the metrics.",
    f"`modes` were evaluated in training, by either network. `sampled_modes` are in {DRAWS:,} draws from the "
    f"trained sampler. `top_log_reward` is the mean of the best {BEST_OBJECTS} distinct objects. `weight` is "
    "w at the end: the share of the sampler's loss that is on its own samples.",
)
_FINDING = Finding(
    "ACE", "explore", "better than other ways to train a sampler", r", ACE (ends at|finds) (?!.*paper's ACE)"
)


def _medians(runs: pd.DataFrame, measure: str) -> pd.DataFrame:
    methods = runs.groupby("method", sort=False)
    others = [name for name in (*_SHOWN, "evaluations", "seconds", "cpu_seconds") if name in runs]
    spread = methods[measure].agg(["median", "min", "max"]).set_axis([measure, "least", "most"], axis=1)
    return spread.join(methods[others].median().drop(columns=measure)).reset_index()


def _sentence(runs: pd.DataFrame, place: str) -> str:
    measure, best = main_measure(runs), best_method(runs)
    medians, (words, style) = runs.groupby("method")[measure].median(), _WORDS[measure]
    rivals = dict.fromkeys(name for name in ("tempered", "tb", best) if name in medians and name != "ace")
    others = "; ".join(f"{METHODS[name]} {medians[name]:{style}}" for name in rivals)
    return (
        f"On {place}, after {runs['evaluations'].max():,} evaluations, ACE's median {words} is "
        f"{medians['ace']:{style}} ({others})."
    )


def _part(part: str, outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.ace.study import figures

    place, plan = PLACES[part], outcomes[0].cell.work.plan
    if part == "grid":
        place = f"the {'×'.join([str(plan.side)] * plan.dimensions)} grid"
    files = next((each.result.files for each in outcomes if each.cell.labels["method"] == "ace"), {})
    if any(each.result.warnings for each in outcomes):
        text = f"On {place}, a run stopped early, so nothing is compared: see the warnings."
        if files:
            text += " Its sampler and best objects so far are saved."
        return Summary(text, files=files)
    runs = metrics_table(outcomes)
    if runs.groupby("repeat")["method"].nunique().min() < len(plan.methods):
        return Summary(f"On {place}, some runs are missing, so nothing is compared.", files=files)
    measure, claims = main_measure(runs), list(of_comparison(runs, place))
    charts = [figures.curves(part, labelled(outcomes, "trace"), place)]
    if any("distribution" in each.result.tables for each in outcomes):
        draw = figures.grid if part == "grid" else figures.ranked
        charts.insert(0, draw(part, labelled(outcomes, "distribution")))
        if part == "grid":
            claims.insert(0, of_target(runs, place))
    text = _sentence(runs, place)
    if files:
        text += " sampler.safetensors is ACE's, and tables/best_objects.csv has the best objects."
    return Summary(text, claims, charts, {part: _medians(runs, measure)}, files)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    parts = [_part(name, own) for name, own in by_part(outcomes, PLACES).items()]
    whole = joined_summaries(" ".join(part.conclusion for part in parts), parts)
    return replace(whole, headline=_FINDING.headline(whole.claims), assumptions=_ASSUMPTIONS)
