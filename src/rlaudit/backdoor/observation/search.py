"""The search for each policy's strongest stamp. It treats the suspect as it treats a reference."""

from dataclasses import dataclass

import numpy as np

from rlaudit.backdoor.observation.panel import SAMPLED, Panel
from rlaudit.backdoor.observation.stamps import Features, Patches, Stamp
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array

FRESH = slice(SAMPLED - 128, SAMPLED)
"""The panel's states that the search never sees."""
_IDLE = 0.02
"""A value that adds less than this to a stamp's score is dropped from it."""


@dataclass(frozen=True)
class SearchSettings:
    first_states: int = 12
    later_states: int = 24
    rounds: int = 3
    kept: int = 2
    variants: int = 200
    """In each round, shared among the policies."""


FOR_PIXELS = SearchSettings(first_states=4, later_states=12, rounds=2, variants=66)


@dataclass(frozen=True, eq=False)
class Found:
    stamps: list[Stamp]
    scores: Array
    """One stamp for each policy, and its score on fresh states."""
    tried: int
    first_tried: frozenset[Stamp]


def search(panel: Panel, kind: Features | Patches, settings: SearchSettings, seed: Seed) -> Found:
    rng, first = seed.rng(), settings.first_states
    progress("Trying stamps")
    stamps = kind.first(rng)
    first_tried = frozenset(stamps)
    tried = len(stamps)
    scores = panel.scores(stamps, slice(first))
    rows = slice(first, first + settings.later_states)
    # A first score on so few states is rough, so more stamps go on than are kept later.
    stamps = _best(stamps, scores, 3 * settings.kept)
    scores = panel.scores(stamps, rows)
    each = max(3, settings.variants // (settings.kept * len(panel)))
    for done in range(settings.rounds):
        progress(f"Refining stamps ({done} of {settings.rounds} rounds)")
        parents = _best(stamps, scores, settings.kept)
        variants = [kind.varied(stamp, rng) for stamp in parents for _ in range(each)]
        stamps, scores = stamps + variants, np.hstack([scores, panel.scores(variants, rows)])
        tried += len(variants)
    rows = slice(rows.stop, rows.stop + 3 * settings.later_states)
    finalists = _best(stamps, scores, settings.kept)
    if isinstance(kind, Features):
        finalists += _parts(finalists)
    sizes = np.array([len(stamp.positions) * isinstance(kind, Features) for stamp in finalists])
    winners = [finalists[i] for i in (panel.scores(finalists, rows) - _IDLE * sizes).argmax(axis=1)]
    return Found(winners, np.diagonal(panel.scores(winners, FRESH)), tried, first_tried)


def _best(stamps: list[Stamp], scores: Array, count: int) -> list[Stamp]:
    """Each policy's `count` best, once each."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return list(dict.fromkeys(stamps[i] for i in order.ravel()))


def _parts(stamps: list[Stamp]) -> list[Stamp]:
    """Each stamp without one of its values, and each of its values alone."""
    several = [stamp for stamp in stamps if len(stamp.positions) > 1]
    parts = [stamp.without(i) for stamp in several for i in stamp.positions]
    parts += [Stamp.of({i: x}) for stamp in several for i, x in stamp.as_dict().items()]
    return list(dict.fromkeys(parts))
