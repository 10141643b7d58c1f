"""The relation table: which encodings of an offset let a linear score pick one of four like candidates."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hwbed.methods.tft_dsg.relations import SpectralGeometry, handcrafted
from hwbed.methods.tft_dsg.study.settings import BOTH, COSINE, HANDCRAFTED, MLP, SINE, TOO_FINE, RelationTable

GROUPS = {"direction": (0, 1, 2, 3), "near_far": (4, 5), "given_distance": (6, 7, 8)}
_ROOM_M = (6, 6, 1)
_MARGIN_M = 0.2
_BATCH = 128
Scenes = tuple[Tensor, Tensor, Tensor]
"""The candidates' offsets from the anchor [n, 4, 3], the relation asked for, and the right candidate."""


def scenes(count: int, rng: np.random.Generator, device: str) -> Scenes:
    """Draw this many, and keep those with a clear winner."""
    places, asked = rng.random((count, 5, 3)) * _ROOM_M, np.arange(count) % 9
    delta = places[:, 1:] - places[:, :1]
    x, y, far = delta[..., 0], delta[..., 1], np.linalg.norm(delta, axis=-1)
    merits = np.stack([-x, x, -y, y, -far, far, *(-abs(far - ring) for ring in (1.5, 2.5, 3.5))])
    merit = merits[asked, np.arange(count)]
    clear = merit.max(1) - np.sort(merit)[:, -2] >= _MARGIN_M
    parts = (delta.astype(np.float32), asked, merit.argmax(1))
    offsets, relations, winners = (torch.from_numpy(each[clear]).to(device) for each in parts)
    return offsets, relations, winners


class _Scorer(nn.Module):
    def __init__(self, features: str) -> None:
        super().__init__()
        self.features = features
        if features == MLP:
            self.mlp = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64))
        elif features != HANDCRAFTED:
            self.geometry = SpectralGeometry(sigma=2 if features == TOO_FINE else 0.15)
        self.relations = nn.Parameter(torch.zeros(9, self.encoded(torch.ones(3)).shape[-1]))

    def encoded(self, delta: Tensor) -> Tensor:
        if self.features == HANDCRAFTED:
            return handcrafted(delta)
        if self.features == MLP:
            hidden: Tensor = self.mlp(delta)
            return hidden
        cos, sin = self.geometry._waves(delta)
        waves = {COSINE: [cos], SINE: [sin], BOTH: [cos, sin], TOO_FINE: [cos, sin]}
        return torch.cat(waves[self.features], -1)

    def forward(self, delta: Tensor, asked: Tensor) -> Tensor:
        return (self.encoded(delta) * self.relations[asked, None]).sum(-1)


def accuracies(
    features: str,
    settings: RelationTable,
    rng: np.random.Generator,
    device: str,
    progress: Callable[[float], None],
) -> dict[str, float]:
    """Train a scorer from torch's global stream, and return its percentages on new scenes."""
    (delta, asked, winners), test = (scenes(count, rng, device) for count in (settings.train, settings.test))
    scorer = _Scorer(features).to(device)
    rates = [
        {"params": [each], "lr": 0.002 if name.endswith("basis") else 0.02}
        for name, each in scorer.named_parameters()
    ]
    optimizer = torch.optim.Adam(rates, fused=True)
    for step in range(settings.steps):
        rows = torch.from_numpy(rng.integers(len(delta), size=_BATCH)).to(device)
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(scorer(delta[rows], asked[rows]), winners[rows]))
        optimizer.step()
        progress((step + 1) / settings.steps)
    with torch.no_grad():
        right = 100.0 * (scorer(*test[:2]).argmax(1) == test[2]).cpu().numpy()
    by_group = {name: right[np.isin(test[1].cpu().numpy(), own)].mean() for name, own in GROUPS.items()}
    return by_group | {"all": right.mean()}
