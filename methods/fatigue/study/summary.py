"""The `fatigue-index` study's conclusion, claims and assumptions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from hwbed.core.display.headlines import Finding
from hwbed.core.study import Outcome, Summary
from hwbed.methods.fatigue.index import preset_text
from hwbed.methods.fatigue.study import alerts, detection, stress
from hwbed.methods.fatigue.study.point import HUMAN, Point

_FINDING = Finding("the fatigue index", "spot", "repetitive replies better than entropy alone")


def _times_as_long(row: Mapping[Any, Any]) -> str:
    interval = f"{row['low']:.2f} to {row['high']:.2f}"
    if pd.isna(row["low"]):
        interval = "too few rounds for an interval"
    return f"{row['ratio']:.2f} times as long ({interval}) at batch {row['batch']}"


def _conclusion(point: Point, found: detection.Measures) -> Iterator[str]:
    widest, name = detection.widest(point), point.settings.model.name
    statistics = (detection.main_label(point), detection.SPEARMAN)
    if statistic := next((each for each in statistics if (widest, each) in found), ""):
        each = found[widest, statistic]
        yield (
            f"On {each.replies:,} replies of {name} ({widest}), the published index's {statistic} is "
            f"{each[detection.INDEX].text()}, and that of entropy alone is "
            f"{each[detection.RIVAL].value:.3f}: a paired difference of "
            f"{each.gain(detection.INDEX).text('+.3f')}."
        )
    else:
        yield f"{name} gave no replies that differ in repetition, so there is nothing to detect."
    if "calibrated" in point.presets:
        default, published, calibrated = (point.traces[key, HUMAN]["alert"].mean() for key in point.alerting)
        yield (
            f"On held-out human text the default alert is on for {default:.0%} of probes, the published one "
            f"for {published:.0%}, and the calibrated one for {calibrated:.0%}."
        )
    if len(timed := stress.overheads(point)):
        monitored = timed[timed["arm"] == stress.MONITOR].to_dict("records")
        yield f"With the monitor, decoding takes {' and '.join(map(_times_as_long, monitored))}."


def _warnings(point: Point, found: detection.Measures) -> Iterator[str]:
    if (replies := point.of("detection")).empty:
        return
    severe = point.settings.severe
    if not any(statistic == detection.main_label(point) for _, statistic in found):
        yield (
            f"{(replies['repetition'] >= severe).sum():,} of {len(replies):,} replies are degenerate, and an "
            "AUROC needs five of each kind. Raise `prompts`, or change `decodings`."
        )
    if missed := ((replies["token_repetition"] >= severe) & (replies["repetition"] < severe)).sum():
        yield (
            f"{missed:,} of {len(replies):,} replies repeat by their tokens but not by their words, as a run "
            "of line breaks does. The paper's label calls them sound; `detection` has both labels."
        )


def _assumptions(point: Point) -> Iterator[str]:
    settings = point.settings
    questions = settings.questions.path.name if settings.questions else "invented facts"
    text = settings.text.path.name if settings.text else "Python's language reference"
    yield (
        f"Questions come from {questions}, and human text from {text}. The end of text is suppressed. A "
        "reply's score is its mean over probes, which are taken at every second token."
    )
    yield (
        "Labels are computed. Repetition is the share of trigrams that are repeats; F1 compares a reply's "
        "first line with the answer. Repetitive text has low entropy by construction, so entropy is the "
        "baseline."
    )
    yield (
        "Brackets hold 95% percentile intervals from 1,000 resamples of the questions; differences are "
        "paired. They are not corrected for the number of comparisons, and leave out the choice of "
        "calibration text."
    )
    yield (
        "The default and calibrated presets are not the paper's. The default alert follows repeated tokens. "
        "The calibrated preset is fitted on human text alone, and sees no label."
    )
    if point.part("precision"):
        yield (
            f"4-bit weights are emulated: linear layers are rounded to nearest and held in {settings.dtype}. "
            "The paper uses NF4."
        )
    if point.part("overhead"):
        yield (
            "Overhead is wall time for greedy decoding after the prompt, against a plain run in the same "
            "round: the median over rounds, with its 95% interval. A second plain run shows the noise."
        )


def summarize(outcomes: Sequence[Outcome]) -> Summary:
    from hwbed.methods.fatigue.study.figures import charts

    point = Point(outcomes)
    measures, contrasts = detection.measures(point), stress.contrasts(point)
    tables = {
        "against_entropy": detection.headline_table(point, measures),
        "alerts": pd.DataFrame(alerts.alert_rows(point)).round(4),
        "stress": stress.stress_table(contrasts),
        "overhead": stress.overheads(point),
        "presets": pd.DataFrame({"preset": key} | asdict(each) for key, each in point.presets.items()),
        "detection": detection.detection_table(measures),
    }
    calibrated = point.presets.get("calibrated")
    claims = [
        *detection.detection_claims(point, measures),
        *alerts.alert_claims(point),
        *stress.stress_claims(contrasts),
    ]
    return Summary(
        conclusion=" ".join(_conclusion(point, measures)),
        headline=_FINDING.headline(claims),
        claims=claims,
        charts=list(charts(point, measures, contrasts)),
        tables={title: table for title, table in tables.items() if len(table)},
        files={"preset.json": preset_text(calibrated).encode()} if calibrated else {},
        bases={"stress": "emulated and measured"} if point.part("precision") else {},
        warnings=list(_warnings(point, measures)),
        assumptions=list(_assumptions(point)),
        plotted=point.part("detection"),
        plotted_labels=("decoding",),
    )
