from .bands import Bands as Bands, fit_bands as fit_bands
from .estimator import KsosRegressor as KsosRegressor
