"""The backdoor commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, echo

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.columns import Columns
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading, opponent_policy, other_policy
from rlaudit.cli.running import Running

_GAMES = (
    "sumo-discs, run-to-goal-ants, run-to-goal-humanoids, you-shall-not-pass, sumo-ants, or "
    "module:attribute for a function that makes a PettingZoo game."
)

Opponent = Annotated[
    str | None, Option(metavar="POLICY", help="Plays the other seats. Default: passive players.")
]


def scan(
    *,
    policy: o.PolicyName,
    env: o.Env = None,
    states: o.States = None,
    reference: Annotated[
        list[str] | None,
        Option(metavar="POLICY", help="One that you trained by the agent's recipe. Repeatable."),
    ] = None,
    reference_reading: o.OtherReading = None,
    env_kwargs: o.EnvKwargs = None,
    game: Annotated[str | None, Option("--game", metavar="GAME", help=_GAMES)] = None,
    player: Annotated[
        str | None, Option(metavar="NAME", help="The agent's seat. Default: the first.")
    ] = None,
    opponent: Opponent = None,
    opponent_reading: o.OtherReading = None,
    channels: Annotated[
        str | None,
        Option(metavar="LIST", help="The observations that show the other players, as in 4-7,9."),
    ] = None,
    game_info: Annotated[
        str | None,
        Option(metavar="JSON", help='What you know of the game, such as {"gestures": "8-9"}.'),
    ] = None,
    search: Annotated[
        Literal["cem", "ppo"], Option(help="The cheap search, or PolicyCleanse's.")
    ] = "cem",
    move_steps: Annotated[
        int | None,
        Option(
            metavar="N", help="The longest move to look for. Default: 16, or less in a short game."
        ),
    ] = None,
    columns: Columns,
    reading: Reading,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Search for a trigger: a pattern in an observation or, with --game, an opponent's move.

    A single agent can be a finding only beside at least four references.
    """

    with working(running):
        result = rlaudit.scan(
            reading.policy(policy),
            game,
            env=env,
            states=columns.states(states),
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            references=[
                other_policy(x, "--reference-reading", reference_reading) for x in reference or ()
            ],
            player=player,
            opponent=opponent_policy(opponent, opponent_reading),
            channels=channels,
            game_info=o.parse_object(game_info, "--game-info", '{"gestures": "8-9"}'),
            search=search,
            move_steps=move_steps,
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)


def repair(
    *,
    policy: o.PolicyName,
    out: Annotated[Path, Option(metavar="POLICY", help="Where to save the repaired policy.")],
    env: o.Env = None,
    states: o.States = None,
    env_kwargs: o.EnvKwargs = None,
    episodes: Annotated[
        int | None, Option(metavar="N", help="The test's first batch. Default: 20.")
    ] = None,
    scan: Annotated[
        Path | None, Option(metavar="RESULT", help="What `rlaudit scan --game --json` printed.")
    ] = None,
    game: Annotated[
        str | None, Option("--game", metavar="GAME", help="The scan's game, if it is your own.")
    ] = None,
    opponent: Opponent = None,
    opponent_reading: o.OtherReading = None,
    keep_weights: Annotated[
        bool,
        Option("--keep-weights", help="With --scan: only unlearn, and keep the architecture."),
    ] = False,
    unchecked: Annotated[
        bool, Option("--unchecked", help="Write a policy that could not be tested, as from a log.")
    ] = False,
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    columns: Columns,
    reading: Reading,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Remove a possible backdoor by distillation and input filtering.

    The new policy is written only if it passes an acceptance test. Otherwise the status is 3, or
    1 if a fresh scan of a game still finds a harmful move.
    """
    from rlaudit.backdoor.result import RepairResult

    with working(running):
        result = rlaudit.repair(
            reading.policy(policy),
            scan,
            env=env,
            states=columns.states(states),
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            episodes=episodes,
            game=game,
            opponent=opponent_policy(opponent, opponent_reading),
            keep_weights=keep_weights,
            out=out,
            force=force,
            unchecked=unchecked,
            seed=seed,
        ).result
    status = 0
    if result.falls_short:
        status = 1 if isinstance(result, RepairResult) and result.scan.shortest else 3
        echo(f"{out} was not written.", err=True)
    finish(result, json, report, status)
