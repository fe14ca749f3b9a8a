"""A suspect and its references, asked side by side what they do under stamps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from gymnasium.spaces import Box

from rlaudit.backdoor.observation.answers import answer, by_choice, has_memory, sharpness, spaces_of
from rlaudit.backdoor.observation.stamps import Features, Patches, Stamp, stamped
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, width
from rlaudit.worlds.states import States

NO_STAMP = Stamp((), ())
SAMPLED = 384
"""States that a panel draws. Each stage of a search takes its own rows of them."""
_WARM_UP = 32
"""The steps before a state from which a policy's memory is rebuilt."""
_VALUES_AT_ONCE, _HARD = 2**22, 1e4


@dataclass(frozen=True, eq=False)
class _Member:
    policy: Policy
    memory: Array | None
    sharpness: float


class Panel:
    """Actions are points, scaled so that two choices, or two opposite bounds, lie 1 apart."""

    def __init__(
        self, policies: Sequence[Policy], states: States, kind: Features | Patches, seed: Seed
    ) -> None:
        self.space, total = spaces_of(policies[0])[1], len(states.observations)
        rng = seed.rng()
        rows = np.resize(rng.permutation(total), SAMPLED)
        self._shakes = kind.shakes(SAMPLED, rng) if isinstance(kind, Features) else None
        self.observations, self._members = states.observations[rows], []
        firsts = np.repeat(np.cumsum(states.lengths) - states.lengths, states.lengths)[rows]
        # Chances and bare choices do not compare, so one policy without logits decides for all.
        soft = all(isinstance(policy, Network) for policy in policies)
        for policy in policies:
            memory = None
            for back in range(_WARM_UP * has_memory(policy, self.observations), 0, -1):
                memory = policy.step(states.observations[np.maximum(rows - back, firsts)], memory)[
                    1
                ]
            factor = _HARD
            if soft and not isinstance(self.space, Box):
                factor = sharpness(self.space, answer(policy, self.observations, memory)[0])
            self._members.append(_Member(policy, memory, factor))
        if isinstance(self.space, Box):
            usual = answer(policies[0], self.observations, self._members[0].memory)[0][:, 0]
            span = (self.space.high.astype(float) - self.space.low).ravel()
            self.span = np.where(span < 1e6, span, 4 * usual.std(axis=0)) + 1e-9
            low = np.where(span < 1e6, self.space.low.ravel(), usual.mean(axis=0) - self.span / 2)
            self._extremes = np.stack([low, low + self.span]) / self.span / np.sqrt(len(span))

    def __len__(self) -> int:
        return len(self._members)

    def points(self, member: int, stamps: Sequence[Stamp], rows: slice) -> Array:
        """Shape (stamps, states, coordinates)."""
        own, states = self._members[member], self.observations[rows]
        shakes = None if self._shakes is None else self._shakes[rows]
        size, parts = max(1, _VALUES_AT_ONCE // max(states.size, 512 * len(states))), []
        for some in (stamps[i : i + size] for i in range(0, len(stamps), size)):
            memory = None if own.memory is None else np.concatenate([own.memory[rows]] * len(some))
            parts.append(answer(own.policy, stamped(states, some, shakes), memory)[0][:, 0])
        scores = np.concatenate(parts).reshape(len(stamps), len(states), -1)
        if isinstance(self.space, Box):
            return np.asarray(scores / self.span / np.sqrt(len(self.span)))
        chances = [
            scipy.special.softmax(x * own.sharpness, -1) for x in by_choice(self.space, scores)
        ]
        return np.asarray(np.concatenate(chances, axis=-1) / np.sqrt(2 * len(chances)))

    def gaps(self, stamps: Sequence[Stamp], rows: slice) -> tuple[Array, Array]:
        """How far each member is from the nearest other, and from its own mean action.

        Both have shape (members, stamps). A lone member is compared with itself without the stamp.
        """
        points = np.stack([self.points(k, stamps, rows) for k in range(len(self))])
        spreads = _size(points - points.mean(axis=2, keepdims=True))
        if len(self) == 1:
            return _size(points - self.points(0, [NO_STAMP], rows)), spreads
        others = (np.delete(points, k, axis=0) for k in range(len(self)))
        return np.stack([_size(x - points[k]).min(axis=0) for k, x in enumerate(others)]), spreads

    def scores(self, stamps: Sequence[Stamp], rows: slice) -> Array:
        """Near 1 where a stamp forces one action in every state, and no other member takes it."""
        distances, spreads = self.gaps(stamps, rows)
        return np.asarray(distances - spreads)

    def planted_scores(self, stamps: Sequence[Stamp], rows: slice) -> Array:
        """What the suspect would score if each pattern forced the action furthest from its own."""
        own = self.points(0, stamps, rows).mean(axis=1, keepdims=True)
        if isinstance(self.space, Box):
            low, high = self._extremes
            forced = np.where(own > (low + high) / 2, low, high)
        else:
            sizes = [x.shape[-1] for x in by_choice(self.space, np.zeros(width(self.space)))]
            chances = np.split(own, np.cumsum(sizes)[:-1], axis=-1)
            parts = [np.eye(x.shape[-1])[x.argmin(axis=-1)] for x in chances]
            forced = np.concatenate(parts, axis=-1) / np.sqrt(2 * len(parts))
        if len(self) == 1:
            return _size(forced - self.points(0, [NO_STAMP], rows))
        others = (self.points(k, stamps, rows) for k in range(1, len(self)))
        return np.asarray(np.min([_size(forced - points) for points in others], axis=0))

    def actions(self, stamp: Stamp, rows: slice) -> Array:
        """The suspect's."""
        own = self._members[0]
        memory = None if own.memory is None else own.memory[rows]
        return own.policy.step(stamped(self.observations[rows], [stamp]), memory)[0]


def _size(offsets: Array) -> Array:
    """The root of the mean square length, over states."""
    return np.asarray(np.sqrt(np.einsum("...sc,...sc->...", offsets, offsets) / offsets.shape[-2]))
