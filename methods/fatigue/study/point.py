"""One point of a sweep: its cells' signals, scored under each preset and summed up for each reply."""

from collections.abc import Sequence
from functools import cached_property

import pandas as pd

from hwbed.core.study import Outcome
from hwbed.methods.fatigue.index import DEFAULT, PUBLISHED, SIGNALS, Preset, fit
from hwbed.methods.fatigue.study.settings import Fatigue
from hwbed.methods.shared.experiment.outcomes import of_part

HUMAN = "human text"
EARLY_SHARE = 2 / 3
"""How much of a reply the control reads."""


class Point:
    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes = outcomes
        self.settings: Fatigue = outcomes[0].settings

    def part(self, name: str) -> list[Outcome]:
        return of_part(self.outcomes, name)

    @cached_property
    def presets(self) -> dict[str, Preset]:
        presets = {"published": PUBLISHED}
        for each in self.part("calibration"):
            presets["calibrated"] = fit(each.result.tables["human_text"].query("not held_out"))
        return presets

    @property
    def alerting(self) -> dict[str, Preset]:
        """The default preset has the published index, so it is reported only for its alert."""
        return {"default": DEFAULT} | self.presets

    @cached_property
    def replies(self) -> pd.DataFrame:
        """A row for each reply: its cell's keys, its quality, and a column for each preset's mean index."""
        tables = [
            each.result.tables["replies"]
            .join(self._means(each.result.tables["signals"]), on="row")
            .assign(**each.cell.labels, repeat=each.repeat)
            for each in self.outcomes
            if "replies" in each.result.tables
        ]
        return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame({"part": []})

    def of(self, part: str) -> pd.DataFrame:
        return self.replies[self.replies["part"] == part]

    @cached_property
    def traces(self) -> dict[tuple[str, str], pd.DataFrame]:
        """Scored probes by preset and source: the held-out human text, or a decoding."""
        human = [each.result.tables["human_text"].query("held_out") for each in self.part("calibration")]
        sources = {HUMAN: human}
        for each in self.part("detection"):
            signals = each.result.tables["signals"]
            renumbered = signals.assign(row=signals["row"] + each.repeat * self.settings.prompts)
            sources.setdefault(each.cell.labels["decoding"], []).append(renumbered)
        return {
            (name, source): preset.score(pd.concat(tables, ignore_index=True))
            for name, preset in self.alerting.items()
            for source, tables in sources.items()
            if tables
        }

    def _means(self, signals: pd.DataFrame) -> pd.DataFrame:
        scored = {name: preset.score(signals) for name, preset in self.presets.items()}
        indexes = {name: table["index"] for name, table in scored.items()}
        early = signals["entropy"].where(signals["step"] <= EARLY_SHARE * self.settings.new_tokens)
        columns = scored["published"][["row", *SIGNALS, "entropy_penalty"]].assign(**indexes)
        return columns.assign(early_entropy=early).groupby("row").mean()
