from .diagnosis import diagnose as diagnose
from .fitted import Fit as Fit
from .fitting import FitWarning as FitWarning, fit as fit, fit_vi as fit_vi
from .model import Model as Model
