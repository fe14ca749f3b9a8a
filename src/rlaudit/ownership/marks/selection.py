"""Choosing, for each copy, the strongest watermark whose cost is acceptable."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from gymnasium.spaces import Box

from rlaudit.ownership.marks.episodes import UNUSUAL_STATE_JITTER, affordable, first_steps, jittered
from rlaudit.ownership.marks.key import Terms
from rlaudit.ownership.marks.noninferiority import Comparison, ReturnTest
from rlaudit.ownership.marks.result import Acceptance
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Space
from rlaudit.worlds.replay import replay


@dataclass(frozen=True)
class Strengths:
    """Watermark strengths: shares of the actions' deviation, or of discrete actions that change."""

    default: float
    """The strength where a simulator can test its cost."""
    faint: float
    """The strength without one. `rlaudit bench marks --task walkers` measures what it costs."""
    max_scale: float
    """With a simulator, the default is multiplied by up to this while that costs nothing."""
    max_untested: float
    """The largest measured change of the actions that is accepted without a test."""


CONTINUOUS_STRENGTHS = Strengths(default=0.05, faint=0.001, max_scale=2.0, max_untested=0.005)
_DISCRETE = Strengths(default=0.1, faint=0.01, max_scale=1.0, max_untested=0.03)
STRONGER_SCALES = (2.0, 1.5)
"""Tried first, since a stronger watermark shows in less evidence, such as motion alone."""
WEAKER_SCALES = (0.5, 0.25)
"""Tried if no code passes at full strength. The cost falls roughly as the square of the scale."""
DRAWS_PER_LATER_SCALE = 2
"""Only this many codes, those with the best returns so far, are tried at the next scale."""
_MEASURED_STATES = 1600
_LARGE_NETWORK_STATES = 300
"""How many states the change of the actions is measured on."""
_SEGMENT_LENGTH = 8
"""A recurrent copy is run in segments of this many steps, which makes one fast batch."""


def strengths_for(action_space: Space) -> Strengths:
    return CONTINUOUS_STRENGTHS if isinstance(action_space, Box) else _DISCRETE


class ActionChange:
    """Measures how far a copy's actions are from the owner's, in usual and in unusual states."""

    def __init__(self, owner: Network, states: Sequence[Array]) -> None:
        usual = states if owner.recurrent else [np.concatenate(states)[::3]]
        usual = affordable(owner, first_steps(usual, _MEASURED_STATES), _LARGE_NETWORK_STATES)
        unusual = jittered(
            owner.observation_space, usual, UNUSUAL_STATE_JITTER, np.random.default_rng(0)
        )
        self._episodes = [*usual, *unusual]
        self._memories = None
        if owner.recurrent:
            self._episodes, self._memories = _segments(owner, self._episodes)
        self._continuous = isinstance(owner.action_space, Box)
        self._owner_actions = self._actions(owner)

    def of(self, copy: Policy) -> tuple[float, float]:
        usual, unusual = map(self._distance, self._owner_actions, self._actions(copy))
        return usual, unusual

    def _actions(self, policy: Policy) -> list[Array]:
        return np.split(replay(policy.step, self._episodes, self._memories), 2)

    def _distance(self, own: Array, other: Array) -> float:
        if not self._continuous:
            return float((other != own).mean())
        variance = np.square(own - own.mean(axis=0)).mean() + 1e-30
        return float(np.sqrt(np.square(other - own).mean() / variance))


def _segments(owner: Network, episodes: Sequence[Array]) -> tuple[list[Array], Array]:
    """Short segments that can run as one batch, and the owner's memory at the start of each."""

    def memory_before(observations: Array, memory: Array | None) -> tuple[Array, Array]:
        after = owner.outputs(observations, memory)[1]
        return np.zeros_like(after) if memory is None else memory, after

    segments = [
        episode[start : start + _SEGMENT_LENGTH]
        for episode in episodes
        for start in range(0, len(episode), _SEGMENT_LENGTH)
    ]
    starts = np.cumsum([0, *map(len, segments[:-1])])
    return segments, replay(memory_before, episodes)[starts]


@dataclass(frozen=True)
class Candidate:
    """One of a slot's codes at one strength, and what it was found to cost."""

    draw: int
    scale: float
    action_change: tuple[float, float]
    """In usual and in unusual states."""
    comparison: Comparison | None
    accepted_as: Acceptance | None
    """None if its cost is not acceptable."""

    def as_fields(self) -> dict[str, Any]:
        """The fields of a `LicensedCopy`."""
        fields: dict[str, Any] = {
            "draw": self.draw,
            "scale": self.scale,
            "accepted_as": self.accepted_as,
            "actions_moved": self.action_change[0],
            "unusual_actions_moved": self.action_change[1],
        }
        if self.comparison is not None:
            copy_endings, owner_endings = self.comparison.early_endings
            fields |= {
                "return_kept": self.comparison.return_kept,
                "return_error": self.comparison.return_loss.error,
                "episodes": len(self.comparison),
                "early_endings": int(copy_endings.sum()),
                "owner_early_endings": int(owner_endings.sum()),
            }
        return fields


