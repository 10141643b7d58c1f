"""The cells of the `mixfp4` study that run the emulator."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed import emu
from hwbed.core.study import Context, Result
from hwbed.emu.formats.qsnr import Energy
from hwbed.emu.models.layers import overall
from hwbed.methods.mixfp4.study import distributions
from hwbed.methods.mixfp4.study.perplexity import window_losses
from hwbed.methods.shared.language.model import LanguageModel

_COMPARED_VALUES = 1 << 14
_LEAST_SHARE_QUANTIZED = 0.4


def _rotated(format: emu.Format, hadamard: bool, context: Context) -> emu.Format:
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
        format = _rotated(self.format, self.hadamard, context)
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


@dataclass(frozen=True)
class Evaluated:
    model: LanguageModel
    text: NDArray[np.int64]
    """All of its windows."""
    windows: int
    format: emu.Format | None = None
    activations: bool = False
    hadamard: bool = False
    keep: tuple[str, ...] = ()

    def run(self, context: Context) -> Result:
        model = self.model.load(context.device)
        if self.format is None:
            return self._evaluated(model, context)
        format = _rotated(self.format, self.hadamard, context)
        report = emu.quantize_model(model, format, activations=self.activations, keep=self.keep)
        done, modules = report[report["quantized"]], dict(model.named_modules())
        # Stacked experts are not modules, and some models use a layer's weight without calling the layer.
        unreached = set(done["layer"]) if self.activations else set()
        for name in unreached & modules.keys():
            modules[name].register_forward_pre_hook(lambda *_, name=name: unreached.discard(name))
        result = self._evaluated(model, context)

        share, warnings = done["values"].sum() / sum(p.numel() for p in model.parameters()), []
        if share < _LEAST_SHARE_QUANTIZED:
            warnings.append(f"Only {share:.0%} of the weights are quantized; tables/layers.csv says why.")
        if unreached:
            warnings.append(
                f"The inputs of {len(unreached):,} layers, such as {min(unreached)}, cannot be reached and "
                "were not rounded. So W4A4 gets no verdict."
            )
        metrics = {**result.metrics, **overall(report), "share_quantized": share}
        metrics["unrounded_inputs"] = len(unreached)
        return Result(metrics, {**result.tables, "layers": report}, warnings=warnings)

    def _evaluated(self, model: Any, context: Context) -> Result:
        chosen = np.sort(context.rng("windows").permutation(len(self.text))[: self.windows])
        losses = window_losses(model, self.text[chosen], context.progress)
        table = pd.DataFrame({"window": chosen, "loss": losses})
        return Result({"perplexity": np.exp(losses.mean())}, {"windows": table})
