"""Executing chunks of actions over time, as LeRobot's `select_action` does on a robot."""

from typing import TYPE_CHECKING

import numpy as np

from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array

if TYPE_CHECKING:
    from rlaudit.policies.lerobot.policy import LeRobotPolicy


class ChunkExecutor(Policy):
    """Plans every `interval` steps, and follows that chunk in between.

    With an `ensemble_coefficient` it plans at every step, and averages all that it has planned for
    the present one. That is ACT's temporal ensembling (Zhao et al., 2023).

    A row of the state is the step number, the planner's own state, and the pending actions. All
    rows must be at the same step, as they are in a batch of episodes.
    """

    def __init__(
        self, planner: "LeRobotPolicy", interval: int, ensemble_coefficient: float | None
    ) -> None:
        self.observation_space = planner.observation_space
        self.action_space = planner.action_space
        self.origin = planner.origin
        self._planner = planner
        self._interval = interval
        self._coefficient = ensemble_coefficient

    def _step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        rows = len(observations)
        step = 0
        earlier = None
        pending = np.zeros((rows, 1, *self._planner.action_space.shape), np.float32)
        if state is not None:
            step = int(state[0, 0])
            end = 1 + (self._planner.history - 1) * observations.shape[1]
            earlier = state[:, 1:end]
            pending = state[:, end:].reshape(rows, -1, *pending.shape[2:])

        if self._coefficient is not None:
            chunk, earlier = self._planner.plan(observations, earlier)
            pending = _ensembled(pending, chunk, step, self._coefficient)
        elif step % self._interval == 0:
            chunk, earlier = self._planner.plan(observations, earlier)
            pending = chunk[:, : self._interval]
        else:
            _, earlier = self._planner.windows(observations, earlier)

        remaining = np.roll(pending, -1, axis=1).reshape(rows, -1)
        columns = [np.full((rows, 1), step + 1), earlier, remaining]
        return pending[:, 0], np.concatenate(columns, axis=1, dtype=np.float32)


def _ensembled(averages: Array, chunk: Array, step: int, coefficient: float) -> Array:
    """Add `chunk` to the running averages. The i-th plan for a step has weight exp(-c * i)."""
    length = chunk.shape[1]
    weights = np.exp(-coefficient * np.arange(length))
    earlier_plans = np.minimum(step, np.arange(length)[::-1])
    share = (weights / weights.cumsum())[earlier_plans, None]
    return np.asarray((1 - share) * averages + share * chunk, np.float32)
