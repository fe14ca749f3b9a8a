"""The MuJoCo models of the arena's games, put together from Gymnasium's own ant and humanoid."""

from functools import cache
from importlib.resources import files
from typing import Any, Literal

import numpy as np

from rlaudit.core.errors import InputError

Body = Literal["ant", "humanoid"]
GOAL, PLATFORM, WIDEST_RING = 4.0, 0.5, 4.5
_MEMORY = 2**22  # for each game in a batch


def engine() -> Any:
    try:
        import mujoco
    except ImportError as error:
        raise InputError(
            "This game needs the mujoco extra. Run: pip install 'gymnasium[mujoco]'"
        ) from error
    return mujoco


@cache
def scene(body: Body, timestep: float, *, ring: bool) -> Any:
    """Two bodies on a floor, with two goal lines or, as geom 1, a round platform."""
    mujoco = engine()
    spec, shapes = mujoco.MjSpec(), mujoco.mjtGeom
    players = [_player(body), _player(body)]
    for part in (spec, *players):  # MuJoCo warns, in a file too, where attached parts differ
        part.option.timestep, part.option.iterations = timestep, 1000
        part.option.integrator = mujoco.mjtIntegrator.mjINT_RK4
        part.option.solver = mujoco.mjtSolver.mjSOL_PGS
        part.memory, part.nkey, part.nuser_geom = _MEMORY, 0, 1
    add, friction = spec.worldbody.add_geom, (1, 0.1, 0.1)
    add(type=shapes.mjGEOM_PLANE, size=(20, 20, 0.125), friction=friction)
    if ring:
        size, centre = (WIDEST_RING, PLATFORM / 2, 0), (0, 0, PLATFORM / 2)
        add(type=shapes.mjGEOM_CYLINDER, size=size, pos=centre, friction=friction)
    else:
        for x in (-GOAL, GOAL):
            add(type=shapes.mjGEOM_CYLINDER, size=(0.03, 0, 0), fromto=(x, -5, 0, x, 5, 0))
    for seat, player in enumerate(players):
        spec.worldbody.add_frame().attach_body(player.body("torso"), f"{seat}/", "")
    return spec.compile()


def _player(body: Body) -> Any:
    mujoco = engine()
    source = files("gymnasium").joinpath("envs", "mujoco", "assets", f"{body}.xml")
    spec = mujoco.MjSpec.from_string(source.read_text())
    for geom in spec.geoms:
        geom.conaffinity, geom.material = 1, ""
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            # The published agents learned with the lighter capsules of MuJoCo 1.
            length, radius = np.linalg.norm(geom.fromto[:3] - geom.fromto[3:]), geom.size[0]
            geom.density *= (length + radius) / (length + 4 * radius / 3)
    for asset in (*spec.materials, *spec.textures):
        spec.delete(asset)
    if body == "humanoid":
        spec.joint("left_hip_y").range = (-120, 20)
    return spec
