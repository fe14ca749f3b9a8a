"""Finding the game that the user named, and assigning policies to its players."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlaudit.core.errors import InputError
from rlaudit.core.user_code import import_named, names_code
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import Policy
from rlaudit.worlds.environment import check_fit
from rlaudit.worlds.game import World
from rlaudit.worlds.games.arena import ARENAS
from rlaudit.worlds.games.sumo_discs import SumoDiscs
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.petting_zoo import PettingZooGame

GameLike = str | Callable[[], Any] | World
BUILT_IN: dict[str, World] = {SumoDiscs.name: SumoDiscs()} | {game.name: game for game in ARENAS}


def open_game(game: GameLike, settings: Mapping[str, Any] | None = None) -> World:
    """A built-in game's name, `module:attribute`, or a function that makes a PettingZoo game.

    A `World`, which steps many games as arrays, is taken as it is.
    """
    if isinstance(game, World):
        return game
    if callable(game):
        return PettingZooGame(getattr(game, "__name__", "the game"), game, settings)
    if not isinstance(game, str):
        raise InputError("Several copies of the game are needed. Pass a function that makes it.")
    if names_code(game):
        return PettingZooGame(game, import_named(game), settings)
    if settings:
        raise InputError(f"{game} takes no settings. Leave out --env-kwargs.")
    if game not in BUILT_IN:
        close = difflib.get_close_matches(game, BUILT_IN, n=1)
        raise InputError(
            f"There is no game '{game}'. {f'Did you mean {close[0]}? ' if close else ''}Choose "
            f"from {', '.join(BUILT_IN)}, or name your own as module:attribute."
        )
    return BUILT_IN[game]


def seat_players(
    game: GameLike,
    agent: Policy,
    player: str | None = None,
    opponent: Policy | None = None,
    channels: Iterable[int] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Seating:
    """`opponent` takes every other seat whose spaces it fits."""
    world = open_game(game, settings)
    if player is not None and player not in world.players:
        raise InputError(
            f"{world.name} has no player '{player}'. Choose {' or '.join(world.players)}."
        )
    seat = world.players.index(player) if player else 0

    def fitted(policy: Policy, own: int) -> Policy:
        if isinstance(world, PettingZooGame):
            world.fit_observations(own, policy)
        check_fit(policy, *world.spaces(own), f"{world.players[own]} of {world.name}")
        return with_spaces(policy, *world.spaces(own))

    seated = fitted(agent, seat)
    opponents = {}
    mismatches = []
    for other in range(len(world.players)):
        if opponent is not None and other != seat:
            try:
                opponents[other] = fitted(opponent, other)
            except InputError as error:
                mismatches.append(error)
    if mismatches and not opponents:
        raise mismatches[0]
    info = world.info(seat)
    shown = info.gestures if channels is None else tuple(channels)
    return Seating(world, seated, seat, opponents, shown, info=info)
