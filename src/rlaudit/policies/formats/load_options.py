"""The load options: what the user tells us about a policy that its file does not record."""

import re
from dataclasses import dataclass, fields

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import StrPath

OWN_CODE = "Name a function that loads it, as module:attribute."
SCALING = ("normalize", "raw_observations", "pixel_scale")


class LoadOptionError(InputError):
    """A load option is missing, invalid or does not apply. The message names its flag."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keyword arguments of `load_policy`, which documents them."""

    normalize: StrPath | None = None
    raw_observations: bool = False
    pixel_scale: float | None = None
    activation: str | None = None
    module: object = None
    config: StrPath | None = None
    rescale: str | None = None
    action_output: str | None = None
    memory: str | None = None
    input_shape: str | None = None

    def __post_init__(self) -> None:
        if len(scalings := [flag(name) for name in SCALING if name in self.given]) > 1:
            raise LoadOptionError(f"{' and '.join(scalings)} contradict each other. Give one.")
        if self.pixel_scale is not None and not 0 < self.pixel_scale < np.inf:
            raise LoadOptionError(
                f"--pixel-scale is {self.pixel_scale}. Give a number such as 255."
            )
        self.bounds()
        self.shapes()

    @property
    def given(self) -> list[str]:
        return [x.name for x in fields(self) if getattr(self, x.name) is not x.default]

    @property
    def gives_scaling(self) -> bool:
        """Whether the user has said how observations are scaled."""
        return any(name in self.given for name in SCALING)

    def only(self, what: str, *usable: str) -> None:
        """Refuse any option that is not `usable`, since the user relies on its having an effect."""
        if unused := [name for name in self.given if name not in usable]:
            raise LoadOptionError(f"{flag(unused[0])} does not apply to {what}. Leave it out.")

    def bounds(self) -> tuple[float, float] | None:
        """The action bounds, if `rescale` gives them as numbers."""
        if self.rescale in (None, "env", "no"):
            return None
        try:
            low, high = map(float, str(self.rescale).split(","))
        except ValueError:
            low = high = np.nan
        if not -1e30 < low < high < 1e30:
            raise LoadOptionError(
                f"--rescale is '{self.rescale}'. Give env, no, or bounds such as --rescale=-2,2."
            )
        return low, high

    def shapes(self) -> tuple[tuple[int, ...], ...] | None:
        """The shape of each input, parsed from `input_shape`."""
        if self.input_shape is None:
            return None
        shapes = str(self.input_shape).lower().replace(" ", "").split(",")
        if not all(re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8}){0,4}", x) for x in shapes):
            raise LoadOptionError(
                f"--input-shape is '{self.input_shape}'. Write it like 45 or 4x84x84, with commas "
                "between several inputs."
            )
        return tuple(tuple(map(int, shape.split("x"))) for shape in shapes)

    def rescaled(self, actions: Array) -> Array:
        """Map actions from [-1, 1] to `bounds()`, if there are any."""
        if (bounds := self.bounds()) is None:
            return actions
        return np.asarray(bounds[0] + (actions + 1) * (bounds[1] - bounds[0]) / 2)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
