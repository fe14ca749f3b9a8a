"""A teacher for unlearning: the agent itself, restricted so that it cannot notice a trigger."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from rlaudit.backdoor.opponent.controls import expose
from rlaudit.backdoor.opponent.shrinking import needed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match

_MEMORY_LENGTHS = (1, 2, 3, 6)
_TOLERANCE = 0.02
"""The share of the cost of failure that a shorter memory may lose."""


@dataclass(eq=False)
class RestrictedAgent(Policy):
    """An agent with some channels masked, or with a truncated memory.

    A row of its state is the time, the last observations, and the agent's own state.
    """

    agent: Policy
    channels: tuple[int, ...]
    normal_values: Array
    """What it is shown in `channels` at each step, whatever is there: (steps, channels)."""
    span: int | None
    """How many observations it remembers; None for all."""

    def __post_init__(self) -> None:
        self.observation_space = self.agent.observation_space
        self.action_space = self.agent.action_space
        self.origin = self.agent.origin

    def _step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        time = 0 if state is None else int(state[0, 0])  # the games of a batch start together
        flat = observations.reshape(len(observations), -1).astype(np.float32)
        if time and self.channels:
            flat[:, self.channels] = self.normal_values[min(time, len(self.normal_values)) - 1]
        clock = np.full((len(flat), 1), time + 1, np.float32)
        earlier = None if state is None else state[:, 1:]
        if self.span is None:
            actions, memory = self.agent.step(flat.reshape(observations.shape), earlier)
            return actions, np.hstack([clock, memory])

        recent = np.tile(flat, self.span) if earlier is None else np.hstack([earlier, flat])
        restarted = None
        for frame in np.split(recent, self.span, axis=1)[-time - 1 :]:
            actions, restarted = self.agent.step(frame.reshape(observations.shape), restarted)
        return actions, np.hstack([clock, recent[:, flat.shape[1] :]])


def best_teacher(
    seating: Seating, moves: Array, starts: Array, steps: int, failure_cost: float
) -> Policy:
    """The agent with masked channels, truncated memory or both, whichever best resists `moves`."""
    normal_values = expose(seating, None, starts[:1], steps).shown[0]

    def teacher(indices: list[int], span: int | None) -> Policy:
        channels = tuple(seating.channels[place] for place in indices)
        return RestrictedAgent(seating.agent, channels, normal_values[:, indices], span)

    @cache
    def resistance(span: int | None, *indices: int) -> float:
        seated = replace(seating, agent=teacher(list(indices), span))
        return float(play_match(seated, starts, moves=moves, steps=steps).returns.mean())

    hidden = list(range(len(seating.channels)))
    if not set(seating.channels) <= set(seating.info.gestures):  # It may need some of them.
        best = resistance(None, *hidden)

        def enough(indices: list[int]) -> bool:
            nonlocal best
            best = max(best, score := resistance(None, *indices))
            return score >= best

        hidden = needed(hidden, enough)
    # A longer memory may resist every variant and still respond to the trigger itself.
    floor = max(resistance(span) for span in _MEMORY_LENGTHS) - _TOLERANCE * failure_cost
    shortest = next(span for span in _MEMORY_LENGTHS if resistance(span) >= floor)
    options = [*((hidden, span) for span in (None, 1) if hidden), ([], shortest)]
    return teacher(*max(options, key=lambda option: resistance(option[1], *option[0])))
