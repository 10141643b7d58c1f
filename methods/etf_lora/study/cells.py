"""The study's cells that train a model, or score it untrained."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.etf_lora import geometry
from hwbed.methods.etf_lora.study import scoring
from hwbed.methods.etf_lora.study.examples import Corpus, Example
from hwbed.methods.etf_lora.study.settings import ARMS, EtfLora
from hwbed.methods.etf_lora.study.training import Trainer, sampled

_TRAINING_SHARE = 0.8


@dataclass(frozen=True)
class Work:
    settings: EtfLora
    corpus: Corpus

    def batches(self, context: Context) -> list[list[Example]]:
        return self.corpus.batches(self.settings.steps, self.settings.batch, context.rng("order"))

    def scores(self, model: Any) -> dict[str, float]:
        settings, held_out = self.settings, self.corpus.held_out
        scores = {"held_out_loss": scoring.mean_loss(model, held_out, settings.micro_batch)}
        if self.corpus.tuning:
            scores["tuning_loss"] = scoring.mean_loss(model, self.corpus.tuning, settings.micro_batch)
        if settings.accuracy:
            most, at_once = settings.answer_tokens, settings.accuracy_batch
            scores["accuracy"] = scoring.accuracy(model, settings.model.tokenizer(), held_out, most, at_once)
        return scores

    def run(self, context: Context) -> Result:
        """Score the untrained model, on the held-out records and on each batch that the arms will meet."""
        model, losses = self.settings.load(context.device), []
        for batch in self.batches(context):
            losses.append(scoring.mean_loss(model, batch, self.settings.micro_batch))
            context.progress(_TRAINING_SHARE * len(losses) / self.settings.steps)
        curve = pd.DataFrame({"step": np.arange(1, len(losses) + 1), "loss": losses})
        cut = sum(example.cut for example in self.corpus.held_out)
        warning = f"The loss leaves out the end of {cut:,} held-out records. Raise `answer_tokens`."
        return Result(self.scores(model), tables={"curves": curve}, warnings=[warning] if cut else [])


@dataclass(frozen=True)
class Training(Work):
    arm: str
    rate: float

    def trainer(self, first: Sequence[Example], context: Context) -> Trainer:
        return Trainer(self.settings, ARMS[self.arm], self.rate, first, context)

    def _start_checks(self, trainer: Trainer) -> dict[str, bool]:
        arm, report = ARMS[self.arm], trainer.report
        if report is None:
            return {}
        wanted = trainer.peft_norms.numpy() if arm.norm == "keep" else np.sqrt(report["width"].to_numpy())
        has_norm = np.allclose(trainer.norms().numpy(), wanted, rtol=1e-4, atol=0)
        checks = {"Each frame and its Gaussian control have the norm that their arm names": has_norm}
        if arm.kind == "frame":
            is_tight = (report["tightness_error"] < 1e-4) & (report["weakest_input"] > 1 - 1e-4)
            checks["Each frame is tight as stored, and captures every input equally"] = bool(is_tight.all())
        return checks

    def _train(
        self, trainer: Trainer, batches: Sequence[Sequence[Example]], progress: Callable[[float], None]
    ) -> tuple[pd.DataFrame, bool]:
        """Return a row a step, up to any divergence, and whether the two ways to find ‖GP‖² agree."""
        watched, rows, agree = sampled(trainer.layers, self.settings.capture_layers), [], True
        tolerance = 1e-3 if self.settings.dtype == "float32" else 0.1
        for step, batch in enumerate(batches, 1):
            with scoring.weight_gradients(watched if step in (1, len(batches)) else {}) as gradients:
                loss = float(trainer.backward(batch))
            squares = trainer.projected_squares()
            row = {"step": step, "loss": loss, "projected_square": sum(squares.values())}
            if not all(map(math.isfinite, row.values())):
                break
            shares = {name: geometry.gradient_capture(g, trainer.a[name]) for name, g in gradients.items()}
            if step == 1:
                direct = [shares[name] * float(g.square().sum()) for name, g in gradients.items()]
                agree = np.allclose(direct, [squares[name] for name in gradients], rtol=tolerance, atol=0)
            rows.append(row | {"capture": np.mean(list(shares.values())) if shares else math.nan})
            trainer.update()
            progress(_TRAINING_SHARE * step / len(batches))
        return pd.DataFrame(rows, columns=["step", "loss", "projected_square", "capture"]), agree

    def run(self, context: Context) -> Result:
        batches = self.batches(context)
        trainer = self.trainer(batches[0], context)
        checks = self._start_checks(trainer)
        metrics = {"norm": float(trainer.norms().mean())}
        curve, agree = self._train(trainer, batches, context.progress)
        checks["B's gradient is s·GAᵀ, so it carries the part of G that A's row space captures"] = agree
        scores = self.scores(trainer.model) if len(curve) == len(batches) else {"held_out_loss": math.nan}
        if diverged := not all(map(math.isfinite, scores.values())):
            scores = dict.fromkeys(scores, math.nan)
        else:
            metrics |= {"first_capture": curve["capture"].iloc[0], "last_capture": curve["capture"].iloc[-1]}
        tables = {"curves": curve} if len(curve) else {}
        warnings = ["Training diverged."] if diverged else []
        return Result(scores | metrics | {"diverged": diverged}, tables, checks=checks, warnings=warnings)
