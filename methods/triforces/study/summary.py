"""The `triforces` study's answer and tables. Each part gives a summary, and they are joined."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from hwbed.core.display.headlines import Finding, first_finding
from hwbed.core.io.code_setting import Code
from hwbed.core.study import Outcome, Summary, joined_summaries
from hwbed.methods.shared.experiment.outcomes import by_part, labelled_tables, over_seeds
from hwbed.methods.triforces.study import claims
from hwbed.methods.triforces.study.settings import ARMS, LINEAR, Triforces

_MADE_UP = "The generated alloys are labelled by a made-up potential for metals. Those labels are not DFT."
_SEEDS = "The test structures are fixed, so intervals cover the seeds of training and not the choice of test."
_BETTER = "atoms' energies and forces better than a plain network"
_AS_LARGE = "better than a plain network of its size"
_MATCHED = "both streams than with the parameter-matched"
_FINDINGS = (
    Finding("TriForces", "predict", f"energies {_AS_LARGE}", f"^With .* energy error .*{_MATCHED}"),
    Finding("TriForces", "predict", f"forces {_AS_LARGE}", f"^With .* force error .*{_MATCHED}"),
    Finding("TriForces", "predict", _BETTER, "lower with .* than with the baseline"),
    Finding("pretraining", "give", "more useful descriptions of materials than its rivals", "probe better"),
    Finding("pretraining", "help", "to find similar materials", "is better after pretraining"),
)


def _sentence(table: pd.DataFrame, labels: str) -> str:
    arms, units = (
        table.set_index("arm"),
        dict(zip(claims.ERRORS.values(), ("meV/atom", "meV/Å"), strict=True)),
    )
    named = [arm for arm in ("baseline", "matched", "both", "pretrained") if arm in arms.index]
    errors = [
        " and ".join(f"{arms[c][arm]:.1f} {unit}" for c, unit in units.items() if pd.notna(arms[c][arm]))
        + f" for '{arm}'"
        for arm in named or arms.index.drop(LINEAR, errors="ignore")
    ]
    if not errors:
        return "No model of the main network finished training."
    size = table["structures"].iloc[0]
    return f"Against {labels}, {size} training structures give median test errors of {'; '.join(errors)}."


def _curves(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.triforces.study import figures

    settings: Triforces = outcomes[0].settings
    tables, network = labelled_tables(outcomes), settings.network_name
    if "physics" not in tables:
        return Summary("No model finished training.")
    runs, labels = tables["errors"], "your labels" if settings.data else "made-up labels (not DFT)"
    medians = over_seeds(runs, "set", "network", "arm", "structures", statistic="median")
    table = medians.sort_values("set", kind="stable")
    most = max(settings.sizes)
    tests = runs[(runs["set"] == "test") & (runs["structures"] == most)]
    largest = table[(table["set"] == "test") & (table["structures"] == most)]
    main = largest[largest["network"] == network]
    charts = [figures.streams(tests)] if settings.has_headline else []
    if len(settings.sizes) > 1 or not charts:
        charts.append(figures.learning_curves(runs, network, labels))
    own = isinstance(settings.network, Code)
    raw = settings.architecture.counts == "raw" and not settings.is_local
    physics = list(claims.of_physics(tables["physics"], own_network=own, raw_counts=raw))
    files = {name: content for each in outcomes for name, content in each.result.files.items()}
    saved = f" model.safetensors is the first seed's '{settings.arms[-1]}'." if files else ""
    if files and "composition" in ARMS[settings.arms[-1]] and not settings.is_local:
        saved += " With `local: false`, as in the paper, its energies of distant parts do not add up."
    return Summary(
        _sentence(main, labels) + saved,
        [*physics, *claims.of_curves(runs, network, most)],
        charts,
        {"arms": largest.drop(columns="set"), "learning_curves": table.drop(columns="cpu_seconds")},
        files,
        warnings=[f"This does not hold: {each.statement}." for each in physics if each.verdict == "fails"],
        assumptions=[
            *([] if settings.data else [_MADE_UP]),
            _SEEDS,
            "Every arm has the same steps and learning rate, and pretraining comes on top. `parameters` "
            "leaves out the tables of elements. The arm 'linear' has an energy an element, and no forces.",
        ],
    )


def _probes(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.triforces.study import figures

    settings: Triforces = outcomes[0].settings
    found = labelled_tables(outcomes)
    tables = {"retrieval": over_seeds(found["retrieval_runs"], "model", "by", statistic="median")}
    verdicts, charts = list(claims.of_retrieval(found["retrieval_runs"])), []
    scores = tables["retrieval"].query("by == 'both'").set_index("model")["both_score"]
    trained, untrained = scores["pretrained"], scores["untrained"]
    text = f"Retrieval by both scores {trained:.2f} of 1, and {untrained:.2f} untrained."
    if (runs := found.get("probe_runs")) is not None:
        errors = runs.pivot_table("mae", "target", "features", "median", sort=False)
        tables = {"probes": errors.rename_axis(columns=None).reset_index(), **tables}
        probed = list(claims.of_probes(runs))
        verdicts, charts = [*probed, *verdicts], [figures.probes(runs)]
        judged = zip(claims.PROBE_RIVALS.values(), probed, strict=True)
        beaten = " and ".join(words for words, each in judged if each.verdict == "holds")
        text = f"Pretrained embeddings are shown to probe better than {beaten or 'no rival'}. {text}"
    assumptions = [
        *([] if settings.probes.data else [_MADE_UP]),
        _SEEDS,
        "A probe's error is its MAE, in the target's unit. Every probe also has the elements' counts and "
        "fractions, and `mean` predicts the mean.",
        "A retrieval score is 1 for the truly nearest structures and 0 for random ones. The truth is the L1 "
        "distance of element fractions, the distance of the mean distances to 12 neighbours, or their sum.",
    ]
    return Summary(text, verdicts, charts, tables, assumptions=assumptions)


def _pretraining(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.triforces.study import figures

    main = [each for each in outcomes if each.cell.labels["network"] == outcomes[0].settings.network_name]
    if (trace := labelled_tables(main).get("pretraining")) is None:
        return Summary("")
    parts = trace.groupby("part", sort=False) if outcomes[0].settings.pretraining.denoise_weight else ()
    verdicts = [claim for part, rows in parts for claim in claims.of_pretraining(rows, str(part))]
    return Summary("", verdicts, [figures.pretraining(trace)])


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    makers = {"curves": _curves, "probes": _probes}
    parts = [*(makers[name](own) for name, own in by_part(outcomes, makers).items()), _pretraining(outcomes)]
    whole = joined_summaries(" ".join(part.conclusion for part in parts).strip(), parts)
    tables = {name: table.reset_index(drop=True) for name, table in whole.tables.items()}
    return replace(whole, headline=first_finding(whole.claims, _FINDINGS), tables=tables)
