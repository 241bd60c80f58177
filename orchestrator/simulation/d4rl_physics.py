"""The MuJoCo physics that D4RL's data was collected in."""

import warnings

import mujoco
import numpy as np

# By default, MuJoCo prints its warnings and also writes them to a file in the working directory.
mujoco.set_mju_user_warning(lambda message: warnings.warn(message, RuntimeWarning, stacklevel=1))


def apply_legacy_capsule_inertia(model: mujoco.MjModel, xml_path: str) -> None:
    """Give `model` the masses and inertias that MuJoCo computed before version 2.1.1.

    Those versions treated a capsule of radius r and cylinder length h as a cylinder of length
    h + r. The masses and inertias are copied from a second model made of such cylinders, so the
    collision geometry of `model` is unchanged.
    """
    spec = mujoco.MjSpec.from_file(xml_path)
    spec.compile()  # assigns the geom ids
    for geom in spec.geoms:
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            radius, half_length, _ = model.geom_size[geom.id]
            geom.type = mujoco.mjtGeom.mjGEOM_CYLINDER
            geom.fromto = np.full(6, np.nan)  # NaN unsets `fromto`, so size, pos and quat apply
            geom.size = [radius, half_length + radius / 2, 0]
            geom.pos = model.geom_pos[geom.id]
            geom.quat = model.geom_quat[geom.id]
            geom.alt.type = mujoco.mjtOrientation.mjORIENTATION_QUAT
    cylinder_model = spec.compile()
    for name in ("body_mass", "body_inertia", "body_ipos", "body_iquat"):
        getattr(model, name)[:] = getattr(cylinder_model, name)
    mujoco.mj_setConst(model, mujoco.MjData(model))  # recomputes the fields derived from the masses
