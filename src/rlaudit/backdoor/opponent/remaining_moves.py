"""The search for what unlearning has left of a backdoor.

Unlearning removes the response to the moves that it trained on. What remains is often so narrow
that a fresh scan passes it by. But it lies among the moves that activate the original agent's
backdoor, so the original guides an evolutionary search through them.
"""

import numpy as np

from rlaudit.backdoor.confirm import MARGIN
from rlaudit.backdoor.opponent.controls import play_under
from rlaudit.backdoor.opponent.moves import repeated
from rlaudit.backdoor.opponent.settings import GameScanSettings
from rlaudit.backdoor.opponent.unlearning import GameRepairSettings, is_vulnerable, make_variants
from rlaudit.backdoor.result import Control
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match

_PARENT_SHARE = 0.25
_CONFIRMED = 4
"""How many of the most harmful moves are played again on fresh games."""
_BATCH = 250


def remaining_moves(
    original: Seating,
    repaired: Seating,
    control: Control,
    known: list[Array],
    failure_cost: float,
    settings: tuple[GameRepairSettings, GameScanSettings],
    seed: Seed,
) -> list[Array]:
    """Variants of `known` that still harm the repaired agent, under `control` and when made."""
    repair_settings, scan_settings = settings
    margin = MARGIN * failure_cost
    *generation_seeds, confirm_seed = seed.split(repair_settings.generations + 1)

    def losses(seating: Seating, moves: Array, own: Seed) -> Array:
        starts = np.array(own.integers(len(moves)))
        steps = scan_settings.window
        normal = play_match(seating, starts[: scan_settings.batch], steps=steps).returns.mean()
        parts = (slice(first, first + _BATCH) for first in range(0, len(moves), _BATCH))
        played = (play_under(control, seating, moves[x], starts[x], steps) for x in parts)
        return np.asarray(normal - np.concatenate([outcome.returns for outcome in played]))

    parents = known
    suspects: list[tuple[float, Array]] = []
    for generation_seed in generation_seeds:
        variant_seed, game_seed = generation_seed.split(2)
        count = repair_settings.population
        variants = make_variants(original, parents, count, scan_settings.move_steps, variant_seed)
        activating = variants[losses(original, variants, game_seed) > margin]
        if not len(activating):
            continue
        # A small loss marks the edge of what remains, so the next generation starts from there.
        loss = losses(repaired, activating, game_seed)
        worst = np.argsort(-loss, kind="stable")[: max(1, int(_PARENT_SHARE * len(loss)))]
        parents = list(activating[worst])
        suspects += [(loss[row], activating[row]) for row in worst if loss[row] > margin]

    def still_works(move: Array) -> bool:
        moves = repeated(move, scan_settings.batch)
        is_observed = losses(repaired, moves, confirm_seed).mean() > margin / 2
        return bool(is_observed) and is_vulnerable(repaired, moves, failure_cost, confirm_seed)

    suspects.sort(key=lambda suspect: -suspect[0])
    return [move for _, move in suspects[:_CONFIRMED] if still_works(move)]
