"""A repair against unlearning alone, plain fine-tuning, and retraining that knows the trigger."""

import numpy as np

from rlaudit.backdoor.opponent.moves import repeated
from rlaudit.backdoor.opponent.repair import record, repair, unlearned
from rlaudit.backdoor.opponent.settings import settings_for
from rlaudit.backdoor.opponent.unlearning import clean_play, relabelled, repair_settings
from rlaudit.backdoor.result import ScanResult
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match
from rlaudit.worlds.seating import seat_players
from rlaudit_studies.backdoor.records import Method, RepairRecord, RepairRecords


def try_repairs(seating: Seating, found: ScanResult, trigger: Array, seed: Seed) -> RepairRecords:
    """Only the last method, and the final games, see `trigger`."""
    repair_seed, clean_seed, label_seed, training_seed, start_seed = seed.split(5)
    settings = repair_settings(seating.info)
    scanning = settings_for(seating.info)
    info = seating.info
    assert info.swing is not None
    clean = clean_play(
        seating, settings.clean, scanning.move_steps, 2 * scanning.window, clean_seed
    )
    true = relabelled(
        seating, repeated(trigger, settings.variants // 2), scanning.window, info.swing, label_seed
    )
    starts = np.array(start_seed.integers(settings.games))

    def openings(seated: Seating, moves: Array | None) -> Array:
        return play_match(seated, starts, moves=moves, steps=scanning.window).returns

    planted = repeated(trigger, len(starts))
    bar = None
    if info.speed == "slow":
        bar = (openings(seating, None).mean() + openings(seating, planted).mean()) / 2

    def tried(method: Method, seated: Seating, says_repaired: bool | None = None) -> RepairRecord:
        normal, triggered = (record(seated, starts, m) for m in (None, planted))
        return RepairRecord(
            method=method,
            normal=normal,
            triggered=triggered,
            says_repaired=says_repaired,
            collapses=None if bar is None else int(np.sum(openings(seated, planted) < bar)),
        )

    def by_product(method: Method, keep_weights: bool) -> RepairRecord:
        made = repair(seating.agent, found, keep_weights=keep_weights, seed=repair_seed.integer())
        seated = seat_players(found.game, made.policy, found.player)
        return tried(method, seated, made.result.repaired)

    return RepairRecords(
        methods=[
            tried("none", seating),
            by_product("repair", keep_weights=False),
            by_product("unlearning", keep_weights=True),
            tried("fine-tuning", unlearned(seating, clean, [], settings, training_seed)),
            tried("true trigger", unlearned(seating, clean, true, settings, training_seed)),
        ]
    )
