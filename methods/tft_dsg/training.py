"""Pretrains the point encoder on classes, and then trains the rest on sentences."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hwbed.core.errors import InputError
from hwbed.methods.tft_dsg.muon import Muon
from hwbed.methods.tft_dsg.network import ANCHOR, OF_THE_CLASS, OTHER, Batch, GroundingNetwork
from hwbed.methods.tft_dsg.proposals import Proposals, overlaps_of, proposals_of
from hwbed.methods.tft_dsg.scans import Reference, Scan

_FOUND = 0.25
_PADDING = -100
_RATE_SHARES = {"others": 0.2, "frequencies": 0.02}
"""AdamW's rates, as shares of Muon's."""


def _padded(rows: list[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    padded, lengths = pad_sequence(rows, batch_first=True), torch.tensor([row.shape[0] for row in rows])
    return padded.to(device), (torch.arange(padded.shape[1]) < lengths[:, None]).to(device)


class Questions:
    """Pairs of a scan's proposals and a sentence's embeddings, served as batches."""

    def __init__(
        self, network: GroundingNetwork, found: Sequence[Proposals], words: Sequence[Tensor]
    ) -> None:
        self.device = network.words.weight.device
        samples = {each: torch.from_numpy(each.samples) for each in dict.fromkeys(found)}
        slabs = {each: network.encoder.first(own.to(self.device)) for each, own in samples.items()}
        whitened = {each: network.whitening(each) for each in dict.fromkeys(words)}
        self._slabs, self._words = [slabs[each] for each in found], [whitened[each] for each in words]
        self._places = [torch.from_numpy(each.places) for each in found]

    def batch(self, rows: Sequence[int]) -> Batch:
        slabs = pad_sequence([self._slabs[row] for row in rows], batch_first=True)
        places = _padded([self._places[row] for row in rows], self.device)
        return Batch(slabs, *places, *_padded([self._words[row] for row in rows], self.device))


def _batches(count: int, size: int, rng: np.random.Generator) -> Iterator[list[int]]:
    while True:
        order = rng.permutation(count).tolist()
        yield from (order[at : at + size] for at in range(0, max(count - size, 0) + 1, size))


def _group(name: str, weight: Tensor) -> str:
    if name.endswith(".basis"):
        return "frequencies"
    return "matrices" if weight.ndim == 2 and min(weight.shape) > 3 else "others"


class Descent:
    """Muon for the matrices and AdamW for the rest, with a warm-up over a tenth and then a linear decay.

    AdamW alone stays for longer on the plateau where a model has found the class, and guesses within it.
    """

    def __init__(self, module: nn.Module, loss: Callable[[], Tensor], rate: float) -> None:
        named = [(name, each) for name, each in module.named_parameters() if each.requires_grad]
        module.zero_grad()
        self._loss, self._weights = loss, [each for _, each in named]
        self._rate = rate
        self._muon = Muon(each for name, each in named if _group(name, each) == "matrices")
        rest = [
            {"params": [each for name, each in named if _group(name, each) == group], "peak": rate * share}
            for group, share in _RATE_SHARES.items()
        ]
        self._adam = torch.optim.AdamW(rest, fused=True)

    def step(self, pace: float = 1.0) -> Tensor:
        with torch.enable_grad():
            loss = self._loss()
            torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(self._weights, 1.0, foreach=True)
        self._muon.step(pace * self._rate)
        for group in self._adam.param_groups:
            group["lr"] = pace * group["peak"]
        self._adam.step()
        self._adam.zero_grad()
        return loss.detach()

    def run(self, steps: int, progress: Callable[[float], None]) -> list[float]:
        losses = []
        for step in range(steps):
            losses.append(float(self.step(min(10 * (step + 1) / steps, 1, (1 - step / steps) / 0.9))))
            if not np.isfinite(losses[-1]):
                raise InputError(f"the loss is not finite at step {step + 1}. Lower the learning rate.")
            progress((step + 1) / steps)
        return losses


def pretraining(network: GroundingNetwork, scans: Sequence[Scan], rng: np.random.Generator) -> Descent:
    """Teach the encoder each proposal's class, or that it is no object. The caller unfreezes it first."""
    samples, names = [], []
    for scan in scans:
        found = proposals_of(scan, network.design)
        samples.append(found.samples)
        names += ["" if name is None else scan.labels[name] for name in overlaps_of(scan, found).matched]
    classes, numbers = np.unique(names, return_inverse=True)
    if len(classes) < 2:
        raise InputError("the proposals match fewer than two classes. Check the scans' units and objects.")
    device = network.words.weight.device
    inputs, wanted = (torch.from_numpy(each).to(device) for each in (np.concatenate(samples), numbers))
    head = nn.Linear(network.design.width, len(classes))
    whole, batches = nn.Sequential(network.encoder, head.to(device)), _batches(len(names), 64, rng)

    def loss() -> Tensor:
        rows = next(batches)
        return functional.cross_entropy(whole(inputs[rows]), wanted[rows])

    return Descent(whole, loss, 0.015)


def _answer(scan: Scan, found: Proposals, reference: Reference) -> tuple[int, Tensor] | None:
    """Return the best proposal and each one's role, unless none overlaps the target enough."""
    overlaps, target = overlaps_of(scan, found), reference.object_id
    if overlaps.boxes[target].max() < _FOUND:
        return None
    roles = {name: OF_THE_CLASS for name in scan.objects if scan.labels[name] == scan.labels[target]}
    roles |= dict.fromkeys(reference.anchor_ids, ANCHOR)
    best = int((overlaps.boxes[target] + overlaps.masks[target]).argmax())
    by_proposal = [OTHER if name is None else roles.get(name, OTHER) for name in overlaps.matched]
    return best, torch.tensor(by_proposal)


def grounding(
    network: GroundingNetwork,
    scans: Mapping[str, Scan],
    references: Sequence[Reference],
    words: Sequence[Tensor],
    batch_size: int,
    rate: float,
    rng: np.random.Generator,
) -> Descent:
    """Nothing is rotated or mirrored, which would make "left" and "right" wrong."""
    found = [proposals_of(scans[each.scene_id], network.design) for each in references]
    answers = {}
    for row, each in enumerate(references):
        if answer := _answer(scans[each.scene_id], found[row], each):
            answers[row] = answer
    if not answers:
        raise InputError("no proposal overlaps any target. Check the scans' units and axes, or the grouping.")
    questions, usable = Questions(network, found, words), list(answers)
    batches = _batches(len(usable), batch_size, rng)

    def loss() -> Tensor:
        rows = [usable[at] for at in next(batches)]
        logits, roles = network(questions.batch(rows))
        best = torch.tensor([answers[row][0] for row in rows], device=questions.device)
        true = pad_sequence([answers[row][1] for row in rows], batch_first=True, padding_value=_PADDING)
        aside = functional.cross_entropy(roles.mT, true.to(questions.device), ignore_index=_PADDING)
        return functional.cross_entropy(logits, best) + 2 * aside

    return Descent(network, loss, rate)
