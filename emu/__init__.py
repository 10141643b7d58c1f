"""Bit-exact emulators of 4-bit block formats. Importing this loads neither numba nor torch."""

from hwbed.emu.checkpoint.loading import Checkpoint
from hwbed.emu.checkpoint.packing import quantize_checkpoint
from hwbed.emu.codec import dequantize, quantize
from hwbed.emu.formats import FORMATS, Format, get_format
from hwbed.emu.gemm import matmul
from hwbed.emu.noise import qsnr
from hwbed.emu.quantized import Quantized
from hwbed.emu.swizzle import swizzle_scales, unswizzle_scales
from hwbed.emu.tensor_core import hopper_dot
from hwbed.emu.torch_model import quantize_model

__all__ = [
    "FORMATS",
    "Checkpoint",
    "Format",
    "Quantized",
    "dequantize",
    "get_format",
    "hopper_dot",
    "matmul",
    "qsnr",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "swizzle_scales",
    "unswizzle_scales",
]
