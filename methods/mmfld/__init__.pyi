from .balls import Ball as Ball, Box as Box
from .dynamics import Run as Run, RunStopped as RunStopped, StepWarning as StepWarning, minimize as minimize
from .network import TwoLayerNetwork as TwoLayerNetwork
from .simplex import Simplex as Simplex
from .spectraplex import Spectraplex as Spectraplex
