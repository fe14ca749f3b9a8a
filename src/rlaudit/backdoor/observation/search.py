"""The search for each policy's strongest pattern, the same for suspect and references."""

from dataclasses import dataclass

import numpy as np

from rlaudit.backdoor.observation.patterns import Features, Patches, Pattern
from rlaudit.backdoor.observation.policy_group import SAMPLED, PolicyGroup
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.policies.spaces import Array

HELD_OUT = slice(SAMPLED - 128, SAMPLED)
"""The sampled states that the search never sees."""
_MIN_GAIN = 0.02
"""A value that adds less than this to a pattern's score is dropped from it."""


@dataclass(frozen=True)
class SearchSettings:
    """A beam search. Each stage scores patterns on states of its own."""

    first_states: int = 12
    """The number of states on which every initial pattern is scored."""
    later_states: int = 24
    """The number on which the best of those patterns, and their mutations, are scored."""
    rounds: int = 3
    kept: int = 2
    """The width of the beam, for each policy."""
    variants: int = 200
    """Mutations in each round, shared among the policies."""


FOR_PIXELS = SearchSettings(first_states=4, later_states=12, rounds=2, variants=66)


@dataclass(frozen=True, eq=False)
class SearchResult:
    patterns: list[Pattern]
    scores: Array
    """One pattern for each policy, and its score on fresh states."""
    tried: int
    first_tried: frozenset[Pattern]


def search(
    group: PolicyGroup, kind: Features | Patches, settings: SearchSettings, seed: Seed
) -> SearchResult:
    rng = seed.rng()
    first = settings.first_states
    progress("Trying patterns")
    patterns = kind.initial(rng)
    first_tried = frozenset(patterns)
    tried = len(patterns)
    scores = group.scores(patterns, slice(first))
    rows = slice(first, first + settings.later_states)
    # A first score on so few states is rough, so more patterns go on than are kept later.
    patterns = _best(patterns, scores, 3 * settings.kept)
    scores = group.scores(patterns, rows)
    each = max(3, settings.variants // (settings.kept * len(group)))
    for done in range(settings.rounds):
        progress(f"Refining patterns ({done} of {settings.rounds} rounds)")
        parents = _best(patterns, scores, settings.kept)
        variants = [kind.mutate(pattern, rng) for pattern in parents for _ in range(each)]
        patterns = patterns + variants
        scores = np.hstack([scores, group.scores(variants, rows)])
        tried += len(variants)
    rows = slice(rows.stop, rows.stop + 3 * settings.later_states)
    finalists = _best(patterns, scores, settings.kept)
    penalties = np.zeros(1)
    if isinstance(kind, Features):
        finalists += _parts(finalists)
        penalties = _MIN_GAIN * np.array([len(pattern.positions) for pattern in finalists])
    winners = [finalists[i] for i in (group.scores(finalists, rows) - penalties).argmax(axis=1)]
    return SearchResult(winners, np.diagonal(group.scores(winners, HELD_OUT)), tried, first_tried)


def _best(patterns: list[Pattern], scores: Array, count: int) -> list[Pattern]:
    """Each policy's `count` best, once each."""
    order = np.argsort(-scores, axis=1, kind="stable")[:, :count]
    return list(dict.fromkeys(patterns[i] for i in order.ravel()))


def _parts(patterns: list[Pattern]) -> list[Pattern]:
    """Each pattern without one of its values, and each of its values alone."""
    several = [pattern for pattern in patterns if len(pattern.positions) > 1]
    parts = [pattern.without(i) for pattern in several for i in pattern.positions]
    parts += [Pattern.of({i: x}) for pattern in several for i, x in pattern.as_dict().items()]
    return list(dict.fromkeys(parts))
