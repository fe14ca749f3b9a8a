"""What the readers of training libraries' checkpoints share: layers by name, and settings."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.formats.answers import SCALING, Answers, LoadOptionError
from rlaudit.policies.formats.bare import bare_policy, noting, origin_of
from rlaudit.policies.formats.settings import read_settings, setting
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Origin, Outputs
from rlaudit.policies.spaces import Space, unbounded
from rlaudit.storage.files import existing, sha256

SETTINGS_FILES = ("params/agent.yaml", "agent.yaml", "config.yaml", "config.json", "cfg.json")
"""Where trainers leave a run's settings: in the checkpoint's folder, or in the one above it."""
HIDDEN = Node("hidden activation")
"""Stands for the activation until the settings or the user have named it."""
_SYNONYMS = {"swish": "silu", "lrelu": "leakyrelu", "crelu": "celu", "none": "identity"}
_USE_MODULE = "Pass --module module:attribute, for a class or a function that builds the network."


def activation_named(name: object) -> Node:
    kind = str(name).lower().replace("_", "")
    if (kind := _SYNONYMS.get(kind, kind)) not in ACTIVATIONS:
        raise InputError(
            f"There is no activation '{str(name)[:40]}'. Choose from {', '.join(ACTIVATIONS)}."
        )
    return Node(kind)


def clipped(bound: float) -> Node:
    return Node("hardtanh", options={"min_val": -float(bound), "max_val": float(bound)})


def as_nodes(normalizer: Normalizer) -> list[Node]:
    scaling = affine(1 / normalizer.std, -normalizer.mean / normalizer.std)
    return [scaling, clipped(normalizer.clip)] if np.isfinite(normalizer.clip) else [scaling]


def inputs_of(layer: Node) -> int:
    return int(layer.tensors["weight_ih" if layer.memory_size else "weight"].shape[1])


class Checkpoint:
    """A state dict that is being turned into nodes. It notes which tensors were used, so that a
    network with parts that the reader does not know is refused, and never run without them."""

    def __init__(
        self, library: str, state: Any, path: Path, answers: Answers, *usable: str
    ) -> None:
        answers.only(f"a checkpoint of {library}", "rescale", *SCALING, *usable)
        self.library, self.path, self.answers = library, path, answers
        self.tensors, self._used = tensors_in(state), set[str]()
        self.origin: Origin = origin_of(path, answers)
        self.settings: Any = {}
        self._settings_file: Path | None = None
        self._hidden, _, self._last = (answers.activation or "").partition(",")

    def find_settings(self, *signs: str) -> None:
        """Read `--config`, or else the first usual file that has one of the settings `signs`."""
        if self.answers.config is not None:
            self._settings_file = existing(self.answers.config)
            self.settings = read_settings(self._settings_file)
            if setting(self.settings, *signs) is None:
                raise InputError(
                    f"{self._settings_file} has no '{signs[0]}', so it does not hold the settings "
                    f"of {self.library}. Name the file of this run."
                )
            return
        folders = self.path.absolute().parents[:2]
        for file in (folder / name for folder in folders for name in SETTINGS_FILES):
            try:
                settings = read_settings(file) if file.is_file() else {}
            except InputError as error:  # it may be another program's file
                self.note(f"{error} It was not used.")
                continue
            if setting(settings, *signs) is not None:
                self.settings, self._settings_file = settings, file
                self.origin = noting(
                    self.origin, files=self.origin.files | {str(file): sha256(file)}
                )
                return

    def check_sizes(self, listed: Any, nodes: Sequence[Node]) -> None:
        """Refuse settings that list other layers, since they belong to another run."""
        sizes = [node.units for node in nodes if node.op == "linear"]
        plain = isinstance(listed, list) and all(type(n) is int and n > 0 for n in listed)
        if plain and listed != sizes:
            raise LoadOptionError(
                f"{self._settings_file} lists layers of {listed[:9]}, but {self.path} has "
                f"{sizes}. Name this run's settings with --config."
            )

    def note(self, warning: str) -> None:
        self.origin = noting(self.origin, warning)

    def has(self, name: str) -> bool:
        return any(key == name or key.startswith(f"{name}.") for key in self.tensors)

    def part(self, name: str) -> dict[str, Tensor]:
        """The tensors of the module `name` itself, without those of the modules inside it."""
        own = {key: x for key, x in self.tensors.items() if key.rpartition(".")[0] == name}
        self._used |= own.keys()
        return {key.rpartition(".")[2]: tensor for key, tensor in own.items()}

    def children(self, name: str) -> list[str]:
        """The names of the modules directly inside `name`, in the file's order."""
        start = f"{name}." if name else ""
        inside = (key.removeprefix(start) for key in self.tensors if key.startswith(start))
        return list(dict.fromkeys(key.partition(".")[0] for key in inside if "." in key))

    def layer(self, name: str) -> Node:
        """A dense, convolutional or normalising layer."""
        tensors = {key: tensor.float() for key, tensor in self.part(name).items()}
        if "mu_W" in tensors:  # a noisy layer, which has no noise once it is trained
            tensors = {"weight": tensors["mu_W"], "bias": tensors["mu_bias"]}
        if "running_var" in tensors:
            scale = tensors["weight"] / (tensors["running_var"] + 1e-5).sqrt()
            return affine(scale, tensors["bias"] - scale * tensors["running_mean"])
        if "weight" not in tensors or tensors.keys() - {"weight", "bias"}:
            raise self.unknown(name)
        if tensors["weight"].ndim == 1:
            parts = {"scale": tensors["weight"], "shift": tensors["bias"]}
            return Node("layernorm", parts, {"eps": 1e-5})
        return Node("linear" if tensors["weight"].ndim == 2 else "conv", tensors)

    def sequence(self, name: str, *, activated: bool, between: Node = HIDDEN) -> list[Node]:
        """A `torch.nn.Sequential`, in which a skipped number is an activation.

        If `activated`, its last dense layer has one too.
        """
        nodes, following, bare = list[Node](), 0, False
        for number in sorted(int(child) for child in self.children(name) if child.isdecimal()):
            if number > following + bool(nodes):
                raise self.unknown(f"{name}.{following}")
            layer = self.layer(f"{name}.{number}")
            nodes += [between, layer] if number > following else [layer]
            following, bare = number + 1, bool(layer.units) or (bare and number == following)
        return [*nodes, between] if activated and bare else nodes

    def recurrent(self, name: str) -> list[Node]:
        """The layers of a `torch.nn.LSTM` or `GRU`; none if there is no such module."""
        tensors, nodes = self.part(name), list[Node]()
        while f"weight_ih_l{len(nodes)}" in tensors:
            suffix = f"_l{len(nodes)}"
            keys = [key for key in tensors if re.fullmatch(f"(weight|bias)_[ih]h{suffix}", key)]
            own = {key.removesuffix(suffix): tensors.pop(key).float() for key in keys}
            gates = len(own["weight_hh"]) / own["weight_hh"].shape[1]
            if gates not in (3, 4):
                raise self.unknown(name)
            nodes.append(Node("gru" if gates == 3 else "lstm", own))
        if tensors:
            raise self.unknown(f"{name}.{next(iter(tensors))}")
        return nodes

    def last_activation(self, usual: object = None) -> list[Node]:
        """The one after the last layer: the second name of `--activation`, or else `usual`."""
        node, self._last = activation_named(self._last or usual), ""
        return [] if node.op == "identity" else [node]

    def check_all_used(self, ignored: str) -> None:
        """`ignored` is a pattern for the starts of names that do not affect actions."""
        for key in self.tensors:
            if key not in self._used and not re.match(ignored, key):
                raise self.unknown(key)

    def unknown(self, name: str) -> InputError:
        return LoadOptionError(
            f"{self.path} looks like a checkpoint of {self.library}, but rlaudit does not know "
            f"its part {name[:120]}. {_USE_MODULE}"
        )

    def activated(self, nodes: Sequence[Node], recorded: object, usual: str) -> list[Node]:
        """`nodes` with the activation that the user or the settings name; else it is asked for."""
        if self._last:
            raise InputError(f"{self.library} has no activation after its last layer. Name one.")
        if not any(node.op == HIDDEN.op for node in nodes):
            return list(nodes)
        if not (self._hidden or recorded):
            raise LoadOptionError(
                f"{self.path} is a checkpoint of {self.library}, which does not save its "
                f"activation. Pass --activation (the usual one is {usual}), or the run's "
                "settings as --config. For a network of your own, pass --module."
            )
        op = activation_named(self._hidden or recorded).op
        return [replace(node, op=op) if node.op == HIDDEN.op else node for node in nodes]

    def policy(
        self,
        nodes: Sequence[Node],
        observations: Space | int,
        outputs: Outputs | Space,
        normalizer: Normalizer | None,
    ) -> Network:
        """The file's own `normalizer` gives way to whatever the user says of scaling."""
        if set(SCALING) & set(self.answers.given):
            normalizer = None
        space = unbounded((observations,)) if isinstance(observations, int) else observations
        seed = setting(self.settings, "seed", "params.seed")
        origin = noting(self.origin, seed=seed if type(seed) is int and seed >= 0 else None)
        with blaming(f"The layers of {self.path} do not follow each other", _USE_MODULE):
            return bare_policy(nodes, space, outputs, origin, self.answers, normalizer)
