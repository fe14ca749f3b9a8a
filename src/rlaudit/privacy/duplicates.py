"""Finding trajectories that are copies or prefixes of one another."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rlaudit.trajectories.trajectories import Trajectory

MIN_SHARED_STEPS = 10
"""A shorter common prefix may be chance."""


def repeated_episodes(episodes: Sequence[Trajectory]) -> list[list[int]]:
    """The episodes' indices, with the copies of each trajectory in one list, longest first.

    The order of the lists depends only on their content. An episode shorter than
    `MIN_SHARED_STEPS` is grouped only with exact copies.
    """
    digests = [episode.digest() for episode in episodes]
    by_prefix: dict[bytes, list[list[int]]] = defaultdict(list)
    for i in sorted(
        range(len(episodes)), key=lambda i: (-len(episodes[i]), digests[i], episodes[i].id)
    ):
        known = by_prefix[_prefix_digest(episodes[i], MIN_SHARED_STEPS)]
        for copies in known:
            first = copies[0]
            if digests[first] == digests[i] or (
                len(episodes[first]) > len(episodes[i])
                and _prefix_digest(episodes[first], len(episodes[i])) == digests[i]
            ):
                copies.append(i)
                break
        else:
            known.append([i])
    found = [copies for known in by_prefix.values() for copies in known]
    return sorted(found, key=lambda copies: digests[copies[0]])


def _prefix_digest(episode: Trajectory, steps: int) -> bytes:
    return replace(
        episode, observations=episode.observations[:steps], actions=episode.actions[:steps]
    ).digest()
