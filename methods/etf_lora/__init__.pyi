from .frames import Frame as Frame, build_frame as build_frame
from .geometry import coherence as coherence, gradient_capture as gradient_capture, welch_bound as welch_bound
from .initialization import initialize as initialize
