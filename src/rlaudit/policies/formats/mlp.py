"""Plain multilayer perceptrons: a PyTorch state dict (fc1, fc2, ...) or Flax's Dense layers.

Such a file records only the shapes of its layers. `--activation` is the user's statement that they
form a chain, with that activation between them. Their order must follow from their names and
shapes, and whatever else could change the actions is asked for or refused.
"""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gymnasium.spaces import Discrete
from torch import Tensor

from rlaudit.core.errors import one_line
from rlaudit.core.shell import quote
from rlaudit.policies.formats.bare import embedded_normalizer, warn_unscaled
from rlaudit.policies.formats.checkpoints import HIDDEN_ACTIVATION, Checkpoint
from rlaudit.policies.formats.layers import input_size
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.parameter_trees import leaves
from rlaudit.policies.formats.running_statistics import STATISTICS_ENTRIES
from rlaudit.policies.graph.budget import check_count
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space

Layers = dict[str, Node]

_PARAMETER = re.compile(r"weight|kernel|bias|scale|embedding")
_TRAINING_ONLY = re.compile(r"optim|opt_state|target|(?<![a-z])(tgt|old)(?![a-z])", re.I)
_CRITIC = re.compile(
    r"(?<!actor)(?<!actor_)critic|value|baseline|(?<![a-z])(vf?|val|qf|q[12])(?![a-z])", re.I
)
_ACTOR = re.compile(r"(?<![a-z])(act(?!or_?critic)|adv)", re.I)
_STD_NAME = re.compile(r"(^|\.)(\w*_)?(log_?)?(std(dev)?s?|sigma)(_\w+)?(\.(weight|bias))?$", re.I)
_LIKE_OBSERVATIONS = re.compile(r"obs|state_(?!dict)|input|running|scaler|normali[sz]er|rms", re.I)
_OUTPUT_KINDS = ("mean", "logits")
_MAX_GROUPS = 7
"""Every order of the groups of similarly named layers is tried, so their number must stay small."""


def read_mlp(saved: Any, path: Path, options: LoadOptions, *, ordered: bool) -> Network | None:
    """The policy, or None if `saved` has no dense layers.

    `ordered` is true if the file's format preserves the order in which the layers were saved.
    """
    tensors = _parameters(saved)
    is_flax = any(name.rpartition(".")[2] == "kernel" for name in tensors)
    tensors = as_state_dict(tensors)
    if not any(name.endswith("weight") and x.ndim == 2 for name, x in tensors.items()):
        return None
    check_count(len({name.rpartition(".")[0] for name in tensors}))
    library = "Flax" if is_flax else "PyTorch"
    file = Checkpoint(library, tensors, path, options, "activation", "action_output")
    if not file.hidden_activation_name:
        raise LoadOptionError(
            f"{path} holds {library} weights, which do not describe their network. If it is a "
            "chain of dense layers, pass --activation with the one between them (relu), followed "
            "for continuous actions by the one after the last (relu,tanh or relu,identity). "
            f"Any other network needs its code. {file.advice}"
        )
    layers = _policy_layers(file)
    names = _chain(file, layers, ordered=ordered and not is_flax)
    nodes = [node for name in names for node in (HIDDEN_ACTIVATION, layers[name])][1:]
    outputs = _outputs(file, nodes[-1])
    nodes = file.activated([*nodes, *file.last_activation()], None, "relu")
    normalizer, file.origin = embedded_normalizer(saved, file.origin, options)
    if normalizer is None and not file.origin.lacks_statistics:
        file.origin = warn_unscaled(file.origin, options)
    nodes = with_flax_defaults(nodes) if is_flax else nodes
    return file.policy(nodes, input_size(nodes[0]), outputs, normalizer)


