"""The processor's fused multiply-add, for compiled code. Python's own arrives only with 3.13."""

from typing import Any

from numba.extending import intrinsic


def _fused(context: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda context, builder, signature, values: builder.fma(*values)


fma = intrinsic(_fused)
