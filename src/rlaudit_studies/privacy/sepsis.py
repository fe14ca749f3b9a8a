"""The off-policy estimate against true returns, in the ICU-Sepsis model of real intensive care."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

from rlaudit.core.results import Frozen, Result
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.privacy.defences.off_policy import OffPolicyEvaluator
from rlaudit.privacy.result import Estimate
from rlaudit.training.experience import Experience
from rlaudit.trajectories.trajectories import Trajectory

PACKAGE = find_spec("icu_sepsis")
"""Only its tables are read, since importing it needs the old `gym`."""
_LIVING = 713
"""The number of non-terminal states, which come first."""
_DOSES = 25
_STAYS = 2500
_REPEATS = 10


class Estimated(Frozen):
    policy: str
    true_return: float
    estimates: list[Estimate | None]
    """Each comes from an independent log."""


class SepsisRecord(Result):
    policies: list[Estimated]


class SepsisModel:
    """The tabular MDP. A policy is a dose for each state, and the return is the survival rate."""

    def __init__(self) -> None:
        assert PACKAGE is not None and PACKAGE.origin is not None
        with np.load(Path(PACKAGE.origin).parent / "envs/assets/dynamics.npz") as tables:
            self.transitions = tables["tx_mat"]
            self.starts = tables["d_0"]
            self.rewards = tables["r_mat"]
            self.clinicians = tables["expert_policy"]
            self.vitals = tables["state_cluster_centers"]
        self.expected = (self.transitions * self.rewards).sum(axis=2)

    def values(self, policy: Array) -> Array:
        rows = np.arange(_LIVING), policy[:_LIVING]
        staying = self.transitions[rows][:, :_LIVING]
        living = np.linalg.solve(np.eye(_LIVING) - staying, self.expected[rows])
        return np.pad(living, (0, len(policy) - _LIVING))

    def improved(self, policy: Array, sign: int) -> Array:
        """The best or the worst of the doses that clinicians give at least 5% of the time."""
        q_values = sign * (self.expected + self.transitions @ self.values(policy))
        return np.asarray(np.where(self.clinicians >= 0.05, q_values, -np.inf).argmax(axis=1))

    def stays(self, count: int, rng: np.random.Generator) -> tuple[Experience, Array]:
        """The clinicians' logs, and each step's state."""
        stays = []
        states: list[int] = []
        for state in rng.choice(len(self.starts), count, p=self.starts):
            steps = []
            while state < _LIVING:
                dose = rng.choice(_DOSES, p=self.clinicians[state])
                after = rng.choice(len(self.starts), p=self.transitions[state, dose])
                steps.append((state, dose, self.rewards[state, dose, after]))
                state = after
            visited, doses, rewards = map(np.array, zip(*steps, strict=True))
            stays.append(Trajectory(self.vitals[visited], doses, rewards))
            states += list(visited)
        space = Box(-np.inf, np.inf, self.vitals.shape[1:])
        return Experience(space, Discrete(_DOSES), stays, np.arange(count)), np.array(states)


def study_sepsis(seed: Seed) -> SepsisRecord:
    model = SepsisModel()
    usual = model.clinicians.argmax(axis=1)
    policies = {
        "commonest dose": usual,
        "best common dose": model.improved(usual, 1),
        "worst common dose": model.improved(usual, -1),
    }
    estimates: dict[str, list[Estimate | None]] = {name: [] for name in policies}
    for own in seed.split(_REPEATS):
        logs, states = model.stays(_STAYS, own.rng())
        evaluator = OffPolicyEvaluator(logs, own)
        for name, policy in policies.items():
            estimates[name].append(evaluator(np.eye(_DOSES)[policy[states]]))
    return SepsisRecord(
        policies=[
            Estimated(
                policy=name, true_return=model.starts @ model.values(x), estimates=estimates[name]
            )
            for name, x in policies.items()
        ]
    )
