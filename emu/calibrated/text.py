"""From a user's text to the windows of tokens that calibration reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError

SAMPLES, LENGTH = 128, 512
_FEWEST_TOKENS = 16
_CHARACTERS_FOR_A_TOKEN = 16  # at most, by a wide margin


def calibration_windows(
    tokenizer: Any, text: str, samples: int = SAMPLES, length: int = LENGTH, seed: int = 0
) -> NDArray[np.int64]:
    """Return [windows, tokens]: `samples` windows drawn from all over the text, or all that it has.

    Each has the special tokens that the tokenizer puts around a text, since those often have the largest
    activations. A text that is shorter than `length` gives one short window.
    """
    require_count("samples", samples)
    first, last = _special_tokens(tokenizer)
    require_count("length", length, least=len(first) + len(last) + 1)
    rng, stretch = np.random.default_rng(seed), _CHARACTERS_FOR_A_TOKEN * length
    if len(text) > 2 * samples * stretch:  # Tokenizing all of a large file would take minutes.
        starts = stretch * np.sort(rng.choice(len(text) // stretch, 2 * samples, replace=False))
        text = "\n\n".join(text[start : start + stretch] for start in starts)
    tokens = np.array(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"], np.int64)
    if len(tokens) < _FEWEST_TOKENS:
        raise InputError(
            f"the calibration text has {len(tokens)} tokens, which is too few. "
            f"Give about {SAMPLES * LENGTH:,}, like those that the model will serve."
        )
    if tokens.min() == tokens.max():
        raise InputError("the calibration text is one token over and over. Is the model's tokenizer missing?")
    own = min(length - len(first) - len(last), len(tokens))
    windows = tokens[: len(tokens) // own * own].reshape(-1, own)
    chosen = windows[rng.permutation(len(windows))[:samples]]
    return np.array([[*first, *window, *last] for window in chosen], np.int64)


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return those that go before a text, and after it."""
    sample = tokenizer("a", return_special_tokens_mask=True)
    tokens, is_special = list(sample["input_ids"]), list(sample["special_tokens_mask"])
    own = [place for place, special in enumerate(is_special) if not special]
    return (tokens[: own[0]], tokens[own[-1] + 1 :]) if own else (tokens, [])
