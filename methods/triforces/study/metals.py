"""A made-up potential for alloys of 29 metals, which labels the generated structures. It is not DFT.

An atom's energy is Σ_j A e^(−p x) − √ρ + s E (|μ|² + |λ|²) / ρ², with ρ = Σ_j ξ² e^(−2q x) and x = r/r₀ − 1.
The first two terms are the second-moment approximation of tight binding. The third has the dipole μ and the
quadrupole λ of the bonds in ρ, as an angular-dependent potential does. No term reaches past 4 Å, and none
sees the cell's composition.

An element's r₀ and cohesive energy E give fcc the volume and bulk modulus of its crystal in ASE's `dcdft`
collection (WIEN2k). Bonds between distant groups are stronger, and s peaks at a half-filled d band.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from ase.collections import dcdft
from ase.data import atomic_numbers
from ase.units import GPa
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.methods.triforces.frames import ELEMENTS, Frame
from hwbed.methods.triforces.graph import Graph, graph_of

REACH = 4.0  # Å
GROUPS = {
    **{"Cu": 11, "Ti": 4, "Al": 13, "W": 6, "Ni": 10, "Zr": 4, "Pt": 10, "Fe": 8, "Nb": 5, "Mg": 2},
    **{"Au": 11, "Cr": 6, "Ru": 8, "Zn": 12, "Ta": 5, "Co": 9, "Pd": 10, "Sc": 3, "Mo": 6, "Ir": 9},
    **{"Ag": 11, "V": 5, "Re": 7, "Cd": 12, "Hf": 4, "Rh": 9, "Os": 8, "Tc": 7, "Li": 1},
}
"""Each metal's group in the periodic table. The order mixes them, so that the first few differ."""
_P, _Q = 10.5, 2.6
_FADE = 0.6  # Å
_BONDING = 0.002  # The share by which ξ grows, over the squared difference of two groups.


@cache
def volume(symbol: str) -> float:
    """In Å³ an atom."""
    return float(dcdft.data[symbol]["wien2k_volume"])


@cache
def _constants() -> Tensor:
    """Return r₀, E and the group by atomic number, as [elements, 3]."""
    table = np.zeros((ELEMENTS, 3))
    for symbol, group in GROUPS.items():
        cohesion = 9 * dcdft.data[symbol]["wien2k_B"] * GPa * volume(symbol) / (_P * _Q)
        table[atomic_numbers[symbol]] = (2**0.5 * volume(symbol)) ** (1 / 3), cohesion, group
    return torch.from_numpy(table)


def _energies(graph: Graph) -> Tensor:
    spacing, cohesion, group = _constants()[graph.numbers].T
    first, second, lengths = graph.centres, graph.neighbours, graph.lengths[:, 0]
    stretch = 2 * lengths / (spacing[first] + spacing[second]) - 1
    inside = ((REACH - lengths) / _FADE).clamp(0, 1)
    fade = inside**3 * (10 - 15 * inside + 6 * inside**2)
    strength = (cohesion[first] * cohesion[second]).sqrt() / (_P - _Q)
    repulsion = strength * _Q / 12 * torch.exp(-_P * stretch) * fade
    hopping = strength * _P / 12**0.5 * (1 + _BONDING * (group[first] - group[second]) ** 2)
    bonds = (hopping * torch.exp(-_Q * stretch)) ** 2 * fade
    density, along = graph.sum_edges(bonds), graph.directions
    dipole = graph.sum_edges(bonds[:, None] * along)
    quadrupole = graph.sum_edges(
        bonds[:, None, None] * (along[:, None] * along[..., None] - torch.eye(3) / 3)
    )
    lopsided = (dipole.square().sum(1) + quadrupole.square().sum((1, 2))) / density**2
    stiffness = torch.sin(torch.pi * group / 14) ** 2
    energies: Tensor = graph.sum_edges(repulsion) - density.sqrt() + stiffness * cohesion * lopsided
    return energies


@torch.inference_mode(False)
@torch.enable_grad()
def labels(frames: Sequence[Frame]) -> list[tuple[float, Floats, float]]:
    """Take frames with edges up to `REACH`. Return each one's energy, forces and pressure in GPa."""
    graph = graph_of(frames, REACH, _constants())
    graph.vectors.requires_grad_()
    energies = _energies(graph)
    (slopes,) = torch.autograd.grad(energies.sum(), graph.vectors)
    forces = graph.sum_edges(slopes).index_add(0, graph.neighbours, -slopes)
    work = graph.sum_edges((slopes * graph.vectors).sum(1))
    parts = (torch.split(each.detach(), graph.sizes.tolist()) for each in (energies, forces, work))
    return [
        (float(energy.sum()), force.numpy(), -float(virial.sum()) / (3 * frame.atoms.get_volume() * GPa))
        for frame, energy, force, virial in zip(frames, *parts, strict=True)
    ]
