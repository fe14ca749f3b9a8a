"""The split into members and holdout: drawn at random before training, or given by the user."""

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.results import Input
from rlaudit.core.seeds import Seed
from rlaudit.core.shell import quote
from rlaudit.privacy.result import Draw, Split, SplitKind
from rlaudit.settings.declaration import with_settings
from rlaudit.settings.privacy import SplitSettings
from rlaudit.storage.files import StrPath, existing, read_limited, sha256
from rlaudit.storage.outputs import check_writable, write_atomically
from rlaudit.trajectories.loading import as_trajectories, holds_trajectories, load_trajectories
from rlaudit.trajectories.people import people_in
from rlaudit.trajectories.person_columns import person_label
from rlaudit.trajectories.trajectories import Trajectories, Trajectory

Data = Trajectories | StrPath
SplitLike = Split | StrPath | Sequence[str | int]
NO_GROUP = "none"
"""As the group, it says that every episode is a different person's."""
MAX_SPLIT_BYTES = 2**27
_MEMBER_WORDS = ("train", "training", "member", "members")
_HOLDOUT_WORDS = ("test", "testing", "holdout", "held out", "val", "valid", "validation", "eval")


@with_settings(SplitSettings)
def split(settings: SplitSettings) -> Split:
    """Flip a coin for each episode or group, before training. Train on the `members` alone."""
    if settings.out is not None:
        _check_destination(settings.out, settings.data, force=settings.force)
    found = _read_units(settings.data, settings.group, settings.encoding)
    draw = Draw(
        seed=secrets.randbits(48) if settings.seed is None else settings.seed,
        holdout_share=settings.holdout_share,
        sha256=found.sha256,
        content=found.content,
    )
    members, holdout = _assign_sets(found.units, draw)
    if not (members and holdout):
        raise InputError(f"{found.name} is too small to split. Give more episodes or groups.")
    chosen = set(members)
    indices = sorted(index for index, unit in found.lerobot_units.items() if unit in chosen)
    drawn = Split(
        members=members,
        holdout=holdout,
        group=group_column(settings.group),
        one_episode_per_person=settings.group == NO_GROUP,
        draw=draw,
        lerobot_episodes=indices or None,
        warnings=[*found.notes, *found.warnings],
        warnings_with_ids=list(found.warnings),
    )
    if settings.out is not None:
        write_atomically(settings.out, drawn.to_json().encode(), force=settings.force, secret=True)
    return drawn


def _check_destination(out: StrPath, data: Data, *, force: bool) -> None:
    source = data if isinstance(data, str | os.PathLike) else getattr(data, "name", None)
    path = check_writable(out, force=force, inputs=[source] if source else [])
    # Episodes that were filtered or rebuilt in Python no longer know which file they came from.
    if holds_trajectories(path):
        raise InputError(f"{path} holds data, which is never replaced. Choose another name.")


def group_column(group: str | None) -> str | None:
    """The label to load and group by, given what the user passed as the group."""
    return None if group == NO_GROUP else group


def ungrouped_people_error(column: str, consequence: str) -> InputError:
    return InputError(
        f"The column '{column}' seems to name people with several episodes each, so {consequence}. "
        f"Pass --group {quote(column)}, or --group none if every episode is a different person's."
    )


@dataclass(frozen=True)
class _Units:
    """The ids to be assigned at random, and the two digests of a `Draw`."""

    name: str
    units: set[str]
    sha256: str
    content: str
    warnings: Sequence[str]
    """These may name an episode or a person."""
    notes: Sequence[str] = ()
    """Warnings that contain no id."""
    lerobot_units: Mapping[int, str] = field(default_factory=dict)
    """For a LeRobot dataset, the unit of each episode index."""


def _read_units(data: Data, named_group: str | None, encoding: str | None) -> _Units:
    """With a group, only that column is read, so the other columns need no encoding yet."""
    group = group_column(named_group)
    if isinstance(data, str | os.PathLike):
        if group and (people := people_in(data, group, encoding)):
            note = (
                f"Only the column {group} was read, so keep {data} exactly as it is. To be free to "
                "save it again, give `split` the same flags for its columns as `privacy`."
            )
            digest = sha256(existing(data))
            warnings = spelling_warnings(people, group)
            return _Units(str(data), set(people), digest, "", warnings, [note])
        data = load_trajectories(data, group=group, encoding=encoding)
    episodes = as_trajectories(data)
    if named_group is None and (column := person_label(episodes)):
        raise ungrouped_people_error(column, "a split by episode would put them in both sets")
    if group is None and len({episode.id for episode in episodes}) < len(episodes):
        raise InputError(f"Episodes of {episodes.name} share an id. Give each its own.")
    units = {unit_name(episode, group) for episode in episodes}
    warnings = [text for text in episodes.warnings if text != episodes.unread_warning]
    return _Units(
        episodes.name,
        units,
        episodes.as_input("data").sha256 or "",
        _content_digest(episodes, group),
        [*warnings, *spelling_warnings(units, group)],
        lerobot_units={int(x.id): unit_name(x, group) for x in episodes if _is_lerobot(x)},
    )


