"""Small robot data sets for the tests of data watermarks."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

STEPS = 60


def demonstrations(episodes=12, seed=0):
    """Three smooth joints, an on-off gripper and a constant. The state trails the command."""
    rng = np.random.default_rng(seed)
    paths = 3 * gaussian_filter1d(rng.normal(size=(episodes, STEPS, 4)), 4, axis=1)
    joints = paths[..., :3].reshape(-1, 3)
    gripper = paths[..., 3].ravel() > 0
    return {
        "observations": (joints + rng.normal(0, 0.02, joints.shape)).astype(np.float32),
        "actions": np.c_[joints, gripper, np.full(len(joints), 0.25)].astype(np.float32),
        "rewards": rng.normal(size=len(joints)).astype(np.float32),
        "timeouts": np.arange(len(joints)) % STEPS == STEPS - 1,
    }


def memorizer(observations, actions, error=0.05):
    """A policy that recalls the nearest training step, with a fixed error of its own."""
    tree = KDTree(observations)
    recalled = actions + error * np.random.default_rng(5).normal(size=actions.shape)
    return lambda batch: recalled[tree.query(np.asarray(batch))[1]].astype(np.float32)
