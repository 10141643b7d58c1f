"""A fitted model as an ASE calculator."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from ase.calculators import calculator
from ase.stress import full_3x3_to_voigt_6_stress

from hwbed.core.errors import InputError
from hwbed.methods.triforces.frames import frames_of
from hwbed.methods.triforces.model import Model
from hwbed.methods.triforces.networks import Network
from hwbed.methods.triforces.prediction import predict, require_fitted


class Calculator(calculator.Calculator):  # type: ignore[misc]
    """Gives energy, forces, and stress where there is a cell. It keeps its own copy of a model or file."""

    implemented_properties: ClassVar = ["energy", "free_energy", "energies", "forces", "stress"]

    @torch.inference_mode(False)
    def __init__(
        self, model: Model | str | Path, *, network: Network | None = None, dtype: torch.dtype = torch.float64
    ) -> None:
        """`network` is for a file made around your own, as in `Model.load`."""
        super().__init__()
        if isinstance(model, Model) and network is not None:
            raise InputError("a Model has its network already. Give `network` only with a file.")
        own = copy.deepcopy(model) if isinstance(model, Model) else Model.load(model, network)
        self._model = own.to(dtype)
        require_fitted(self._model)

    def _get_name(self) -> str:
        return "triforces"

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        """Fill `results`. ASE calls this when a property is asked for."""
        super().calculate(atoms, properties, system_changes)
        (found,) = predict(self._model, frames_of(self.atoms, self._model.architecture.cutoff))
        energy = float(found.energies.sum())
        self.results: dict[str, Any] = {"energy": energy, "free_energy": energy}
        self.results |= {"energies": found.energies, "forces": found.forces}
        if self.atoms.cell.rank == 3:
            self.results["stress"] = full_3x3_to_voigt_6_stress(found.virial) / self.atoms.get_volume()
        elif "stress" in properties:
            raise calculator.PropertyNotImplementedError("stress needs a cell with three vectors.")
