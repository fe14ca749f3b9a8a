"""Off-policy evaluation: a policy's return, estimated from the logs of another policy.

This is fitted Q-evaluation with linear features, solved in closed form (LSTD-Q). The return is the
plain sum of an episode's rewards, and an episode is taken to end where its log does.
"""

import numpy as np
from scipy import linalg

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array, as_vectors, features
from rlaudit.privacy.result import Estimate
from rlaudit.stats.intervals import mean_interval
from rlaudit.training.experience import Experience
from rlaudit.training.features import StateFeatures

MAX_STEPS = 100_000
_BATCH_SIZE = 4096
LINEAR_FEATURES = 48
RANDOM_FEATURES = 64
"""How many principal components of the states, and how many random features of those, are used."""
MAX_INTERACTIONS = 200
"""The most products of a state feature with an action value that are used."""
AGREEMENT_FEATURES = 8
"""State features that are multiplied by the agreement of the logged action with the policy's."""
RIDGE_PENALTY = 1.0


class OffPolicyEvaluator:
    def __init__(self, logs: Experience, seed: Seed) -> None:
        # The units are in an order that depends on their digests, so the first are a fair sample.
        steps = np.bincount(logs.unit_of, logs.lengths)
        chosen = np.cumsum(steps) - steps < max(MAX_STEPS, steps[:10].sum())
        self._rows = logs.rows(chosen)
        self._logs = logs.only(chosen)
        inputs = features(logs.observation_space, self._logs.observations)
        self._states = StateFeatures.fitted(
            inputs, linear=LINEAR_FEATURES, curved=RANDOM_FEATURES, seed=seed
        )(inputs)
        self._logged = as_vectors(logs.action_space, self._logs.actions)
        self._mean = self._logged.mean(axis=0)
        self._spread = self._logged.std(axis=0).max() + 1e-9

    @classmethod
    def if_possible(cls, logs: Experience, seed: Seed) -> "OffPolicyEvaluator | None":
        return None if logs.rewards is None or np.ptp(logs.rewards) == 0 else cls(logs, seed)

    def __call__(self, vectors: Array) -> Estimate | None:
        """The return of the policy that takes the actions `vectors`. None if the fit diverges."""
        logs = self._logs
        chosen = vectors[self._rows, : self._logged.shape[1]]
        assert logs.rewards is not None
        blocks = np.array_split(np.arange(len(chosen)), 1 + len(chosen) // _BATCH_SIZE)

        def terms(rows: Array) -> tuple[Array, Array]:
            """The features of logged steps, and their temporal differences."""
            now = self._features(rows, self._logged, chosen)
            ahead = np.minimum(rows + 1, len(chosen) - 1)
            return now, now - self._features(ahead, chosen, chosen) * logs.continues[rows, None]

        firsts = self._features(np.cumsum(logs.lengths) - logs.lengths, chosen, chosen)
        matrix = RIDGE_PENALTY * np.eye(firsts.shape[1])
        target = np.zeros(firsts.shape[1])
        for rows in blocks:
            now, change = terms(rows)
            matrix += now.T @ change
            target += now.T @ logs.rewards[rows]
        factors = linalg.lu_factor(matrix)
        weights = linalg.lu_solve(factors, target)
        value = float((firsts @ weights).mean())

        # The interval uses each unit's influence function, through its first states and TD errors.
        sensitivity = linalg.lu_solve(factors, firsts.sum(axis=0), trans=1)
        influences = [
            (now @ sensitivity) * (logs.rewards[rows] - change @ weights)
            for rows, (now, change) in zip(blocks, map(terms, blocks), strict=True)
        ]
        by_episode = firsts @ weights - value
        by_episode += logs.by_trajectory(np.concatenate(influences)) * logs.lengths
        by_unit = np.bincount(logs.unit_of, by_episode) * logs.units / len(firsts)
        returns = logs.by_trajectory(logs.rewards) * logs.lengths
        if not returns.min() - np.ptp(returns) <= value <= returns.max() + np.ptp(returns):
            return None
        return Estimate(value=value, interval=mean_interval(value + by_unit - by_unit.mean()))

    def _features(self, rows: Array, actions: Array, chosen: Array) -> Array:
        """State features, their products with the action, and terms for agreement with the log."""
        states = self._states[rows]
        centred = ((actions[rows] - self._mean) / self._spread).astype(np.float32)
        leading = states[:, : max(1, MAX_INTERACTIONS // centred.shape[1])]
        crossed = (leading[:, :, None] * centred[:, None]).reshape(len(rows), -1)
        # The products cannot express every difference between policies. The agreement terms add
        # whether returns were higher at the steps where the log took the policy's action.
        distance = np.square(actions[rows] - chosen[rows]).sum(axis=1, keepdims=True)
        agrees = np.exp(-distance / self._spread**2).astype(np.float32)
        return np.concatenate([states, crossed, agrees * states[:, :AGREEMENT_FEATURES]], axis=1)
