"""The shared parts of the readers of training libraries' checkpoints."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.bare import (
    annotate_origin,
    bare_policy,
    given_normalizer,
    origin_of,
    with_open_question,
)
from rlaudit.policies.formats.layers import clip_node, norm_layer, normalizer_nodes
from rlaudit.policies.formats.load_options import SCALING, LoadOptionError, LoadOptions
from rlaudit.policies.formats.settings import Settings, read_settings, settings_beside
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin, Outputs, Question
from rlaudit.policies.spaces import Space, unbounded, width
from rlaudit.storage.files import existing, sha256

HIDDEN_ACTIVATION = Node("hidden activation")
"""A placeholder for the activation, until the settings or the user have named it."""
_USE_MODULE = "Pass --module module:attribute, for a class or a function that builds the network."
_JAX_LIBRARIES = ("Brax", "Flax")
_SYNONYMS = {"swish": "silu", "lrelu": "leakyrelu", "none": "identity", "linear": "identity"}


def activation_named(name: object) -> Node:
    kind = str(name).strip().lower().replace("_", "")
    if kind == "crelu":
        raise LoadOptionError(
            "The activation 'crelu' is ReLU in rsl_rl 1, and CELU in later versions. "
            "Pass --activation relu or --activation celu."
        )
    if (kind := _SYNONYMS.get(kind, kind)) not in (*ACTIVATIONS, "softmax"):
        raise LoadOptionError(
            f"There is no activation '{str(name)[:40]}'. Choose from {', '.join(ACTIVATIONS)}, "
            "softmax."
        )
    return Node(kind)


class Checkpoint:
    """A state dict that is being converted to nodes.

    It records which tensors were used. A network with parts that the reader does not know is
    therefore refused, and never run without them.
    """

    def __init__(
        self, library: str, state: Any, path: Path, options: LoadOptions, *accepted: str
    ) -> None:
        options.only(f"a checkpoint of {library}", "rescale", *SCALING, *accepted)
        self.library = library
        self.advice = "Export it as ONNX." if library in _JAX_LIBRARIES else _USE_MODULE
        """What to do with a network that the reader cannot rebuild."""
        self.path = path
        self.options = options
        self.tensors = tensors_in(state)
        self.origin: Origin = origin_of(path, options)
        self.settings = Settings()
        self.hidden_activation_name, _, self.output_activation_name = (
            options.activation or ""
        ).partition(",")
        self._used = set[str]()
        self._output_activation_used = False

    def find_settings(self, *keys: str) -> None:
        """Read `--config`, or else the first nearby settings file that has one of `keys`."""
        if self.options.config is not None:
            file = existing(self.options.config)
            self.settings = Settings(read_settings(file), file)
            if not self.settings.section(*keys):
                raise LoadOptionError(
                    f"{file} has no '{keys[0]}', so it does not hold the settings of "
                    f"{self.library}. Name the file of this run with --config."
                )
            return
        self.settings, warnings = settings_beside(self.path, *keys)
        self.origin = annotate_origin(self.origin, *warnings)
        if self.settings.file is not None:
            self.add_file(self.settings.file)

    def add_file(self, file: Path) -> None:
        """Record that another file was read, so that results list its hash."""
        self.origin = annotate_origin(
            self.origin, files=self.origin.files | {str(file): sha256(file)}
        )

    def check_sizes(self, listed: Any, nodes: Sequence[Node]) -> None:
        """Refuse settings that list other layer sizes, since they belong to another run."""
        sizes = [node.units for node in nodes if node.op == "linear"]
        is_list_of_sizes = isinstance(listed, list) and all(
            type(n) is int and n > 0 for n in listed
        )
        if is_list_of_sizes and listed != sizes:
            raise self.settings_mismatch(f"lists layers of {listed[:9]}", str(sizes))

    def check_statistics(self, expected: bool | None, normalizer: Normalizer | None) -> None:
        """Refuse a file that lacks the observation statistics which its settings call for."""
        if expected and normalizer is None and not self.options.gives_scaling:
            raise LoadOptionError(
                f"The settings of {self.path} say that it normalises observations, but it holds "
                "no statistics. Pass --normalize, or --raw-observations."
            )

    def settings_mismatch(self, claim: str, found: str) -> LoadOptionError:
        return LoadOptionError(
            f"{self.settings.file} {claim}, but {self.path} has {found}. Name this run's "
            "settings with --config."
        )

    def warn(self, warning: str) -> None:
        self.origin = annotate_origin(self.origin, warning)

    def add_open_question(self, question: Question, text: str = "") -> None:
        self.origin = with_open_question(self.origin, question, text)

    def has(self, name: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for key in self.tensors)

    def part(self, name: str) -> dict[str, Tensor]:
        """The tensors of the module `name` itself, without those of the modules inside it."""
        selected = {key: x for key, x in self.tensors.items() if key.rpartition(".")[0] == name}
        self._used |= selected.keys()
        return {key.rpartition(".")[2]: tensor for key, tensor in selected.items()}

    def children(self, name: str) -> list[str]:
        """The names of the modules directly inside `name`, in the file's order."""
        start = f"{name}." if name else ""
        inside = (key.removeprefix(start) for key in self.tensors if key.startswith(start))
        return list(dict.fromkeys(key.partition(".")[0] for key in inside if "." in key))

    def layer(self, name: str) -> Node:
        """A dense, convolutional or normalisation layer."""
        tensors = {key: tensor.float() for key, tensor in self.part(name).items()}
        if "mu_W" in tensors:  # a NoisyNet layer, which acts with its mean weights in evaluation
            tensors = {"weight": tensors["mu_W"], "bias": tensors["mu_bias"]}
        if "running_var" in tensors:
            return norm_layer(tensors)
        if "weight" not in tensors or tensors.keys() - {"weight", "bias"}:
            raise self.unknown(name)
        if tensors["weight"].ndim == 1:
            return norm_layer(tensors)
        return Node("linear" if tensors["weight"].ndim == 2 else "conv", tensors)

    def sequence(
        self, name: str, *, activated: bool, between: Node = HIDDEN_ACTIVATION
    ) -> list[Node]:
        """The layers of a `torch.nn.Sequential`, with `between` at each gap in their indices.

        If `activated` is true, the activation `between` also follows the last dense layer.
        """
        nodes: list[Node] = []
        next_index = 0
        lacks_activation = False
        for number in sorted(int(child) for child in self.children(name) if child.isdecimal()):
            if number > next_index + bool(nodes):
                raise self.unknown(f"{name}.{next_index}")
            layer = self.layer(f"{name}.{number}")
            nodes += [between, layer] if number > next_index else [layer]
            lacks_activation = bool(layer.units) or (lacks_activation and number == next_index)
            next_index = number + 1
        return [*nodes, between] if activated and lacks_activation else nodes

    def recurrent(self, name: str) -> list[Node]:
        """The layers of a `torch.nn.LSTM` or `GRU`; none if there is no such module."""
        tensors, nodes = self.part(name), list[Node]()
        while f"weight_ih_l{len(nodes)}" in tensors:
            suffix = f"_l{len(nodes)}"
            keys = [key for key in tensors if re.fullmatch(f"(weight|bias)_[ih]h{suffix}", key)]
            selected = {key.removesuffix(suffix): tensors.pop(key).float() for key in keys}
            gates = len(selected["weight_hh"]) / selected["weight_hh"].shape[1]
            if gates not in (3, 4):
                raise self.unknown(name)
            nodes.append(Node("gru" if gates == 3 else "lstm", selected))
        if tensors:
            raise self.unknown(f"{name}.{next(iter(tensors))}")
        return nodes

    def last_activation(self, default: object = None) -> list[Node]:
        """The output activation: the second name in `--activation`, or else `default`."""
        self._output_activation_used = True
        node = activation_named(self.output_activation_name or default)
        return [] if node.op == "identity" else [node]

    def check_all_used(self, ignored: str) -> None:
        """Refuse any unread tensor, unless the pattern `ignored` matches the start of its name."""
        for key in self.tensors:
            if key not in self._used and not re.match(ignored, key):
                raise self.unknown(key)

    def unknown(self, name: str) -> InputError:
        return LoadOptionError(
            f"{self.path} looks like a checkpoint of {self.library}, but rlaudit does not know "
            f"its part {name[:120]}. {self.advice}"
        )

    def activated(self, nodes: Sequence[Node], recorded: object, usual: str) -> list[Node]:
        """Replace each `HIDDEN_ACTIVATION` with `--activation`, or else with `recorded`.

        If neither is known, the error asks for it, and suggests the library's `usual` one.
        """
        if self.output_activation_name and not self._output_activation_used:
            raise LoadOptionError(
                f"{self.path} has no activation after its last layer. Give --activation one name."
            )
        if not any(node.op == HIDDEN_ACTIVATION.op for node in nodes):
            return list(nodes)
        if not (self.hidden_activation_name or recorded):
            raise LoadOptionError(
                f"{self.path} is a checkpoint of {self.library}, which does not save its "
                f"activation. Pass --activation (the usual one is {usual}), or the run's "
                "settings as --config. For a PyTorch network of your own, pass --module."
            )
        op = activation_named(self.hidden_activation_name or recorded).op
        return [replace(node, op=op) if node.op == HIDDEN_ACTIVATION.op else node for node in nodes]

    def policy(
        self,
        nodes: Sequence[Node],
        observations: Space | int,
        outputs: Outputs | Space,
        normalizer: Normalizer | None,
        clip_observations: float = np.inf,
    ) -> Network:
        """The finished network. The user's scaling options replace the file's `normalizer`.

        `clip_observations` applies to the raw observations, before any scaling.
        """
        options = self.options
        space = unbounded((observations,)) if isinstance(observations, int) else observations
        if options.gives_scaling:
            normalizer = None
        if np.isfinite(clip_observations):
            normalizer = normalizer or given_normalizer(options, width(space), str(self.path))
            scaling = normalizer_nodes(normalizer) if normalizer else []
            nodes = [clip_node(clip_observations), *scaling, *nodes]
            normalizer = None
            options = replace(options, normalize=None, pixel_scale=None)
        seed = self.settings.get("seed", "params.seed")
        origin = annotate_origin(
            self.origin, seed=seed if type(seed) is int and seed >= 0 else None
        )
        with as_input_error(
            f"The layers of {self.path} have shapes that do not match", self.advice
        ):
            return bare_policy(nodes, space, outputs, origin, options, normalizer)
