"""hwbed: will this method pay off on my GPU, with my workload?

Names load on first use, so that importing the package, and `hwbed --help`, stay quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
