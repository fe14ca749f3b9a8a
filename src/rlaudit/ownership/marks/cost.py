"""What a mark costs: how far it moves the actions and, with a simulator, the return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.replay import UNUSUAL, first_steps, jittered, replay
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import returns_of
from rlaudit.worlds.states import LONGEST_EPISODE

WANTED = 0.99
"""The share of the owner's return that a copy should keep."""
_WEAKENINGS = (0.5, 0.25)
_MEASURED_STATES, _STRETCH = 1600, 8


@dataclass(frozen=True)
class Choice:
    draw: int = 0
    scale: float = 1.0
    return_kept: float | None = None


def choose(kept: Callable[[int, float], tuple[float, float]], draws: int) -> Choice:
    """The first draw that keeps enough of the return; else the best one, weakened if it must be.

    `kept(draw, scale)` gives a copy's share of the return, and the standard error of that. A weaker
    code is harder to trace, so only a loss that chance cannot explain calls for one.
    """
    tried = []
    for draw in range(draws):
        share, doubt = kept(draw, 1.0)
        tried.append((share, draw, doubt))
        if share >= WANTED - doubt:
            return Choice(draw, 1.0, share)
    (best, draw, doubt), chosen = max(tried), 1.0
    for scale in _WEAKENINGS:
        if best >= WANTED - 0.02 - 2 * doubt:
            break
        share, error = kept(draw, scale)
        if share > best:
            best, doubt, chosen = share, error, scale
    return Choice(draw, chosen, best)


@dataclass(frozen=True, eq=False)
class Screening:
    """Every copy plays from the same starts as the owner did."""

    key: MarkKey
    environment: Environment
    starts: Sequence[int]
    returns: Array
    """The owner's."""

    @classmethod
    def of(
        cls, key: MarkKey, owner: Network, environment: Environment, episodes: int, seed: Seed
    ) -> "Screening":
        starts = seed.integers(episodes)
        return cls(
            key, environment, starts, returns_of(owner, environment, starts, LONGEST_EPISODE)
        )

    def __call__(self, slot: int) -> Choice:
        returns = self.returns
        unit = max(abs(returns.mean()), returns.std(), 1e-9)  # a return may be negative, or near 0

        def kept(draw: int, scale: float) -> tuple[float, float]:
            copy = self.key.marked(slot, draw, scale)
            own = returns_of(copy, self.environment, self.starts, LONGEST_EPISODE)
            # Luck in the start cancels in the differences. But a copy's own falls widen their
            # spread, and must not excuse it.
            spread = min((own - returns).std(), returns.std())
            return float(1 + (own - returns).mean() / unit), spread / unit / np.sqrt(len(own))

        return choose(kept, self.key.terms.draws)


def movement(owner: Network, states: Sequence[Array]) -> Callable[[Network], dict[str, float]]:
    """Measures how far a copy's actions are from the owner's, as the fields of a `Copy`."""
    usual = states if owner.recurrent else [np.concatenate(states)[::3]]
    usual = first_steps(usual, _MEASURED_STATES)
    unusual = jittered(owner.observation_space, usual, UNUSUAL, np.random.default_rng(0))
    answers = _in_stretches(owner, [*usual, *unusual])
    actions = np.split(answers(owner), 2)

    def distance(own: Array, other: Array) -> float:
        if not isinstance(owner.action_space, Box):
            return float((other != own).mean())
        spread = np.square(own - own.mean(axis=0)).mean() + 1e-30
        return float(np.sqrt(np.square(other - own).mean() / spread))

    def moved(copy: Network) -> dict[str, float]:
        shares = map(distance, actions, np.split(answers(copy), 2))
        return dict(zip(("actions_moved", "unusual_actions_moved"), shares, strict=True))

    return moved


def _in_stretches(owner: Network, episodes: Sequence[Array]) -> Callable[[Network], Array]:
    """Gives a copy's actions. Memory makes each step a call of its own, so the episodes are cut
    into short stretches that run side by side, each from the owner's memory at its start."""
    if not owner.recurrent:
        return lambda copy: replay(copy.step, episodes)

    def remembered(observations: Array, memory: Array | None) -> tuple[Array, Array]:
        after = owner.outputs(observations, memory)[1]
        return np.zeros_like(after) if memory is None else memory, after

    stretches = [x[i : i + _STRETCH] for x in episodes for i in range(0, len(x), _STRETCH)]
    memories = replay(remembered, episodes)[np.cumsum([0, *map(len, stretches[:-1])])]
    return lambda copy: replay(copy.step, stretches, memories)
