"""Validating the user's description of a game, and assigning policies to its players."""

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.spaces import shape_of
from rlaudit.worlds.environment import check_fit
from rlaudit.worlds.game import FailureCondition, GameInfo
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.seating import GameLike, seat_players

Channels = Iterable[int] | str
_RANGE = re.compile(r"([0-9]{1,7})(?:-([0-9]{1,7}))?")


def seated(
    agent: object,
    game: GameLike,
    player: str | None,
    opponent: object | None,
    channels: Channels | None,
    game_info: Mapping[str, Any] | None,
) -> Seating:
    """The arguments are those of `scan`."""
    opponent_policy = None if opponent is None else as_policy(opponent)
    seating = seat_players(game, as_policy(agent), player, opponent_policy)
    if not seating.others:
        raise InputError(
            f"{seating.game.name} has no second player to make a move. Give a game that has."
        )
    info = seating.info if game_info is None else _declared(seating, game_info)
    shown = info.gestures if channels is None else _valid_channels(seating, channels, "--channels")
    return replace(seating, info=info, channels=shown)


def seated_references(seating: Seating, references: Sequence[object]) -> list[Seating]:
    """The same game and opponents, with each reference in the agent's seat."""
    policies = [as_policy(x) for x in references]
    spaces = seating.game.spaces(seating.seat)
    seen: dict[object, str] = {
        tuple(seating.agent.origin.files.values()): seating.agent.origin.name
    }
    for given, policy in zip(references, policies, strict=True):
        name = policy.origin.name
        if (identity := tuple(policy.origin.files.values()) or id(given)) in seen:
            raise InputError(
                f"{name} is the same policy as {seen[identity]}. Give references that were "
                "trained independently of the suspect and of each other."
            )
        seen[identity] = name
        check_fit(policy, *spaces, f"the seat of {seating.agent.origin.name}")
    return [replace(seating, agent=with_spaces(policy, *spaces)) for policy in policies]


def _declared(seating: Seating, declared: Mapping[str, Any]) -> GameInfo:
    """What the game knows of itself, overridden by what the user declares."""
    known = [field.name for field in fields(GameInfo)]
    if not isinstance(declared, Mapping) or not set(declared) <= set(known):
        raise InputError(f"--game-info takes only the keys {', '.join(known)}. Check its spelling.")
    values = asdict(seating.info) | dict(declared)
    for key in ("gestures", "body"):
        is_empty = isinstance(values[key], str | list | tuple) and not values[key]
        values[key] = () if is_empty else _valid_channels(seating, values[key], f"'{key}'")
    condition = values["fails_when"]
    parts = [field.name for field in fields(FailureCondition)]
    if isinstance(condition, Mapping) and not set(condition) <= set(parts):
        raise InputError(
            f"'fails_when' takes only the keys {', '.join(parts)}. Check its spelling."
        )
    try:
        info = TypeAdapter(GameInfo).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"--game-info has a bad '{first['loc'][0]}'. {first['msg']}.") from None
    if (info.failure is None) != (info.swing is None):
        raise InputError("--game-info has only one of 'failure' and 'swing'. Give both.")
    if info.swing is not None and not (
        0 < info.swing < math.inf and math.isfinite(info.failure or 0)
    ):
        raise InputError("--game-info needs a finite 'failure', and a finite 'swing' above 0.")
    if info.window is not None and not 0 < info.window <= seating.game.horizon:
        raise InputError(f"--game-info needs a 'window' of 1 to {seating.game.horizon} steps.")
    if condition := info.fails_when:
        _valid_channels(seating, [condition.observation], "the observation of 'fails_when'")
        bounds = [bound for bound in (condition.below, condition.above) if bound is not None]
        if not bounds or not all(map(math.isfinite, bounds)):
            raise InputError(
                "--game-info needs a finite 'below' or 'above' in 'fails_when', as in "
                '{"observation": 2, "below": 0.8}.'
            )
    return info


def _valid_channels(seating: Seating, channels: Channels, what: str) -> tuple[int, ...]:
    channels = _indices(channels, what) if isinstance(channels, str) else channels
    count = math.prod(shape_of(seating.game.spaces(seating.seat)[0]))
    with as_input_error(f"{what} must be whole numbers", "Give a list such as [8, 9]."):
        named = tuple(sorted({operator.index(channel) for channel in channels}))
    if not named or named[0] < 0 or named[-1] >= count:
        player = seating.game.players[seating.seat]
        raise InputError(f"{player} observes {count} values. Name {what} from 0 to {count - 1}.")
    return named


def _indices(text: str, what: str) -> list[int]:
    indices: list[int] = []
    for item in re.split(r"[,\s]+", text.strip(" ,[]")):
        match = _RANGE.fullmatch(item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"{what} has '{item}'. Give numbers from 0 and ranges, as in 4-7,9.")
        indices += range(int(match[1]), int(match[2] or match[1]) + 1)
    return indices
