"""Finding the game that the user named, and seating the players at it."""

import difflib
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from rlaudit.core.errors import InputError, blaming
from rlaudit.core.user_code import import_named, names_code
from rlaudit.policies.live import with_spaces
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import shape_of
from rlaudit.worlds.environment import check_fit
from rlaudit.worlds.game import World
from rlaudit.worlds.games.arena import ARENAS
from rlaudit.worlds.games.sumo_discs import SumoDiscs
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.petting_zoo import PettingZooGame

_RANGE = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7}))?")
GameLike = str | Callable[[], Any]
BUILT_IN: dict[str, World] = {SumoDiscs.name: SumoDiscs()} | {game.name: game for game in ARENAS}


def open_game(game: GameLike, settings: Mapping[str, Any] | None = None) -> World:
    """A built-in game's name, `module:attribute`, or a function that makes a PettingZoo game."""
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
    channels: Iterable[int] | str | None = None,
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
            world.show_to(own, policy)
        check_fit(policy, *world.spaces(own), f"{world.players[own]} of {world.name}")
        return with_spaces(policy, *world.spaces(own))

    seated, opponents, misfits = fitted(agent, seat), {}, []
    for other in range(len(world.players)):
        if opponent is not None and other != seat:
            try:
                opponents[other] = fitted(opponent, other)
            except InputError as error:
                misfits.append(error)
    if misfits and not opponents:
        raise misfits[0]
    return Seating(world, seated, seat, opponents, _checked_channels(world, seat, channels))


def _checked_channels(
    game: World, seat: int, channels: Iterable[int] | str | None
) -> tuple[int, ...]:
    if channels is None:
        return game.info.gestures if game.info else ()
    channels = _indices(channels) if isinstance(channels, str) else channels
    count = math.prod(shape_of(game.spaces(seat)[0]))
    with blaming("The channels are not whole numbers", "Give a list such as [8, 9]."):
        named = tuple(sorted({operator.index(channel) for channel in channels}))
    if not named or named[0] < 0 or named[-1] >= count:
        raise InputError(
            f"{game.players[seat]} observes {count} values. Name channels from 0 to {count - 1}."
        )
    if len(named) == count:
        raise InputError(
            "Those channels are all that the agent observes. Name only those that show the "
            "other players."
        )
    return named


def _indices(text: str) -> list[int]:
    indices: list[int] = []
    for item in re.split(r"[,\s]+", text.strip(" ,[]")):
        match = _RANGE.fullmatch(item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(
                f"--channels has '{item}'. Give numbers from 0 and ranges, as in 4-7,9."
            )
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return indices
