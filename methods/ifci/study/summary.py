"""The `ifci` study's answer and tables."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.claims import Claim
from hwbed.core.display.headlines import Finding
from hwbed.core.study import Basis, Chart, Outcome, Summary
from hwbed.methods.ifci.result import Discovery
from hwbed.methods.ifci.stages import STAGES
from hwbed.methods.ifci.study import scoring
from hwbed.methods.ifci.study.claims import HEADLINE, gains_by_rows, of_classes, of_trials, trial_means
from hwbed.methods.shared.experiment.outcomes import of_part

_ASSUMPTIONS = (
    "The system is acyclic and faithful to its graph, with no selection bias. Confounders may be hidden.",
    "An intervention is soft, changes only its targets, and changes a target in the same way everywhere.",
    "Tests on data take each environment to be linear and Gaussian. They are not corrected for their number.",
    "A tail at A on an edge to B says that A is an ancestor of B, perhaps not a direct cause. An arrowhead "
    "says that it is not, and a circle that this is unknown.",
    "The local rules are our substitutes for the paper's.",
)
_ENDINGS = {
    "complete": "no more are compelled",
    "capped": "the enumeration stopped at its cap, so more may be compelled",
    "empty": "no graph fits all the tests, so its marks are in doubt",
}
_EXTENDED = "the extended method"
_ON_DATA = Finding(
    _EXTENDED, "find", "causes in simulated data more accurately than I-FCI", HEADLINE.statement
)
_IN_THEORY = Finding(
    _EXTENDED, "settle", "causes that I-FCI leaves open, given unlimited data", "complete classes"
)


def _counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number or 'no'} {noun}s"


def _of_graph(found: Discovery, *, is_data: bool) -> str:
    links = f"{_counted(len(found.edges()), 'link')} between the variables"
    if found.status == "empty":
        return f"The tests suggest {links}, but contradict each other, so cause and effect are in doubt."
    return (
        f"Your data suggests {links}." if is_data else f"Unlimited data from this graph would show {links}."
    )


def _graphs(outcomes: Sequence[Outcome]) -> Summary:
    sentences, charts, listings, tables, files, headlines = [], [], [], {}, {}, {}
    for each in outcomes:
        if not each.result.details:
            continue
        part, found, settings = each.cell.labels["part"], Discovery(**each.result.details), each.settings
        subject = f"With unlimited data, {'your' if settings.graph else 'the example'} graph"
        if part == "data":
            subject = f"The graph of {settings.data.table.path.name}"
        if part == "data" or settings.graph or len(outcomes) == 1:
            edges, added = _counted(len(found.edges()), "edge"), _counted(len(found.compelled()), "mark")
            sentences.append(f"{subject} has {edges}, with {added} beyond I-FCI's; {_ENDINGS[found.status]}.")
            headlines[part] = _of_graph(found, is_data=part == "data")
        caption = f"{subject}. Coloured halves hold the marks that I-FCI left as circles."
        charts.append(Chart(f"{part}_pag", caption, found.draw()))
        listings.append(f"{subject}:\n{replace(found, warnings=())}")
        tables[f"{part}_stages"] = scoring.stage_counts(found)
        files[f"{part}.dot"] = found.to_dot().encode()
        if part == "data" and each.cell.work.known:
            tables["known_graph"] = scoring.against_known(found, each.cell.work.known)
    whole = Summary(" ".join(sentences), charts=charts, listings=listings, tables=tables, files=files)
    return replace(whole, headline=headlines.get("data") or next(iter(headlines.values()), ""))


def _of_classes(table: pd.DataFrame) -> str:
    first, local, last = (table[f"incomplete_{stage}"].sum() for stage in STAGES)
    return (
        f"Of {table['classes'].sum():,} classes of small graphs, I-FCI leaves {first:,} incomplete, "
        f"the local rules {local:,} and the enumeration {last:,}."
    )


def _of_trials(on_data: pd.DataFrame, ends: pd.DataFrame) -> str:
    first, local, last = on_data.groupby("arm")["shd"].mean()[list(STAGES)]
    return (
        f"On simulated data the mean SHD is {first:.2f} for I-FCI, {local:.2f} with the local rules and "
        f"{last:.2f} with the enumeration, which is empty in {ends['empty'].sum():,} of "
        f"{ends['trials'].sum():,} trials."
    )


def _ends(on_data: pd.DataFrame) -> pd.DataFrame:
    """By density: how the enumeration ended on data, and how often each ending came with the right graph."""
    last = on_data[on_data["arm"] == "enumeration"]
    status = last["status"]
    columns = {"trials": True} | {name: status == name for name in _ENDINGS}
    columns |= {f"exact_if_{name}": (status == name) & (last["shd"] == 0) for name in ("complete", "empty")}
    return pd.DataFrame(columns).groupby(last["bidirected"]).sum().reset_index()


def _scores(trials: Sequence[Outcome]) -> pd.DataFrame:
    tables = (
        each.result.tables["scores"].assign(
            bidirected=each.cell.work.bidirected, repeat=each.repeat, status=each.result.metrics.get("status")
        )
        for each in trials
    )
    return pd.concat(tables, ignore_index=True)


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.ifci.study import figures

    graphs = _graphs(outcomes)
    sentences, charts, tables = [graphs.conclusion], list(graphs.charts), dict(graphs.tables)
    claims: list[Claim] = []
    if rows := [each.result.metrics for each in of_part(outcomes, "exhaustive")]:
        table = pd.DataFrame(rows)
        tables = {"classes": table} | tables
        sentences.append(_of_classes(table))
        claims += of_classes(table)
        charts.append(figures.classes(table))
    if trials := of_part(outcomes, "trials"):
        scores, samples = _scores(trials), trials[0].settings.trials.samples
        on_data, gains = scores[scores["rows"] == samples], gains_by_rows(scores)
        tables |= {"trials": trial_means(scores[scores["rows"] >= samples]), "gains": gains}
        if (on_data["arm"] == "enumeration").any():
            tables["endings"] = _ends(on_data)
            sentences.append(_of_trials(on_data, tables["endings"]))
        claims += of_trials(scores, samples)
        charts.append(figures.trials(gains))
    bases: dict[str, Basis] = {
        name: "measured" if name.startswith(("data_", "known_")) else "simulated"
        for name in (*tables, *(chart.name for chart in charts))
    }
    conclusion = " ".join(filter(None, sentences))
    whole = Summary(conclusion, claims, charts, tables, assumptions=_ASSUMPTIONS, bases=bases)
    headline = _ON_DATA.headline(claims) or graphs.headline or _IN_THEORY.headline(claims)
    return replace(whole, headline=headline, files=graphs.files, listings=graphs.listings)
