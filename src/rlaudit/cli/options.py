"""The arguments that several commands share."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rlaudit.core.errors import InputError

_POLICY = "A policy's file or folder, hf://owner/name, or module:attribute."

PolicyName = Annotated[str, Argument(metavar="POLICY", help=_POLICY)]
SuspectName = Annotated[str, Argument(metavar="SUSPECT", help=_POLICY)]
Normalize = Annotated[
    Path | None, Option(metavar="FILE", help="Observation statistics saved apart from the policy.")
]
Env = Annotated[
    str | None,
    Option(metavar="ID", help="A Gymnasium id or module:attribute. Default: what the file names."),
]
EnvKwargs = Annotated[str | None, Option(metavar="JSON", help="Settings for the environment.")]
States = Annotated[
    Path | None,
    Option(metavar="DATA", help="A log of the policy's observations, in place of --env."),
]
References = Annotated[
    list[str] | None,
    Option(metavar="POLICY", help="A policy trained independently of the owner's. Repeatable."),
]
OtherReading = Annotated[
    str | None,
    Option(metavar="JSON", help='What its file does not say, such as {"activation": "relu"}.'),
]
TrainReferences = Annotated[
    int, Option(metavar="N", min=0, max=1000, help="Train N independent references with PPO.")
]
ReferenceSteps = Annotated[
    int, Option(metavar="N", min=1, help="Environment steps for each trained reference.")
]
BatchSize = Annotated[
    int, Option(metavar="N", min=1, help="For a URL: observations in one request.")
]
Timeout = Annotated[float, Option(metavar="SECONDS", help="For a URL: for each request.")]
Retries = Annotated[
    int, Option(metavar="N", min=0, max=100, help="For a URL: after a request fails.")
]
MaxQueries = Annotated[
    int, Option(metavar="N", min=1, help="For a URL: the most observations to send.")
]
Alpha = Annotated[float, Option(help="How often a finding may be wrong about an innocent policy.")]
Seed = Annotated[int, Option(min=0, max=2**63, help="The same seed gives the same result.")]
SecretSeed = Annotated[int | None, Option(min=0, max=2**63, help="Default: a secret one.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write an HTML report.")]
ShowIds = Annotated[bool, Option("--show-ids", help="Let the report name episodes and people.")]


def parse_env_kwargs(text: str | None) -> dict[str, Any] | None:
    return parse_object(text, "--env-kwargs", '{"g": 9.8}')


def parse_object(text: str | None, flag: str, example: str) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise InputError(f"{flag} is not a JSON object. Write it like '{example}'.")
    return settings
