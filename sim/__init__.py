"""Instruments for time: the serving simulator, and the estimate of a torch step."""

from typing import TYPE_CHECKING

from hwbed.core.lazy import lazy_names
from hwbed.sim.deployment import Deployment, deploy
from hwbed.sim.eager import Estimate, estimate_step
from hwbed.sim.fleet import Fleet
from hwbed.sim.policy import NO_GATE, Plan, Policy, Server
from hwbed.sim.prefixes import Prefixes
from hwbed.sim.run import Run
from hwbed.sim.simulation import simulate
from hwbed.sim.traces import read_trace
from hwbed.sim.traffic import Traffic

if TYPE_CHECKING:
    from hwbed.sim.recording import record_operations

__all__ = [
    "NO_GATE",
    "Deployment",
    "Estimate",
    "Fleet",
    "Plan",
    "Policy",
    "Prefixes",
    "Run",
    "Server",
    "Traffic",
    "deploy",
    "estimate_step",
    "read_trace",
    "record_operations",
    "simulate",
]
__getattr__ = lazy_names(__name__, {"record_operations": "recording"})
