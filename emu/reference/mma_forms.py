"""How each form of `mma.sync` adds its products, block-scaled FP4 and FP8 among them.

The model is MMA-Sim's (arXiv 2511.10909), and `tensor_core.py` has its 16-bit case. Products are exact.
Each term has a nominal exponent. The terms and C are truncated to a fixed number of bits below the largest
exponent, and added exactly. The sum is truncated to float32, or rounded to float16.

In the FP4 forms, at K = 64, a term is the exact sum of 16 products times both scales, and its exponent is
that of the scales alone. In the others a term is one product, whose exponent is that of all its factors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.emu.formats.minifloat import Floats

Doubles = NDArray[np.float64]
LEAST_EXPONENTS = {
    **dict.fromkeys(("f32", "tf32", "bf16"), -126),
    **dict.fromkeys(("f16", "e5m2"), -14),
    **dict.fromkeys(("e4m3", "ue4m3"), -6),
    **dict.fromkeys(("e2m3", "e2m1"), 0),
    "e3m2": -2,
    "ue8m0": -127,
}
"""What a subnormal's exponent counts as, by PTX type."""


class Form(NamedTuple):
    a: str
    b: str
    products: int
    """How many are added to C at once."""
    kept_bits: int
    least_exponent: int
    scale: str = ""
    group: int = 1
    """The products in a term."""
    result: str = "f32"
    result_bits: int = 23
    """Of a float32's fraction."""


NVFP4 = Form("e2m1", "e2m1", 64, 35, -139, "ue4m3", 16)
"""sm_120's `kind::mxf4nvf4` with ue4m3 scales."""
MXFP4 = NVFP4._replace(scale="ue8m0")
"""sm_120's `kind::mxf4`, and `kind::mxf4nvf4` with ue8m0 scales."""


def form_of(architecture: str, a: str, b: str, result: str = "f32", scale: str = "") -> Form:
    """Return a form whose terms are single products. The types have PTX's names, such as e4m3."""
    older, element_bytes = architecture.startswith("sm_8"), {"tf32": 4, "f16": 2, "bf16": 2}.get(a, 1)
    least = (-21 if result == "f16" else -133) + older
    form = Form(a, b, (16 if older else 32) // element_bytes, 25 - older, least, scale, result=result)
    return form._replace(kept_bits=13, result_bits=13) if older and element_bytes == 1 else form


def binades(values: ArrayLike, type: str) -> Doubles:
    """Return 2 to each value's stored exponent, or zero for one that does not count."""
    values = np.asarray(values, np.float64)
    powers = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, LEAST_EXPONENTS[type]))
    return np.where((values != 0) & np.isfinite(values), powers, 0)


def factors(form: Form, type: str, values: ArrayLike, scales: ArrayLike | None) -> tuple[Doubles, Doubles]:
    """Return [..., K] elements times their scales, and what each gives to a term's nominal size."""
    values = np.asarray(values, np.float64)
    sizes = binades(values, type) if form.group == 1 else (values != 0).astype(np.float64)
    if scales is None:
        return values, sizes
    scales = np.asarray(scales, np.float64)
    block = values.shape[-1] // scales.shape[-1]
    with np.errstate(invalid="ignore"):
        return values * scales.repeat(block, -1), sizes * binades(scales, form.scale).repeat(block, -1)


def product(
    form: Form,
    a: ArrayLike,
    b: ArrayLike,
    a_scales: ArrayLike | None = None,
    b_scales: ArrayLike | None = None,
    c: ArrayLike = 0.0,
) -> Floats:
    """Return A[..., M, K] times B[..., N, K] transposed, plus C, as instructions chained along K give it.

    All are values, not codes. The scales are [..., M, blocks] and [..., N, blocks]. A last instruction
    that K does not fill is padded with zeros.
    """
    (left, left_sizes), (right, right_sizes) = (
        factors(form, form.a, a, a_scales),
        factors(form, form.b, b, b_scales),
    )
    total = np.zeros((*left.shape[:-1], right.shape[-2])) + np.asarray(c, np.float64)

    def term(x: Doubles, y: Doubles, k: int) -> Doubles:
        return x[..., k : k + form.group] @ y[..., k : k + form.group].swapaxes(-1, -2)

    left_counts, right_counts = np.sign(left_sizes), np.sign(right_sizes)
    with np.errstate(all="ignore"):
        for start in range(0, left.shape[-1], form.products):
            starts = range(start, min(start + form.products, left.shape[-1]), form.group)
            largest = np.maximum(binades(total, form.result), 2.0**form.least_exponent)
            for k in starts:  # The products of a term that are not zero all have one nominal size.
                count = np.maximum(term(left_counts, right_counts, k), 1) if form.group > 1 else 1
                largest = np.maximum(largest, term(left_sizes, right_sizes, k) / count)
            step = largest * 2.0**-form.kept_bits
            steps = np.trunc(total / step) + sum(np.trunc(term(left, right, k) / step) for k in starts)
            total = _rounded(steps * step, form) + 0.0
    return total.astype(np.float32)


def _rounded(exact: Doubles, form: Form) -> Doubles:
    if form.result == "f16":
        return exact.astype(np.float16).astype(np.float64)
    step = np.maximum(binades(exact, "f32"), 2.0**-126) * 2.0**-form.result_bits
    return (np.trunc(exact / step) * step).astype(np.float32).astype(np.float64)
