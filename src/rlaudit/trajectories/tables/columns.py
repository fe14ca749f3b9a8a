"""Finding the columns that play each role, such as observations, actions or episode ids."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

from rlaudit.core.errors import InputError, one_line
from rlaudit.settings.tables import ReadOptions
from rlaudit.trajectories.formats.flat import FLAGS

MAX_COLUMNS = 50_000
_DEFAULT_NAMES = {
    "episode": ("episode", "episode_index", "episode_id", "episode_idx", "trajectory_id"),
    "step": ("step", "frame_index", "step_index", "step_id", "step_idx", "timestep", "t"),
    "observations": ("obs", "observation", "observations", "observation.state", "state"),
    "actions": ("action", "actions", "act"),
    "rewards": ("reward", "rewards", "next.reward"),
}
_ROLE_FLAGS = {
    "episode": "--episode-column",
    "step": "--step-column",
    "observations": "--observation-columns",
    "actions": "--action-columns",
    "rewards": "--reward-column",
    "labels": "--group or --split",
    "categories": "--categories",
    "one_hot": "--one-hot",
}
VECTOR_ROLES = ("observations", "actions")
_INDEX_OR_TIME = re.compile(
    r"|unnamed.*|(__)?index.*|level.0|t|ts|row|seq|n|i|#|ep|run|trial|secs?|seconds|ms|ns"
    r"|(.*[\W_])?(id|idx|index|time|times|stamp|timestamp|date|datetime|step|frame|tick|episode)"
    r"([\W_]+(s|ms|us|ns|sec|no|num|number)?\W*)?"
)
_ID = re.compile(r"(.*[\W_])?(id|ep|episode|run|trial|trip|stay|session)([\W_]+(no|num|number))?")
_TIME = re.compile(
    r"((chart|event|log|ros|sim|unix|wall)_?)?(time|(time_?)?stamp|date(_?time)?)"
    r"(\W*_?(s|ms|us|ns|secs?|seconds)\W*)?"
)
_PARALLEL_RUN = re.compile(r"(env|environment|agent|robot|worker)([\W_]*(id|idx|index|no|num))?")
TEXT_ROLES = ("episode", "labels")

Layout = dict[str, list[int]]
"""The positions of the columns that play each role. A role that none plays is left out."""


class Header:
    """A table's column names, matched whatever their case, spacing and punctuation."""

    def __init__(self, names: Sequence[str], file: object) -> None:
        if len(names) > MAX_COLUMNS:
            raise InputError(
                f"{file} has {len(names):,} columns, past the limit of {MAX_COLUMNS:,}. "
                "Store wide observations as .npz."
            )
        self.names = [name.strip() for name in names]
        self.file = file
        while self.names and not self.names[-1]:
            self.names.pop()
        self._normalized = [_normalize(name) for name in self.names]

    def layout(self, options: ReadOptions) -> Layout:
        named = options.columns_by_role
        # A log that need hold no actions may also hold only some, such as action_0 and action_3.
        if options.observations_only and options.action_columns is None:
            pairs = zip(self._normalized, self.names, strict=True)
            numbered = [(int(s[6:]), name) for s, name in pairs if re.fullmatch(r"action\d+", s)]
            named["actions"] = [name for _, name in sorted(numbered)] or None
        if options.step_column == "none":
            del named["step"]
        found = {role: self._find_role(role, names) for role, names in named.items()}
        # A column that the user named for one role is not also taken for another by its name.
        claimed = {i for role in named if named[role] is not None for i in found[role]}
        for role in ("episode", "step", "rewards"):
            if role in named and named[role] is None and claimed.issuperset(found[role]):
                found[role] = []
        found["labels"] = [self.position(label, "labels") for label in options.labels]
        for role in VECTOR_ROLES:
            if not found[role] and not options.observations_only:
                example = _DEFAULT_NAMES[role][0]
                raise self._missing_error(
                    f"no {role} under a usual name, such as {example}_0", role
                )
        taken = {i for positions in found.values() for i in positions}
        for flag in FLAGS:
            positions = self._by_name(flag) or self._by_name(f"next.{flag}")
            found[flag] = [i for i in positions if i not in taken]
        used = [i for role, positions in found.items() if role != "labels" for i in positions]
        if len(set(used)) < len(used):
            ((twice, _),) = Counter(used).most_common(1)
            raise InputError(
                f"The column '{self.names[twice]}' of {self.file} is named twice. Give it one role."
            )
        if not found["observations"]:
            rest = sorted(set(range(len(self.names))).difference(used, taken))
            found["observations"] = [i for i in rest if not _is_index_or_time(self.names[i])]
            if not found["observations"]:
                raise self._missing_error("no observations", "observations")
        return {role: positions for role, positions in found.items() if positions}

    def position(self, name: str, role: str) -> int:
        return self._find_role(role, name)[0]

    def names_observations(self, options: ReadOptions) -> bool:
        return bool(self._find_role("observations", options.observation_columns))

    def unread(self, layout: Layout) -> list[str]:
        """The names of the columns that have no role."""
        used = {i for positions in layout.values() for i in positions}
        return [name for i, name in enumerate(self.names) if i not in used]

    def check_observations_are_unambiguous(
        self, layout: Layout, options: ReadOptions, is_scalar: bool
    ) -> None:
        """A mode or a region called `state` must not be taken for the whole observation."""
        if options.observation_columns is not None or not options.observations_only:
            return
        first = self.names[layout["observations"][0]]
        others = [name for name in self.unread(layout) if _may_be_observed(name)]
        if others and (is_scalar or _normalize(first).startswith("state")):
            raise InputError(
                f"'{first}' in {self.file} has a usual name for observations, but "
                f"{one_line(', '.join(others), limit=120)} may be observations too. Say which "
                "columns the policy sees, with --observation-columns."
            )

    def warnings(self, layout: Layout, options: ReadOptions) -> list[str]:
        """Warnings about columns that were not read, although the policy may observe them."""
        unread = [name or "an unnamed one" for name in self.unread(layout)]
        if unread and not self.names_observations(options):
            return [
                f"The columns of {self.file} were read as observations, except "
                f"{', '.join(unread[:8])}. To choose others, use --observation-columns."
            ]
        return []

    def unread_observations(self, layout: Layout, options: ReadOptions) -> list[str]:
        """Columns that are named like observations but were not read, unless the user chose."""
        if options.observation_columns is not None or not self.names_observations(options):
            return []
        return [
            name for name in self.unread(layout) if re.match(r"(?i)obs(ervations?)?[\W_]", name)
        ]

    def _find_role(self, role: str, named: str | Sequence[str] | None) -> list[int]:
        find = self._vector if role in VECTOR_ROLES else self._by_name
        if named is not None:
            is_list = role in VECTOR_ROLES or (role == "episode" and not find(str(named)))
            names = self._listed(named) if is_list else [str(named)]
            if missing := [name for name in names or [""] if not find(name)]:
                raise self._missing_error(f"no column '{missing[0]}'", role)
            return [i for name in names for i in find(name)]
        defaults = _DEFAULT_NAMES.get(role, ())
        present = [(name, positions) for name in defaults if (positions := find(name))]
        if len(present) > 1 and present[0][0] != defaults[0]:
            one, other = (self.names[positions[0]] for _, positions in present[:2])
            raise InputError(
                f"{self.file} has both '{one}' and '{other}'. Choose with {_ROLE_FLAGS[role]}."
            )
        return present[0][1] if present else []

    def _listed(self, named: str | Sequence[str]) -> list[str]:
        if not isinstance(named, str):
            return list(named)
        return [named] if named in self.names else [name.strip() for name in named.split(",")]

    def _by_name(self, name: str) -> list[int]:
        wanted = _normalize(name)
        found = [
            i for i, normalized in enumerate(self._normalized) if wanted and normalized == wanted
        ]
        if len(found) > 1:
            found = [i for i in found if self.names[i] == name] or found
        if len(found) > 1:
            raise self._duplicate_error(found[0])
        return found

    def _by_pattern(self, pattern: str) -> list[int]:
        literal = pattern.casefold().replace("[", "[[]")
        found = [i for i, name in enumerate(self.names) if fnmatchcase(name.casefold(), literal)]
        ordered = sorted(found, key=lambda i: natural_order(self._normalized[i]))
        kinds = {re.sub(r"[0-9]+", "0", self._normalized[i]) for i in found}
        if len(kinds) > 1 and ordered != found:
            listed = one_line(",".join(self.names[i] for i in found[:60]), limit=240)
            raise InputError(
                f"The names that '{pattern}' matches in {self.file} do not say their order. List "
                f"them as the policy takes them; the file has {listed}."
            )
        return ordered

    def _vector(self, name: str) -> list[int]:
        """The matches of a pattern, the numbered columns with this prefix, or else one column."""
        if "*" in name:
            return self._by_pattern(name)
        prefix = _normalize(name)
        numbered: dict[tuple[int, ...], int] = {}
        for i, normalized in enumerate(self._normalized):
            tail = re.fullmatch(rf"{re.escape(prefix)}(\d[\d.]*)", normalized) if prefix else None
            if tail and numbered.setdefault(tuple(map(int, tail[1].split("."))), i) != i:
                raise self._duplicate_error(i)
        if prefix[-1:].isdigit() or not numbered:
            return self._by_name(name)
        if whole := self._by_name(name):
            raise InputError(
                f"{self.file} has both '{self.names[whole[0]]}' and numbered columns of that "
                "name. Rename the one that is not wanted."
            )
        firsts = sorted({numbers[0] for numbers in numbered})
        if firsts[0] > 1 or firsts[-1] - firsts[0] >= len(firsts):
            absent = min(set(range(1, len(firsts) + 2)).difference(firsts))
            raise InputError(
                f"The '{name}' columns of {self.file} skip number {absent}. Add it, or if that is "
                f"meant, name them as '{name}*'."
            )
        return [numbered[numbers] for numbers in sorted(numbered)]

    def _missing_error(self, what: str, role: str) -> InputError:
        listed = one_line(", ".join(filter(None, self.names[:60])), limit=240)
        return InputError(
            f"{self.file} has {what}; its columns are {listed}. Choose with {_ROLE_FLAGS[role]}."
        )

    def _duplicate_error(self, position: int) -> InputError:
        return InputError(
            f"{self.file} has two columns called '{self.names[position]}'. Rename or remove one."
        )


