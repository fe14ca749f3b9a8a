"""The load options as flags: what the user tells us that a policy's file does not record."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from rlaudit.cli import options as o
from rlaudit.core.errors import InputError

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
        str | None, Option(metavar="NAME", help="Of a checkpoint's layers, such as relu or elu.")
    ] = None
    module: Annotated[
        str | None,
        Option(
            metavar="module:attribute",
            help="Your network for a state dict, or your feature extractor for a zip.",
        ),
    ] = None
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The settings of a checkpoint's run.")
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
        Option(metavar="NAME", help="The action among an exported or served model's outputs."),
    ] = None
    memory: Annotated[
        str | None,
        Option(metavar="IN=OUT,...", help="Its recurrent inputs, and the outputs that feed them."),
    ] = None
    input_shape: Annotated[
        str | None,
        Option(metavar="SHAPE", help="Of a TorchScript module's observation, such as 4x84x84."),
    ] = None

    def policy(self, name: str) -> "Policy":
        from rlaudit.policies.loading import named_policy

        return named_policy(name, **vars(self))


def opponent_policy(name: str | None, answers: str | None) -> "Policy | None":
    return None if name is None else other_policy(name, "--opponent-reading", answers)


def other_policy(name: str, flag: str, answers: str | None, **more: object) -> "Policy":
    """A command's second policy, whose load options are one JSON object given to `flag`."""
    from pydantic import TypeAdapter, ValidationError

    from rlaudit.policies.formats.load_options import LoadOptionError

    given = o.parse_object(answers, flag, '{"activation": "relu"}') or {}
    given = {key.replace("-", "_"): value for key, value in given.items()}
    given |= {key: value for key, value in more.items() if value is not None}
    known = [field.name for field in fields(Reading)]
    if unknown := [key for key in given if key not in known]:
        raise InputError(f"{flag} has no '{unknown[0]}'. Choose from {', '.join(known)}.")
    try:
        reading = TypeAdapter(Reading).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"'{first['loc'][0]}' in {flag} is wrong. {first['msg']}.") from error
    try:
        return reading.policy(name)
    except LoadOptionError as error:
        hint = f"For this policy, such flags go into {flag} as JSON."
        raise LoadOptionError(f"{error} {hint}") from error
