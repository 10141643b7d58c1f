"""A `transformers` vision-language model as the judge."""

import copy
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.methods.detailmaster.default_judge import JUDGE
from hwbed.methods.detailmaster.pictures import fingerprint
from hwbed.methods.detailmaster.pretrained import Pretrained, require_finite
from hwbed.methods.shared.language.model import end_tokens

# For these, tests show that a shared picture gives the same replies as `generate`.
_SHARING = ("idefics3", "qwen2_5_vl")
_PICTURES_KEPT = 4
_LEAST_SIDE, _LONGEST_RATIO = 28, 100  # Processors refuse a sliver, or take its width for its channels.


class _Read(NamedTuple):
    """The state after a chat's start and its picture."""

    cache: Any
    tokens: int
    position: int


class VisionJudge:
    """Replies greedily. SmolVLM and Qwen2.5-VL read a picture once for all of its questions.

    The default is the paper's judge, which has 17 GB of weights and is meant for a GPU.
    `tiles` lets SmolVLM split a picture into as many as 17 parts, each as costly as the whole.
    """

    def __init__(
        self,
        model: str | Path = JUDGE,
        *,
        device: str | None = None,
        dtype: str | None = None,
        tiles: bool = False,
        batch_size: int = 16,
    ) -> None:
        require_count("batch_size", batch_size)
        source = Pretrained(str(model))
        source.require_judge(device, dtype)
        kind = "AutoModelForImageTextToText"
        self._model, self._processor = source.with_processor(kind, device, dtype, "bfloat16")
        if not getattr(self._processor, "chat_template", None):
            raise InputError(f"{model} has no chat template. Give an instruction-tuned model.")
        if hasattr(pixels := self._processor.image_processor, "do_image_splitting") and not tiles:
            pixels.do_image_splitting = False
        self._tokenizer, self._batch_size = self._processor.tokenizer, batch_size
        self._ends = end_tokens(self._model.generation_config, self._tokenizer)
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # As in later transformers.
        self._cache_key = "cache" if renamed else "past_key_values"
        self._read: dict[str, _Read] = {}
        self.name = source.named(self._model, f"tiles={tiles}")

    @torch.inference_mode()
    def ask(self, image: Image | None, questions: Sequence[str], max_tokens: int) -> list[str]:
        """Answer each question on its own, in at most `max_tokens` tokens."""
        require_count("max_tokens", max_tokens)
        if image is not None:
            least = max(_LEAST_SIDE, max(image.size) // _LONGEST_RATIO)
            image = image.convert("RGB").resize((max(image.width, least), max(image.height, least)))
        chats = [self._chat(question, pictured=image is not None) for question in questions]
        if image is None or not chats or self._model.config.model_type not in _SHARING:
            return [self._generated(image, chat, max_tokens) for chat in chats]
        mark = self._processor.image_token
        read = self._reading(image, chats[0].partition(mark)[0] + mark)
        rests = [chat.partition(mark)[2] for chat in chats]
        batches = (rests[at : at + self._batch_size] for at in range(0, len(rests), self._batch_size))
        return [reply for batch in batches for reply in self._continued(read, batch, max_tokens)]

    def _chat(self, question: str, *, pictured: bool) -> str:
        for token in self._tokenizer.all_special_tokens:  # A caption may hold "<image>".
            question = question.replace(token, " ") if len(token) > 1 else question
        text = {"type": "text", "text": question}
        content = [{"type": "image"}, text] if pictured else [text]
        chat = [{"role": "user", "content": content}]
        return str(self._processor.apply_chat_template(chat, add_generation_prompt=True))

    def _inputs(self, image: Image | None, text: str) -> Any:
        started = text.startswith(self._tokenizer.bos_token or "\0")
        inputs = self._processor(
            text=[text], images=image and [image], add_special_tokens=not started, return_tensors="pt"
        )
        return inputs.to(self._model.device, self._model.dtype)

    def _generated(self, image: Image | None, chat: str, max_tokens: int) -> str:
        inputs = self._inputs(image, chat)
        tokens = self._model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=self._ends,
            pad_token_id=self._ends[0],
        )
        return self._text(tokens[0, inputs["input_ids"].shape[1] :].tolist())

    def _text(self, tokens: list[int]) -> str:
        end = next((at for at, token in enumerate(tokens) if token in self._ends), len(tokens))
        return str(self._tokenizer.decode(tokens[:end], skip_special_tokens=True)).strip()

    def _reading(self, image: Image, start: str) -> _Read:
        key = fingerprint(image)
        if key not in self._read:
            inputs, body = self._inputs(image, start), self._model.base_model
            if hasattr(body, "rope_deltas"):  # Qwen gives a picture fewer positions than tokens.
                body.rope_deltas = None
            cache = body(**inputs, use_cache=True)[self._cache_key]
            tokens = inputs["input_ids"].shape[1]
            self._read[key] = _Read(cache, tokens, tokens + int(getattr(body, "rope_deltas", 0)))
        self._read[key] = self._read.pop(key)
        if len(self._read) > _PICTURES_KEPT:
            del self._read[next(iter(self._read))]
        return self._read[key]

    def _continued(self, read: _Read, texts: Sequence[str], max_tokens: int) -> list[str]:
        """Finish each chat from a copy of the picture's state. Padding lies between the two, masked."""
        device, ends = self._model.device, torch.tensor(self._ends, device=self._model.device)
        batch = self._tokenizer(
            list(texts), add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt"
        ).to(device)
        tokens, mask = batch["input_ids"], batch["attention_mask"]
        positions = read.position + (mask.cumsum(1) - 1).clamp(min=0)
        mask = torch.cat([mask.new_ones(len(texts), read.tokens), mask], 1)
        cache = copy.deepcopy(read.cache)
        cache.batch_repeat_interleave(len(texts))
        written = tokens[:, :0]
        while written.shape[1] < max_tokens and not torch.isin(written, ends).any(1).all():
            state = {"attention_mask": mask, "position_ids": positions, self._cache_key: cache}
            logits = self._model(input_ids=tokens, **state, use_cache=True, logits_to_keep=1).logits
            require_finite(logits, self.name)
            tokens, positions = logits.argmax(-1), positions[:, -1:] + 1
            mask, written = torch.cat([mask, mask[:, -1:]], 1), torch.cat([written, tokens], 1)
        return [self._text(row) for row in written.tolist()]
