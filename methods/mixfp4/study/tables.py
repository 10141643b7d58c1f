"""The `mixfp4` study's results at one point of a sweep, as tables."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.study import Outcome, metrics_table
from hwbed.core.winners import is_tie
from hwbed.methods.mixfp4.study.perplexity import Change, paired_change
from hwbed.methods.mixfp4.study.serving import UNQUANTIZED
from hwbed.methods.mixfp4.study.settings import MixFp4
from hwbed.methods.shared.experiment.outcomes import labelled, of_part

NO_FORMAT = "unquantized"


def arm_name(scheme: str, rotated: bool) -> str:
    return f"{scheme.upper()}, Hadamard" if rotated else scheme.upper()


class Point:
    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes = outcomes
        self.settings: MixFp4 = outcomes[0].settings

    def part(self, name: str) -> list[Outcome]:
        return of_part(self.outcomes, name)

    def rows(self, part: str) -> pd.DataFrame:
        return metrics_table(self.part(part))

    @functools.cached_property
    def losses(self) -> pd.DataFrame:
        """A row for each window that every arm ran, and a column for each format and arm.

        It is empty without the unquantized model. A window that several repeats drew counts once.
        """
        if not any(each.cell.labels["scheme"] == UNQUANTIZED for each in self.part("perplexity")):
            return pd.DataFrame()
        rows = labelled(self.part("perplexity"), "windows")
        rows["arm"] = list(map(arm_name, rows["scheme"], rows["rotated"]))
        return rows.pivot_table("loss", "window", ["format", "arm"], sort=False).dropna()

    @property
    def unrounded_inputs(self) -> int:
        """How many layers' inputs the emulator could not reach. With any, what ran is not W4A4."""
        counts = (each.result.metrics.get("unrounded_inputs", 0) for each in self.part("perplexity"))
        return int(max(counts, default=0))

    @property
    def baseline(self) -> "pd.Series[float]":
        return self.losses[NO_FORMAT, arm_name(UNQUANTIZED, False)]

    @functools.cached_property
    def changes(self) -> dict[tuple[str, str], Change]:
        """By format and arm, against the unquantized model."""
        columns: list[Any] = [column for column in self.losses if column != self.baseline.name]
        return {column: paired_change(self.losses[column], self.baseline) for column in columns}

    def against_nvfp4(self, name: str, arm: str) -> Change | None:
        if name == "nvfp4" or ("nvfp4", arm) not in self.losses:
            return None
        return paired_change(self.losses[name, arm], self.losses["nvfp4", arm])

    def perplexity(self) -> pd.DataFrame:
        rows = [{"scheme": "", "format": NO_FORMAT, "perplexity": f"{np.exp(self.baseline.mean()):.2f}"}]
        for (name, arm), change in self.changes.items():
            perplexity, versus = np.exp(self.losses[name, arm].mean()), self.against_nvfp4(name, arm)
            row = {"scheme": self.shown(arm), "format": name, "perplexity": f"{perplexity:.2f}"}
            rows.append(row | {"change (95% interval)": str(change), "against nvfp4": str(versus or "–")})
        return pd.DataFrame(rows)

    def shown(self, arm: str) -> str:
        """Return an arm's name, marked as partial if some layers' inputs were not rounded."""
        return arm.replace("W4A4", "partial W4A4") if self.unrounded_inputs else arm

    def qsnr(self) -> pd.DataFrame:
        """Return dB: a row for each distribution, and a column for each format."""
        parts = [self.rows("qsnr")] if self.part("qsnr") else []
        if self.part("perplexity") and "qsnr_db" in (rows := self.rows("perplexity")):
            parts.append(rows.dropna(subset="qsnr_db").assign(distribution="the model's weights"))
        if not parts:
            return pd.DataFrame()
        rows = pd.concat(parts).astype({"rotated": bool}).sort_values("rotated", kind="stable")
        rows["values"] = rows["distribution"] + np.where(rows["rotated"], ", Hadamard", "")
        table = rows.pivot_table("qsnr_db", "values", "format", sort=False).rename_axis(columns=None)
        shares = rows[rows["format"] == "mixfp4"].groupby("values")["e1m2_share"].mean()
        return table.assign(**{"mixfp4 blocks in E1M2, %": 100 * shares}) if len(shares) else table

    @functools.cached_property
    def gains(self) -> pd.DataFrame:
        """Throughput over that of the 16-bit model, less 1, for each server, load and scheme."""
        if not self.part("serving"):
            return pd.DataFrame()
        keys = ["served_model", "gpu", "clients"]
        groups = self.rows("serving").groupby([*keys, "scheme"], sort=False, as_index=False)
        rows = groups.agg(tokens=("output_throughput", "mean"), band=("throughput_band", "max"))
        plain = rows["scheme"] == UNQUANTIZED
        pairs = rows[~plain].merge(rows[plain], on=keys, suffixes=("", "_16"))
        pairs["gain"] = pairs["tokens"] / pairs["tokens_16"] - 1
        pairs["band"] = pairs[["band", "band_16"]].max(axis=1)
        return pairs

    def serving(self) -> pd.DataFrame:
        gains = self.gains
        columns = {
            "served model": gains["served_model"],
            "gpu": gains["gpu"],
            "scheme": gains["scheme"].str.upper(),
            "clients": gains["clients"],
            "16-bit output tokens/s": gains["tokens_16"].round(),
            "4-bit output tokens/s": gains["tokens"].round(),
            "gain, %": (100 * gains["gain"]).round(1),
            "band, %": (100 * gains["band"]).round(),
            "tie": list(map(is_tie, gains["gain"], gains["band"])),
        }
        return pd.DataFrame(columns)
