"""The MuJoCo models of the arena's games, put together from Gymnasium's own ant and humanoid."""

from functools import cache
from importlib.resources import files
from typing import Any, Literal

import numpy as np

from rlaudit.core.errors import InputError

Body = Literal["ant", "humanoid"]
GOAL = 4.0
"""The distance from the centre to each goal line."""
PLATFORM = 0.5
"""The height of the sumo ring."""
WIDEST_RING = 4.5
_MUJOCO_BYTES_PER_GAME = 2**22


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
    spec = mujoco.MjSpec()
    shapes = mujoco.mjtGeom
    players = [_player(body), _player(body)]
    for part in (spec, *players):  # MuJoCo warns, in a file too, where attached parts differ
        part.option.timestep = timestep
        part.option.iterations = 1000
        part.option.integrator = mujoco.mjtIntegrator.mjINT_RK4
        part.option.solver = mujoco.mjtSolver.mjSOL_PGS
        part.memory = _MUJOCO_BYTES_PER_GAME
        part.nkey = 0
        part.nuser_geom = 1
    add = spec.worldbody.add_geom
    friction = (1, 0.1, 0.1)
    add(type=shapes.mjGEOM_PLANE, size=(20, 20, 0.125), friction=friction)
    if ring:
        size = (WIDEST_RING, PLATFORM / 2, 0)
        centre = (0, 0, PLATFORM / 2)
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
        geom.conaffinity = 1
        geom.material = ""
        if geom.type == mujoco.mjtGeom.mjGEOM_CAPSULE:
            # The published agents learned with the lighter capsules of MuJoCo 1.
            length = np.linalg.norm(geom.fromto[:3] - geom.fromto[3:])
            radius = geom.size[0]
            geom.density *= (length + radius) / (length + 4 * radius / 3)
    for asset in (*spec.materials, *spec.textures):
        spec.delete(asset)
    if body == "humanoid":
        spec.joint("left_hip_y").range = (-120, 20)
    return spec
