"""A preset fitted to one model on text that people wrote. This is our own addition to the paper."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.fatigue.index import PUBLISHED, SIGNALS, Preset, fit, require_preset
from hwbed.methods.fatigue.loops import LoopMeter
from hwbed.methods.fatigue.probe import Probe, generating_model, require_finite
from hwbed.methods.shared.language.decoding import Decoder
from hwbed.methods.shared.language.model import most_tokens, token_windows

FEWEST_PROBES = 20
"""A 95th percentile needs this many."""


def calibrate(
    model: Any,
    tokenizer: Any,
    texts: str | Iterable[str],
    *,
    prompt_tokens: int = 64,
    new_tokens: int = 120,
    windows: int = 64,
    batch_size: int = 16,
    base: Preset = PUBLISHED,
) -> Preset:
    """Return a preset under which this model, reading these texts as if it wrote them, seldom alerts.

    The texts are cut into pieces of `prompt_tokens + new_tokens`, and up to `windows` evenly spaced
    ones are read. Give the lengths that you will generate with, since attention depends on them.

    Attention is summed. κ is the 95th percentile of drift, and the band the 10th to 90th of entropy.
    The alert goes on at the 95th percentile of the smoothed index, and off at the 80th. The rest is `base`'s.
    """
    require_preset(base)
    sizes = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "windows": windows}
    for name, value in (sizes | {"batch_size": batch_size}).items():
        require_count(name, value)
    length = prompt_tokens + new_tokens
    if length > (most := most_tokens(generating_model(model).config)):
        raise InputError(f"prompt_tokens + new_tokens is {length:,}, and the model reads at most {most:,}.")
    pieces = spaced(cut(tokenizer, texts, length), windows)
    if (probes := len(pieces) * ((new_tokens - 1) // base.probe_every)) < FEWEST_PROBES:
        raise InputError(
            f"the texts give {len(pieces)} windows of {length:,} tokens and so {probes} probes; calibration "
            f"needs {FEWEST_PROBES}. Give longer texts, or join short ones."
        )
    if pieces.max() >= model.get_input_embeddings().num_embeddings:
        raise InputError("the tokenizer is another model's: it gives tokens that this one lacks.")
    return fit(read_as_written(model, pieces, prompt_tokens, base, batch_size), base)


def cut(tokenizer: Any, texts: str | Iterable[str], length: int) -> NDArray[np.int64]:
    """Return [windows, length] tokens. None crosses two texts, and each starts as a prompt would."""
    pieces: list[list[int]] = []
    for text in texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]:
        if not isinstance(text, str):
            raise InputError(f"texts must be strings; got a {type(text).__name__}.")
        pieces += token_windows(tokenizer, text, length)
    return np.array(pieces, np.int64).reshape(-1, length)


def spaced(pieces: NDArray[np.int64], most: int) -> NDArray[np.int64]:
    return pieces[np.linspace(0, len(pieces) - 1, min(most, len(pieces))).astype(int), :]


def read_as_written(
    model: Any,
    pieces: NDArray[np.int64],
    prompt_tokens: int,
    preset: Preset,
    batch_size: int,
    progress: Callable[[float], None] = unwatched,
) -> pd.DataFrame:
    """Return the signals that a monitor would read if the model generated the rest of each piece."""
    probe, every, tables = Probe(generating_model(model), preset), preset.probe_every, []
    steps = range(every, pieces.shape[1] - prompt_tokens, every)
    with probe.attached():
        for first in range(0, len(pieces), batch_size):
            batch = torch.tensor(pieces[first : first + batch_size], device=model.device)
            prompts, rest = batch[:, :prompt_tokens], batch[:, prompt_tokens:]
            probe.listening = False
            decoder = Decoder(model, prompts.tolist())
            probe.start(torch.ones_like(prompts))
            probe.listening = True
            meters, metered = [LoopMeter() for _ in batch], 0
            for step in steps:
                probe.forget()
                signals = probe.read(decoder.advance(rest[:, step - every : step])[:, -1], step)
                require_finite(signals, step)
                rows = first + np.arange(len(batch))
                fresh, metered = rest[:, metered : step + 1].tolist(), step + 1
                looping = list(map(LoopMeter.update, meters, fresh))
                table = pd.DataFrame(signals, columns=list(SIGNALS))
                tables.append(table.assign(looping=looping, row=rows, step=step))
                progress((first + len(batch) * step / steps[-1]) / len(pieces))
    return pd.concat(tables, ignore_index=True)
