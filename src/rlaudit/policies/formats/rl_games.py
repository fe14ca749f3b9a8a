"""Checkpoints of rl_games: its actor-critic networks on vectors, and its SAC."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete, MultiDiscrete

from rlaudit.policies.formats.bare import embedded_normalizer
from rlaudit.policies.formats.checkpoints import Checkpoint
from rlaudit.policies.formats.layers import clip_node, input_size, optional_clip
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.running_statistics import normalizer_of
from rlaudit.policies.formats.settings import Settings
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, branches, columns
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space

_NET = "a2c_network"
_IGNORED_TENSORS = rf"value_mean_std|{_NET}\.(sigma|value|critic_|c_rnn|c_layer_norm|_disc_)"
_NETWORKS = ["actor_critic", "soft_actor_critic", "amp"]
_MODELS = """
    discrete_a2c multi_discrete_a2c continuous_a2c continuous_a2c_logstd continuous_a2c_tanh
    continuous_amp soft_actor_critic
"""
"""rl_games' player treats all continuous models alike: it clips the mean, and adds no tanh."""
_KEYS = {
    "model": "name",
    "network": """name separate space mlp rnn normalization disc log_std_bounds
        value_activation value_shape central_value""",
    "network.space": "continuous discrete multi_discrete",
    "network.space.continuous": """mu_activation mu_init sigma_activation sigma_init fixed_sigma
        learn_sigma""",
    "network.space.discrete": "",
    "network.space.multi_discrete": "",
    "network.mlp": """units activation initializer regularizer d2rl normalization
        norm_only_first_layer""",
    "network.rnn": "name units layers layer_norm before_mlp concat_input concat_output",
}
"""The known keys of each section that defines the network.

Each is applied here, is evident from the tensors, or affects only initialisation, exploration, the
critic or AMP's discriminator.
"""


