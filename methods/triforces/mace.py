"""MACE (Batatia et al., arXiv 2206.07697), from the package mace-torch, as an interaction network.

The package's own model runs unchanged. Its atoms' scalar features, from both layers, take the place of its
energy. It has two layers, harmonics up to degree 2, four-body terms, and vectors between the layers.
"""

import io
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from hwbed.core.errors import missing_extra
from hwbed.methods.triforces.frames import ELEMENTS
from hwbed.methods.triforces.graph import Graph

_ATOMS_A_CUBIC_ANGSTROM = 0.06  # A typical solid's. MACE divides its messages by the number of neighbours.
_RADIAL_GAIN = 10


def imported() -> tuple[Any, Any]:
    """Importing mace turns off torch.load's guard against code in files, for the whole process. Undo that.

    It also prints that it lacks optional kernels, which we do not use.
    """
    with patch.dict(os.environ), redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        try:
            from mace import modules  # noqa: I001  e3nn loads only after it.
            import e3nn.o3
        except ModuleNotFoundError as error:
            raise missing_extra("the network mace needs its own package", "mace-torch") from error
    return modules, e3nn


@contextmanager
def _exact_and_uncompiled(e3nn: Any) -> Iterator[None]:
    """Have e3nn make its constants in float64, and skip TorchScript, which is slow to start."""
    dtype, options = torch.get_default_dtype(), e3nn.get_optimization_defaults()
    torch.set_default_dtype(torch.float64)
    e3nn.set_optimization_defaults(jit_script_fx=False)
    try:
        yield
    finally:
        torch.set_default_dtype(dtype)
        e3nn.set_optimization_defaults(**options)


class Mace(nn.Module):
    def __init__(self, width: int, cutoff: float) -> None:
        super().__init__()
        modules, e3nn = imported()
        with _exact_and_uncompiled(e3nn), warnings.catch_warnings(action="ignore"):
            self.model = modules.MACE(
                r_max=cutoff,
                num_bessel=8,
                num_polynomial_cutoff=5,
                max_ell=2,
                interaction_cls=modules.RealAgnosticResidualInteractionBlock,
                interaction_cls_first=modules.RealAgnosticResidualInteractionBlock,
                num_interactions=2,
                num_elements=ELEMENTS,
                hidden_irreps=e3nn.o3.Irreps(f"{width}x0e + {width}x1o"),
                MLP_irreps=e3nn.o3.Irreps("1x0e"),
                atomic_energies=np.zeros(ELEMENTS),
                avg_num_neighbors=_ATOMS_A_CUBIC_ANGSTROM * 4 / 3 * np.pi * cutoff**3,
                atomic_numbers=list(range(ELEMENTS)),
                correlation=3,
                gate=nn.functional.silu,
                use_reduced_cg=False,  # Otherwise the weights' shapes depend on what else is installed.
            )
        self._strengthen_start()
        self.model.readouts.requires_grad_(False)
        for module in self.model.modules():  # With this mark, a copy would go through TorchScript.
            vars(module).pop("__codegen__", None)
        self.mix = nn.Linear(2 * width, width)
        self._constants = {name: each.clone() for name, each in self.model.named_buffers()}
        self.to(torch.get_default_dtype())

    @torch.no_grad()
    def _strengthen_start(self) -> None:
        """e3nn's start expects inputs of order 1. A one-hot row and the radial functions are far smaller."""
        self.model.node_embedding.linear.weight.mul_(ELEMENTS**0.5)
        for interaction in self.model.interactions:
            interaction.skip_tp.weight.mul_(ELEMENTS**0.5)
            interaction.conv_tp_weights.layer0.weight.mul_(_RADIAL_GAIN)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Round the constants afresh at each cast. Through float32, they would spoil float64's symmetry."""
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name, buffer in self.model.named_buffers():
            buffer.copy_(self._constants[name])
        return self

    def element_tables(self) -> list[nn.Module]:
        """Return the parts that have their own weights for each element."""
        skips = [each.skip_tp for each in self.model.interactions]
        return [
            self.model.node_embedding,
            *skips,
            *(each.symmetric_contractions for each in self.model.products),
        ]

    def forward(self, graph: Graph) -> Tensor:
        like, atoms, width = graph.vectors, len(graph.numbers), self.mix.out_features
        # MACE adds each edge's shift to the difference of two positions, so zero positions leave the shift.
        given = {
            "positions": like.new_zeros(atoms, 3),
            "shifts": -graph.vectors,
            "edge_index": torch.stack([graph.neighbours, graph.centres]),
            "node_attrs": like.new_zeros(atoms, ELEMENTS).scatter(1, graph.numbers[:, None], 1),
            "batch": graph.structures,
            "ptr": nn.functional.pad(graph.sizes.cumsum(0), (1, 0)),
            "cell": like.new_zeros(3 * len(graph.sizes), 3),
        }
        features = self.model(given, compute_force=False)["node_feats"]  # scalars, vectors, and scalars
        mixed: Tensor = self.mix(torch.cat([features[:, :width], features[:, -width:]], 1))
        return mixed
