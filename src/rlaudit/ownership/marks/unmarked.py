"""The unmarked policy, and how a copy of it is written."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.live import traced_if_possible, with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.source_format import Files, SourceFormat, main_file
from rlaudit.storage.store import record_bytes

Writer = Callable[[Network, str], Files]
"""From a copy and the name of its file, to that file and whatever must lie beside it."""


@dataclass(frozen=True, eq=False)
class Unmarked:
    network: Network

    @classmethod
    def of(cls, policy: object) -> "Unmarked":
        network = traced_if_possible(as_policy(policy))
        if not isinstance(network, Network):
            raise InputError(
                f"{network.origin.name} is code, and a mark goes into weights. Give the policy's "
                "file, a Stable-Baselines3 model, or a module that can be traced."
            )
        return cls(network)

    @cached_property
    def digest(self) -> str:
        return to_record(replace(self.network, origin=Origin(), critic=())).digest()

    @property
    def suffix(self) -> str:
        source = self.network.origin.source
        return main_file(source).suffix if source else ".safetensors"

    @property
    def notes(self) -> list[str]:
        origin = self.network.origin
        if self.suffix in (".zip", ".d3") and re.search(
            "DQN|TD3|DDPG", origin.algorithm or "", re.I
        ):
            return [
                "Each copy may also hold the target network of training, which is not marked and "
                "acts much alike. Write the policy alone with `rlaudit export`, and mark that file."
            ]
        return []

    def lies_in(self, path: Path) -> bool:
        """Whether writing to `path` would destroy the unmarked policy."""
        origin = self.network.origin
        return any(Path(x).resolve() == path.resolve() for x in origin.local_files or origin.files)

    def like(self, other: Network) -> Network:
        """With the spaces that `other` was given."""
        network = with_spaces(self.network, other.observation_space, other.action_space)
        assert isinstance(network, Network)
        return network

    def writer(self, owner: Network) -> Writer:
        """For copies of `owner`, which is this network with its spaces."""
        template = SourceFormat(owner) if owner.origin.source else None

        def files(copy: Network, name: str) -> Files:
            # A key keeps no critic, and not the order of a node's tensors.
            nodes = [
                replace(node, tensors={key: marked.tensors[key] for key in node.tensors})
                for node, marked in zip(owner.nodes, copy.nodes, strict=True)
            ]
            whole = replace(owner, nodes=tuple(nodes))
            if template is None:
                return {name: record_bytes("policy", to_record(whole))}
            return template.files(whole, name.removesuffix(self.suffix))

        return files
