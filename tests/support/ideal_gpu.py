"""Servers on a GPU that reaches its datasheet and has no fixed costs, whatever the fitted constants are."""

from hwbed import sim
from hwbed.sim.cost.attention import Shape
from hwbed.sim.cost.constants import Constants
from hwbed.sim.cost.probe import typical_load
from hwbed.sim.cost.step import step_parts
from hwbed.sim.deployment import repriced

_NUMBERS = (name for name, value in vars(Constants()).items() if isinstance(value, float))
_IDEAL = {name: float(name.endswith(("efficiency", "overlap", "clock"))) for name in _NUMBERS}
_IDEAL |= {"attention_kernel": "separate", "mixed_tile_rows": 1.0, "resident_tiles": 1.0, "routing.skew": 0.0}
_IDEAL |= {"all-reduce.ramp": 0.0, "all-reduce.switch": 0.0}  # a plain ring, which any message fills
H200_BYTES_PER_S, H200_FLOPS_PER_S = 4800e9, 989e12


def ideal(model="qwen3-8b", gpu="h200-sxm", changes=None, **engine):
    return repriced(sim.deploy(gpu, model, **engine), Constants().changed(_IDEAL | (changes or {})))


def parts(server, decodes=0, context=0, prompt=0):
    """Return the parts of a step of decodes at one context, beside at most one whole prompt."""
    cost, prefills = server.cost, prompt > 0
    shape = Shape(decodes, decodes * (1 + server.limits.speculation.drafts), int(prefills), prompt, prompt)
    return step_parts(cost, typical_load(cost, shape, context, 0.0, 0.0, max(prompt, 1), prefills), prefills)
