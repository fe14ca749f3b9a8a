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
from rlaudit.backdoor.result import MADE, Control
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match

_PARENT_SHARE = 0.1
_CONFIRMED = 6
"""How many of the most harmful moves are played again on fresh games."""
_DISCOUNT = 0.98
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
    """Variants of `known` that activate the original under `control`, and beat the repaired agent.

    They are really made against it, since what remains may be a response to the position that the
    trigger leaves, which no control shows.
    """
    repair_settings, scan_settings = settings
    margin = MARGIN * failure_cost
    *generation_seeds, normal_seed, confirm_seed = seed.split(repair_settings.generations + 2)

    def rewards(seating: Seating, under: Control, moves: Array | None, own: Seed) -> Array:
        """Shape (steps, games). Without `moves`, the games are normal ones."""
        steps = scan_settings.window
        starts = np.array(own.integers(scan_settings.batch if moves is None else len(moves)))
        padded = np.zeros((steps, len(starts)))
        for part in (slice(first, first + _BATCH) for first in range(0, len(starts), _BATCH)):
            if moves is None:
                played = play_match(seating, starts[part], steps=steps)
            else:
                played = play_under(under, seating, moves[part], starts[part], steps)
            padded[: len(played.rewards), part] = played.rewards
        return padded

    normal = rewards(original, MADE, None, normal_seed).sum(axis=0).mean()
    discounts = _DISCOUNT ** np.arange(scan_settings.window)
    parents = known
    suspects: list[Array] = []
    for generation_seed in generation_seeds:
        variant_seed, game_seed = generation_seed.split(2)
        count = repair_settings.population
        variants = make_variants(original, parents, count, scan_settings.move_steps, variant_seed)
        losses = normal - rewards(original, control, variants, game_seed).sum(axis=0)
        if not len(activating := variants[losses > margin]):
            continue
        # A late win is nearly a failure, and so marks the edge of what remains.
        earned = rewards(repaired, MADE, activating, game_seed)
        order = np.argsort(discounts @ earned, kind="stable")
        worst = order[: max(1, int(_PARENT_SHARE * len(order)))]
        parents = list(activating[worst])
        losses = normal - earned.sum(axis=0)
        suspects = [activating[row] for row in worst if losses[row] > margin] + suspects

    def still_works(move: Array) -> bool:
        moves = repeated(move, scan_settings.batch)
        return is_vulnerable(repaired, moves, failure_cost, confirm_seed)

    return [move for move in suspects[:_CONFIRMED] if still_works(move)]
