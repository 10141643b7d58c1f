"""OWL-ViT as the detector, in place of the paper's YOLOE, and BLIP as the matcher."""

from collections.abc import Sequence
from pathlib import Path

import torch
from PIL.Image import Image

from hwbed.core.arguments import require_number
from hwbed.core.errors import InputError
from hwbed.methods.detailmaster.boxes import Box
from hwbed.methods.detailmaster.pretrained import Pretrained, require_finite

_QUERY = "a {}"  # A bare noun scores several times lower.


class OwlDetector:
    """A name is present if its best box scores at least `threshold`. Names do not compete for boxes."""

    def __init__(
        self,
        model: str | Path = "google/owlvit-base-patch32",
        *,
        threshold: float = 0.05,
        device: str | None = None,
    ) -> None:
        require_number("threshold", threshold, zero=True)
        if threshold >= 1:
            raise InputError(f"threshold must be below 1; got {threshold}.")
        source = Pretrained(str(model))
        source.require_type("detector", "owlvit")
        self._model, self._processor = source.with_processor("OwlViTForObjectDetection", device)
        self._threshold = threshold
        self._most_tokens: int = self._model.config.text_config.max_position_embeddings
        self.name = source.named(self._model, threshold)

    def cuts(self, name: str) -> bool:
        """Whether the name is too long for a query, so that only its start is looked for."""
        tokens = self._processor.tokenizer(_QUERY.format(name), verbose=False)["input_ids"]
        return len(tokens) > self._most_tokens

    @torch.inference_mode()
    def detect(self, image: Image, names: Sequence[str]) -> list[Box | None]:
        """Return each name's best box in pixels, or None if it scores under the threshold."""
        if not names:
            return []
        texts, rgb = [_QUERY.format(name) for name in names], image.convert("RGB")
        queries = self._processor.tokenizer(
            texts, padding="max_length", truncation=True, max_length=self._most_tokens, return_tensors="pt"
        )
        pixels = self._processor.image_processor(rgb, return_tensors="pt", input_data_format="channels_last")
        output = self._model(**queries.to(self._model.device), **pixels.to(self._model.device))
        require_finite(output.logits, self.name)
        scores, best = output.logits[0].sigmoid().max(0)  # [patches, names]
        centres, sides = output.pred_boxes[0, best].double().cpu().split(2, dim=1)
        corners = torch.cat([centres - sides / 2, centres + sides / 2], 1) * torch.tensor(image.size * 2)
        return [
            tuple(box) if score >= self._threshold else None
            for box, score in zip(corners.tolist(), scores.tolist(), strict=True)
        ]


class BlipMatcher:
    """The cosine similarity of a BLIP retrieval model, such as Salesforce/blip-itm-large-coco."""

    def __init__(self, model: str | Path, *, device: str | None = None) -> None:
        source = Pretrained(str(model))
        source.require_type("matcher", "blip")
        self._model, self._processor = source.with_processor("BlipForImageTextRetrieval", device)
        self.name = source.named(self._model)

    @torch.inference_mode()
    def match(self, image: Image, names: Sequence[str]) -> list[float]:
        """Return the cosine similarity of the image to each name."""
        inputs = self._processor(
            images=image.convert("RGB"), text=list(names), padding=True, truncation=True, return_tensors="pt"
        )
        cosines: list[float] = self._model(**inputs.to(self._model.device), use_itm_head=False)[0][0].tolist()
        return cosines
