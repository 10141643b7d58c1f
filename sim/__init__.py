"""Instruments for time: the serving simulator, and the estimate of a torch step."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
