"""ANTIC: compresses a simulation in one pass, as the weights of a neural field that follows it.

From "ANTIC: Adaptive Neural Temporal In Situ Compressor", Cranganore et al., arXiv 2604.09543.
docs/methods/antic.md specifies the file, and says what is ours. Names load on first use, and most need torch.
"""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names

if TYPE_CHECKING:
    from hwbed.methods.antic.codec import Codec
    from hwbed.methods.antic.compressor import Compressor, FitWarning
    from hwbed.methods.antic.flow import KolmogorovFlow
    from hwbed.methods.antic.offline import compare, compress
    from hwbed.methods.antic.reader import Reader
    from hwbed.methods.antic.selectors import Enstrophy, Surge, Uniform
    from hwbed.methods.antic.series import Series

__all__ = [
    "Codec",
    "Compressor",
    "Enstrophy",
    "FitWarning",
    "KolmogorovFlow",
    "Reader",
    "Series",
    "Surge",
    "Uniform",
    "compare",
    "compress",
]

_HOMES = {
    "Codec": "codec",
    "Compressor": "compressor",
    "Enstrophy": "selectors",
    "FitWarning": "compressor",
    "KolmogorovFlow": "flow",
    "Reader": "reader",
    "Series": "series",
    "Surge": "selectors",
    "Uniform": "selectors",
    "compare": "offline",
    "compress": "offline",
}
__getattr__ = lazy_names(__name__, _HOMES)
