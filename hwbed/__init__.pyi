from .core.errors import InputError as InputError
from .core.hardware.gpu import load_gpu as load_gpu
from .core.models.catalog import load_model as load_model
from .results import Results as Results
from .sweep.run import run as run
