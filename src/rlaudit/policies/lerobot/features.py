"""A LeRobot policy's inputs and outputs as Gymnasium spaces."""

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.policies.spaces import Joined
from rlaudit.storage.lerobot_folders import ACTION, PREPROCESSOR, Feature, LeRobotFolder

MAX_VALUES = 2**25
"""The most values in one observation. Five cameras at 1920 x 1080 are within it."""


def input_features(folder: LeRobotFolder) -> dict[str, Feature]:
    """By the names that the robot and its data set use, which the preprocessor may change."""
    features = dict(folder.config.input_features)
    for step in reversed(folder.processors.get(PREPROCESSOR, [])):
        original = {new: old for old, new in step.config.rename_map.items()}
        features = {original.get(name, name): feature for name, feature in features.items()}
    return features


def spaces(folder: LeRobotFolder) -> tuple[Joined, Box]:
    """The observation space, in which a camera gives bytes, and the unbounded action space."""
    features = input_features(folder)
    action = folder.config.output_features.get(ACTION)
    if not features or action is None:
        raise InputError(
            f"{folder.path} has no input features, or no output called '{ACTION}'. "
            "Give a checkpoint that was trained on a data set."
        )
    if sum(feature.size for feature in (*features.values(), action)) > MAX_VALUES:
        raise InputError(
            f"The features of {folder.path} are over the limit of {MAX_VALUES:,} values. "
            "Check its config.json."
        )
    return Joined({name: _space(feature) for name, feature in features.items()}), _space(action)


def _space(feature: Feature) -> Box:
    if feature.type == "VISUAL":
        return Box(0, 255, feature.shape, np.uint8)
    return Box(-np.inf, np.inf, feature.shape, np.float32)
