"""The parameters that Brax's trainers return, as `brax.io.model.save_params` pickles them.

They are the observation statistics, the policy's Flax parameters, and sometimes the critic's.
"""

from pathlib import Path
from typing import Any

from torch import Tensor

from rlaudit.policies.formats.checkpoints import HIDDEN_ACTIVATION, Checkpoint
from rlaudit.policies.formats.layers import input_size
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.mlp import as_state_dict, with_flax_defaults
from rlaudit.policies.formats.parameter_trees import brax_statistics, leaves
from rlaudit.policies.formats.settings import Settings
from rlaudit.policies.graph.nodes import Node, affine, columns
from rlaudit.policies.network import Network, Normalizer

_NETWORK_KEYS = """
    activation hidden_layer_sizes policy_hidden_layer_sizes policy_obs_key distribution_type
    mean_clip_scale layer_norm policy_network_layer_norm
    noise_std_type init_noise_std state_dependent_std mean_kernel_init_fn mean_kernel_init_kwargs
    policy_network_kernel_init_fn policy_network_kernel_init_kwargs
    value_hidden_layer_sizes value_obs_key value_network_kernel_init_fn
    value_network_kernel_init_kwargs use_distributional_critic num_quantiles
    q_network_layer_norm q_network_kernel_init_fn q_network_kernel_init_kwargs
"""
"""The arguments of Brax's network factories. Those after the first two lines cannot change the
deterministic action."""
_STD_TENSORS = r"Dense_1\.|std_(log)?param\."
_LAYER_NORM_EPSILON = 1e-6


def read_brax(tree: Any, path: Path, options: LoadOptions) -> Network:
    parameters = tree[1]
    if isinstance(parameters, Tensor):  # ARS trains one matrix
        state = {"linear.kernel": parameters}
    else:
        state = {".".join(keys): x for keys, x in leaves(parameters["params"])}
    file = Checkpoint("Brax", as_state_dict(state), path, options, "activation", "config")
    file.find_settings("network_factory_kwargs", "normalize_observations")
    network = file.settings.section("network_factory_kwargs")
    network.check_keys(_NETWORK_KEYS.split())
    network.check_value("distribution_type", ["tanh_normal", "normal"])

    if isinstance(parameters, Tensor):
        nodes = [file.layer("linear")]
    elif file.has("MLP_0"):
        nodes = _normal(file, network)
    else:
        nodes = _tanh_normal(file, network)
    file.check_all_used(_STD_TENSORS)
    usual = "swish for PPO, relu for SAC and ES, and elu for APG"
    nodes = with_flax_defaults(file.activated(nodes, network.get("activation"), usual))
    inputs = input_size(nodes[0])
    return file.policy(nodes, inputs, "continuous", _normalizer(file, tree, network, inputs))


def _mlp(file: Checkpoint, prefix: str) -> list[Node]:
    """Brax's MLP, with an activation after every layer, followed by any layer normalisation."""
    nodes: list[Node] = []
    index = 0
    while file.has(f"{prefix}hidden_{index}"):
        nodes += [file.layer(f"{prefix}hidden_{index}"), HIDDEN_ACTIVATION]
        if norm := file.part(f"{prefix}LayerNorm_{index}"):
            tensors = {"scale": norm["scale"], "shift": norm["bias"]}
            nodes.append(Node("layernorm", tensors, {"eps": _LAYER_NORM_EPSILON}))
        index += 1
    if not nodes:
        raise file.unknown(next(iter(file.tensors), "params"))
    return nodes


def _tanh_normal(file: Checkpoint, network: Settings) -> list[Node]:
    """The last layer gives a Gaussian's means and then its scales. The mean goes through tanh."""
    nodes = _mlp(file, "")[:-1]
    if nodes[-1].op != "linear" or nodes[-1].units % 2:
        raise file.unknown("output layer")
    file.check_sizes(network.get("policy_hidden_layer_sizes", "hidden_layer_sizes"), nodes[:-1])
    return [*nodes, columns(0, nodes[-1].units // 2), Node("tanh")]


def _normal(file: Checkpoint, network: Settings) -> list[Node]:
    """The mean has a layer of its own, and `mean_clip_scale` may bound it."""
    nodes = _mlp(file, "MLP_0.")
    file.check_sizes(network.get("policy_hidden_layer_sizes", "hidden_layer_sizes"), nodes)
    nodes.append(file.layer("Dense_0"))
    if network.section("mean_clip_scale"):
        nodes += [Node("softsign"), affine(network.number("mean_clip_scale", default=1), 0)]
    elif not network:
        file.warn(
            f"{file.path} does not record mean_clip_scale, which was taken to be unset. If it "
            "was set, the actions are wrong: pass the run's network settings as --config."
        )
    return nodes


def _normalizer(file: Checkpoint, tree: Any, network: Settings, inputs: int) -> Normalizer | None:
    """Brax collects and saves statistics whether or not the policy uses them."""
    is_normalized = file.settings.boolean("normalize_observations")
    if file.options.gives_scaling or is_normalized is False:
        return None
    if is_normalized is None:
        file.warn(
            f"{file.path} does not record normalize_observations, and its statistics were applied. "
            "If that was False, the actions are wrong: pass --raw-observations. If it was True, "
            "passing this same file as --normalize says so."
        )
    statistics = brax_statistics(tree)
    wanted = network.get("policy_obs_key")
    keys = [
        key
        for key, normalizer in statistics.items()
        if normalizer and len(normalizer.mean) == inputs and (not key or wanted in (None, key))
    ]
    if len(keys) != 1:
        raise LoadOptionError(
            f"{file.path} takes {inputs} values, and does not show which of its observation "
            "statistics are for them. Pass the run's network settings, with policy_obs_key, as "
            "--config."
        )
    return statistics[keys[0]]
