"""The flags that say where a command's work runs. None of them changes its result."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option


@dataclass(frozen=True)
class Running:
    workers: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Cores to work on. Default: all.")
    ] = None
    device: Annotated[Literal["cpu"], Option(help="Where networks run.")] = "cpu"

    def executing(self, listener: Callable[[str], None] | None) -> AbstractContextManager[None]:
        from rlaudit.runs.execution import executing

        return executing(self.workers, listener)
