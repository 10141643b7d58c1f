"""The study's kinds of cell. Each returns raw signals, and the summary scores them under both presets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed import emu
from hwbed.core.study import Context, Result
from hwbed.methods.fatigue.calibration import read_as_written
from hwbed.methods.fatigue.index import PUBLISHED, SIGNALS, fit
from hwbed.methods.fatigue.quality import answer_f1, repetition
from hwbed.methods.fatigue.study import prompts
from hwbed.methods.fatigue.study.replies import full_pass_signals, monitored_replies, plain_model
from hwbed.methods.fatigue.study.settings import Decoding, Fatigue
from hwbed.methods.shared.language.model import prompt_tokens
from hwbed.methods.shared.language.records import Record

_AUDIT = "The monitor's signals are within 0.5% of those from a full pass with eager attention"


@dataclass(frozen=True)
class Calibrated:
    settings: Fatigue
    fitted: NDArray[np.int64]
    held_out: NDArray[np.int64]

    def run(self, context: Context) -> Result:
        settings, pieces = self.settings, np.vstack([self.fitted, self.held_out])
        model, prompt = plain_model(settings, context.device), pieces.shape[1] - settings.new_tokens
        signals = read_as_written(model, pieces, prompt, PUBLISHED, settings.batch_size, context.progress)
        signals["held_out"] = signals["row"] >= len(self.fitted)
        on, off = fit(signals[~signals["held_out"]]).thresholds
        return Result({"alert_on": on, "alert_off": off}, {"human_text": signals})


@dataclass(frozen=True)
class Asked:
    settings: Fatigue
    tokenizer: Any
    questions: Sequence[Record]
    decoding: Decoding
    format: str | None = None
    filler: NDArray[np.int64] | None = None
    """The tokens that filler is cut from. Without them, a question comes with no evidence."""
    filler_tokens: int = 0
    position: str = ""
    audited: bool = False
    """Check one reply's signals against a full pass. Only in float32: bfloat16 rounds too much."""

    def run(self, context: Context) -> Result:
        settings, tokenizer = self.settings, self.tokenizer
        sizes = settings if self.filler is None else settings.context
        numbers = prompts.drawn(len(self.questions), sizes.prompts, context)
        records = [self.questions[number] for number in numbers]
        passages = self._passages(records, context)
        asked = [prompt_tokens(tokenizer, text) for text in map(prompts.request, records, passages)]
        model = plain_model(settings, context.device)
        if self.format:
            emu.quantize_model(model, self.format)
        seeds = context.rng("sampling").integers(2**63, size=len(asked)).tolist()
        replies, signals = monitored_replies(
            model, asked, seeds, self.decoding, sizes.new_tokens, settings.batch_size, context.progress
        )
        del model
        table = pd.DataFrame(map(_judged, records, replies, tokenizer.batch_decode(replies)))
        table = table.assign(row=table.index, question=numbers, prompt_tokens=list(map(len, asked)))
        checks = {}
        if self.audited and settings.dtype == "float32" and not context.repeat:
            row = int(table["prompt_tokens"].argmin())  # the one with the most padding
            checks[_AUDIT] = self._agrees(asked[row], replies[row], signals[signals["row"] == row], context)
        mean_index = PUBLISHED.score(signals)["index"].mean()
        metrics = {"mean_index": mean_index, "repetition": table["repetition"].mean()}
        return Result(metrics, {"replies": table, "signals": signals}, checks=checks)

    def _passages(self, records: Sequence[Record], context: Context) -> list[str]:
        if self.filler is None:
            return [""] * len(records)
        # A question's filler has the same middle in every arm, so a longer one holds a shorter one.
        longest = max(self.settings.context.filler_tokens)
        starts = context.rng("filler").integers(len(self.filler) - longest + 1, size=len(records))
        starts += (longest - self.filler_tokens) // 2
        spans = [self.filler[start:][: self.filler_tokens].tolist() for start in starts]
        pairs = zip(records, spans, strict=True)
        return [prompts.buried(record, span, self.position, self.tokenizer) for record, span in pairs]

    def _agrees(self, prompt: list[int], reply: list[int], signals: pd.DataFrame, context: Context) -> bool:
        eager = self.settings.load(context.device, attn_implementation="eager")
        expected = full_pass_signals(eager, prompt, reply, signals["step"].tolist())
        return np.allclose(signals[list(SIGNALS)], expected, rtol=5e-3, atol=1e-4)


def _judged(record: Record, tokens: list[int], text: str) -> dict[str, Any]:
    return {
        "id": record.id,
        "repetition": repetition(text),
        "token_repetition": repetition(tokens),
        "answer_f1": answer_f1(text, record.answer) if record.answer else np.nan,
        "text": text,
    }
