"""Instruments for time: the serving simulator, and the estimate of a torch step."""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names
from hwbed.sim.deployment import Deployment, deploy
from hwbed.sim.eager import Estimate, estimate_step
from hwbed.sim.run import Run
from hwbed.sim.simulation import simulate
from hwbed.sim.traces import read_trace
from hwbed.sim.traffic import Traffic

if TYPE_CHECKING:
    from hwbed.sim.recording import record_operations

__all__ = [
    "Deployment",
    "Estimate",
    "Run",
    "Traffic",
    "deploy",
    "estimate_step",
    "read_trace",
    "record_operations",
    "simulate",
]
__getattr__ = lazy_names(__name__, {"record_operations": "recording"})
