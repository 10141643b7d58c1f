"""The numbers that an ASE structure carries, and which of them are its energy and forces."""

import copy
from collections.abc import Collection
from typing import Any

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, suggest
from hwbed.methods.triforces.options import Labels

_USUAL = {
    "energy": ("energy", "ref_energy", "dft_energy", "total_energy", "totenergy"),
    "forces": ("forces", "force", "ref_forces", "ref_force", "dft_forces", "dft_force"),
}


def stored(atoms: Any) -> dict[str, Any]:
    """Return all that a structure carries, by key. No calculation is started, and stale results are out."""
    results = getattr(atoms.calc, "results", None)
    fresh = results if results and not atoms.calc.check_state(atoms) else {}
    arrays = {key: value for key, value in atoms.arrays.items() if key not in ("numbers", "positions")}
    return {str(key): copy.copy(value) for key, value in {**atoms.info, **arrays, **fresh}.items()}


def _usual_key(kind: str, present: Collection[str]) -> str:
    """Of two, one is often a model's own prediction, so neither is taken on trust."""
    found = sorted(key for key in present if key.lower() in _USUAL[kind])
    if len(found) > 1:
        keys = " or ".join(f"'{key}'" for key in found)
        raise InputError(f"the {kind} could be {keys}. Name one as `{kind}` in `labels`.")
    return found[0] if found else kind


def label_keys(labels: Labels, present: Collection[str]) -> tuple[str, str]:
    """Return the keys of the energy and the forces, for structures that have the keys `present`."""
    for named in (labels.energy, labels.forces):
        if named and named not in present:  # With `partial`, a misspelling would silently drop the label.
            known = suggest(named, sorted(present)) if present else "They have no labels."
            raise InputError(f"no structure has '{named}'. {known}")
    return labels.energy or _usual_key("energy", present), labels.forces or _usual_key("forces", present)


def label(found: dict[str, Any], key: str, shape: tuple[int, ...], remedy: str = "") -> Floats:
    if key not in found:
        known = suggest(key, found) if found else "It has no labels."
        raise InputError(f"it has no '{key}'. {known} {remedy}".strip())
    value = np.asarray(found[key])
    if value.dtype.kind not in "fiu" or value.shape != shape:
        wanted = f"numbers of the shape {shape}" if shape else "one number"
        got = f"the shape {value.shape} of {value.dtype}" if value.ndim else repr(value.item())
        raise InputError(f"its '{key}' must be {wanted}; got {got}.")
    if not np.isfinite(value).all():
        raise InputError(f"its '{key}' is not finite. Mend it, or remove the structure.")
    return value.astype(np.float64)