def _is_lerobot(episode: Trajectory) -> bool:
    return bool(episode.features) and episode.id.isdecimal()


def _assign_sets(names: Iterable[str], draw: Draw) -> tuple[list[str], list[str]]:
    """Each coin depends on the seed and the id alone, so anyone can check a recorded draw."""
    sides: tuple[list[str], list[str]] = [], []
    for name in sorted(names):
        coin = hashlib.sha256(f"{Seed(draw.seed).root}:{name}".encode(errors="replace")).digest()
        sides[int.from_bytes(coin[:8]) < draw.holdout_share * 2**64].append(name)
    return sides


def _content_digest(episodes: Trajectories, group: str | None) -> str:
    """A digest of the episodes that does not depend on their file format or order."""
    parts = (unit_name(x, group).encode(errors="replace") + x.digest() for x in episodes)
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def unit_name(episode: Trajectory, label: str | None) -> str:
    if label is None:
        return episode.id
    if label not in episode.labels:
        raise InputError(f"Episode {episode.id} has no '{label}'. Load the data with that label.")
    return episode.labels[label]


def spelling_warnings(names: Iterable[str], group: str | None) -> list[str]:
    """A warning if two groups differ only in case."""
    seen: dict[str, str] = {}
    for name in sorted(set(names)) if group else ():
        if (first := seen.setdefault(name.casefold(), name)) != name:
            return [
                f"{group} '{first}' and '{name}' were counted as two. If they are the same, "
                "use one spelling."
            ]
    return []


@dataclass(frozen=True)
class Sets:
    """The members and the holdout, and what is known about how they were split."""

    members: Trajectories
    holdout: Trajectories | None
    group: str | None
    kind: SplitKind
    inputs: list[Input]
    holdout_share: float | None = None
    """The probability of being held out, if `split` drew the sets."""
    warnings: list[str] = field(default_factory=list)
    draw_mismatch: str | None = None
    """Why a recorded draw does not match the data, unless the user vouches for the split."""
    person_column: str | None = None
    """A column that seems to name people, if the user has not said whether to group by it."""


def open_sets(
    members: Data | None,
    holdout: Data | None,
    data: Data | None,
    split: SplitLike | None,
    group: str | None,
    random_split: bool,
) -> Sets:
    """From `members` and `holdout`, or from `data` and its `split`. See `audit_privacy`."""
    kind: SplitKind = "stated" if random_split else "unknown"
    if data is not None and split is not None and members is None and holdout is None:
        return _apply_split(data, split, group, kind)
    if members is None or data is not None or split is not None:
        raise InputError("Give --data with --split, or else --members with --holdout.")
    column = group_column(group)
    inside = as_trajectories(members, column)
    outside = None if holdout is None else as_trajectories(holdout, column)
    inputs = [inside.as_input("members"), *([outside.as_input("holdout")] if outside else [])]
    people = None
    if group is None:
        people = person_label(inside) or (person_label(outside) if outside else None)
    return Sets(inside, outside, column, kind, inputs, person_column=people)


def labels_for(split: SplitLike | None, group: str | None) -> tuple[str | None, list[str]]:
    """The group, and the other labels, with which the data must be loaded."""
    named = None if split is None else _read(split)
    if not isinstance(named, Split):
        return group_column(group), [] if named is None else [named]
    if named.group is not None and group not in (None, named.group):
        raise InputError(
            f"The split was made by '{named.group}'. Leave out --group {quote(group)}."
        )
    return group_column(group) or named.group, []


def _apply_split(data: Data, split: SplitLike, group: str | None, kind: SplitKind) -> Sets:
    named = _read(split)
    declared = group is not None or (isinstance(named, Split) and named.one_episode_per_person)
    group, labels = labels_for(split, group)
    if isinstance(data, str | os.PathLike):
        data = load_trajectories(data, group=group, labels=labels)
    episodes = as_trajectories(data)
    warnings = []
    share = None
    draw_mismatch = None
    inputs = [episodes.as_input("data")]
    if isinstance(named, str):
        sides = _by_column(episodes, named)
    else:
        sides = _by_lists(episodes, named, group)
        if isinstance(split, str | os.PathLike):
            inputs.append(Input(role="split", name=str(split), sha256=sha256(existing(split))))
        if named.draw and (draw_mismatch := _draw_mismatch(named, named.draw, episodes)):
            warnings.append(f"{draw_mismatch}, so it is not taken as random.")
        elif named.draw:
            kind = "drawn"
            share = named.draw.holdout_share
    if left_out := sides.count(None):
        warnings.append(f"{left_out} episodes are in neither part of the split, and were left out.")
    members, holdout = (
        episodes.subset(
            [episode for episode, side in zip(episodes, sides, strict=True) if side == wanted],
            f"the {wanted} of {episodes.name}",
        )
        for wanted in ("members", "holdout")
    )
    return Sets(
        members,
        holdout,
        group,
        kind,
        inputs,
        share,
        warnings,
        draw_mismatch=draw_mismatch if kind == "unknown" else None,
        person_column=None if declared or group else person_label(episodes),
    )


