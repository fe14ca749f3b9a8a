"""The load options: what the user tells us about a policy that its file does not record."""

import math
import re
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Annotated, ClassVar

from rlaudit.core.errors import InputError
from rlaudit.settings.common import PathInput
from rlaudit.settings.declaration import Option, flag_for

if TYPE_CHECKING:
    from rlaudit.policies.spaces import Array

OWN_CODE = "Name a function that loads it, as module:attribute."
SCALING = ("normalize", "raw_observations", "pixel_scale")


class LoadOptionError(InputError):
    """A load option is missing, invalid or does not apply. The message names its flag."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    help_section: ClassVar[str] = "What a policy's file does not say"

    normalize: PathInput | None = None
    """A file of observation statistics, or a checkpoint that holds them."""
    raw_observations: bool = False
    """State that the policy was trained without such statistics."""
    pixel_scale: Annotated[float, Option("N")] | None = None
    """State that observations are only divided by this number, such as 255."""
    activation: Annotated[str, Option("NAME")] | None = None
    """The activation of a checkpoint's hidden layers, such as relu. A second name, as in relu,tanh,
    is the activation after the last layer."""
    module: Annotated[object, Option("module:attribute", names_code=bool)] = None
    """Your network for a state dict, or your feature extractor for a Stable-Baselines3 zip.

    It may also be a `torch.nn.Module`, or a class or function that makes one.
    """
    config: PathInput | None = None
    """The settings of a checkpoint's run, or the params.json of d3rlpy weights."""
    rescale: Annotated[str, Option("env|no|LOW,HIGH")] | None = None
    """Stretch outputs in [-1, 1] to the environment's bounds, not at all, or to these bounds."""
    action_output: Annotated[str, Option("NAME")] | None = None
    """Which output of an exported or served model is the action. For a checkpoint: mean, logits, or
    the name of the network or layer that acts."""
    memory: Annotated[str, Option("IN=OUT,...")] | None = None
    """A model's recurrent inputs, and the outputs that feed them."""
    input_shape: Annotated[str, Option("SHAPE")] | None = None
    """The shape of a TorchScript module's observation, such as 45 or 4x84x84."""

    def __post_init__(self) -> None:
        if len(scalings := [flag_for(name) for name in SCALING if name in self.given]) > 1:
            raise LoadOptionError(f"{' and '.join(scalings)} contradict each other. Give one.")
        if self.pixel_scale is not None and not 0 < self.pixel_scale < math.inf:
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
            raise LoadOptionError(f"{flag_for(unused[0])} does not apply to {what}. Leave it out.")

    def bounds(self) -> tuple[float, float] | None:
        """The action bounds, if `rescale` gives them as numbers."""
        if self.rescale in (None, "env", "no"):
            return None
        try:
            low, high = map(float, str(self.rescale).split(","))
        except ValueError:
            low = high = math.nan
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

    def rescaled(self, actions: "Array") -> "Array":
        """Map actions from [-1, 1] to `bounds()`, if there are any."""
        if (bounds := self.bounds()) is None:
            return actions
        low, high = bounds
        stretched: Array = low + (actions + 1) * (high - low) / 2
        return stretched
