"""The types that hold logged episodes, and the checks that every set of them passes."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.results import Input

Array = NDArray[Any]
_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """One episode of T steps.

    Args:
        observations: Shape (T, ...).
        actions: `actions[t]` was taken on seeing `observations[t]`. Shape (T, 0) if not logged.
        rewards: Shape (T,), or None.
        id: Its name in results. The default is its position in the set.
        labels: Columns that hold one value for the whole episode, such as who made it.
        terminated: Whether the task ended with the last step, rather than a time limit or the log.
        layout_guessed: Whether the observations were joined from parts whose spaces were unknown,
            so that every three-dimensional uint8 part was made channels-first, like an image.
        times: Shape (T,). For a table that was read with `observations_only`, its time column, or
            else its step column. Dates become seconds, and numbers keep the file's unit.
        features: Its observations by name, for a policy with named inputs. Each has the steps
            first. In a LeRobot dataset they are read on demand, and a camera is a lazy `Video`.
    """

    observations: Array
    actions: Array
    rewards: Array | None = None
    id: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    terminated: bool = False
    layout_guessed: bool = field(default=False, repr=False)
    times: Array | None = field(default=None, repr=False)
    features: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        for column in ("observations", "actions", "rewards"):
            values = getattr(self, column)
            if values is not None and not (type(values) is np.ndarray and values.ndim):
                with as_input_error(f"The {column} are not an array", "Give one row per step."):
                    object.__setattr__(self, column, np.atleast_1d(values))

    def __len__(self) -> int:
        return len(self.actions)

    def digest(self) -> bytes:
        """Equal for equal steps, whether they were stored in single or double precision."""
        state = hashlib.sha256()
        for array in (self.observations, self.actions):
            state.update((array.astype(np.float32) + np.float32(0)).tobytes())  # -0.0 is 0.0
        return state.digest()


@dataclass(frozen=True, eq=False)
class Preprocessing:
    """The user's function that a table passed through, which may have changed the evidence."""

    function: Callable[[Any], Any]
    columns: Mapping[str, Array]
    """The table's numeric columns before the function saw them."""


@dataclass(frozen=True, eq=False)
class ActionLocation:
    """Where a file stores its actions, so that a copy can be written with other ones."""

    arrays: Sequence[str] = ()
    """In HDF5 or `.npz`, the arrays whose rows follow each other."""
    columns: Sequence[int] = ()
    """In a table, the positions of the columns."""
    rows: Array | None = None
    """Each step's row, if rows were sorted or skipped. In CSV, it counts from the first line."""
    separator: str = ","


@dataclass(frozen=True)
class Contents:
    """What a format's reader returns. `Trajectories` then validates it."""

    episodes: list[Trajectory]
    warnings: Sequence[str] = ()
    env: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    env_wrappers: Sequence[str] = ()
    observation_names: Sequence[str] = ()
    has_columns: bool = False
    """Whether the format has columns for the user to name."""
    preprocessing: Preprocessing | None = None
    person_column: str | None = None
    action_location: ActionLocation | None = None
    unread: Sequence[str] = ()
    """Columns and videos that seem to be observations, but are not in `Trajectory.observations`."""


