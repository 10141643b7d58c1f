from .calibration import calibrate as calibrate
from .index import PUBLISHED as PUBLISHED, Preset as Preset, Reading as Reading
from .monitor import Monitor as Monitor
from .quality import repetition as repetition
