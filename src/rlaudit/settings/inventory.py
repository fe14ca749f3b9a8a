"""The settings of `inventory`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from rlaudit.settings.common import PathInput
from rlaudit.settings.declaration import Option, Settings


@dataclass(frozen=True, eq=False)
class InventorySettings(Settings):
    folder: Annotated[PathInput, Option("FOLDER")]
    """The folder to search, to any depth."""
    _: KW_ONLY
    baseline: PathInput | None = None
    """Accept the safety problems of the reviewed files that this baseline lists."""
    update_baseline: bool = False
    """Accept every safety problem found, and write the baseline."""
