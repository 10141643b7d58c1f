"""The `detailmaster` study's answer and tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from textwrap import wrap

import pandas as pd

from hwbed.core.display.headlines import Finding, counted, fitting
from hwbed.core.study import Outcome, Summary, joined_summaries
from hwbed.methods.detailmaster.evaluation import in_order, joined_under, scores, scores_by_length
from hwbed.methods.detailmaster.rates import Rate, rate
from hwbed.methods.detailmaster.study import claims
from hwbed.methods.detailmaster.study.settings import DetailMaster
from hwbed.methods.detailmaster.truncation import mention
from hwbed.methods.shared.experiment.outcomes import by_part, labelled, stacked

_INTERVALS = (
    "Intervals are 95%, with the items of one picture taken together: Korn and Graubard's for a share, and a "
    "bootstrap over pictures for a difference. They make no allowance for the number of comparisons."
)
_UNSCORABLE = (
    "An item is unscorable if its picture is missing or unreadable, or a reply that it needs cannot be read. "
    "No score counts it. `if_unscorable_fail` counts it as a failure, and `if_unscorable_pass` as a pass."
)
_JUDGE = Finding("the model that judges pictures", "beat", "guessing")


def _coverage(name: str, items: pd.DataFrame) -> Iterator[str]:
    for reason, own in items[items["passed"].isna()].groupby("reason"):
        yield (
            f"In {name}, {len(own):,} of {len(items):,} items, in {own['image'].nunique():,} pictures, are "
            f"unscorable: {reason}."
        )
    if len(cut := items.loc[items["name_cut"], "character"].unique()):
        yield f"In {name}, the detector saw only the start of {len(cut):,} long names, such as '{cut[0]}'."
    if len(alone := items[items["reason"].str.startswith("the detector's box, as")]):
        yield (
            f"In {name}, the judge gave no readable box for {len(alone):,} characters, so the detector's "
            "stood alone."
        )


def _audit(settings: DetailMaster, outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.detailmaster.study import figures

    tables, window = outcomes[0].result.tables, settings.windows[0]
    counts = dict(zip(tables["counts"]["count"], tables["counts"]["value"], strict=True))
    whose = "benchmark" if settings.benchmark else "rendered scenes'"
    first = tables["truncation"].query("window == @window").set_index("kind")
    text = (
        f"The {counts['records']:,.0f} {whose} prompts average {counts['mean_tokens']:.0f} tokens, and a "
        f"{window}-token window keeps {counts['kept_percent']}% of them"
    )
    if "relation" in first.index:
        fits, placed = (first[column]["relation"] for column in ("fits", "placed"))
        text += f", with {fits:,} of the {placed:,} relations stated word for word"
    return Summary(
        f"{text}.",
        list(claims.of_counts(settings.expected, counts)),
        [figures.truncation(tables["truncation"], tables["lengths"]["tokens"])],
        {"window": tables["truncation"], "benchmark_counts": tables["counts"]},
        headline=f"A model that reads only {window} tokens sees {counts['kept_percent']}% of these prompts.",
        assumptions=[
            f"Lengths are in the tokens of {settings.tokenizer}, without special ones. An annotation is "
            "`placed` if the prompt has it word for word, and `fits` if its first mention ends inside the "
            "window. Short attributes and positions may be mentioned first of another character, which "
            "flatters them."
        ],
    )


def _window(settings: DetailMaster, outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.detailmaster.study import figures

    short, length = settings.window.tokens, round(outcomes[0].result.metrics["prompt_tokens"])
    rows = []
    for reads, items in labelled(outcomes, "drawn").groupby("reads", sort=False):
        for dimension, own in in_order(items, "dimension"):
            score, low, high = rate(own["passed"], own["image"])
            place = {"reads": reads, "tokens": length if reads == "all" else int(str(reads))}
            rows.append(place | {"dimension": dimension, "score": score, "low": low, "high": high})
    table = pd.DataFrame(rows).sort_values("tokens", kind="stable", ignore_index=True)
    whole, cut = (
        {each.repeat: each for each in outcomes if each.cell.labels["reads"] == reads}
        for reads in ("all", str(short))
    )
    text, verdicts = f"The rendered scenes' prompts average {length} tokens.", []
    if both := [repeat for repeat in whole if repeat in cut]:
        first, rival, mixed = (
            labelled([arm[repeat] for repeat in both], name)
            for arm, name in ((whole, "drawn"), (cut, "drawn"), (cut, "mixed_up"))
        )
        statement = (
            f"A generator that reads the whole prompt shows more details than one that reads {short} tokens"
        )
        verdicts = claims.decided(statement, first, rival, mixed, settings.matters)
        text = (
            f"On rendered scenes with prompts of about {length} tokens, a faultless generator shows "
            f"{first['passed'].mean():.1%} of the details if it reads them whole, and "
            f"{rival['passed'].mean():.1%} if it reads {short} tokens."
        )
    finding = Finding("a faultless generator", "show", f"more details when it reads past {short} tokens")
    return Summary(
        text,
        verdicts,
        [figures.windows(table, short)],
        {"scores_by_window": table},
        headline=finding.headline(verdicts),
        assumptions=[
            "The window experiment's generator is a program that follows all that it reads and guesses the "
            "rest, and its judge reads pixels exactly. So the gain is the most that a longer window gives "
            "on these prompts. It does not show that a trained generator uses what it reads.",
            _INTERVALS,
        ],
    )


def _of_scores(sets: Sequence["pd.Series[bool]"]) -> str:
    if not (shares := [passed.mean() for passed in sets if len(passed)]):
        return "None of the pictures could be scored."
    span = " to ".join(dict.fromkeys(f"{share:.0%}" for share in (min(shares), max(shares))))
    return f"By a model's judgement, the pictures show {span} of the requested details that it could score."


def _evaluation(settings: DetailMaster, outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.detailmaster.study import figures

    sets = {each.cell.labels["pictures"]: each.result.tables["items"] for each in outcomes}
    makers: dict[str, Callable[[pd.DataFrame], pd.DataFrame]] = {
        "scores": lambda items: scores(items, "kind"),
        "dimensions": lambda items: scores(items, "dimension"),
        "by_length": lambda items: scores_by_length(items, settings.length_bins, "dimension"),
    }
    tables = {
        title: joined_under("pictures", {name: make(items) for name, items in sets.items()})
        for title, make in makers.items()
    }
    sentences = []
    for name, rows in tables["dimensions"].groupby("pictures", sort=False):
        rates = {row["dimension"]: Rate(*row[["score", "low", "high"]]) for _, row in rows.iterrows()}
        listed = ", ".join(f"{dimension} {rate.text()}" for dimension, rate in rates.items())
        unscorable = sets[name]["passed"].isna().mean()
        sentences.append(f"{name} scores: {listed}; {unscorable:.1%} of its items could not be scored.")
    verdicts = [claims.of_length(name, items) for name, items in sets.items()]
    for first, second in pairwise(sets):
        verdicts += claims.of_pair((first, second), sets[first], sets[second])
    warnings = [text for name, items in sets.items() for text in _coverage(name, items)]
    if "validation" not in settings.chosen:
        warnings.append("These scores are only as good as the judge. Set validation.scenes=40 to measure it.")
    headline = _of_scores([items["passed"].dropna() for items in sets.values()])
    names = [each.folder.resolve().name for each in settings.images or ()][-2:]
    if len(names) == 2 and set(names) <= set(sets):
        rival, last = names
        mixed = stacked(outcomes, "mixed_up")
        statement = f"{last} shows more details than {rival}"
        main = claims.decided(statement, sets[last], sets[rival], mixed, settings.matters)
        verdicts = main + verdicts
        headline = fitting(
            Finding(f"the folder {last}", "show", f"more details than {rival}").headline(main),
            Finding("the last folder", "show", "more details than the one before").headline(main),
        )
    caption = "Scores by the prompt's length, with 95% intervals. Long prompts also differ in what they ask."
    return Summary(
        " ".join(sentences),
        verdicts,
        [figures.nine_scores(tables["scores"]), figures.by_length(tables["by_length"], caption)],
        tables,
        headline=headline,
        warnings=warnings,
        assumptions=[_INTERVALS, _UNSCORABLE, "`among_found` is the score on characters that were found."],
    )


def _validation(settings: DetailMaster, outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.detailmaster.study import figures
    from hwbed.methods.detailmaster.validation import accuracy, accuracy_row, distinct, of_judge

    def pooled(name: str) -> pd.DataFrame:
        items = labelled(outcomes, name)
        return items.assign(record=items.groupby(["repeat", "record"]).ngroup())

    items = pooled("planted")
    asked, stated = of_judge(items), distinct(items)
    by_regions = {"dimension": "location, by the regions"} | accuracy_row(distinct(pooled("planted_regions")))
    evaluator = pd.concat([accuracy(stated, "dimension"), pd.DataFrame([by_regions])], ignore_index=True)
    tables = {"judge": accuracy(asked, "dimension"), "evaluator": evaluator}
    judged, whole = claims.better_than_chance(asked), tables["judge"].iloc[-1]
    sensitivity, specificity = (
        Rate(*whole[[n, f"{n}_low", f"{n}_high"]]).text() for n in ("sensitivity", "specificity")
    )
    good = [name for name, claim in judged.items() if claim.verdict == "holds"]
    text = (
        f"On {len(asked):,} questions about {whole['images']:,} rendered scenes, the judge's sensitivity is "
        f"{sensitivity} and its specificity {specificity}. It is shown to beat chance on "
        f"{', '.join(good) or 'no dimension'}. The evaluator could not score "
        f"{stated['passed'].isna().mean():.1%} of {len(stated):,} items "
        f"under the box rule '{settings.rules.boxes}'"
    )
    if "planted_rules" in outcomes[0].result.tables:
        rules = {rule: accuracy_row(distinct(own)) for rule, own in pooled("planted_rules").groupby("boxes")}
        tables["box_rules"] = pd.DataFrame({"boxes": rule} | row for rule, row in rules.items())
        if settings.rules.boxes != "official":
            official = rules["official"]
            text += f", and {official['unscorable']:.0%} under 'official', on {official['images']} scenes"
    return Summary(
        f"{text}.",
        list(judged.values()),
        [figures.accuracy(tables["judge"], tables["evaluator"])],
        tables,
        headline=_JUDGE.headline(judged.values()),
        warnings=list(_coverage("the rendered scenes", stated)),
        assumptions=[
            "Sensitivity is the share of true statements passed, and specificity that of false ones failed. "
            "In one dimension, their sum is about 1 for a judge that ignores the picture. `judge` has the "
            "questions that reached it with the right box, at an IoU of 0.5 or more. `evaluator` has every "
            "statement, so includes the detector's faults.",
            "The scenes are flat shapes. They test the evaluator, not a generator, and say little of "
            "photographs, animals or people.",
            _INTERVALS,
            _UNSCORABLE,
        ],
    )


def _construction(settings: DetailMaster, outcomes: Sequence[Outcome]) -> Summary:
    result = outcomes[0].result
    log, kept = result.tables["decisions"], result.tables["annotations"]
    steps = log.groupby(["step", "outcome"], sort=False).size().reset_index(name="count")
    pictures, checks = log[log["step"] == "filter"], log[log["step"] == "check"]
    text = f"Construction kept {result.metrics['records']:,} of {len(pictures):,} pictures"
    details, listings = kept[kept["kind"] != "presence"], []
    if len(details):
        said = [mention(t, p) for t, p in zip(details["text"], details["prompt"], strict=True)]
        text += (
            f" and {len(details):,} of {len(checks):,} annotations, of which its prompts have "
            f"{sum(map(bool, said)):,} word for word"
        )
        if "in_the_scene" in kept:
            right = details.loc[details["character"] != "", "in_the_scene"]
            text += f"; the scene's answer key has {right.sum()} of its {len(right)} attributes and locations"
        first = details[details["image"] == details["image"].iloc[0]]
        lines = [f"  {r['kind']}: {r['text']} ({r['character'] or 'scene'})" for _, r in first.iterrows()]
        heading = f"The prompt built for {first['image'].iloc[0]}:"
        listings = ["\n".join([heading, *wrap(first["prompt"].iloc[0], 100), *lines])]
    dropped = pictures.loc[pictures["outcome"] == "dropped", "reply"].value_counts()
    return Summary(
        f"{text}.",
        headline=f"A model wrote test prompts for {counted(result.metrics['records'], 'picture')}; "
        "read them before use.",
        tables={"construction": steps},
        listings=listings,
        warnings=[f"Construction dropped {n:,} of the pictures, as {why}." for why, n in dropped.items()],
        assumptions=[
            "Constructed annotations are model-labelled. They are checked against the prompt, and not "
            "against the picture. The records are in benchmark.json under files/, and every reply is in "
            "tables/decisions.csv. A small judge's are poor, so read them before use."
        ],
    )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    makers = {
        "evaluation": _evaluation,
        "window": _window,
        "validation": _validation,
        "audit": _audit,
        "construction": _construction,
    }
    parts = [makers[name](outcomes[0].settings, own) for name, own in by_part(outcomes, makers).items()]
    checks = Summary("", list(claims.of_regions()))
    whole = joined_summaries(" ".join(part.conclusion for part in parts), [checks, *parts])
    return replace(whole, listings=[text for part in parts for text in part.listings])
