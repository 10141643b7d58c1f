"""Puts a decoder's MJCF on the task's ground, and compiles it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree

import mujoco
import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.eco_moe.plan import Task

START_RANGE_M = 8.0
LAYOUT_FEATURES = 11
_COURSE_M = (-3.0, 40.0)
_LOG_RADIUS_M = 0.12
_LOG_GAP_M = (0.4, 0.9)
_CLEARANCE_M = 0.01
_START_KEY = "hwbed_start"


class InvalidBody(InputError):
    """This MJCF cannot be a robot."""


@contextmanager
def quiet_mujoco() -> Iterator[None]:
    """Keep MuJoCo from printing warnings and writing MUJOCO_LOG.TXT. Its counters still see them."""
    earlier = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(earlier)


def _logs(tallest_m: float) -> Iterator[dict[str, str]]:
    """Yield half-buried logs. The course is always the same, and each episode starts somewhere else on it."""
    rng, (x, end) = np.random.default_rng(0), _COURSE_M
    radius = max(_LOG_RADIUS_M, tallest_m)
    while x < end:
        z = rng.uniform(0.4, 1) * tallest_m - radius
        yield {"type": "capsule", "size": f"{radius:g}", "fromto": f"{x:.3f} -20 {z:.4f} {x:.3f} 20 {z:.4f}"}
        x += rng.uniform(*_LOG_GAP_M)


def on_ground(mjcf: str, task: Task) -> str:
    """Add the task's logs, and a floor if there is none. They collide as the MJCF's own floor does."""
    try:
        document = ElementTree.fromstring(mjcf)
    except ElementTree.ParseError as error:
        raise InvalidBody(f"this is not XML ({error}). Return MJCF as text, not a file's name.") from error
    if document.tag != "mujoco":
        raise InvalidBody(f"MJCF starts with <mujoco>, and this with <{document.tag}>.")
    floor = document.find("worldbody/geom[@type='plane']")
    if (world := document.find("worldbody")) is None:
        world = ElementTree.SubElement(document, "worldbody")
    if floor is None:
        plane = {"type": "plane", "size": "0 0 1", "contype": "1", "conaffinity": "1"}
        floor = ElementTree.SubElement(world, "geom", plane)
    contact = ("class", "contype", "conaffinity", "condim", "friction", "solref", "solimp", "priority")
    for log in _logs(task.bump_height_m) if task.bump_height_m else ():
        ElementTree.SubElement(world, "geom", {k: v for k, v in floor.items() if k in contact} | log)
    return ElementTree.tostring(document, encoding="unicode")


@dataclass(frozen=True, eq=False)
class Body:
    """A compiled robot, with what an episode needs to know of it."""

    mjcf: str
    """With its ground."""
    model: Any
    root: int
    substeps: int
    pose: Floats
    """[nq]: how it starts, before it is lowered to the ground."""
    upright: Floats
    """[3, 3]: the root's orientation at rest."""
    forwards: Floats
    """[nv]: the velocity that carries the whole robot along +x at 1 m/s."""
    upwards: Floats
    drop_m: float
    """How far above its start the MJCF has it."""
    ranges: Floats
    """[actuators, 2]: the lowest and highest control."""
    layout: Floats
    """[actuators, LAYOUT_FEATURES]: where each actuator is in the body."""
    _spare: list[Any] = field(default_factory=list)

    def simulations(self, count: int) -> list[Any]:
        """Return MjData at rest. Making one costs as much as ten steps, so each call reuses the last's."""
        self._spare.extend(mujoco.MjData(self.model) for _ in range(count - len(self._spare)))
        for data in self._spare[:count]:
            mujoco.mj_resetData(self.model, data)
            data.qpos[:] = self.pose
        return self._spare[:count]


def _translations(model: Any, data: Any, root: int) -> tuple[Floats, Floats]:
    moves, turns = np.zeros((2, 3, model.nv))
    mujoco.mj_jacBody(model, data, moves, turns, root)
    jacobian, wanted = np.vstack([moves, turns]), np.eye(6)[:, [0, 2]]
    velocities = np.linalg.pinv(jacobian) @ wanted
    if not np.allclose(jacobian @ velocities, wanted, atol=1e-6):
        raise InvalidBody("its root cannot move along x and z. Give it a free joint, or two slide joints.")
    return velocities[:, 0].copy(), velocities[:, 1].copy()