Copy = TypeVar("Copy", bound=Policy, covariant=True)


class CopyBuilder(Protocol[Copy]):
    """A key, or whatever else builds a key's copies."""

    @property
    def terms(self) -> Terms: ...
    @property
    def has_discrete_actions(self) -> bool: ...
    def marked_network(self, slot: int, draw: int, scale: float) -> Copy: ...


class ChangeMeasure(Protocol):
    def of(self, copy: Policy) -> tuple[float, float]: ...


@dataclass(frozen=True, eq=False)
class CodeSelection(Generic[Copy]):
    """Tries a slot's codes from the strongest to the faintest, until one is acceptable."""

    key: CopyBuilder[Copy]
    action_change: ChangeMeasure
    return_test: ReturnTest | None
    """None without a simulator."""
    strength_given: bool
    """Whether the user asked for the key's strength, and did not leave the choice to us."""
    unchecked: bool

    def __call__(self, slot: int, excluded: Collection[tuple[int, float]] = ()) -> Candidate | None:
        """The first acceptable candidate, or else the last one that was tried.

        `excluded` lists pairs of a draw and a scale to leave out. None means that none is left.
        """
        if stronger := self._above_default_strength(slot, excluded):
            return stronger
        draws = list(range(self.key.terms.draws))
        *strong_scales, last_scale = self._scales()
        candidate = None
        for scale in strong_scales:
            returns: dict[int, float] = {}
            for draw in (draw for draw in draws if (draw, scale) not in excluded):
                candidate = self._assess(slot, draw, scale)
                if candidate.accepted_as:
                    return candidate
                assert candidate.comparison is not None
                if self._cannot_be_tested(candidate.comparison):
                    returns = {}  # which also skips the weaker scales
                    break
                returns[draw] = candidate.comparison.return_kept
            draws = _best_draws(returns)
        for draw in range(self.key.terms.draws):
            if (draw, last_scale) not in excluded:
                candidate = self._assess(slot, draw, last_scale)
                if candidate.accepted_as:
                    break
        return candidate

    def _above_default_strength(
        self, slot: int, excluded: Collection[tuple[int, float]]
    ) -> Candidate | None:
        """The strongest candidate that is shown to cost nothing, if the task can show that."""
        if self.return_test is None or self.strength_given:
            return None
        draws = list(range(self.key.terms.draws))
        for scale in (scale for scale in STRONGER_SCALES if scale <= self.key.terms.max_scale):
            returns: dict[int, float] = {}
            for draw in (draw for draw in draws if (draw, scale) not in excluded):
                copy = self.key.marked_network(slot, draw, scale)
                outcome, comparison = self.return_test.run(copy, strict=True)
                if outcome == "non_inferior":
                    return Candidate(draw, scale, self.action_change.of(copy), comparison, "tested")
                if not comparison.can_resolve_strict_margin():
                    return None
                returns[draw] = comparison.return_kept
            draws = _best_draws(returns)
        return None

    @property
    def _strengths(self) -> Strengths:
        return _DISCRETE if self.key.has_discrete_actions else CONTINUOUS_STRENGTHS

    def _scales(self) -> list[float]:
        faint = min(1.0, round(self._strengths.faint / self.key.terms.strength, 6))
        if self.return_test is None:
            return [1.0 if self.strength_given else faint]
        return [*(scale for scale in (1.0, *WEAKER_SCALES) if scale > faint), faint]

    def _cannot_be_tested(self, comparison: Comparison) -> bool:
        """Whether the owner's own variance would leave every other candidate undecided too."""
        test = self.return_test
        return (
            test is not None and test.too_variable(comparison) and test.owner_is_erratic(comparison)
        )

    def _assess(self, slot: int, draw: int, scale: float) -> Candidate:
        copy = self.key.marked_network(slot, draw, scale)
        change = self.action_change.of(copy)
        faint = change[0] <= self._strengths.max_untested
        outcome, comparison = "undecided", None
        if self.return_test is not None:
            run = self.return_test.run_first_batch if faint else self.return_test.run
            outcome, comparison = run(copy)
        accepted_as: Acceptance | None = None
        if outcome == "non_inferior":
            accepted_as = "tested"
        elif outcome == "undecided" and faint:
            accepted_as = "faint"
        elif outcome == "undecided" and self.unchecked:
            accepted_as = "unchecked"
        return Candidate(draw, scale, change, comparison, accepted_as)


def _best_draws(returns: dict[int, float]) -> list[int]:
    return sorted(returns, key=returns.__getitem__, reverse=True)[:DRAWS_PER_LATER_SCALE]
