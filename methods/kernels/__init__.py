"""Checks CUDA kernels, ours or yours, against the emulator: on a GPU, or on the PTX interpreter."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
