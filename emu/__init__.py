"""Bit-exact emulators of 4-bit block formats. Importing this loads neither numba nor torch."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
