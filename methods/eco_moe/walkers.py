"""The shipped decoder: eight numbers become a planar walker with two to four legs, with or without knees."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr

from hwbed.core.errors import InputError

GENES = {
    "legs": (2, 4.999),
    "torso length": (0.4, 1.0),
    "thigh length": (0.08, 0.32),
    "shin length": (-0.06, 0.3),  # Under 5 cm there is no shin, and no knee.
    "taper": (-0.3, 0.3),
    "slant": (-0.35, 0.35),
    "knee bend": (-1.0, 1.0),
    "leg radius": (0.025, 0.05),
}
_SHORTEST_SHIN_M = 0.05

_MJCF = """<mujoco model="walker">
  <compiler angle="radian"/>
  <option timestep="0.02" integrator="implicitfast" cone="elliptic"/>
  <size memory="256K"/>
  <default>
    <geom type="capsule" size="{radius:.4f}" density="400" conaffinity="0" solref="0.04 1"/>
    <joint axis="0 1 0"/>
    <default class="limb"><joint armature="0.04" damping="1.2"/></default>
    <position kp="30" ctrlrange="-0.6 0.6"/>
  </default>
  <worldbody>
    <light pos="0 -2 3"/>
    <geom name="floor" type="plane" size="0 0 1" conaffinity="1"/>
    <body name="torso" pos="0 0 0.9">
      <joint name="x" type="slide" axis="1 0 0"/>
      <joint name="z" type="slide" axis="0 0 1"/>
      <joint name="pitch"/>
      <geom size="0.05" fromto="{rear:.4f} 0 0 {front:.4f} 0 0"/>
{legs}
    </body>
  </worldbody>
  <actuator>
{motors}
  </actuator>
</mujoco>
"""


def _limb(name: str, x: float, z: float, angle: float, length: float, child: str = "") -> str:
    return (
        f'<body name="{name}" pos="{x:.4f} 0 {z:.4f}" euler="0 {angle:.4f} 0" childclass="limb">'
        f'<joint name="{name}"/><geom fromto="0 0 0 0 0 {-length:.4f}"/>{child}</body>'
    )


def walker(latent: ArrayLike) -> str:
    """Return the MJCF of a latent. A standard normal latent gives each gene a uniform value in its range."""
    genes = np.asarray(latent, dtype=float)
    if genes.shape != (len(GENES),) or not np.isfinite(genes).all():
        given = f"an array of shape {genes.shape}"
        raise InputError(f"the walker takes {len(GENES)} finite numbers; got {given}.")
    low, high = np.array(list(GENES.values())).T
    count, torso, thigh, shin, taper, slant, bend, radius = low + ndtr(genes) * (high - low)
    legs, joints = [], []
    for index, place in enumerate(np.linspace(-1, 1, int(count))):
        scale, knee, angle = 1 + taper * place, "", slant
        joints.append(f"hip{index}")
        if shin >= _SHORTEST_SHIN_M:
            joints.append(f"knee{index}")
            knee = _limb(f"knee{index}", 0, -thigh * scale, bend, shin * scale)
            angle -= bend * shin / (thigh + shin)  # A bend leaves the foot about where it was.
        legs.append("      " + _limb(f"hip{index}", place * torso / 2, 0, angle, thigh * scale, knee))
    motors = "\n".join(f'    <position name="{name}" joint="{name}"/>' for name in joints)
    return _MJCF.format(radius=radius, rear=-torso / 2, front=torso / 2, legs="\n".join(legs), motors=motors)
