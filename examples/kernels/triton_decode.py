"""An NVFP4 decoder in Triton."""

import triton
import triton.language as tl


@triton.jit
def e2m1(code):
    """As a float16, the code's bits stand for its value over 2¹⁴."""
    bits = (code.to(tl.uint16) & 7) << 9 | (code.to(tl.uint16) & 8) << 12
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def decode(payload, scales, tensor_scale, out, count, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = at < count
    code = tl.load(payload + at // 2, inside) >> (at % 2 * 4)
    scale = tl.load(scales + at // 16, inside).to(tl.float32)
    tl.store(out + at, e2m1(code) * scale * tensor_scale, inside)
