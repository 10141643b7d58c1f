"""Side views of a robot as tables of rounded strokes, which matplotlib can draw with no display."""

import mujoco
import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.methods.eco_moe.bodies import Body


def sketch(body: Body, qpos: Floats | None = None) -> pd.DataFrame:
    """Return a stroke for each geom but the floor: exact for capsules and spheres, and inscribed otherwise.

    Without `qpos` the robot is at rest, with its root above the origin.
    """
    model, data = body.model, body.simulations(1)[0]
    if qpos is not None:
        data.qpos[:] = qpos
    mujoco.mj_kinematics(model, data)
    turns, halves = data.geom_xmat.reshape(-1, 3, 3), model.geom_aabb[:, 3:]
    centres = data.geom_xpos + np.einsum("gij,gj->gi", turns, model.geom_aabb[:, :3])
    geoms, radius = np.arange(model.ngeom), halves.min(1)
    reach = turns[geoms, :, halves.argmax(1)] * (halves.max(1) - radius)[:, None]
    ends = np.hstack([(centres - reach)[:, ::2], (centres + reach)[:, ::2]])
    own = model.body_rootid[model.geom_bodyid] == body.root
    strokes: pd.DataFrame = pd.DataFrame(ends, columns=["x0", "z0", "x1", "z1"]).assign(
        radius=radius, piece=np.select([model.geom_bodyid == body.root, own], ["root", "limb"], "ground")
    )
    if qpos is None:
        strokes = strokes.query("piece != 'ground'").copy()
        strokes[["x0", "x1"]] -= data.xpos[body.root, 0]
        strokes[["z0", "z1"]] -= (strokes[["z0", "z1"]].min(axis=1) - strokes["radius"]).min()
        return strokes.round(3)
    solid: list[bool] = (model.geom_type != mujoco.mjtGeom.mjGEOM_PLANE.value).tolist()
    return strokes[solid].round(3)
