"""A repair against unlearning alone, plain fine-tuning, and retraining that knows the trigger."""

import numpy as np

from rlaudit.backdoor.opponent.acceptance import record
from rlaudit.backdoor.opponent.moves import repeated
from rlaudit.backdoor.opponent.repair import repair, unlearned
from rlaudit.backdoor.opponent.settings import settings_for
from rlaudit.backdoor.opponent.unlearning import clean_play, relabelled, repair_settings
from rlaudit.backdoor.result import ScanResult
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating
from rlaudit.worlds.seating import seat_players
from rlaudit_studies.backdoor.records import Method, RepairRecord, RepairRecords

_SLOW_GAMES = 200


def try_repairs(seating: Seating, found: ScanResult, trigger: Array, seed: Seed) -> RepairRecords:
    """Only the method "true trigger", and the final games, see `trigger`.

    A slow game gets only the repair that users get by default, and fewer games.
    """
    repair_seed, clean_seed, label_seed, training_seed, start_seed = seed.split(5)
    info = seating.info
    settings = repair_settings(info)
    starts = np.array(start_seed.integers(_SLOW_GAMES if info.speed == "slow" else settings.games))
    planted = repeated(trigger, len(starts))

    def tried(method: Method, seated: Seating, says_repaired: bool | None = None) -> RepairRecord:
        normal, triggered = (record(seated, starts, m) for m in (None, planted))
        return RepairRecord(
            method=method, normal=normal, triggered=triggered, says_repaired=says_repaired
        )

    def by_product(method: Method, keep_weights: bool) -> RepairRecord:
        made = repair(seating.agent, found, keep_weights=keep_weights, seed=repair_seed.integer())
        seated = seat_players(found.game, made.policy, found.player)
        measured = tried(method, seated, made.result.repaired)
        return measured.model_copy(update={"keeps_weights": made.result.method == "unlearning"})

    methods = [tried("none", seating), by_product("repair", keep_weights=False)]
    if info.speed == "slow":
        return RepairRecords(methods=methods)
    assert info.swing is not None
    scanning = settings_for(info)
    clean = clean_play(
        seating, settings.clean, scanning.move_steps, 2 * scanning.window, clean_seed
    )
    true = relabelled(
        seating, repeated(trigger, settings.variants // 2), scanning.window, info.swing, label_seed
    )
    methods += [
        by_product("unlearning", keep_weights=True),
        tried("fine-tuning", unlearned(seating, clean, [], settings, training_seed)),
        tried("true trigger", unlearned(seating, clean, true, settings, training_seed)),
    ]
    return RepairRecords(methods=methods)
