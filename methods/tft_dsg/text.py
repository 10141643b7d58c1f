"""A frozen, pretrained text encoder, whose token embeddings are computed once for each sentence."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.core.models.hub import is_hub_id
from hwbed.emu.checkpoint.safe_loading import load_weights
from hwbed.methods.shared.language.model import LanguageModel, most_tokens
from hwbed.methods.shared.torch_setup import usable_device
from hwbed.methods.tft_dsg.options import TEXT_ENCODER

_BATCH = 128
_PROBE = "the red chair to the left of the table"


class _Checkpoint(LanguageModel):
    def encoder(self) -> Any:
        with self._loading() as transformers:
            # Many checkpoints leave out the pooler or the decoder, which token embeddings do not use.
            model = load_weights(transformers.AutoModel, self.source, "float32", ("pooler.", "decoder."))
        model = model.get_encoder() if model.config.is_encoder_decoder else model
        return getattr(model, "text_model", model).eval()


class TextEncoder:
    """Any Hugging Face text model, as an id or a folder. Models that share one share its cache."""

    def __init__(self, source: str | Path = TEXT_ENCODER, *, device: str | None = None) -> None:
        if Path(source).is_dir():
            source = Path(source).resolve()
        elif not is_hub_id(str(source)):
            raise InputError(f"'{source}' is not a model's folder, or a Hugging Face id (owner/name).")
        self.source = str(source)
        self.device = str(usable_device(device))
        checkpoint = _Checkpoint(self.source)
        self._model, self._tokenizer = checkpoint.encoder().to(self.device), checkpoint.tokenizer()
        self._most_tokens = min(self._tokenizer.model_max_length, most_tokens(self._model.config))
        self._cache: dict[str, Tensor] = {}
        try:
            self._fingerprint = self.embed([_PROBE])[0].mean(0)
            words = set(self._tokenizer(_PROBE)["input_ids"]) - set(self._tokenizer.all_special_ids)
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{self.source} cannot encode text: {error}") from error
        if not words or not self._fingerprint.isfinite().all():
            raise InputError(f"{self.source} has no tokenizer, or its weights are not finite.")
        self.width = len(self._fingerprint)

    def _tokens(self, sentences: Iterable[str]) -> dict[str, list[int]]:
        """Return the token ids of those that are not yet in the cache."""
        new: dict[str, list[int]] = {}
        for text in sentences:
            if not isinstance(text, str) or not text.strip():
                raise InputError(f"a sentence must be text, and not empty; got {text!r}.")
            if text not in self._cache and text not in new:
                new[text] = self._tokenizer(text, verbose=False)["input_ids"]
                if not 0 < len(new[text]) <= self._most_tokens:
                    limit = f"{self.source} reads {self._most_tokens}"
                    raise InputError(f"'{text[:40]}…' has {len(new[text]):,} tokens, and {limit}.")
        return new

    def embed(self, sentences: Iterable[str]) -> list[Tensor]:
        """Return each sentence's [tokens, width], on the CPU. They are the cache's own: do not alter them."""
        sentences = [sentences] if isinstance(sentences, str) else list(sentences)
        by_length = defaultdict(list)  # Sentences of one length need no padding.
        for text, ids in self._tokens(sentences).items():
            by_length[len(ids)].append((text, ids))
        for group in by_length.values():
            for start in range(0, len(group), _BATCH):
                texts, rows = zip(*group[start : start + _BATCH], strict=True)
                with torch.no_grad():
                    states = self._model(input_ids=torch.tensor(rows, device=self.device)).last_hidden_state
                self._cache.update(zip(texts, states.cpu(), strict=True))
        return [self._cache[text] for text in sentences]
