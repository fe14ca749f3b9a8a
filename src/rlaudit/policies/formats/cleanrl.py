"""Checkpoints of CleanRL's scripts, recognised by the names of their tensors."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from rlaudit.policies.formats.bare import (
    annotate_origin,
    bare_policy,
    embedded_normalizer,
    given_normalizer,
    origin_of,
)
from rlaudit.policies.formats.checkpoints import activation_named
from rlaudit.policies.formats.layers import ATARI_SHAPE, nature_cnn
from rlaudit.policies.formats.load_options import SCALING, LoadOptionError, LoadOptions
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, image_layer
from rlaudit.policies.network import Network
from rlaudit.policies.policy import ATARI_FIRE_RESET, FIRST_FRAME_PADDING, Origin
from rlaudit.policies.spaces import unbounded

_RUN_FOLDER = re.compile(r"(?P<env>[\w.-]+-v\d+)__.+__(?P<seed>\d+)__\d+")
_KERNEL_SIZES = [8, 4, 3]  # those of the Nature DQN network
_SQUASHED_ACTOR = {"fc1", "fc2", "action_scale", "action_bias"}
# The key is the set of top-level names in the state dict. The value is the algorithm, its
# activation in CleanRL's script, and the modules that compute the action.
_SCRIPTS = {
    frozenset({"network"}): ("DQN", "relu", ["network"]),
    frozenset({"network", "atoms"}): ("C51", "relu", ["network"]),
    frozenset({"actor", "critic"}): ("PPO", "tanh", ["actor"]),
    frozenset({"network", "actor", "critic"}): ("PPO", "relu", ["network", "actor"]),
    frozenset({"actor_mean", "actor_logstd", "critic"}): ("continuous PPO", "tanh", ["actor_mean"]),
    frozenset({"fc_mu", *_SQUASHED_ACTOR}): ("TD3 or DDPG", "relu", ["fc1", "fc2", "fc_mu"]),
    frozenset({"fc_mean", "fc_logstd", *_SQUASHED_ACTOR}): (
        "SAC",
        "relu",
        ["fc1", "fc2", "fc_mean"],
    ),
    frozenset({"conv", "fc1", "fc_logits"}): ("SAC", "relu", ["conv", "fc1", "fc_logits"]),
}


def read_cleanrl(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` does not have the tensors of one of CleanRL's scripts."""
    args, checkpoint = {}, saved
    if isinstance(saved, list) and saved:  # the actor, then its critics
        saved = saved[0]
    elif isinstance(saved, dict) and "model_weights" in saved:
        saved, args = saved["model_weights"], saved.get("args", {})
    tensors = {key: tensor.float() for key, tensor in tensors_in(saved).items()}
    script = _SCRIPTS.get(frozenset(key.partition(".")[0] for key in tensors))
    if script is None:
        return None
    algorithm, default_activation, parts = script
    modules = _modules(tensors, parts)
    if not modules:
        return None
    pixels = modules[0]["weight"].ndim == 4
    # Other networks are also called "network" or "actor", and their actions may be continuous.
    has_common_names = algorithm in ("DQN", "PPO") and not pixels
    if has_common_names and not (path.suffix == ".cleanrl_model" or _run_folder(path)):
        return None
    options.only(f"CleanRL's {algorithm}", "activation", *SCALING)
    normalizer, origin = embedded_normalizer(
        checkpoint, _origin(path, options, algorithm, args, pixels), options
    )
    _require_options(
        path, algorithm, default_activation, pixels, options, scaled=normalizer is not None
    )

    layers = _layers(modules, activation_named(options.activation), pixels)
    inputs = modules[0]["weight"].shape[1]
    observations = Box(0, 255, ATARI_SHAPE, np.uint8) if pixels else unbounded((inputs,))
    count = len(modules[-1]["weight"])
    if "action_scale" in tensors:
        scale, shift = (tensors[f"action_{x}"].numpy().ravel() for x in ("scale", "bias"))
        low, high = (np.broadcast_to(shift + side * scale, count) for side in (-1, 1))
        normalizer = normalizer or given_normalizer(options, inputs, origin.name)
        origin = annotate_origin(origin, outputs="continuous")
        return Network(
            observations, Box(low, high), tuple(layers), normalizer, squash=True, origin=origin
        ).checked()
    if algorithm == "continuous PPO":
        return bare_policy(layers, observations, "continuous", origin, options, normalizer)
    if algorithm == "C51":
        layers.append(Node("expectation", {"atoms": tensors["atoms"]}))
        count //= len(tensors["atoms"])
    return bare_policy(layers, observations, Discrete(count), origin, options, normalizer)


