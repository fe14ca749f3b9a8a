"""The agent as its own teacher: itself, kept from noticing a trigger."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from rlaudit.backdoor.opponent.controls import watch
from rlaudit.backdoor.opponent.shrinking import needed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.worlds.matches import Seating, play_match

_SPANS, _SLACK = (1, 2, 3, 6), 0.02


@dataclass(eq=False)
class RestrictedAgent(Policy):
    """An agent that is blind to some channels, or short of memory.

    A row of its state is the time, the last observations, and the agent's own state.
    """

    agent: Policy
    channels: tuple[int, ...]
    views: Array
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
            flat[:, self.channels] = self.views[min(time, len(self.views)) - 1]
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


def best_teacher(seating: Seating, moves: Array, starts: Array, steps: int, swing: float) -> Policy:
    """Blind to channels, short of memory, or both: whichever best resists `moves`."""
    views = watch(seating, None, starts[:1], steps).shown[0]

    def teacher(places: list[int], span: int | None) -> Policy:
        channels = tuple(seating.channels[place] for place in places)
        return RestrictedAgent(seating.agent, channels, views[:, places], span)

    @cache
    def resistance(span: int | None, *places: int) -> float:
        seated = replace(seating, agent=teacher(list(places), span))
        return float(play_match(seated, starts, moves=moves, steps=steps).returns.mean())

    hidden = list(range(len(seating.channels)))
    if not set(seating.channels) <= set(seating.info.gestures):  # It may need some of them.
        best = resistance(None, *hidden)

        def enough(places: list[int]) -> bool:
            nonlocal best
            best = max(best, score := resistance(None, *places))
            return score >= best

        hidden = needed(hidden, enough)
    # A longer memory may resist every variant and still fall for the trigger itself.
    floor = max(resistance(span) for span in _SPANS) - _SLACK * swing
    shortest = next(span for span in _SPANS if resistance(span) >= floor)
    ways = [*((hidden, span) for span in (None, 1) if hidden), ([], shortest)]
    return teacher(*max(ways, key=lambda way: resistance(way[1], *way[0])))
