"""Checks CUDA kernels, ours or yours, against the emulator: on a GPU, or on the PTX interpreter."""

from hwbed.methods.kernels.validation import Validation, validate

__all__ = ["Validation", "validate"]
