"""Checkpoints of rl_games: its actor-critic networks on vectors, and its SAC."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlaudit.policies.formats.answers import SCALING, Answers, LoadOptionError
from rlaudit.policies.formats.checkpoints import Checkpoint, as_nodes, clipped, inputs_of
from rlaudit.policies.formats.moments import kept_apart, normalizer_of
from rlaudit.policies.formats.settings import setting
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches, columns
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space

_NET = "a2c_network"
_NOT_ACTING = rf"value_mean_std|{_NET}\.(sigma|value|critic_|c_rnn|c_layer_norm|_disc_)"


def read_rl_games(saved: Any, path: Path, answers: Answers) -> Network | None:
    """None unless `saved` is such a checkpoint."""
    if not isinstance(saved, Mapping):
        return None
    sac = "trunk.0.weight" in tensors_in(saved.get("actor")) and "critic_target" in saved
    state = tensors_in(saved["actor"] if sac else saved.get("model", saved))
    if not (sac or any(key.startswith(f"{_NET}.") for key in state)):
        return None
    file = Checkpoint("rl_games", state, path, answers, "activation", "config")
    file.find_settings("params.network.mlp", "train.params.network.mlp")
    params = setting(file.settings, "params", "train.params")
    normalizer, file.origin = kept_apart(saved, file.origin, answers)
    normalizer = normalizer_of(file.part("running_mean_std")) or normalizer

    outputs: Outputs | Space
    if sac:
        nodes = file.sequence("trunk", activated=False)
        inputs, outputs = inputs_of(nodes[0]), "continuous"
        nodes += [columns(0, nodes[-1].units // 2), Node("tanh")]
    else:
        nodes, inputs = _body(file, params, normalizer)
        head, outputs = _head(file, params)
        nodes += head
    file.check_all_used(_NOT_ACTING)
    nodes = file.activated(nodes, setting(params, "network.mlp.activation"), "elu")
    limit = setting(params, "env.clip_observations")  # Isaac Lab's wrapper, before the statistics
    if _is_bound(limit) and not set(SCALING) & set(answers.given):
        nodes = [clipped(limit), *(as_nodes(normalizer) if normalizer else []), *nodes]
        normalizer = None
    return file.policy(nodes, inputs, outputs, normalizer)


def _body(file: Checkpoint, params: Any, normalizer: Normalizer | None) -> tuple[list[Node], int]:
    """All but the last layer, and the size of an observation."""
    if file.has(f"{_NET}.actor_cnn"):
        raise file.unknown(f"{_NET}.actor_cnn")
    mlp, own = file.sequence(f"{_NET}.actor_mlp", activated=True), f"{_NET}.a_"
    own = own if file.has(f"{own}rnn") else f"{_NET}."
    rnn = file.recurrent(f"{own}rnn.rnn") or file.recurrent(f"{own}rnn")
    if not mlp:
        raise file.unknown(f"{_NET}.actor_mlp")
    file.check_sizes(setting(params, "network.mlp.units"), mlp)
    if not rnn:
        return mlp, inputs_of(mlp[0])

    # The sizes show where the recurrent layer stands, and where the observation is joined in.
    head = next(
        x for key, x in file.tensors.items() if key.startswith((f"{_NET}.mu.w", f"{_NET}.lo"))
    )
    into_mlp, into_rnn, into_head = inputs_of(mlp[0]), inputs_of(rnn[0]), head.shape[1]
    from_mlp, from_rnn = [node.units for node in mlp if node.units][-1], rnn[-1].units
    rnn += [file.layer(f"{own}layer_norm")] if file.has(f"{own}layer_norm") else []
    orders = {}
    if into_mlp - from_rnn in (0, into_rnn) and into_head == from_mlp:
        orders[True] = [*_joined(rnn, into_mlp > from_rnn), *mlp], into_rnn
    if into_rnn - from_mlp in (0, into_mlp) and into_head - from_rnn in (0, into_mlp):
        nodes = [*_joined(mlp, into_rnn > from_mlp), *rnn]
        orders[False] = _joined(nodes, into_head > from_rnn), into_mlp
    fitting = [
        (nodes, inputs)
        for before, (nodes, inputs) in orders.items()
        if (params is None or before == bool(setting(params, "network.rnn.before_mlp")))
        and (normalizer is None or inputs == len(normalizer.mean))
    ]
    if len(fitting) != 1:
        raise LoadOptionError(
            f"{file.path} does not show whether its recurrent layer comes before its dense ones. "
            "Pass this run's settings as --config."
        )
    return fitting[0]


def _joined(nodes: list[Node], with_input: bool) -> list[Node]:
    return branches(nodes, []) if with_input else nodes


def _head(file: Checkpoint, params: Any) -> tuple[list[Node], Outputs | Space]:
    if choices := file.children(f"{_NET}.logits"):
        return branches(
            *([file.layer(f"{_NET}.logits.{i}")] for i in range(len(choices)))
        ), "values"
    if file.has(f"{_NET}.logits"):
        return [logits := file.layer(f"{_NET}.logits")], Discrete(logits.units)
    usual = setting(params, "network.space.continuous.mu_activation")
    nodes = [file.layer(f"{_NET}.mu"), *file.last_activation(usual)]
    # The player clips to [-1, 1] and stretches that to the bounds, which Isaac Lab's wrapper sets.
    bound = setting(params, "env.clip_actions")
    if setting(params, "config.clip_actions") is False:
        return [*nodes, clipped(bound)] if _is_bound(bound) else nodes, "continuous"
    if _is_bound(bound) and file.answers.rescale is None:
        return [*nodes, clipped(1), affine(bound, 0)], "continuous"
    return [*nodes, clipped(1)], "unit"


def _is_bound(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < np.inf
