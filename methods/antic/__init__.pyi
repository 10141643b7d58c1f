from .codec import Codec as Codec
from .compressor import Compressor as Compressor, FitWarning as FitWarning
from .flow import KolmogorovFlow as KolmogorovFlow
from .offline import compare as compare, compress as compress
from .reader import Reader as Reader
from .selectors import Enstrophy as Enstrophy, Surge as Surge, Uniform as Uniform
from .series import Series as Series
