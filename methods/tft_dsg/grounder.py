"""The grounding model as its users see it: train it, ask it, score it and store it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Mask
from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document
from hwbed.core.io.files import on_the_client
from hwbed.core.io.staging import replace_bytes
from hwbed.core.settings import FormatVersion2, Settings, validate
from hwbed.core.study import unwatched
from hwbed.methods.shared.tensor_files import read_tensors
from hwbed.methods.shared.torch_setup import initialised_from, usable_device
from hwbed.methods.tft_dsg import training
from hwbed.methods.tft_dsg.network import GroundingNetwork
from hwbed.methods.tft_dsg.options import TEXT_ENCODER, Design
from hwbed.methods.tft_dsg.proposals import Proposals, overlaps_of, proposals_of, scale_for
from hwbed.methods.tft_dsg.scans import Reals, Reference, Scan, listed, require_objects, require_scans
from hwbed.methods.tft_dsg.text import TextEncoder

_BATCH = 64
_KEY = "hwbed.tft_dsg"
_FINGERPRINT = "text_fingerprint"
"""The stored tensor by which a wrong text encoder is noticed."""


class _Header(Settings):
    """What a model's safetensors file holds as JSON, under the metadata key `_KEY`."""

    format_version: FormatVersion2
    text_encoder: str
    design: Design
    """Version 1 has no `scale`, and its lengths are as given."""


@dataclass(frozen=True, eq=False)
class Grounding:
    """The object that a sentence means, as `Grounder.ground` finds it."""

    box: Reals
    """[2, 3]: the lowest and the highest corner, in the scan's frame."""
    mask: Mask
    """True at the object's points."""
    probability: float
    """The model's share for this proposal among the scan's. It cannot say that the object is absent."""


