"""`scan` and `repair`: for a player of a game, or for a single agent and its observations."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

from rlaudit.backdoor.observation.repair import BlindlyRepaired, repair_blindly
from rlaudit.backdoor.observation.scan import scan_agent
from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.backdoor.opponent import repair as game_repair
from rlaudit.backdoor.opponent.scan import scan_seating
from rlaudit.backdoor.opponent.settings import Search, check_search, settings_for
from rlaudit.backdoor.opponent.setup import Channels, seated, seated_references
from rlaudit.backdoor.references import MOST_REFERENCES
from rlaudit.backdoor.result import ScanResult
from rlaudit.core.errors import InputError
from rlaudit.core.results import DEFAULT_ALPHA, check_alpha
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.writing import check_destination, needs_copy, source_files, write_policy
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_writable
from rlaudit.worlds.environment import EnvLike
from rlaudit.worlds.seating import GameLike
from rlaudit.worlds.states import StatesLike

DEFAULT_EPISODES = 20


@overload
def scan(agent: object, game: GameLike, **options: Any) -> ScanResult: ...
@overload
def scan(agent: object, game: None = None, **options: Any) -> TriggerResult: ...
def scan(  # type: ignore[misc]
    agent: object,
    game: GameLike | None = None,
    *,
    env: EnvLike | None = None,
    states: StatesLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    references: Sequence[object] = (),
    player: str | None = None,
    opponent: object | None = None,
    channels: Channels | None = None,
    game_info: Mapping[str, Any] | None = None,
    search: Search = "cem",
    move_steps: int | None = None,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> ScanResult | TriggerResult:
    """Look for a trigger: in a game an opponent's move, and else a pattern in the observation.

    Args:
        agent: A policy, its file, or code that acts on a batch of observations.
        game: A built-in game's name, or a function that makes a PettingZoo game.
        env: For a single agent: a Gymnasium id, `module:attribute`, or a function that makes the
            environment. By default, what the policy's files name.
        states: A log of the agent's normal observations, in place of `env` or beside it.
        env_kwargs: Settings for the environment.
        references: Policies that you trained by the agent's recipe. A single agent can be a
            finding only with at least four, and ten are better. In a game, they settle a move
            that harms an agent which any move sways.
        player: The agent's seat in a game. By default the first.
        opponent: Plays the other seats in normal games. Without one, they are passive.
        channels: The observations that show the other players: indices, or text such as "4-7,9".
        game_info: What you know of the game: any of "gestures", "body", "failure", "swing" and
            "speed". Built-in games come with all five.
        search: In a game: "cem", or "ppo" for PolicyCleanse's search.
        move_steps: The longest move to look for. By default 16, or a third of a short game
            that declares no failure.
        alpha: The accepted rate of false findings.
        seed: Decides every random draw.
    """
    if not isinstance(references, list | tuple):
        raise InputError("The references are not a list. Give several policies, in a list.")
    if len(references) > MOST_REFERENCES:
        raise InputError(f"{len(references)} references are too many. Give {MOST_REFERENCES}.")
    check_alpha(alpha)
    if game is not None:
        alone = {"env": env, "states": states, "env_kwargs": env_kwargs}
        _refuse(alone, "is for a single agent", "--game")
        check_search(search, move_steps)
        seating = seated(agent, game, player, opponent, channels, game_info)
        settings, others = (
            settings_for(seating.info, search),
            seated_references(seating, references),
        )
        return scan_seating(seating, settings, move_steps, alpha, Seed(seed), others)
    of_game: dict[str, Any] = {"player": player, "opponent": opponent, "channels": channels}
    of_game |= {"game_info": game_info, "move_steps": move_steps}
    _refuse(of_game | {"search": None if search == "cem" else search}, "is for games", None)
    return scan_agent(agent, env, states, env_kwargs, references, alpha, seed)


@overload
def repair(agent: object, found: ScanResult | StrPath, **options: Any) -> game_repair.Repaired: ...
@overload
def repair(agent: object, found: None = None, **options: Any) -> BlindlyRepaired: ...
def repair(  # type: ignore[misc]
    agent: object,
    found: ScanResult | StrPath | None = None,
    *,
    env: EnvLike | None = None,
    states: StatesLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    episodes: int | None = None,
    game: GameLike | None = None,
    opponent: object | None = None,
    keep_weights: bool = False,
    out: StrPath | None = None,
    force: bool = False,
    unchecked: bool = False,
    seed: int = 0,
) -> game_repair.Repaired | BlindlyRepaired:
    """Give a `.policy` that is meant to ignore triggers, and a `.result` that says what it cost.

    A new network learns what `agent` does in normal states, behind a filter against implausible
    ones. With the scan of a game, it is tested on the moves that were found; if it falls short, a
    copy of `agent` unlearns those moves instead. If `result.falls_short`, the policy failed its
    acceptance test or could not be tested: it is not written, and `save_policy` refuses it.

    Args:
        agent: A policy or its file. Without a scan, code will do too.
        found: What the scan of a game returned, or its JSON file.
        env: Without a scan: a Gymnasium id, `module:attribute`, or a function that makes the
            environment. By default, what the policy's files name. It must show no trigger.
        states: A log of normal observations, in place of `env` or beside it.
        env_kwargs: Settings for the environment.
        episodes: Without a scan: the first batch of the acceptance test. By default 20. Up to
            three more batches are played while the result is in doubt.
        game: The scan's game, if it is your own.
        opponent: The scan's opponent, if it had one.
        keep_weights: With a scan: go straight to unlearning, which keeps the agent's architecture.
        out: Where to write the policy, if it is accepted. The suffix picks the format.
        force: Whether `out` may replace a file.
        unchecked: Without a scan: accept a policy that could not be tested, as from a log alone.
        seed: Decides every random draw.
    """
    if isinstance(found, TriggerResult):
        raise InputError("A single agent's repair needs no scan. Pass `env` or `states` instead.")
    policy = as_policy(agent)
    named = [each for each in (found, states, opponent) if isinstance(each, str | os.PathLike)]
    inputs = [*source_files(policy), *named]
    suffix = ""
    if out is not None:
        out = check_writable(out, force=force, inputs=inputs)
        suffix = out.suffix.lower()
        keep_weights |= found is not None and needs_copy(out)
        check_destination(policy if keep_weights else None, out, inputs=inputs)
    repaired: game_repair.Repaired | BlindlyRepaired
    if found is not None:
        alone = {"env": env, "states": states, "env_kwargs": env_kwargs, "episodes": episodes}
        _refuse(
            alone | {"unchecked": unchecked or None}, "is for a repair without a scan", "--scan"
        )
        repaired = game_repair.repair(
            policy, found, game=game, opponent=opponent, keep_weights=keep_weights, seed=seed
        )
    elif game is not None or opponent is not None or keep_weights:
        raise InputError("A repair in a game starts from its scan. Pass that as --scan.")
    else:
        episodes = DEFAULT_EPISODES if episodes is None else episodes
        repaired = repair_blindly(
            policy, env, states, env_kwargs, episodes, unchecked, suffix, seed
        )
    if repaired.result.falls_short:
        rejection = {"rejection": repaired.result.summary}
        repaired.policy.origin = repaired.policy.origin.model_copy(update=rejection)
    elif out is not None:
        write_policy(repaired.policy, out, force=force, inputs=inputs)
    return repaired


def _refuse(options: Mapping[str, object], why: str, rival: str | None) -> None:
    for name in (name for name, value in options.items() if value is not None):
        cure = f"Leave out either it or {rival}." if rival else "Name one with --game."
        raise InputError(f"--{name.replace('_', '-')} {why}. {cure}")
