"""Textbook FLOP counts of torch's dense factorisations (Golub and Van Loan, Matrix Computations)."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Given = Mapping[str, Any]


def _each_matrix(key: str, count: Callable[[int, int], float]) -> Callable[[Given], float]:
    """`count` takes the longer side, then the shorter."""

    def flops(given: Given) -> float:
        *batch, rows, columns = given[key].shape
        return math.prod(batch) * count(max(rows, columns), min(rows, columns))

    return flops


def _substitution(factor: str, right: str, passes: int) -> Callable[[Given], float]:
    return lambda given: float(passes * given[factor].shape[-1] * given[right].numel())


_lu = _each_matrix("A", lambda m, n: m * n**2 - n**3 / 3)

FACTORISATIONS: dict[str, Callable[[Given], float]] = {
    "linalg_cholesky_ex": _each_matrix("self", lambda _, n: n**3 / 3),
    "cholesky_inverse": _each_matrix("self", lambda _, n: 2 * n**3 / 3),
    "cholesky_solve": _substitution("input2", "self", 2),
    "linalg_solve_triangular": _substitution("self", "B", 1),
    "linalg_lu_factor_ex": _lu,
    "linalg_lu_solve": _substitution("LU", "B", 2),
    "_linalg_solve_ex": lambda given: _lu(given) + _substitution("A", "B", 2)(given),
    "linalg_inv_ex": _each_matrix("A", lambda _, n: 2 * n**3),
    "linalg_qr": _each_matrix("A", lambda m, n: 4 * n**2 * (m - n / 3)),
    # While it is recorded, torch computes the vectors even if only the values were asked for.
    "_linalg_eigh": _each_matrix("A", lambda _, n: 9 * n**3),
    "_linalg_svd": _each_matrix("A", lambda m, n: 14 * m * n**2 + 8 * n**3),
}
"""By operation. They seldom reach a product's rate, least of all when they are small and on a GPU."""
