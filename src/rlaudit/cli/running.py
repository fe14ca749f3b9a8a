"""The flags that say where a command's work runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from rlaudit.settings.declaration import Option


@dataclass(frozen=True)
class Running:
    help_section: ClassVar[str] = "Where the work runs"

    workers: Annotated[int, Option("N", minimum=1, maximum=1024)] | None = None
    """Local processes to work in. Default: all cores, with processes only for long work."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where networks run."""
    ray: Annotated[str, Option("ADDRESS")] | None = None
    """A Ray cluster to send the work to."""
    cache: Annotated[str, Option("DIR")] | None = None
    """Where finished work is kept, or off. Default: RLAUDIT_CACHE, or ~/.cache/rlaudit."""

    def executing(self, listener: Callable[[str], None] | None) -> AbstractContextManager[None]:
        from rlaudit.execution.tasks import executing

        return executing(self.workers, listener, ray=self.ray, device=self.device, cache=self.cache)
