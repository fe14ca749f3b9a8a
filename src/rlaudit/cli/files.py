"""Commands that look at one file. Each imports its work late, to keep `--help` quick."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading, opponent_policy
from rlaudit.cli.running import Running
from rlaudit.core.errors import InputError

if TYPE_CHECKING:
    from rlaudit.ownership.marks.result import MarkResult
    from rlaudit.ownership.result import KeyFacts
    from rlaudit.policies.inspection import PolicyFacts, TrajectoryFacts


def inspect(
    *,
    file: Annotated[str, Argument(metavar="FILE", help="A policy, trajectories or a key.")],
    reading: Reading,
    columns: Columns,
    json: o.Json = False,
) -> None:
    """Say what a file holds, without running any of its code."""
    from rlaudit.safety.loaded import file_warnings

    with working():
        path = Path(os.path.expanduser(file))
        inside = (
            x for pattern in ("[!.]*.zip", "[!.]*.pkl", "*/[!.]*.pkl") for x in path.glob(pattern)
        )
        named = [*(inside if os.path.exists(path) and path.is_dir() else [path]), reading.normalize]
        local = [x for x in named if x is not None and os.path.isfile(x)]
        try:
            facts = _facts(file, reading, columns)
        except InputError as error:
            unsafe = file_warnings(local, findings_only=True)
            raise InputError(" ".join([str(error), *unsafe])) from error
        if facts.kind == "trajectories":
            warnings = [*facts.warnings, *file_warnings(local, findings_only=True)]
            facts = facts.model_copy(update={"warnings": warnings})
    finish(facts, json)


def _facts(
    file: str, reading: Reading, columns: Columns
) -> "PolicyFacts | TrajectoryFacts | KeyFacts | MarkResult":
    from rlaudit.ownership.fingerprint.key import is_key, load_key
    from rlaudit.ownership.marks.key import is_mark_key, load_mark_key
    from rlaudit.policies.inspection import inspect_policy, inspect_trajectories
    from rlaudit.policies.loading import holds_log

    if is_key(file):
        return load_key(file).describe()
    if is_mark_key(file):
        return load_mark_key(file).describe()
    if holds_log(file):
        return inspect_trajectories(columns.trajectories(file))
    return inspect_policy(reading.policy(file))


def export(
    *,
    policy: o.PolicyName,
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="Ends in .onnx, .pt (TorchScript), .safetensors, or as the policy's file.",
        ),
    ],
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    reading: Reading,
    json: o.Json = False,
) -> None:
    """Write a policy in the format that the file's suffix names.

    A file that acts differently when it is read back is not written, and the exit status is 3.
    """
    from rlaudit.core.results import Input
    from rlaudit.policies.inspection import inspect_policy
    from rlaudit.policies.writing import write_policy
    from rlaudit.storage.files import sha256

    with working():
        written = write_policy(loaded := reading.policy(policy), out, force=force)
        facts = inspect_policy(loaded)
        files = [Input(role="written", name=str(path), sha256=sha256(path)) for path in written]
    finish(facts.model_copy(update={"inputs": [*facts.inputs, *files]}), json)


def evaluate(
    *,
    policy: o.PolicyName,
    env: o.Env = None,
    episodes: Annotated[int, Option(metavar="N", min=1, help="How many to play.")] = 10,
    env_kwargs: o.EnvKwargs = None,
    game: Annotated[
        str | None,
        Option("--game", metavar="GAME", help="A built-in game, or a PettingZoo module:attribute."),
    ] = None,
    player: Annotated[
        str | None, Option(metavar="NAME", help="The policy's seat in a game. Default: the first.")
    ] = None,
    opponent: Annotated[
        str | None,
        Option(metavar="POLICY", help="Plays the other seats, or 'random'. Default: passive."),
    ] = None,
    opponent_reading: o.OtherReading = None,
    reading: Reading,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Play a policy and give its return."""
    from rlaudit.worlds import evaluation

    with working(running):
        rival = (
            opponent
            if opponent == evaluation.RANDOM
            else opponent_policy(opponent, opponent_reading)
        )
        result = evaluation.evaluate(
            reading.policy(policy),
            env,
            episodes=episodes,
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            seed=seed,
            game=game,
            player=player,
            opponent=rival,
        )
    finish(result, json, report)