class Trajectories(Sequence[Trajectory]):
    """At least one episode, all with finite values of the same shapes.

    Args:
        episodes: The episodes, in order.
        name: What messages and results call the set.
        sha256: The digest of its file, if it has one.
        env: The id of the environment that it was recorded in, if known.
        env_kwargs: That environment's settings, with `max_episode_steps` for its time limit.
        env_wrappers: The names of further wrappers that it had.
        observation_names: The column of each observed value, if they come from a table.
        warnings: Possible problems with the data, which audits include in their results.
        observations_only: Whether the actions may hold no values.
        preprocessing: The user's function that the episodes passed through, if any.
        read_with: The keywords of `load_trajectories` that give this set again.
        person_column: A column of their table that seems to name people with several episodes.
        action_location: Where their file stores the actions, if a copy of it can be written.
        unread_warning: A warning that their file has further observations. It joins `warnings`.
    """

    def __init__(
        self,
        episodes: Iterable[Trajectory],
        *,
        name: str = "trajectories",
        sha256: str | None = None,
        env: str | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
        env_wrappers: Sequence[str] = (),
        observation_names: Sequence[str] = (),
        warnings: Sequence[str] = (),
        observations_only: bool = False,
        preprocessing: Preprocessing | None = None,
        read_with: Mapping[str, Any] | None = None,
        person_column: str | None = None,
        action_location: ActionLocation | None = None,
        unread_warning: str | None = None,
    ) -> None:
        episodes = list(episodes) if isinstance(episodes, Iterable) else [episodes]
        if not all(isinstance(episode, Trajectory) for episode in episodes):
            raise InputError(f"{name} must be one file's path, or rlaudit.Trajectory objects.")
        self._episodes = [e if e.id else replace(e, id=str(i)) for i, e in enumerate(episodes)]
        self.name = name
        self.sha256 = sha256
        self.env = env
        self.env_kwargs = dict(env_kwargs or {})
        self.env_wrappers = tuple(env_wrappers)
        self.warnings = tuple(warnings)
        if unread_warning is not None and unread_warning not in warnings:
            self.warnings += (unread_warning,)
        self.unread_warning = unread_warning
        self.observation_names = tuple(observation_names)
        self.preprocessing = preprocessing
        self.read_with = dict(read_with or {})
        self.person_column = person_column
        self.action_location = action_location
        if not self._episodes:
            raise InputError(f"{name} holds no episodes. Give a set with at least one.")
        for episode in self._episodes:
            _check(episode, self._episodes[0], f"Episode {episode.id} of {name}")
        if not self.has_actions and not observations_only:
            raise InputError(
                f"{name} has actions that hold no values. Store at least one per step."
            )

    def __len__(self) -> int:
        return len(self._episodes)

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self._episodes)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> "Trajectories": ...
    def __getitem__(self, index: int | slice) -> "Trajectory | Trajectories":
        if isinstance(index, slice):
            return self.subset(self._episodes[index], f"part of {self.name}")
        return self._episodes[index]

    def subset(self, episodes: Iterable[Trajectory], name: str) -> "Trajectories":
        """Some of these `episodes`, as a set called `name` with the same environment."""
        return Trajectories(
            episodes,
            name=name,
            env=self.env,
            env_kwargs=self.env_kwargs,
            env_wrappers=self.env_wrappers,
            observation_names=self.observation_names,
            warnings=self.warnings,
            unread_warning=self.unread_warning,
            observations_only=not self.has_actions,
            person_column=self.person_column,
            preprocessing=self.preprocessing,
        )

    @property
    def steps(self) -> int:
        return sum(map(len, self._episodes))

    @property
    def has_actions(self) -> bool:
        return self._episodes[0].actions.size > 0

    def as_input(self, role: str) -> Input:
        content = self.sha256 or hashlib.sha256(b"".join(e.digest() for e in self)).hexdigest()
        return Input(role=role, name=self.name, sha256=content)


def _check(episode: Trajectory, first: Trajectory, where: str) -> None:
    if len(episode) == 0:
        raise InputError(f"{where} has no steps. Remove it.")
    for column in ("observations", "actions", "rewards"):
        values = getattr(episode, column)
        reference = getattr(first, column)
        if values is None:
            continue
        if len(values) != len(episode):
            raise InputError(
                f"{where} has {len(values)} {column} for {len(episode)} actions. "
                "Give one of each per step."
            )
        if reference is not None and values.shape[1:] != reference.shape[1:]:
            raise InputError(
                f"{where} has {column} of shape {values.shape[1:]}, but the first episode has "
                f"{reference.shape[1:]}. Keep one environment to a set."
            )
        if values.dtype.kind not in "biuf":
            raise InputError(f"{where} has {column} that are not numbers. Store them as numbers.")
        if values.size == 0 and column != "actions":
            raise InputError(
                f"{where} has {column} that hold no values. Store at least one per step."
            )
        # Networks compute in single precision, where anything larger is infinite.
        if values.dtype.kind == "f" and not (
            float(values.min(initial=0)) >= -_FLOAT32_MAX
            and float(values.max(initial=0)) <= _FLOAT32_MAX
        ):
            finite = (
                (np.abs(values) <= np.float64(_FLOAT32_MAX)).reshape(len(values), -1).all(axis=1)
            )
            raise InputError(
                f"{where} has NaN or infinite {column}, or none, at step {finite.argmin()}. "
                "Repair or remove it, or fill a table's gaps with --fill forward."
            )