def _modules(tensors: Mapping[str, Tensor], parts: list[str]) -> list[dict[str, Tensor]]:
    """The dense and convolutional layers in order; none if there is anything else among them."""
    modules = []
    for part in parts:
        keys = [key for key in tensors if key.startswith(f"{part}.")]
        matches = [re.fullmatch(rf"{part}\.(?:(\d+)\.)?(?:weight|bias)", key) for key in keys]
        if not all(matches):
            return []
        numbers = sorted({int(m[1]) for m in matches if m and m[1]})
        # The gaps in the indices are activations, and in a convolutional network also one Flatten.
        if numbers not in (list(range(0, 2 * len(numbers), 2)), [0, 2, 4, 7], [0, 2, 4, 7, 9]):
            return []
        for prefix in [f"{part}.{n}" for n in numbers] or [part]:
            modules.append({x: tensors[f"{prefix}.{x}"] for x in ("weight", "bias")})
    kernels = [x["weight"].shape[-1] for x in modules if x["weight"].ndim == 4]
    rest_are_dense = all(x["weight"].ndim == 2 for x in modules[len(kernels) :])
    return modules if rest_are_dense and kernels in ([], _KERNEL_SIZES) else []


def _require_options(
    path: Path,
    algorithm: str,
    default_activation: str,
    pixels: bool,
    options: LoadOptions,
    *,
    scaled: bool,
) -> None:
    """Raise one error that lists every missing option which only the training script records."""
    questions = {}
    if options.activation is None:
        questions["activation"] = f"--activation (CleanRL's own script uses {default_activation})"
    if not (scaled or options.gives_scaling):
        if pixels:
            questions["pixel scaling"] = "--pixel-scale (CleanRL's own script divides by 255)"
        elif algorithm == "continuous PPO":
            questions["observation statistics"] = (
                "--normalize FILE, with the mean and var of the NormalizeObservation wrapper "
                "(or --raw-observations, if the script had none)"
            )
    if questions:
        raise LoadOptionError(
            f"{path} looks like CleanRL's {algorithm}, which does not save its "
            f"{' or its '.join(questions)}. Pass {' and '.join(questions.values())}. "
            "For a network of your own, pass --module."
        )


def _layers(modules: list[dict[str, Tensor]], activation: Node, pixels: bool) -> list[Node]:
    layers = []
    if pixels:
        convolutions, modules = modules[: len(_KERNEL_SIZES)], modules[len(_KERNEL_SIZES) :]
        layers = [image_layer(ATARI_SHAPE), *nature_cnn(convolutions, activation)]
    for module in modules:
        layers += [Node("linear", module), activation]
    return layers[:-1]


def _run_folder(path: Path) -> re.Match[str] | None:
    return _RUN_FOLDER.fullmatch(path.absolute().parent.name)


def _origin(path: Path, options: LoadOptions, algorithm: str, args: Any, pixels: bool) -> Origin:
    """C51 saves its arguments. The others name a run's folder after its environment and seed."""
    env, seed = (args.get(key) if isinstance(args, dict) else None for key in ("env_id", "seed"))
    if env is None and (run := _run_folder(path)):
        env, seed = run["env"], int(run["seed"])
    return annotate_origin(
        origin_of(path, options, algorithm.removeprefix("continuous ")),
        env=env if isinstance(env, str) else None,
        seed=seed if isinstance(seed, int) else None,
        wrappers=(ATARI_FIRE_RESET, FIRST_FRAME_PADDING) if pixels else (),
    )