Side = Literal["members", "holdout"] | None


def _by_column(episodes: Trajectories, column: str) -> list[Side]:
    values = [unit_name(episode, column).strip().lower() for episode in episodes]
    meanings: dict[str, Side] = dict.fromkeys(_MEMBER_WORDS, "members")
    meanings |= dict.fromkeys(_HOLDOUT_WORDS, "holdout")
    # A column of yes and no says which is which only through its name.
    words = column.lower().replace("_", " ").replace("-", " ").split()
    named = {meanings[word] for word in words if word in meanings}
    if len(named) == 1 and not {"not", "non", "no"} & set(words):
        yes = named.pop()
        meanings |= dict.fromkeys(("1", "1.0", "true", "yes"), yes)
        no: Side = "holdout" if yes == "members" else "members"
        meanings |= dict.fromkeys(("0", "0.0", "false", "no"), no)
    if unknown := set(values) - meanings.keys():
        raise InputError(
            f"The column '{column}' holds '{min(unknown)[:40]}', which could mean either set. "
            "Write train and test in it, or give --split a list of the members."
        )
    return [meanings[value] for value in values]


def _by_lists(episodes: Trajectories, named: Split, group: str | None) -> list[Side]:
    """A plain list may hold episode ids or group ids. It is refused if it could be either."""
    listed = {*named.members, *named.holdout}
    if both := set(named.members) & set(named.holdout):
        raise InputError(f"The split has '{min(both)}' in both parts. Remove it from one.")
    labels = [named.group] if named.draw or named.group else dict.fromkeys([group, None])
    readings = [[unit_name(episode, label) for episode in episodes] for label in labels]
    fitting = [names for names in readings if listed <= set(names)]
    if not fitting:
        raise InputError(
            f"The split names '{min(listed - set(readings[0]))[:40]}', which is not in "
            f"{episodes.name}. Give the data that was split, with the same --group."
        )
    if fitting[0] != fitting[-1]:
        raise InputError(
            f"The split's ids could be episodes or values of '{group}'. Write it as JSON, with "
            f'"members" and "group": "{group}", or else mark the episodes in a column.'
        )
    sides: dict[str, Side] = dict.fromkeys(named.members, "members")
    sides |= dict.fromkeys(named.holdout, "holdout")
    return [sides.get(name, None if named.holdout else "holdout") for name in fitting[0]]


def _draw_mismatch(named: Split, draw: Draw, episodes: Trajectories) -> str | None:
    """Why the split cannot be trusted to be the recorded coin flips for this data."""
    same_file = episodes.as_input("data").sha256 == draw.sha256
    if not same_file and _content_digest(episodes, named.group) != draw.content:
        return f"{episodes.name} has changed since the split was drawn"
    names = {unit_name(episode, named.group) for episode in episodes}
    if _assign_sets(names, draw) != (sorted(named.members), sorted(named.holdout)):
        return "The split was edited after its draw"
    return None


def names_file(split: StrPath) -> bool:
    """Whether `split` is the name of a file rather than of a column."""
    return os.path.isfile(split) or str(split).endswith((".json", ".txt"))


def _read(split: SplitLike) -> Split | str:
    """The lists of a split, or the name of the column that holds it."""
    if isinstance(split, Split):
        return split
    if not isinstance(split, str | os.PathLike):
        return _from_json(split if isinstance(split, Mapping) else list(split), "The split")
    if isinstance(split, str) and not names_file(split):
        return split
    fix = "Give the file that `rlaudit split` wrote, or the members' ids, one to a line."
    with as_input_error(f"{split} is not a split", fix):
        text = read_limited(existing(split), MAX_SPLIT_BYTES).decode("utf-8-sig")
        if text.lstrip().startswith(("{", "[")):
            return _from_json(json.loads(text), str(split))
        return _from_json([line.strip() for line in text.splitlines() if line.strip()], str(split))


def _from_json(content: object, name: str) -> Split:
    with as_input_error(f"{name} is not a split", 'It needs "members", a list of ids.'):
        fields = {"members": content} if isinstance(content, list) else content
        named = Split.model_validate(fields)
    if named.format > 1:
        raise InputError(f"{name} was written by a later rlaudit. Upgrade rlaudit.")
    return named