def read_rl_games(saved: Any, path: Path, options: LoadOptions) -> Network | None:
    """The policy, or None if `saved` is not a checkpoint of rl_games."""
    if not isinstance(saved, Mapping):
        return None
    is_sac = "trunk.0.weight" in tensors_in(saved.get("actor")) and "critic_target" in saved
    state = tensors_in(saved["actor"] if is_sac else saved.get("model", saved))
    if not (is_sac or any(key.startswith(f"{_NET}.") for key in state)):
        return None
    file = Checkpoint("rl_games", state, path, options, "activation", "config")
    file.find_settings("params.network", "train.params.network")
    params = file.settings.section("params", "train.params")
    params.check_value("network.name", _NETWORKS)
    params.check_value("model.name", _MODELS.split())
    for section, keys in _KEYS.items():
        params.section(section).check_keys(keys.split())

    normalizer, file.origin = embedded_normalizer(saved, file.origin, options)
    normalizer = normalizer_of(file.part("running_mean_std")) or normalizer
    is_normalized = params.get("config.normalize_input")
    normalizer = None if is_normalized is False else normalizer

    outputs: Outputs | Space
    if is_sac:
        nodes = file.sequence("trunk", activated=False)
        file.check_sizes(params.get("network.mlp.units"), nodes[:-1])
        inputs, outputs = input_size(nodes[0]), "continuous"
        nodes += [columns(0, nodes[-1].units // 2), Node("tanh")]
        nodes += optional_clip(_wrapper_limit(file.settings, "actions"))
    else:
        nodes, inputs = _body(file, params, normalizer)
        head, outputs = _head(file, params)
        nodes += head
    file.check_all_used(_IGNORED_TENSORS)
    file.check_statistics(is_normalized is True, normalizer)
    nodes = file.activated(nodes, params.get("network.mlp.activation"), "elu")
    limit = _wrapper_limit(file.settings, "observations")
    # SAC's player scales nothing, and the wrappers that clip give floating-point observations.
    if not is_sac and math.isinf(limit) and options.pixel_scale is None:
        file.add_open_question("uint8_scaling")
    return file.policy(nodes, inputs, outputs, normalizer, clip_observations=limit)


def _wrapper_limit(settings: Settings, what: str) -> float:
    """Where the environment wrapper of Isaac Lab or IsaacGymEnvs clips observations or actions."""
    isaac_lab = (f"{outer}params.env.clip_{what}" for outer in ("", "train."))
    return settings.limit(*isaac_lab, f"task.env.clip{what.title()}")


def _body(
    file: Checkpoint, params: Settings, normalizer: Normalizer | None
) -> tuple[list[Node], int]:
    """The nodes before the output layer, and the size of an observation."""
    if file.has(f"{_NET}.actor_cnn"):
        raise file.unknown(f"{_NET}.actor_cnn")
    mlp = file.sequence(f"{_NET}.actor_mlp", activated=True)
    prefix = f"{_NET}.a_" if file.has(f"{_NET}.a_rnn") else f"{_NET}."
    rnn = file.recurrent(f"{prefix}rnn.rnn") or file.recurrent(f"{prefix}rnn")
    if not mlp:
        raise file.unknown(f"{_NET}.actor_mlp")
    file.check_sizes(params.get("network.mlp.units"), mlp)
    params.check_value("network.rnn.name", [layer.op for layer in rnn])
    if not rnn:
        return mlp, input_size(mlp[0])

    # The sizes show the recurrent layer's position, and where the observation is concatenated.
    heads = (f"{_NET}.mu.weight", f"{_NET}.logits.")
    into_head = next(x for key, x in file.tensors.items() if key.startswith(heads)).shape[1]
    into_mlp, into_rnn = input_size(mlp[0]), input_size(rnn[0])
    from_mlp = [node.units for node in mlp if node.units][-1]
    from_rnn = rnn[-1].units
    if file.has(f"{prefix}layer_norm"):
        rnn.append(file.layer(f"{prefix}layer_norm"))
    layouts = {}  # by whether the recurrent layer comes first
    if into_mlp - from_rnn in (0, into_rnn) and into_head == from_mlp:
        layouts[True] = [*_concatenated(rnn, into_mlp > from_rnn), *mlp], into_rnn
    if into_rnn - from_mlp in (0, into_mlp) and into_head - from_rnn in (0, into_mlp):
        nodes = [*_concatenated(mlp, into_rnn > from_mlp), *rnn]
        layouts[False] = _concatenated(nodes, into_head > from_rnn), into_mlp
    matching = [
        (nodes, inputs)
        for rnn_first, (nodes, inputs) in layouts.items()
        if (not params or rnn_first == bool(params.boolean("network.rnn.before_mlp")))
        and (normalizer is None or inputs == len(normalizer.mean))
    ]
    if len(matching) != 1:
        raise LoadOptionError(
            f"{file.path} does not show whether its recurrent layer comes before its dense ones. "
            "Pass this run's settings as --config."
        )
    return matching[0]


def _concatenated(nodes: list[Node], with_input: bool) -> list[Node]:
    return branches(nodes, []) if with_input else nodes


def _head(file: Checkpoint, params: Settings) -> tuple[list[Node], Outputs | Space]:
    if count := len(file.children(f"{_NET}.logits")):
        heads = [file.layer(f"{_NET}.logits.{i}") for i in range(count)]
        return branches(*([head] for head in heads)), MultiDiscrete([x.units for x in heads])
    if file.has(f"{_NET}.logits"):
        logits = file.layer(f"{_NET}.logits")
        return [logits], Discrete(logits.units)

    activation = params.get("network.space.continuous.mu_activation")
    nodes = [file.layer(f"{_NET}.mu"), *file.last_activation(activation)]
    limit = _wrapper_limit(file.settings, "actions")
    if params.boolean("config.clip_actions") is False:
        return [*nodes, *optional_clip(limit)], "continuous"
    # The player clips to [-1, 1], and stretches that to the bounds of the action space. Those are
    # always [-1, 1] in IsaacGymEnvs, and Isaac Lab's wrapper sets them to its limit.
    if file.settings.section("task.env"):
        return [*nodes, clip_node(min(1, limit))], "continuous"
    if math.isfinite(limit) and file.options.rescale is None:
        return [*nodes, clip_node(1), affine(limit, 0)], "continuous"
    return [*nodes, clip_node(1)], "unit"
