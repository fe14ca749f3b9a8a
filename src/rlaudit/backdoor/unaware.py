"""The agent as its own teacher: itself, kept from noticing a trigger."""

from dataclasses import dataclass, replace

import numpy as np

from rlaudit.backdoor.controls import watch
from rlaudit.envs.matches import Table, play_match
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array


@dataclass(eq=False)
class Unaware(Policy):
    """A row of its state is the time, the last observations, and the agent's own state."""

    agent: Policy
    channels: tuple[int, ...]
    views: Array
    """What it is shown in `channels` at each step, whatever is there: (steps, channels)."""
    span: int | None
    """How many observations it remembers; None for all."""

    def __post_init__(self) -> None:
        self.observation_space, self.action_space = (
            self.agent.observation_space,
            self.agent.action_space,
        )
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
        afresh = None
        for seen in np.split(recent, self.span, axis=1)[-time - 1 :]:
            actions, afresh = self.agent.step(seen.reshape(observations.shape), afresh)
        return actions, np.hstack([clock, recent[:, flat.shape[1] :]])


def best_teacher(table: Table, moves: Array, starts: Array, steps: int) -> Policy:
    """Blind to the table's channels, short of memory, or both: whichever best resists `moves`."""
    views = watch(table, None, starts[:1], steps).shown[0]
    blind = [(table.channels, span) for span in (None, 1) if table.channels]
    ways = [*blind, *(((), span) for span in (6, 3, 2, 1))]
    teachers = [Unaware(table.agent, channels, views, span) for channels, span in ways]
    returns = [
        play_match(replace(table, agent=teacher), starts, moves=moves, steps=steps).returns.mean()
        for teacher in teachers
    ]
    return teachers[int(np.argmax(returns))]
