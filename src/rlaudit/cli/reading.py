"""The flags that say what a policy's file does not."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlaudit.cli import options as o

if TYPE_CHECKING:
    from rlaudit.policies.policy import Policy


@dataclass(frozen=True)
class Reading:
    """Each field is also the keyword of `load_policy` and `named_policy`."""

    normalize: o.Normalize = None
    raw_observations: Annotated[
        bool, Option("--raw-observations", help="The policy was trained without such statistics.")
    ] = False
    pixel_scale: Annotated[
        float | None, Option(metavar="N", help="What pixels are divided by, such as 255.")
    ] = None
    activation: Annotated[
        str | None, Option(metavar="NAME", help="Of a CleanRL network, such as relu or tanh.")
    ] = None
    module: Annotated[
        str | None,
        Option(
            metavar="module:attribute",
            help="Your network for a state dict, or your feature extractor for a zip.",
        ),
    ] = None
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The params.json for d3rlpy weights.")
    ] = None
    rescale: Annotated[
        str | None,
        Option(
            metavar="env|no|LOW,HIGH",
            help="Stretch outputs in [-1, 1] to the environment's bounds, to these, or not at all.",
        ),
    ] = None
    action_output: Annotated[
        str | None,
        Option(metavar="NAME", help="The action among an ONNX or served model's outputs."),
    ] = None
    memory: Annotated[
        str | None,
        Option(metavar="IN=OUT,...", help="Its recurrent inputs, and the outputs that feed them."),
    ] = None

    def policy(self, name: str) -> "Policy":
        from rlaudit.policies.loading import named_policy

        return named_policy(name, **vars(self))
