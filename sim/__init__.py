"""The serving simulator: step cost, KV memory, traffic and the two event engines."""

from hwbed.sim.deployment import Deployment, deploy
from hwbed.sim.run import Run
from hwbed.sim.simulation import simulate
from hwbed.sim.traces import read_trace
from hwbed.sim.traffic import Traffic

__all__ = ["Deployment", "Run", "Traffic", "deploy", "read_trace", "simulate"]