def _layout(model: Any, data: Any, root: int) -> Floats:
    layout = np.zeros((model.nu, LAYOUT_FEATURES))
    layout[:, 0] = np.linspace(-1, 1, model.nu)  # This alone tells apart actuators on tendons and sites.
    for actuator in np.flatnonzero(model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT.value):
        joint = model.actuator_trnid[actuator, 0]
        limb, anchor = model.jnt_bodyid[joint], data.xanchor[joint]
        place, reach = anchor - data.xpos[root], data.subtree_com[limb] - anchor
        on_root = model.body_parentid[limb] == root
        layout[actuator, 1:] = *(3 * place), *(6 * reach), *(data.xaxis[joint] / 2), 2 * on_root - 1
    return layout


def compile_body(mjcf: str, task: Task) -> Body:
    """Compile MJCF that has its ground. The robot is the heaviest tree of bodies that can move."""
    try:
        with quiet_mujoco():
            model = mujoco.MjModel.from_xml_string(mjcf)
            data = mujoco.MjData(model)
            if (key := mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_KEY, _START_KEY)) >= 0:
                data.qpos[:] = model.key_qpos[key]
            mujoco.mj_forward(model, data)
    except (ValueError, mujoco.FatalError) as error:
        raise InvalidBody(f"MuJoCo refuses it: {' '.join(str(error).split())}") from error
    if not model.nu or not model.nv:
        raise InvalidBody("it has no actuators." if model.nv else "it has no joints.")
    if model.nu != len(data.actuator_length) or model.nu != len(model.actuator_trnid):
        raise InvalidBody("each actuator must have one control and one output.")
    substeps = round(task.step_s / model.opt.timestep)
    if not math.isclose(substeps * model.opt.timestep, task.step_s, rel_tol=1e-3):
        raise InvalidBody(f"its time step, {model.opt.timestep:g} s, does not divide {task.step_s:g} s.")
    root = int(max(model.body_rootid[model.jnt_bodyid], key=lambda body: model.body_subtreemass[body]))
    forwards, upwards = _translations(model, data, root)
    own = model.body_rootid[model.geom_bodyid] == root
    if not own.any():
        raise InvalidBody("it has no geoms.")
    vertical, boxes = data.geom_xmat[own, 6:], model.geom_aabb[own]
    bottoms = data.geom_xpos[own, 2] + (vertical * boxes[:, :3] - abs(vertical) * boxes[:, 3:]).sum(1)
    planes = data.geom_xpos[model.geom_type == mujoco.mjtGeom.mjGEOM_PLANE.value, 2]
    if not len(planes) or abs(planes[0]) > _CLEARANCE_M:
        raise InvalidBody("its floor must be a plane at z = 0. Leave it out, and one is added.")
    return Body(
        mjcf,
        model,
        root,
        substeps,
        data.qpos.copy(),
        data.xmat[root].reshape(3, 3).copy(),
        forwards,
        upwards,
        float(bottoms.min()) - task.bump_height_m - _CLEARANCE_M,
        np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-1.0, 1.0]),
        _layout(model, data, root),
    )


def within_ranges(body: Body, task: Task) -> Body:
    """Start every joint inside its range. From outside it, the limit's force throws the robot in the air.

    The pose goes into the MJCF as a keyframe, so that a champion's file says how it starts.
    """
    model, pose = body.model, body.pose.copy()
    limited = model.jnt_limited.astype(bool) & (model.jnt_type != mujoco.mjtJoint.mjJNT_BALL.value)
    places = model.jnt_qposadr[limited]
    pose[places] = pose[places].clip(*model.jnt_range[limited].T)
    if np.array_equal(pose, body.pose):
        return body
    document = ElementTree.fromstring(body.mjcf)
    keyframes = ElementTree.SubElement(document, "keyframe")
    ElementTree.SubElement(keyframes, "key", name=_START_KEY, qpos=" ".join(map(str, pose.tolist())))
    return compile_body(ElementTree.tostring(document, encoding="unicode"), task)
