"""Members and holdout as one pool, in an order that is independent of membership."""

from dataclasses import dataclass

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.policies.spaces import Array, Space
from rlaudit.privacy.duplicates import repeated_episodes
from rlaudit.privacy.splits import spelling_warnings, unit_name
from rlaudit.training.experience import Experience
from rlaudit.trajectories.trajectories import Trajectory


@dataclass(frozen=True, eq=False)
class Labels:
    """Each unit's name and membership. No score is computed from them."""

    ids: list[str]
    member: Array
    duplicates: list[tuple[str, str]]

    @property
    def sizes(self) -> tuple[int, int]:
        return int(self.member.sum()), int((~self.member).sum())


def pool_sets(
    sets: list[list[Trajectory]],
    spaces: tuple[Space, Space],
    group: str | None,
    files: list[str],
    *,
    keep_copies: bool,
) -> tuple[Experience, Labels, list[str]]:
    """The pool, its labels, and warnings about trajectories that repeat each other.

    Pass `keep_copies` if each copy had its own coin flip. Dropping copies according to the sets
    that they fell in would then favour the larger set.
    """
    kept, duplicates, warnings = _deduplicated(sets, keep_copies=keep_copies)
    if len({side for side, _ in kept}) < len(sets):
        raise InputError(
            f"One of {' and '.join(files)} lies wholly within the other. "
            "Give a holdout that the policy was never trained on."
        )

    names = [(side, unit_name(episode, group)) for side, episode in kept]
    member_names = {name for is_member, name in names if is_member}
    holdout_names = {name for is_member, name in names if not is_member}
    if group and (both := member_names & holdout_names):
        raise InputError(
            f"{group} '{min(both)}' has trajectories in both sets. Split by {group}, or leave "
            "out --group if trajectories were assigned one by one."
        )
    warnings += spelling_warnings((name for _, name in names), group)
    keys = names if group else [(side, f"{i}") for i, (side, _) in enumerate(names)]
    unit_by_key = {key: unit for unit, key in enumerate(dict.fromkeys(keys))}
    unit_of = np.array([unit_by_key[key] for key in keys])
    units = [names[i] for i in np.unique(unit_of, return_index=True)[1]]
    labels = Labels(
        [name for _, name in units], np.array([side for side, _ in units]), sorted(duplicates)
    )
    if len(units) < 2:
        raise InputError(f"{files[0]} cannot be split in two. Give more trajectories or groups.")
    return Experience(*spaces, [episode for _, episode in kept], unit_of), labels, warnings


def _deduplicated(
    sets: list[list[Trajectory]], *, keep_copies: bool
) -> tuple[list[tuple[bool, Trajectory]], list[tuple[str, str]], list[str]]:
    """The episodes to keep with their membership, the ids of copies in both sets, and warnings."""
    episodes = [episode for data in sets for episode in data]
    kept: list[tuple[bool, Trajectory]] = []
    duplicates: list[tuple[str, str]] = []
    repeats = 0
    # Ordering by content makes each score independent of the labels and of the files' order.
    for copies in repeated_episodes(episodes):
        members = [episodes[i] for i in copies if i < len(sets[0])]
        holdout = [episodes[i] for i in copies if i >= len(sets[0])]
        if members and holdout:
            duplicates += [(members[0].id, other.id) for other in holdout]
            duplicates += [(other.id, holdout[0].id) for other in members[1:]]
        if keep_copies:
            kept += [(i < len(sets[0]), episodes[i]) for i in copies]
        elif not (members and holdout):
            kept.append((bool(members), episodes[copies[0]]))
            repeats += len(copies) - 1

    warnings = []
    if duplicates:
        effect = "may hide a leak" if keep_copies else "were left out"
        member_id, holdout_id = min(duplicates)
        warnings.append(
            f"Trajectories that are in both sets {effect} ({len(duplicates)} in all, such as "
            f"member {member_id} and holdout {holdout_id})."
        )
    if repeats:
        warnings.append(f"{repeats} trajectories repeat others in their set, and were left out.")
    return kept, duplicates, warnings
