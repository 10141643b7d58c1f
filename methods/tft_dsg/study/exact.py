"""What must hold of the two modules, whatever they have learned. Each is tried in float64."""

import math
from collections.abc import Iterator

import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from hwbed.core.claims import Claim, check
from hwbed.methods.shared.torch_setup import initialised_from
from hwbed.methods.tft_dsg.relations import SpectralGeometry, offsets
from hwbed.methods.tft_dsg.scans import box_iou
from hwbed.methods.tft_dsg.tuning import TextAwareTuning


def _gap(*differences: Tensor) -> float:
    return float(torch.cat([each.flatten() for each in differences]).abs().max())


def _zero(statement: str, *differences: Tensor, within: float = 1e-10) -> Claim:
    gap = _gap(*differences)
    return check(statement, f"within {within:g}", f"off by {gap:.1e}", holds=gap <= within)


def _of_geometry() -> Iterator[Claim]:
    geometry, points = SpectralGeometry().double(), 6 * torch.rand(7, 3, dtype=torch.float64)
    both = torch.stack(geometry(points))
    s, a = both

    def change(moved: Tensor) -> Tensor:
        return torch.stack(geometry(moved)) - both

    asymmetries = s - s.swapaxes(0, 1), a + a.swapaxes(0, 1)
    yield _zero("Swapping two objects keeps S, and flips the sign of A", *asymmetries)
    yield _zero("S is 1 and A is 0 from an object to itself", s.diagonal() - 1, a.diagonal())
    yield _zero("S² + A² = 1", s**2 + a**2 - 1)
    yield _zero("Translating the scene changes neither", change(points + torch.tensor([5.0, -3, 2])))
    order = torch.randperm(7)
    permuted = torch.stack(geometry(points[order]))
    yield _zero("Permuting the objects permutes both", permuted - both[:, order][:, :, order])
    u, v = torch.randn(2, 1, 1, 32, dtype=torch.float64)
    direct = s @ u.flatten() + a @ v.flatten()
    yield _zero("The factored bias is u·S + v·A", geometry.bias(points[None], u, v) - direct)
    opposite = torch.stack([points[0], points[0] + points[1], points[0] - points[1]])
    tie = geometry.bias(opposite[None], u, 0 * v)
    yield _zero("With cosines alone, candidates at +Δ and −Δ tie", tie[0, 0, 1, 0] - tie[0, 0, 2, 0])
    turn = torch.from_numpy(Rotation.from_rotvec([0.3, -0.5, 1.0]).as_matrix())
    gap = min(map(_gap, change(points @ turn.T)))
    yield check("Rotating only the points changes both", "by over 0.1", f"by {gap:.2f}", holds=gap > 0.1)
    geometry.basis.copy_(geometry.basis @ turn.T)
    yield _zero("Rotating the points and B together changes neither", change(points @ turn.T))
    mean = SpectralGeometry(frequencies=20_000).double()(points / 2)[0].mean(-1)
    kernel = torch.exp(-2 * (math.pi * 0.15) ** 2 * offsets(points / 2).square().sum(-1))
    # Five standard errors, as a cosine's deviation is about 0.7 at most.
    yield _zero("Over 20,000 frequencies, the mean of S is exp(−2π²σ²‖Δ‖²)", mean - kernel, within=0.025)


def _of_tuning() -> Iterator[Claim]:
    tuning, (visual, text) = TextAwareTuning(8, 8).double(), torch.randn(2, 1, 5, 8, dtype=torch.float64)
    yield _zero("Untrained TFT is the identity", tuning(visual, text) - visual, within=0)
    tuning.up.weight.normal_()
    padded = tuning(visual, text, torch.arange(5)[None] < 3)
    yield _zero("Padding does not change TFT's output", padded - tuning(visual, text[:, :3]))


def checks() -> list[Claim]:
    iou = box_iou([[0, 0, 0], [1, 1, 1]], [[0.5, 0, 0], [1.5, 1, 1]])
    with initialised_from(0), torch.no_grad():
        cubes = _zero("Unit cubes offset by 0.5 have an IoU of 1/3", torch.tensor(iou) - 1 / 3)
        return [*_of_geometry(), *_of_tuning(), cubes]
