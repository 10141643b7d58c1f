"""The study's cell that fine-tunes a model from each of some starts, on the same batches."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.etf_lora import geometry
from hwbed.methods.etf_lora.study.examples import Corpus, Example
from hwbed.methods.etf_lora.study.scoring import Scorer, accuracy, weight_gradients
from hwbed.methods.etf_lora.study.settings import ARMS, Arm, EtfLora
from hwbed.methods.etf_lora.study.shortcuts import FrozenOutputs, trimmed
from hwbed.methods.etf_lora.study.training import Trainer, sampled
from hwbed.methods.shared.experiment.arms import run_arms

_TRAINING_SHARE = 0.8
_Batches = Sequence[Sequence[Example]]


class Run(NamedTuple):
    arm: str
    learning_rate: float | None = None
    """The untrained model has none."""

    def __str__(self) -> str:
        return f"{self.arm} at {self.learning_rate:g}" if self.learning_rate else self.arm


def _start_checks(trainer: Trainer, arm: Arm) -> dict[str, bool]:
    if (report := trainer.report) is None:
        return {}
    wanted = trainer.peft_norms.numpy() if arm.norm == "keep" else np.sqrt(report["width"].to_numpy())
    has_norm = np.allclose(trainer.norms().numpy(), wanted, rtol=1e-4, atol=0)
    checks = {"Each frame and its Gaussian control have the norm that their arm names": has_norm}
    if arm.kind == "frame":
        is_tight = (report["tightness_error"] < 1e-4) & (report["weakest_input"] > 1 - 1e-4)
        checks["Each frame is tight as stored, and captures every input equally"] = bool(is_tight.all())
    return checks


def _train(
    trainer: Trainer, batches: _Batches, progress: Callable[[float], None]
) -> tuple[pd.DataFrame, bool]:
    """Return a row a step, up to any divergence, and whether B's first gradients are what they should be."""
    watched, rows, follows = sampled(trainer.layers, trainer.settings.capture_layers), [], True
    for step, batch in enumerate(batches, 1):
        with weight_gradients(watched if step in (1, len(batches)) else {}) as gradients:
            loss = float(trainer.backward(batch))
        if not math.isfinite(loss):
            break
        if step == 1:
            follows = all(trainer.follows(name, gradient) for name, gradient in gradients.items())
        shares = [
            geometry.gradient_capture(gradient, trainer.a[name]) for name, gradient in gradients.items()
        ]
        rows.append((step, loss, np.mean(shares) if shares else math.nan))
        trainer.update()
        progress(_TRAINING_SHARE * step / len(batches))
    return pd.DataFrame(rows, columns=["step", "loss", "capture"]), follows


@dataclass(frozen=True)
class Training:
    settings: EtfLora
    corpus: Corpus
    runs: Sequence[Run]

    def _scores(self, model: Any, scorer: Scorer) -> dict[str, float]:
        settings, held_out = self.settings, self.corpus.held_out
        scores = {"held_out_loss": scorer.loss(model, held_out)}
        if self.corpus.tuning:
            scores["tuning_loss"] = scorer.loss(model, self.corpus.tuning)
        if settings.accuracy:
            most, at_once = settings.answer_tokens, settings.accuracy_batch
            scores["accuracy"] = accuracy(model, settings.model.tokenizer(), held_out, most, at_once)
        return scores

    def _untrained(self, batches: _Batches, frozen: FrozenOutputs, context: Context) -> Result:
        at_once, vocabulary = self.settings.micro_batch, self.corpus.vocabulary
        model = trimmed(self.settings.load(context.device), vocabulary)
        metrics = self._scores(model, Scorer(at_once, vocabulary, frozen))
        metrics["first_loss"] = Scorer(at_once, vocabulary).loss(model, batches[0])
        cut = sum(example.cut for example in self.corpus.held_out)
        warning = f"The loss leaves out the end of {cut:,} held-out records. Raise `answer_tokens`."
        return Result(metrics | {"diverged": False}, warnings=[warning] if cut else [])

    def _one(self, run: Run, batches: _Batches, frozen: FrozenOutputs, context: Context) -> Result:
        if run.learning_rate is None:
            return self._untrained(batches, frozen, context)
        arm, vocabulary = ARMS[run.arm], self.corpus.vocabulary
        batches = batches[: int(arm.share * len(batches))]
        settings = self.settings.model_copy(update={"steps": len(batches)})
        trainer = Trainer(settings, arm, run.learning_rate, batches[0], context, vocabulary, frozen)
        checks, metrics = _start_checks(trainer, arm), {"norm": float(trainer.norms().mean())}
        curve, follows = _train(trainer, batches, context.progress)
        checks["B's gradient is s·GAᵀ, so it carries the part of G that A's row space captures"] = follows
        metrics["first_loss"] = curve["loss"].get(0, math.nan)
        finished = len(curve) == len(batches)
        scores = self._scores(trainer.model, trainer.scorer) if finished else {"held_out_loss": math.nan}
        if diverged := not all(map(math.isfinite, scores.values())):
            scores = dict.fromkeys(scores, math.nan)
        else:
            metrics |= {"first_capture": curve["capture"].iloc[0], "last_capture": curve["capture"].iloc[-1]}
        tables = {"curves": curve} if len(curve) else {}
        warnings = [f"Training diverged: {run}."] if diverged else []
        return Result(scores | metrics | {"diverged": diverged}, tables, checks=checks, warnings=warnings)

    def run(self, context: Context) -> Result:
        """A lone run is named by its cell, and has metrics. Several are the rows of the table `runs`."""
        batches = self.corpus.batches(self.settings.steps, self.settings.batch, context.rng("order"))
        frozen = FrozenOutputs(self.settings.top_layers)

        def one(run: Run) -> Result:
            def progress(done: float) -> None:
                context.progress((self.runs.index(run) + done) / len(self.runs))

            return self._one(run, batches, frozen, replace(context, progress=progress))

        if len(self.runs) == 1:
            return one(self.runs[0])
        ran = run_arms(self.runs, one)
        results = list(ran.finished.values())
        tables = {
            "runs": pd.DataFrame([{**run._asdict(), **own.metrics} for run, own in ran.finished.items()])
        }
        if curves := [
            own.tables["curves"].assign(**run._asdict()) for run, own in ran.finished.items() if own.tables
        ]:
            tables["curves"] = pd.concat(curves, ignore_index=True)
        checks: dict[str, bool] = {}
        for each in results:
            checks |= {
                statement: held and checks.get(statement, True) for statement, held in each.checks.items()
            }
        warnings = [text for each in results for text in each.warnings]
        return ran.reported(Result({}, tables, checks=checks, warnings=warnings))