class Grounder:
    """Takes a coloured point cloud and a sentence, and returns a box and a point mask.

    `design` takes `tuning` ("text-aware", "text-free" or "none"), `relations` ("spectral", "handcrafted" or
    "none"), `blind`, and the keys under `network` in `hwbed show tft-dsg`.
    """

    def __init__(
        self,
        text_encoder: TextEncoder | str | Path = TEXT_ENCODER,
        *,
        seed: int = 0,
        device: str | None = None,
        **design: Any,
    ) -> None:
        require_count("seed", seed, least=0)
        checked, self._rng = validate(Design, Document(design)), np.random.default_rng(seed)
        if not isinstance(text_encoder, TextEncoder):
            text_encoder = TextEncoder(text_encoder, device=device)
        self.text_encoder = text_encoder
        with self._seeded():
            network = GroundingNetwork(checked, text_encoder.width)
        self._network = network.to(usable_device(device or text_encoder.device))
        self._is_pretrained = self._is_trained = False

    @property
    def _design(self) -> Design:
        return self._network.design

    def _seeded(self) -> AbstractContextManager[None]:
        return initialised_from(int(self._rng.integers(2**63)))

    def pretrain(self, scans: Mapping[str, Scan], *, steps: int = 300) -> list[float]:
        """Train the point encoder to name the class of each proposal, and freeze it. Return the losses."""
        require_count("steps", steps)
        require_scans(scans)
        if self._is_trained:
            raise InputError("the point encoder is frozen once the model is trained. Make a new model.")
        if not (labelled := [scan for scan in scans.values() if scan.objects]):
            raise InputError("no scan has objects to learn from.")
        encoder, before = self._network.encoder.requires_grad_(True), self._design
        self._network.design = before.model_copy(update={"scale": scale_for(labelled, before)})
        try:
            with self._seeded():
                descent = training.pretraining(self._network, labelled, self._rng)
            losses = descent.run(steps, unwatched)
        except BaseException:
            self._network.design = before  # Other scans may follow, in another unit.
            raise
        finally:
            encoder.requires_grad_(False).zero_grad()
        self._is_pretrained = True
        return losses

    def _take_encoder(self, other: "Grounder") -> None:
        self._network.encoder.load_state_dict(other._network.encoder.state_dict())
        self._network.design = self._design.model_copy(update={"scale": other._design.scale})
        self._is_pretrained = other._is_pretrained

    def _take_weights(self, other: "Grounder") -> None:
        """Go on from a trained model. The modules that it lacks keep their starting weights."""
        self._take_encoder(other)
        self._network.load_state_dict(other._network.state_dict(), strict=False)
        self._is_trained = other._is_trained

    def _words(self, scans: Mapping[str, Scan], references: Sequence[Reference]) -> list[torch.Tensor]:
        require_scans(scans)
        require_objects({name: scan.objects for name, scan in scans.items()}, references)
        return self.text_encoder.embed(each.text for each in references)

    def _descent(
        self, scans: Mapping[str, Scan], references: Sequence[Reference], batch_size: int, rate: float
    ) -> training.Descent:
        words = self._words(scans, references)
        if not self._is_pretrained:  # On these scans alone: the others may be held out.
            self.pretrain({each.scene_id: scans[each.scene_id] for each in references})
        if not self._is_trained:
            self._network.whitening.fit(words)
        return training.grounding(self._network, scans, references, words, batch_size, rate, self._rng)

    def fit(
        self,
        scans: Mapping[str, Scan],
        references: Iterable[Reference],
        *,
        steps: int = 500,
        batch_size: int = 32,
        learning_rate: float = 0.025,
        progress: Callable[[float], None] = unwatched,
    ) -> list[float]:
        """Train all but the two encoders, and return each step's loss. A second call trains further.

        It calls `pretrain` if you have not. A reference is passed over if no proposal's box overlaps its
        target's by 0.25. If training fails or is interrupted, the weights go back to what they were.
        """
        require_count("steps", steps)
        require_count("batch_size", batch_size)
        require_number("learning_rate", learning_rate)
        descent = self._descent(scans, listed(references), batch_size, learning_rate)
        before = {name: value.clone() for name, value in self._network.state_dict().items()}
        try:
            losses = descent.run(steps, progress)
        except BaseException:
            self._network.load_state_dict(before)
            raise
        self._is_trained = True
        return losses

    def _require_trained(self) -> None:
        if not self._is_trained:
            raise InputError("this model is untrained. Call `fit`, or `load` a trained one.")

    @torch.no_grad()
    def _choices(
        self, found: Sequence[Proposals], words: Sequence[torch.Tensor]
    ) -> Iterator[tuple[int, float]]:
        questions, rows = training.Questions(self._network, found, words), range(len(found))
        for start in rows[::_BATCH]:
            shares, best = self._network(questions.batch(rows[start : start + _BATCH]))[0].softmax(-1).max(-1)
            yield from zip(best.tolist(), shares.tolist(), strict=True)

    def ground(self, scan: Scan, sentence: str) -> Grounding:
        """Find what the sentence means. The scan's `objects` and `labels` are not looked at."""
        self._require_trained()
        if not isinstance(scan, Scan):
            raise InputError(f"expected a Scan(points, colours); got {type(scan).__name__}.")
        found = proposals_of(scan, self._design)
        [(best, share)] = self._choices([found], self.text_encoder.embed([sentence]))
        mask = np.zeros(len(scan.points), dtype=bool)
        mask[found.members[best]] = True
        if mask.all() and not scan.proposals:
            warnings.warn(
                "No separate object was found, so the answer is the whole cloud, with a probability of 0. "
                "Check its unit, change `grouping`, or give the Scan `proposals`.",
                stacklevel=2,
            )
            share = 0.0
        return Grounding(found.boxes[best].copy(), mask, share)

    def evaluate(self, scans: Mapping[str, Scan], references: Iterable[Reference]) -> pd.DataFrame:
        """Return a row for each reference, with the `box_iou` and `mask_iou` of `ground`'s answer.

        `best_box_iou` and `best_mask_iou` are the most that any of the scan's `proposals` has. `same_class`
        counts the objects of the target's class, itself among them.
        """
        self._require_trained()
        references = listed(references)
        words, rows = self._words(scans, references), []
        found = [proposals_of(scans[each.scene_id], self._design) for each in references]
        for each, own, (best, _) in zip(references, found, self._choices(found, words), strict=True):
            scan = scans[each.scene_id]
            overlaps = overlaps_of(scan, own)
            boxes, masks = overlaps.boxes[each.object_id], overlaps.masks[each.object_id]
            asked = {name: getattr(each, name) for name in ("scene_id", "object_id", "text", "kind")}
            chosen = {"box_iou": boxes[best], "mask_iou": masks[best]}
            ceiling = {"best_box_iou": boxes.max(), "best_mask_iou": masks.max(), "proposals": len(boxes)}
            same_class = sum(scan.labels[name] == scan.labels[each.object_id] for name in scan.objects)
            rows.append({**asked, **chosen, **ceiling, "same_class": same_class})
        return pd.DataFrame(rows)

    def _bytes(self) -> bytes:
        self._require_trained()
        source = on_the_client(self.text_encoder.source)
        header = _Header(format_version=2, text_encoder=source, design=self._design)
        tensors = self._network.state_dict() | {_FINGERPRINT: self.text_encoder._fingerprint}
        plain = {name: value.cpu().contiguous() for name, value in tensors.items()}
        return safetensors.torch.save(plain, {_KEY: header.model_dump_json()})

    def save(self, path: str | Path) -> None:
        """Write a safetensors file. It names the text encoder, and does not hold it."""
        if (path := Path(path)).exists() and path.suffix != ".safetensors":
            raise InputError(f"{path} exists, and only a .safetensors file is replaced. Choose another name.")
        replace_bytes(path, self._bytes())

    @classmethod
    def load(
        cls,
        path: str | Path,
        *,
        text_encoder: TextEncoder | str | Path | None = None,
        device: str | None = None,
    ) -> Self:
        """Give `text_encoder` if the one that it was trained with has moved, or is loaded already."""
        header, tensors = read_tensors(Path(path), _KEY, _Header, "a saved Grounder")
        if _FINGERPRINT not in tensors or not all(each.isfinite().all() for each in tensors.values()):
            raise InputError("its weights are incomplete, or not finite.", where=str(path))
        model = cls(text_encoder or header.text_encoder, device=device, **header.design.model_dump())
        then, now = tensors.pop(_FINGERPRINT), model.text_encoder._fingerprint
        if then.shape != now.shape or (then - now).norm() > 0.01 * then.norm():
            message = f"it was trained with {header.text_encoder}, and {model.text_encoder.source} now"
            raise InputError(f"{message} gives other embeddings.", where=str(path))
        try:
            model._network.load_state_dict(tensors)
        except RuntimeError as error:
            raise InputError("its weights do not fit its header.", where=str(path)) from error
        model._is_pretrained = model._is_trained = True
        return model
