"""The backdoor commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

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
    """Search for a trigger: a stamp on an agent's observation or, with --game, an opponent's move.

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
        int | None, Option(metavar="N", help="To measure the cost in return on. Default: 20.")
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
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    columns: Columns,
    reading: Reading,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Distil an agent behind a guard. With --scan, check that an opponent's move then fails.

    Status 1 if a fresh scan still finds a move, and 3 if the repair falls short in another way,
    as by losing more than 5% of the return.
    """
    from rlaudit.backdoor.observation.repair_result import BlindRepairResult
    from rlaudit.policies.writing import check_destination

    with working(running):
        agent = reading.policy(policy)
        # A zip can only be written as a copy of the one that was read.
        keep_weights |= scan is not None and out.suffix.lower() == ".zip"
        check_destination(agent if keep_weights else None, out)
        repaired = rlaudit.repair(
            agent,
            scan,
            env=env,
            states=columns.states(states),
            env_kwargs=o.parse_env_kwargs(env_kwargs),
            episodes=episodes,
            game=game,
            opponent=opponent_policy(opponent, opponent_reading),
            keep_weights=keep_weights,
            seed=seed,
        )
        rlaudit.save_policy(repaired.policy, out, force=force)
    result = repaired.result
    if isinstance(result, BlindRepairResult):
        status = 3 if result.falls_short else 0
    else:
        status = 0 if result.repaired else 1 if result.scan.shortest else 3
    finish(result, json, report, status)
