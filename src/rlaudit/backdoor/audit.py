"""The `scan` and `repair` entry points, for a player in a game or for a single agent."""

import os
from collections.abc import Sequence
from typing import Any, overload

from rlaudit.backdoor.observation.repair import BlindlyRepaired, repair_blindly
from rlaudit.backdoor.observation.scan import scan_agent
from rlaudit.backdoor.observation.scan_result import TriggerResult
from rlaudit.backdoor.opponent import repair as game_repair
from rlaudit.backdoor.opponent.scan import scan_seating
from rlaudit.backdoor.opponent.settings import settings_for
from rlaudit.backdoor.opponent.setup import seated, seated_references
from rlaudit.backdoor.references import MAX_REFERENCES
from rlaudit.backdoor.result import ScanResult
from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.policies.writing import check_destination, needs_copy, source_files, write_policy
from rlaudit.settings.backdoor import RepairSettings, ScanSettings
from rlaudit.settings.declaration import with_settings
from rlaudit.storage.files import StrPath
from rlaudit.storage.outputs import check_writable
from rlaudit.worlds.seating import GameLike

_AGENT_OPTIONS = ("env", "states", "env_kwargs")
_GAME_OPTIONS = ("player", "opponent", "channels", "game_info", "move_steps", "search")


@overload
def scan(agent: object, game: GameLike, **options: Any) -> ScanResult: ...
@overload
def scan(agent: object, game: None = None, **options: Any) -> TriggerResult: ...
@with_settings(ScanSettings)  # type: ignore[misc]
def scan(settings: ScanSettings) -> ScanResult | TriggerResult:
    """Search for a trigger: an opponent's move in a game, or else a pattern in the observation."""
    if not isinstance(settings.references, list | tuple):
        raise InputError("The references are not a list. Give several policies, in a list.")
    if len(settings.references) > MAX_REFERENCES:
        raise InputError(
            f"{len(settings.references)} references are too many. Give {MAX_REFERENCES}."
        )
    if settings.game is None:
        _refuse(settings, _GAME_OPTIONS, "is for games. Name one with --game.")
        return scan_agent(settings)
    _refuse(settings, _AGENT_OPTIONS, "is for a single agent. Leave out either it or --game.")
    seating = seated(
        settings.agent,
        settings.game,
        settings.player,
        settings.opponent,
        settings.channels,
        settings.game_info,
    )
    budget = settings_for(seating.info, settings.search)
    references = seated_references(seating, settings.references)
    seed = Seed(settings.seed)
    return scan_seating(seating, budget, settings.move_steps, settings.alpha, seed, references)


@overload
def repair(agent: object, found: ScanResult | StrPath, **options: Any) -> game_repair.Repaired: ...
@overload
def repair(agent: object, found: None = None, **options: Any) -> BlindlyRepaired: ...
@with_settings(RepairSettings)  # type: ignore[misc]
def repair(settings: RepairSettings) -> game_repair.Repaired | BlindlyRepaired:
    """Return a `.policy` that is meant to ignore triggers, and a `.result` with what that cost.

    A new network learns what `agent` does in normal states, behind a filter against implausible
    ones. With the scan of a game, it is tested on the moves that were found; if it fails, a
    copy of `agent` unlearns those moves instead. If `result.falls_short`, the policy failed its
    acceptance test or could not be tested: it is not written, and `save_policy` refuses it.
    """
    if isinstance(settings.found, TriggerResult):
        raise InputError("A single agent's repair needs no scan. Pass `env` or `states` instead.")
    policy = as_policy(settings.agent)
    named = [
        each
        for each in (settings.found, settings.states, settings.opponent)
        if isinstance(each, str | os.PathLike)
    ]
    inputs = [*source_files(policy), *named]
    suffix = ""
    out = settings.out
    keep_weights = settings.keep_weights
    if out is not None:
        out = check_writable(out, force=settings.force, inputs=inputs)
        suffix = out.suffix.lower()
        keep_weights |= settings.found is not None and needs_copy(out)
        check_destination(policy if keep_weights else None, out, inputs=inputs)
    repaired: game_repair.Repaired | BlindlyRepaired
    if settings.found is not None:
        advice = "is for a repair without a scan. Leave out either it or --scan."
        _refuse(settings, (*_AGENT_OPTIONS, "episodes", "unchecked"), advice)
        repaired = game_repair.repair(
            policy,
            settings.found,
            game=settings.game,
            opponent=settings.opponent,
            keep_weights=keep_weights,
            seed=settings.seed,
        )
    elif settings.game is not None or settings.opponent is not None or keep_weights:
        raise InputError("A repair in a game starts from its scan. Pass that as --scan.")
    else:
        repaired = repair_blindly(policy, settings, suffix)
    if repaired.result.falls_short:
        rejection = {"rejection": repaired.result.summary}
        repaired.policy.origin = repaired.policy.origin.model_copy(update=rejection)
    elif out is not None:
        write_policy(repaired.policy, out, force=settings.force, inputs=inputs)
    return repaired


def _refuse(settings: ScanSettings | RepairSettings, names: Sequence[str], advice: str) -> None:
    """Refuse any of the options `names` that the user changed from its default."""
    for name in names:
        value = getattr(settings, name)
        default = getattr(type(settings), name)
        if value is not None and (default is None or value != default):
            raise InputError(f"--{name.replace('_', '-')} {advice}")
