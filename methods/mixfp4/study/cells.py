"""The cells of the `mixfp4` study that run the emulator on drawn values."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed import emu
from hwbed.core.study import Context, Result
from hwbed.emu.formats.qsnr import Energy
from hwbed.methods.mixfp4.study import distributions

_COMPARED_VALUES = 1 << 14


def rotated(format: emu.Format, hadamard: bool, context: Context) -> emu.Format:
    seed = int(context.rng("hadamard").integers(2**31))
    return emu.get_format(format, hadamard_seed=seed if hadamard else None)


@dataclass(frozen=True)
class Sampled:
    distribution: str
    values: int
    format: emu.Format
    hadamard: bool

    def run(self, context: Context) -> Result:
        tensors = distributions.draw(self.distribution, context.rng(self.distribution), self.values)
        format = rotated(self.format, self.hadamard, context)
        rows, sample = distributions.losses(tensors, format), tensors[0, :_COMPARED_VALUES]
        same = emu.quantize(sample, format) == emu.quantize(sample, format, backend="numpy")
        qsnr_db = Energy(rows["signal"].sum(), rows["noise"].sum()).qsnr_db
        metrics = {"qsnr_db": qsnr_db, "e1m2_share": rows["e1m2_share"].mean()}
        checks = {"The numba quantizer gives the numpy reference's bytes": same}
        return Result(metrics, {"tensors": rows}, checks=checks)


@dataclass(frozen=True)
class Crest:
    values: int
    block_size: int

    def run(self, context: Context) -> Result:
        tensors = distributions.draw("gaussian", context.rng("gaussian"), self.values)
        each = [distributions.block_errors(tensor, self.block_size) for tensor in tensors]
        blocks = pd.concat(each, ignore_index=True)
        bins, least = distributions.by_crest(blocks), blocks[["nvfp4", "nvint4"]].min(axis=1)
        crossovers = [distributions.crossover(distributions.by_crest(tensor)) for tensor in each]
        better = np.allclose(blocks["mixfp4"], least, 1e-4, 0)  # The quantizer's sums are float32.
        flat = blocks["crest"] < distributions.modelled_crossover(self.block_size)
        by_rule = blocks["nvint4"].where(flat, blocks["nvfp4"])
        metrics = {
            "crossover": distributions.crossover(bins),
            "rule_agrees": (flat == blocks["e1m2_share"]).mean(),
            "rule_loses_db": 10 * np.log10(by_rule.sum() / least.sum()),
        }
        tables = {"crest_bins": bins, "crossovers": pd.DataFrame({"crossover": crossovers})}
        checks = {"MixFP4 takes the better of NVFP4 and NVINT4 in every block": better}
        return Result(metrics, tables, checks=checks)