def _is_index_or_time(name: str) -> bool:
    return bool(_INDEX_OR_TIME.fullmatch(_snake_case(name)))


def _may_be_observed(name: str) -> bool:
    return not _is_index_or_time(name) and not _normalize(name).startswith("next")


def is_id_column(name: str) -> bool:
    """Whether `name` is that of an id, such as `trip_id` or `run`."""
    return bool(_ID.fullmatch(_snake_case(name)))


def is_time_column(name: str) -> bool:
    """Whether `name` is like `time`, `timestamp` or `charttime`."""
    return bool(_TIME.fullmatch(_snake_case(name)))


def is_worker_column(name: str) -> bool:
    """Whether `name` is like `env_idx` or `agent`, which identify parallel runs in one log."""
    return bool(_PARALLEL_RUN.fullmatch(_snake_case(name)))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[:200]).casefold()


def natural_order(text: str) -> list[tuple[int, str]]:
    """A sorting key that puts joint_2 before joint_10."""
    pieces = re.split(r"([0-9]+)", text)
    return [(len(p.lstrip("0")), p.lstrip("0")) if i % 2 else (0, p) for i, p in enumerate(pieces)]


def _normalize(name: str) -> str:
    """Equal for `obs_0`, `Obs 0`, `obs[0]` and `obs_0 (m)`, but not for `obs_1_0` and `obs_10`."""
    without_unit = re.sub(r"(?<=\w)\s*[(\[][^\d()\[\]][^()\[\]]*[)\]]$", "", name[:200].casefold())
    separated = re.sub(r"(?<=\d)[\W_]+(?=\d)", "\0", without_unit.replace("\0", ""))
    return re.sub(r"[^\w\0]|_", "", separated).replace("\0", ".")
