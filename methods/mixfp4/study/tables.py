"""The `mixfp4` study's results at one point of a sweep, as tables."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from hwbed import emu
from hwbed.core.claims import Evidence, mean_of
from hwbed.core.display.headlines import counted
from hwbed.core.study import Outcome, metrics_table
from hwbed.core.winners import is_tie
from hwbed.methods.mixfp4.study.arms import NO_FORMAT, UNQUANTIZED, Arm
from hwbed.methods.mixfp4.study.perplexity import Change, paired_change
from hwbed.methods.mixfp4.study.settings import MixFp4
from hwbed.methods.shared.experiment.outcomes import of_part, stacked


def with_interval(found: Evidence, style: str) -> str:
    if np.isnan(found.low):
        return f"{found.value:{style}}"
    return f"{found.value:{style}} ({found.low:{style}} to {found.high:{style}})"


class Point:
    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes = outcomes
        self.settings: MixFp4 = outcomes[0].settings

    def part(self, name: str) -> list[Outcome]:
        return of_part(self.outcomes, name)

    def rows(self, part: str) -> pd.DataFrame:
        return metrics_table(self.part(part))

    @functools.cached_property
    def _by_arm(self) -> dict[Arm, list[Outcome]]:
        found: dict[Arm, list[Outcome]] = {}
        for each in self.part("perplexity"):
            found.setdefault(each.cell.work.arm, []).append(each)
        return found

    @functools.cached_property
    def scores(self) -> dict[Arm, pd.DataFrame]:
        """Each arm's loss, KL and agreement, on the windows that every arm ran.

        It is empty without the unquantized model. A window that several repeats drew counts once.
        """
        if Arm() not in self._by_arm:
            return {}
        tables = {arm: stacked(own, "windows").groupby("window").mean() for arm, own in self._by_arm.items()}
        common = sorted(set.intersection(*(set(each.index) for each in tables.values())))
        return {arm: table.loc[common] for arm, table in tables.items()} if common else {}

    @functools.cached_property
    def arms(self) -> list[Arm]:
        """The quantized ones, with those of one way together."""
        ways = list(dict.fromkeys(arm.way for arm in self.scores))
        return sorted((arm for arm in self.scores if arm != Arm()), key=lambda arm: ways.index(arm.way))

    def metric(self, arm: Arm, name: str) -> float:
        return float(np.mean([each.result.metrics[name] for each in self._by_arm[arm]]))

    def unrounded_inputs(self, arm: Arm) -> int:
        """How many layers' inputs the emulator could not reach. With any, what ran is not W4A4."""
        return round(self.metric(arm, "unrounded_inputs"))

    def shown(self, arm: Arm) -> str:
        return f"partial {arm.way}" if self.unrounded_inputs(arm) else arm.way

    def perplexity_of(self, arm: Arm) -> float:
        return float(np.exp(self.scores[arm]["loss"].mean()))

    def change(self, arm: Arm, rival: Arm) -> Change:
        return paired_change(self.scores[arm]["loss"], self.scores[rival]["loss"])

    def kl(self, arm: Arm) -> Evidence:
        return mean_of(self.scores[arm]["kl"], "windows")

    def kl_saved(self, arm: Arm, rival: Arm) -> Evidence:
        """Return the share of the rival's KL that the arm saves. The interval is the ratio estimator's."""
        ours, theirs = self.scores[arm]["kl"], self.scores[rival]["kl"]
        if not theirs.sum() > 0:
            return mean_of([np.nan] * len(ours), "windows")
        ratio = ours.mean() / theirs.mean()
        return mean_of(1 - ratio - (ours - ratio * theirs) / theirs.mean(), "windows")

    def nvfp4_beside(self, arm: Arm) -> Arm | None:
        rival = replace(arm, format="nvfp4")
        return rival if rival != arm and rival in self.scores else None

    def quality(self) -> pd.DataFrame:
        rows = []
        for arm in self.arms:
            rival = self.nvfp4_beside(arm)
            rows.append(
                {
                    "scheme": self.shown(arm),
                    "format": arm.format,
                    "bits": f"{self.metric(arm, 'bits_per_weight'):.2f}",
                    "KL (95% interval)": with_interval(self.kl(arm), "#.3g"),
                    "same top token": f"{self.scores[arm]['agreement'].mean():.1%}",
                    "nvfp4's KL saved": with_interval(self.kl_saved(arm, rival), ".0%") if rival else "–",
                }
            )
        return pd.DataFrame(rows)

    def perplexity(self) -> pd.DataFrame:
        rows = [{"scheme": "", "format": NO_FORMAT, "perplexity": f"{self.perplexity_of(Arm()):.2f}"}]
        for arm in self.arms:
            rival = self.nvfp4_beside(arm)
            rows.append(
                {
                    "scheme": self.shown(arm),
                    "format": arm.format,
                    "perplexity": f"{self.perplexity_of(arm):.2f}",
                    "change (95% interval)": str(self.change(arm, Arm())),
                    "against nvfp4": str(self.change(arm, rival)) if rival else "–",
                }
            )
        return pd.DataFrame(rows)

    @property
    def cost_unit(self) -> str:
        return "cost" if self.settings.serving.price_per_hour else "GPU seconds"

    @functools.cached_property
    def costs(self) -> pd.DataFrame:
        """A row for each GPU, load and arm that the GPU can run, with its cost a million tokens and its KL.

        At each GPU and load, `pick` marks the arm with the least KL among those that tie with the cheapest.
        """
        parts = []
        for arm in self.scores:
            if len(own := stacked(self._by_arm[arm], "costs")):
                servers = own.groupby(["on_gpu", "with_clients"], sort=False, as_index=False)
                means = servers.agg(cost=("gpu_s_per_million_tokens", "mean"), band=("band", "max"))
                parts.append(means.assign(arm=np.full(len(means), arm, object), kl=self.kl(arm).value))
        if len(parts) < 2:
            return pd.DataFrame()
        rows = pd.concat(parts, ignore_index=True).rename(
            columns={"on_gpu": "gpu", "with_clients": "clients"}
        )
        if prices := self.settings.serving.price_per_hour:
            rows["cost"] *= rows["gpu"].map(prices) / 3600
        picks = []
        for _, own in rows.groupby(["gpu", "clients"]):
            cheapest = own.nsmallest(1, "cost").iloc[0]
            tied = is_tie(own["cost"] / cheapest["cost"] - 1, own["band"].clip(lower=cheapest["band"]))
            picks.append(own["kl"][tied].idxmin())
        return rows.assign(pick=rows.index.isin(picks))

    def cost_table(self) -> pd.DataFrame:
        """Return a row for each GPU and arm, and a column for each load."""
        rows: dict[tuple[str, Arm], dict[str, str]] = {}
        for gpu, own in self.costs.groupby("gpu", sort=False):
            for each in own.to_dict("records"):
                arm = each["arm"]
                start = {
                    "gpu": str(gpu),
                    "scheme": self.shown(arm),
                    "format": arm.format,
                    "KL": f"{each['kl']:.3g}",
                }
                column = f"{self.cost_unit}, {counted(each['clients'], 'client')}"
                figure = f"{float(format(each['cost'], '.3g')):g}"
                rows.setdefault((str(gpu), arm), start)[column] = (
                    f"{figure} (pick)" if each["pick"] else figure
                )
        return pd.DataFrame(list(rows.values()))

    def qsnr(self) -> pd.DataFrame:
        """Return dB: a row for each distribution, and a column for each format."""
        parts = [self.rows("qsnr")] if self.part("qsnr") else []
        if self.part("perplexity") and "qsnr_db" in (rows := self.rows("perplexity")):
            nearest = (
                (rows["method"] == "rtn") & rows["budget_bits"].isna() & rows["format"].isin(emu.FORMATS)
            )
            parts.append(rows[nearest].dropna(subset="qsnr_db").assign(distribution="the model's weights"))
        if not any(map(len, parts)):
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