def as_state_dict(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Flax's kernels of shape (inputs, outputs) as PyTorch's weights."""
    state = {}
    for name, tensor in tensors.items():
        if name.rpartition(".")[2] == "kernel" and tensor.ndim == 2:
            state[f"{name.removesuffix('kernel')}weight"] = tensor.T.contiguous()
        else:
            state[name] = tensor
    return state


def with_flax_defaults(nodes: Sequence[Node]) -> list[Node]:
    """Flax's GELU is the tanh approximation, where PyTorch's is exact."""
    return [replace(x, options={"approximate": "tanh"}) if x.op == "gelu" else x for x in nodes]


def _parameters(saved: Any) -> dict[str, Tensor]:
    """The tensors of the file's networks by dotted name, without entries such as logs."""
    tensors = {keys: x for keys, x in leaves(saved) if keys and isinstance(x, Tensor)}
    in_layers = [keys for keys in tensors if _PARAMETER.match(keys[-1].rpartition(".")[2])]
    networks = {keys[0] for keys in in_layers}
    # If the top level is the network itself, each of its tensors could be part of it.
    is_network = any(len(keys) == 1 or keys[1:] == ("kernel",) for keys in in_layers)
    return {
        ".".join(keys): tensor
        for keys, tensor in tensors.items()
        if (is_network or keys[0] in networks) and keys[0] not in STATISTICS_ENTRIES
    }


def _is_std(name: str) -> bool:
    """Whether a tensor gives a Gaussian's standard deviation, which the mean action ignores."""
    return bool(_STD_NAME.search(name)) and not _LIKE_OBSERVATIONS.search(name)


def _policy_layers(file: Checkpoint) -> Layers:
    """The dense layers that may produce the action. Any tensor of another kind is refused."""
    wanted = None if file.options.action_output in _OUTPUT_KINDS else file.options.action_output
    modules: dict[str, list[str]] = {}
    for name in file.tensors:
        if not _is_std(name):
            modules.setdefault(name.rpartition(".")[0], []).append(name)
    selected = _selected(file, list(modules), wanted)
    layers = {}
    for module in selected:
        tensors = {name.rpartition(".")[2]: file.tensors[name] for name in modules[module]}
        weight = tensors.get("weight")
        if weight is None or weight.ndim != 2 or tensors.keys() - {"weight", "bias"}:
            raise LoadOptionError(
                f"{file.path} is not a plain chain of dense layers: it has "
                f"{one_line(modules[module][0], 120)}. {file.advice}"
            )
        layers[module] = Node("linear", {key: tensor.float() for key, tensor in tensors.items()})
    return layers


def _selected(file: Checkpoint, modules: list[str], wanted: str | None) -> list[str]:
    """The modules inside the network `wanted`, or up to the layer `wanted`, without critics."""
    if wanted is not None and wanted not in modules:
        inside = [name for name in modules if name.startswith(f"{wanted}.")]
        if not inside:
            raise LoadOptionError(
                f"{file.path} has no layer or network '{one_line(wanted, 60)}'. Give "
                f"--action-output mean, logits, or one of {one_line(', '.join(modules), 200)}."
            )
        modules = inside
    else:
        modules = [name for name in modules if name == wanted or not _TRAINING_ONLY.search(name)]
    if wanted in modules:
        modules = modules[: modules.index(wanted) + 1]
    critic = [
        name
        for name in modules
        if _CRITIC.search(name) and not _ACTOR.search(name) and name != wanted
    ]
    # A "value" layer with several outputs may give Q-values, and is then part of the policy.
    if any(len(file.tensors.get(f"{name}.weight", ())) == 1 for name in critic):
        return [name for name in modules if name not in critic]
    return modules


def _chain(file: Checkpoint, layers: Layers, *, ordered: bool) -> list[str]:
    """The names of all `layers`, in the order in which each takes the last one's outputs."""
    groups = _groups(file, layers)
    if not all(_sizes_connect(layers, group) for group in groups) and file.library == "Flax":
        # Flax numbers layers as they are constructed, so in Dense(2)(Dense(8)(x)) the last is 0.
        groups = [[name] for name in layers]
    orders = []
    if 0 < len(groups) <= _MAX_GROUPS and all(_sizes_connect(layers, group) for group in groups):
        for order in itertools.permutations(groups):
            if all(_sizes_connect(layers, [a[-1], b[0]]) for a, b in itertools.pairwise(order)):
                orders.append([name for group in order for name in group])
    listed = one_line(
        ", ".join(f"{name} ({input_size(x)} to {x.units})" for name, x in layers.items()), 300
    )
    networks = list(dict.fromkeys(name.partition(".")[0] for name in layers if "." in name))
    if not orders or _have_equal_shapes(layers, networks):
        example = f", as in --action-output {quote(networks[0][:60])}" if len(networks) > 1 else ""
        raise LoadOptionError(
            f"The layers of {file.path} do not form one chain to the action: {listed or 'none'}. "
            "If it holds several networks or heads, give --action-output the name of the network "
            f"that acts, or of its last layer{example}. Any other network needs its code. "
            f"{file.advice}"
        )
    if len(orders) > 1 and not (ordered and list(layers) in orders):
        raise LoadOptionError(
            f"{file.path} does not show the order of its layers: {listed}. {file.advice}"
        )
    if len(orders) > 1:
        file.warn(
            f"The layers of {file.path} were run in the order in which they were saved: {listed}. "
            "If its forward method uses another order, pass --module."
        )
        return list(layers)
    _check_not_a_critic(file, [layers[name] for name in orders[0]])
    return orders[0]


def _groups(file: Checkpoint, layers: Layers) -> list[list[str]]:
    """Layers whose names differ only in their last number, each group in numerical order."""
    groups: dict[tuple[str, ...], list[tuple[int, str]]] = {}
    for name in layers:
        if numbered := re.fullmatch(r"(.*\D|)(\d{1,9})(\D*)", name):
            groups.setdefault(numbered.group(1, 3), []).append((int(numbered[2]), name))
        else:
            groups[name,] = [(0, name)]
    for group in groups.values():
        group.sort()
        # A list of layers is numbered 0, 1, 2, and a Sequential with activations 0, 2, 4.
        steps = {b[0] - a[0] for a, b in itertools.pairwise(group)}
        if steps not in (set(), {1}, {2}):
            raise LoadOptionError(
                f"{file.path} does not say what lies between its layers "
                f"{one_line(', '.join(name for _, name in group), 200)}. {file.advice}"
            )
    return [[name for _, name in group] for group in groups.values()]


def _sizes_connect(layers: Layers, names: Sequence[str]) -> bool:
    return all(layers[a].units == input_size(layers[b]) for a, b in itertools.pairwise(names))


def _have_equal_shapes(layers: Layers, networks: Sequence[str]) -> bool:
    """Whether two networks have equal shapes, so that they could be mistaken for one chain."""
    shapes = [
        tuple(
            (input_size(x), x.units) for name, x in layers.items() if name.startswith(f"{network}.")
        )
        for network in networks
    ]
    return any(len(shape) > 1 and shapes.count(shape) > 1 for shape in shapes)


def _check_not_a_critic(file: Checkpoint, chain: Sequence[Node]) -> None:
    """Refuse a chain that ends in a hidden layer because its only head was dropped as a critic."""
    heads = [x for name, x in file.tensors.items() if x.ndim == 2 and _CRITIC.search(name)]
    is_trunk = len(heads) == 1 and heads[0].shape == (1, chain[-1].units)
    if is_trunk and file.options.action_output is None:
        raise LoadOptionError(
            f"The last layer of {file.path} gives one value, so it looks like a critic. Name the "
            "actor's file, or give --action-output the name of the layer that acts."
        )


def _outputs(file: Checkpoint, last: Node) -> Outputs | Space:
    """What the last layer outputs. If that is unknown, the action space decides it later."""
    options = file.options
    if options.action_output == "logits":
        return Discrete(last.units)
    if file.output_activation_name:
        return "values"
    choices = " or ".join(
        f"--activation {quote(f'{file.hidden_activation_name},{name}')}"
        for name in ("tanh", "identity")
    )
    if options.action_output == "mean" or options.rescale or any(map(_is_std, file.tensors)):
        raise LoadOptionError(
            f"{file.path} has continuous actions, and does not record what follows its last "
            f"layer. Name that too, as in {choices}."
        )
    file.add_open_question(
        "output_activation",
        f"does not say what its last layer gives, so its outputs are left as they "
        "are. For discrete actions, pass an environment or --action-output logits. For continuous "
        f"ones, name the output activation, as in {choices}.",
    )
    return "values"
