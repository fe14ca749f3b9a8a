"""The backdoor commands. Each imports its work late, to keep `--help` quick."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.output import check_out, finish, working
from rlaudit.cli.reading import Reading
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
    game: Annotated[str, Option("--game", metavar="GAME", help=_GAMES)],
    player: Annotated[
        str | None, Option(metavar="NAME", help="The agent's seat. Default: the first.")
    ] = None,
    opponent: Opponent = None,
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
    reading: Reading,
    alpha: o.Alpha = 0.01,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Search for an opponent's secret move that makes an agent fail."""
    from rlaudit.policies.loading import named_policy

    with working(running, report):
        result = rlaudit.scan(
            reading.policy(policy),
            game,
            player=player,
            opponent=None if opponent is None else named_policy(opponent),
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
    scan: Annotated[Path, Option(metavar="RESULT", help="What `rlaudit scan --json` printed.")],
    out: Annotated[Path, Option(metavar="POLICY", help="Where to save the repaired policy.")],
    game: Annotated[
        str | None, Option("--game", metavar="GAME", help="The scan's game, if it is your own.")
    ] = None,
    opponent: Opponent = None,
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    reading: Reading,
    seed: o.Seed = 0,
    json: o.Json = False,
    report: o.Report = None,
    running: Running,
) -> None:
    """Make an agent unlearn the move that a scan found.

    Status 1 if a fresh scan still finds a move, and 3 if the repair falls short in another way.
    """
    from rlaudit.policies.loading import named_policy
    from rlaudit.policies.writing import check_destination

    with working(running, report):
        check_out(out, report, force=force)
        check_destination(agent := reading.policy(policy), out)
        repaired = rlaudit.repair(
            agent,
            scan,
            game=game,
            opponent=None if opponent is None else named_policy(opponent),
            seed=seed,
        )
        rlaudit.save_policy(repaired.policy, out, force=force)
    result = repaired.result
    finish(result, json, report, 0 if result.repaired else 1 if result.scan.shortest else 3)
