"""Checkpoints (.pt) of Unity's ML-Agents, for vector and ray sensors."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from rlaudit.policies.formats.bare import annotate_origin
from rlaudit.policies.formats.checkpoints import Checkpoint
from rlaudit.policies.formats.layers import clip_node, input_size
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.running_statistics import normalizer_of
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches
from rlaudit.policies.network import Network, Normalizer

_BODY = "network_body"
_GAUSSIAN, _CATEGORICAL = (
    f"action_model._{kind}_distribution" for kind in ("continuous", "discrete")
)
_IGNORED_TENSORS = (
    rf"\w+$|critic\.|value_heads\.|action_model\.|{_BODY}\.observation_encoder\..*\.normalizer\."
)


def read_ml_agents(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` is not from ML-Agents. Its sensors are concatenated."""
    state = tensors_in(saved.get("Policy") if isinstance(saved, Mapping) else None)
    if not any(key.startswith(f"{_BODY}.") for key in state):
        return None
    file = Checkpoint("ML-Agents", state, path, options, "action_output")
    file.origin = annotate_origin(file.origin, algorithm="SAC" if _is_sac(file) else None)
    normalizer = _normalizer(file)
    # The misspelling is the library's. The second name is from before release 17.
    body = "_body_endoder" if file.has(f"{_BODY}._body_endoder") else "linear_encoder"
    nodes = file.sequence(f"{_BODY}.{body}.seq_layers", activated=True, between=Node("silu"))
    nodes += file.recurrent(f"{_BODY}.lstm.lstm")
    file.check_all_used(_IGNORED_TENSORS)

    kinds = [
        x for x, name in (("continuous", _GAUSSIAN), ("discrete", _CATEGORICAL)) if file.has(name)
    ]
    wanted = [kind for kind in kinds if options.action_output in (None, kind)]
    if len(wanted) != 1:
        raise LoadOptionError(
            f"{path} has {' and '.join(kinds) or 'no known'} actions. Pass --action-output with "
            "one kind, or give its ONNX export."
        )
    if wanted == ["continuous"]:
        # ML-Agents exports PPO's mean clipped to [-3, 3], and divided by 3.
        scaling = [] if _is_sac(file) else [clip_node(3), affine(1 / 3, 0)]
        nodes += [file.layer(f"{_GAUSSIAN}.mu"), *scaling]
        return file.policy(nodes, input_size(nodes[0]), "continuous", normalizer)
    count = len(file.children(f"{_CATEGORICAL}.branches"))
    heads = [file.layer(f"{_CATEGORICAL}.branches.{i}") for i in range(count)]
    if count == 1:
        return file.policy(
            [*nodes, *heads], input_size(nodes[0]), Discrete(heads[0].units), normalizer
        )
    nodes += branches(*([head] for head in heads))
    space = MultiDiscrete([head.units for head in heads])
    return file.policy(nodes, input_size(nodes[0]), space, normalizer)


def _is_sac(file: Checkpoint) -> bool:
    """SAC computes its standard deviation with a layer, and exports the unclipped mean action."""
    return file.has(f"{_GAUSSIAN}.log_sigma.weight")


def _normalizer(file: Checkpoint) -> Normalizer | None:
    sensors = sorted(file.children(f"{_BODY}.processors"), key=int)
    per_sensor = [normalizer_of(file.part(f"{_BODY}.processors.{i}.normalizer")) for i in sensors]
    if not (found := [scale for scale in per_sensor if scale]):
        return None
    mean, std = (np.concatenate([getattr(x, name) for x in found]) for name in ("mean", "std"))
    return replace(found[0], mean=mean, std=std)
