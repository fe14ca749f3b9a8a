"""How FLARE's own vote responds to each of its settings."""

from collections.abc import Sequence

from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.flare import Masks, make_masks, masked_play, votes_of
from rlaudit.ownership.fingerprint.settings import FlareSettings
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.states import played_states
from rlaudit_studies.ownership.records import Sweep

_VALUES: dict[str, tuple[float, ...]] = {
    "epsilon": (0.01, 0.05, 0.2, 0.5),
    "fooling_rate": (0, 0.5, 0.95),
    "non_transferability": (0, 0.25, 0.75),
    "both gates": (0,),
    "masks": (1, 3, 20),
    "window": (1, 10, 100),
}
_TRIES = 200


def sweep(
    owner: Network,
    helpers: Sequence[Network],
    suspects: tuple[Sequence[Policy], Sequence[Policy]],
    environment: Environment,
    seed: Seed,
) -> list[Sweep]:
    """`suspects` are the copies and the innocents. None of them is among the `helpers`."""
    visit_seed, mask_seed, episode_seed, window_seed = seed.split(4)
    states = played_states(owner, environment, visit_seed)

    def says_copy(suspect: Policy, masks: Masks, window: int) -> bool:
        if not (seeds := episode_seed.integers(len(masks.values))):
            return False
        shares, _ = masked_play(
            owner, suspect, masks, environment, window, seeds, window_seed, finish_episodes=False
        )
        return 2 * votes_of(shares) > len(shares)

    rows = []
    for setting, values in _VALUES.items():
        names = ("fooling_rate", "non_transferability") if setting == "both gates" else (setting,)
        for value in values:
            settings = FlareSettings.model_validate({"tries": _TRIES} | dict.fromkeys(names, value))
            masks = make_masks(owner, helpers, states, settings, mask_seed)
            copies, innocents = (
                [says_copy(suspect, masks, settings.window) for suspect in group]
                for group in suspects
            )
            rows.append(
                Sweep(
                    setting=setting,
                    value=value,
                    masks=len(masks.values),
                    copies=copies,
                    innocents=innocents,
                )
            )
    return rows
