"""The unmarked policy, and how copies of it are written to disk and read back."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.formats.redaction import Redactor, is_private
from rlaudit.policies.live import traced_if_possible, with_spaces
from rlaudit.policies.loading import as_policy, load_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.policies.source_format import (
    Files,
    SourceFormat,
    is_native,
    main_file,
    read_copy,
    same_but_for_weights,
)
from rlaudit.storage.store import record_bytes


@dataclass(frozen=True, eq=False)
class SourcePolicy:
    """The unmarked policy, with the file format that its copies are written in."""

    network: Network

    @classmethod
    def of(cls, policy: object) -> "SourcePolicy":
        network = traced_if_possible(as_policy(policy))
        if not isinstance(network, Network):
            raise InputError(
                f"{network.origin.name} is code, and a watermark goes into weights. Give the "
                "policy's file, a Stable-Baselines3 model, or a module that can be traced."
            )
        return cls(network)

    @cached_property
    def digest(self) -> str:
        return to_record(replace(self.network, origin=Origin(), critic=())).digest()

    @property
    def suffix(self) -> str:
        source = self.network.origin.source
        return main_file(source).suffix if source else ".safetensors"

    def with_spaces_of(self, other: Network) -> "SourcePolicy":
        network = with_spaces(self.network, other.observation_space, other.action_space)
        assert isinstance(network, Network)
        return SourcePolicy(network)

    @cached_property
    def format(self) -> SourceFormat | None:
        """None if the copies are written in rlaudit's own format."""
        source = self.network.origin.source
        if source is None or is_native(main_file(source)):
            return None
        return SourceFormat(self.network)

    def files(self, copy: Network, name: str) -> Files:
        """The bytes of `copy` as the file `name`, and of any companion files."""
        # A key keeps neither the origin nor the order of a node's tensors.
        nodes = [
            replace(node, tensors={key: marked.tensors[key] for key in node.tensors})
            for node, marked in zip(self.network.nodes, copy.nodes, strict=True)
        ]
        whole = replace(self.network, nodes=tuple(nodes))
        if self.format is None:
            return {name: record_bytes("policy", to_record(_for_release(whole)))}
        return self.format.files(whole, name.removesuffix(self.suffix))

    def read(self, path: Path) -> Network:
        """The copy in `path`. It is refused unless it differs from this policy in weights alone."""
        source = self.network.origin.source
        copy = read_copy(path, source, self.network) if source else load_policy(path)
        if not (isinstance(copy, Network) and _same_layers(copy, self.network)):
            raise InputError(
                f"{path.name} does not read back with the layers and settings of "
                f"{self.network.origin.name}. Write the policy with `rlaudit export`, and "
                "watermark that file."
            )
        return copy

    def read_back(self, files: Files) -> Network:
        """Write a copy's files to a private temporary folder, and load them from there."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in files.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(content)
                return self.read(Path(folder, next(iter(files))))
        except OSError as error:
            raise InputError(
                f"A copy could not be written to the temporary folder ({error.strerror}). Free "
                "some space, or set TMPDIR, and run the same command again."
            ) from error


def _same_layers(one: Network, other: Network) -> bool:
    """Compare without regard to the order of a node's tensors, which our own format loses."""

    def ordered(network: Network) -> Network:
        nodes = (replace(x, tensors=dict(sorted(x.tensors.items()))) for x in network.nodes)
        return replace(network, nodes=tuple(nodes))

    return same_but_for_weights(ordered(one), ordered(other))


def _for_release(network: Network) -> Network:
    """Remove private text, and the critic, which may repeat the unmarked layers."""
    origin = network.origin
    update = {
        "warnings": tuple(text for text in origin.warnings if not is_private(text)),
        "env_kwargs": Redactor().settings(origin.env_kwargs),
    }
    return replace(network, critic=(), origin=origin.model_copy(update=update))
