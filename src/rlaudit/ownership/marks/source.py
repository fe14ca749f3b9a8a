"""The unmarked policy, and how a copy of it is written."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.native import to_record
from rlaudit.policies.live import traced_if_possible
from rlaudit.policies.loading import as_policy, save_policy
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin
from rlaudit.storage.files import sha256


@dataclass(frozen=True, eq=False)
class Source:
    network: Network
    suffix: str = ".safetensors"
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, policy: object) -> "Source":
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

    def lies_in(self, path: Path) -> bool:
        """Whether writing to `path` would destroy the unmarked policy."""
        origin = self.network.origin
        files = origin.local_files or origin.files
        return any(Path(file).resolve().is_relative_to(path.resolve()) for file in files)

    def writer(self, owner: Network) -> Callable[[Network, Path], str]:
        def write(copy: Network, path: Path) -> str:
            save_policy(copy, path, force=True)
            return sha256(path)

        return write
