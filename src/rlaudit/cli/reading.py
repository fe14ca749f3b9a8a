"""The flags that say what a policy's file does not."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlaudit.cli import options as o

if TYPE_CHECKING:
    from rlaudit.policies.policy import Policy


@dataclass(frozen=True)
class Reading:
    normalize: o.Normalize = None

    def policy(self, name: str) -> "Policy":
        from rlaudit.policies.loading import named_policy

        return named_policy(name, normalize=self.normalize)
