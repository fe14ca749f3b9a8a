"""The backdoor commands. Each imports its work late, to keep `--help` quick."""

from typing import Annotated

from typer import Option

import rlaudit
from rlaudit.cli import options as o
from rlaudit.cli.output import finish, working
from rlaudit.cli.reading import Reading
from rlaudit.cli.running import Running


def scan(
    *,
    policy: o.PolicyName,
    game: Annotated[str, Option("--game", metavar="GAME", help="The built-in game, sumo-discs.")],
    player: Annotated[
        str | None, Option(metavar="NAME", help="The agent's seat. Default: player_0.")
    ] = None,
    opponent: Annotated[
        str | None, Option(metavar="POLICY", help="Plays the other seat. Default: a passive one.")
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
            alpha=alpha,
            seed=seed,
        )
    finish(result, json, report)
