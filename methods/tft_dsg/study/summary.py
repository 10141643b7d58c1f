"""The `tft-dsg` study's answer and tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.claims import mean_of
from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.study import Outcome, Summary, joined_summaries, metrics_table
from hwbed.methods.shared.experiment.outcomes import by_part, labelled
from hwbed.methods.tft_dsg.study import claims
from hwbed.methods.tft_dsg.study.settings import TftDsg

_LOW_RECALL = 70
_CEILINGS = ["sentences", "proposals", "recall_25", "recall_50", "best_miou", "class_chance"]
_MEASURES = {"acc_25": "Acc@0.25", "acc_50": "Acc@0.5", "miou": "mIoU"}
_FINDINGS = (
    Finding(
        "TFT with DSG", "find", "described objects better than a model with neither", "^TFT with DSG beats"
    ),
    Finding("the full model", "find", "described objects better than simpler ones", "^The full model beats"),
    Finding("DSG", "tell", "how objects are placed better than its rivals", "^On the relation task"),
)


def _margin(values: "pd.Series[float]") -> float:
    mean = mean_of(values)
    return mean.high - mean.value


def _means(rows: pd.DataFrame, keys: list[str], columns: list[str]) -> pd.DataFrame:
    groups = rows.groupby(keys, sort=False)
    margin = groups[columns[-1]].agg(_margin).rename(f"{columns[-1]}_margin")
    return groups[columns].mean().join(margin).reset_index()


def _conclusion(whole: pd.DataFrame) -> str:
    first = whole[whole["arm"] == whole["arm"].iloc[0]]
    figures = ", ".join(f"{name} {first[column].mean():.1f}" for column, name in _MEASURES.items())
    text = (
        f"On new scenes, the '{first['arm'].iloc[0]}' arm has {figures}. "
        f"Its proposals hold {first['recall_50'].mean():.1f}% of the targets at IoU 0.5."
    )
    if len(leads := claims.HEADLINE.leads(whole)):
        text += f" The full model's lead over the baseline in Acc@0.5 is {mean_of(leads).text('+.1f')}."
    return text


def _leads(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the headline's lead on each subset of the sentences, if any seed has both of its arms."""
    rows = []
    for subset, own in scores.groupby("subset", sort=False):
        if len(leads := claims.HEADLINE.leads(own)):
            lead, low, high = mean_of(leads)[:3]
            sentences = own["sentences"].iloc[0]
            rows.append({"subset": subset, "sentences": sentences, "lead": lead, "low": low, "high": high})
    return pd.DataFrame(rows)


def _assumptions(settings: TftDsg) -> Iterator[str]:
    yield "TFT's and DSG's formulas are reconstructed. The model around them is ours, and is not the paper's."
    yield (
        "Objects are proposed from the bare points, by geometry and colour. No true box or label is used at "
        "test time. `recall_25`, `recall_50` and `best_miou` are what a perfect choice among the proposals "
        "would score. `class_chance` is a guess among the true boxes of the target's class."
    )
    yield (
        "Scores are percentages, and margins are half of a 95% interval over seeds. A seed sets the "
        "starting weights and batches. The scenes and the frozen point encoder are the same for all. There "
        "is no allowance for the number of comparisons."
    )
    yield "With few steps a gap may be one of learning speed. Raise training.steps to see."
    if not settings.data:
        yield "The rooms and sentences are generated, and are far easier than real scans."


def _grounding(seeds: Sequence[Outcome]) -> Summary:
    from hwbed.methods.tft_dsg.study import figures

    settings, scores = seeds[0].settings, labelled(seeds, "scores")
    whole = scores[scores["subset"] == "all"]
    weights = whole.groupby("arm")["trained_weights"].first()
    columns = ["miou", "acc_25", "acc_50"]
    table = _means(whole, ["arm"], columns)
    tables = {
        "arms": table.assign(trained_weights=table["arm"].map(weights)),
        "subsets": _means(scores[scores["subset"] != "all"], ["subset", "arm"], columns),
        "ceilings": scores.groupby("subset", sort=False)[_CEILINGS].first().reset_index(),
    }
    charts, files, recall = [figures.accuracy(scores)], {}, whole["recall_25"].mean()
    if len(leads := _leads(scores)):
        tables["leads"] = leads
        charts.insert(0, figures.leads(leads, settings.matters))
    if shown := next((each for each in seeds if each.result.files), None):
        points, boxes = (shown.result.tables[name] for name in ("example_points", "example_boxes"))
        charts.append(figures.examples(points, boxes, settings.arms[0]))
        files = dict(shown.result.files)
    warning = (
        f"The proposals hold only {recall:.0f}% of the targets at IoU 0.25, so they limit every arm. "
        "Try other values under network.grouping, or give your detector's masks through the library."
    )
    return Summary(
        _conclusion(whole),
        list(claims.of_grounding(whole, weights, settings.matters)),
        charts,
        tables,
        files,
        warnings=[warning] if recall < _LOW_RECALL else [],
        assumptions=list(_assumptions(settings)),
    )


def _relations(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.tft_dsg.study import figures

    rows = metrics_table(outcomes)
    table = _means(rows, ["arm"], ["direction", "near_far", "given_distance", "all"])
    overall = ", ".join(f"{row['arm']} {row['all']:.1f}%" for _, row in table.iterrows())
    return Summary(
        f"On the relation task the features score: {overall}.",
        list(claims.of_relations(rows)),
        [figures.relations(rows)],
        {"relations": table.rename(columns={"arm": "features"})},
        assumptions=["The relation task favours DSG by construction: its score is linear in the features."],
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.tft_dsg.study import cells, exact

    cells.prepared.cache_clear()  # Every cell is done, and the scans may take gigabytes.
    makers = {"grounding": _grounding, "relations": _relations}
    parts = [makers[name](own) for name, own in by_part(outcomes, makers).items()]
    checks = Summary("", exact.checks())
    whole = joined_summaries(" ".join(part.conclusion for part in parts), [checks, *parts])
    return replace(whole, headline=first_finding(whole.claims, _FINDINGS))
