"""The flags that say where a command's work runs."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option

_WORKERS = "Local processes to work in. Default: all cores, with processes only for long work."
_CACHE = "Where finished work is kept, or off. Default: RLAUDIT_CACHE, or ~/.cache/rlaudit."


@dataclass(frozen=True)
class Running:
    workers: Annotated[int | None, Option(min=1, max=1024, metavar="N", help=_WORKERS)] = None
    device: Annotated[Literal["cpu", "cuda"], Option(help="Where networks run.")] = "cpu"
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Ray cluster to send the work to.")
    ] = None
    cache: Annotated[str | None, Option(metavar="DIR", help=_CACHE)] = None

    def executing(self, listener: Callable[[str], None] | None) -> AbstractContextManager[None]:
        from rlaudit.execution.tasks import executing

        return executing(self.workers, listener, ray=self.ray, device=self.device, cache=self.cache)
