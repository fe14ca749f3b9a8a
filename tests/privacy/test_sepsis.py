"""The off-policy estimate against true returns, in the ICU-Sepsis model of real intensive care."""

import logging
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.privacy.defences.off_policy import OffPolicyEvaluator
from rlaudit.training.experience import Experience

PACKAGE = find_spec("icu_sepsis")
LIVING, DOSES = 713, 25
pytestmark = pytest.mark.skipif(PACKAGE is None, reason="needs the icu-sepsis package")


class Ward:
    def __init__(self):
        tables = np.load(Path(PACKAGE.origin).parent / "envs/assets/dynamics.npz")
        self.moves, self.starts = tables["tx_mat"], tables["d_0"]
        self.clinicians, self.vitals = tables["expert_policy"], tables["state_cluster_centers"]
        self.rewards = tables["r_mat"]
        self.expected = (self.moves * self.rewards).sum(axis=2)

    def values(self, policy):
        rows = np.arange(LIVING), policy[:LIVING]
        living = np.linalg.solve(np.eye(LIVING) - self.moves[rows][:, :LIVING], self.expected[rows])
        return np.r_[living, np.zeros(len(policy) - LIVING)]

    def improved(self, policy, sign):
        """The best or the worst of the doses that clinicians give at least 5% of the time."""
        worth = sign * (self.expected + self.moves @ self.values(policy))
        return np.where(self.clinicians >= 0.05, worth, -np.inf).argmax(axis=1)

    def stays(self, count, rng):
        """The logs, and each step's state."""
        stays, states = [], []
        for state in rng.choice(len(self.starts), count, p=self.starts):
            steps = []
            while state < LIVING:
                dose = rng.choice(DOSES, p=self.clinicians[state])
                after = rng.choice(len(self.starts), p=self.moves[state, dose])
                steps.append((state, dose, self.rewards[state, dose, after]))
                state = after
            visited, doses, rewards = map(np.array, zip(*steps, strict=True))
            stays.append(rlaudit.Trajectory(self.vitals[visited], doses, rewards))
            states += list(visited)
        space = Box(-np.inf, np.inf, self.vitals.shape[1:])
        return Experience(space, Discrete(DOSES), stays, np.arange(count)), np.array(states)


@pytest.mark.slow
def test_the_estimate_is_near_the_true_return():
    ward = Ward()
    usual = ward.clinicians.argmax(axis=1)
    policies = {
        "usual": usual,
        "better": ward.improved(usual, 1),
        "worse": ward.improved(usual, -1),
    }
    estimates = {name: [] for name in policies}
    for seed in Seed(1).split(10):
        logs, states = ward.stays(2500, seed.rng())
        evaluator = OffPolicyEvaluator(logs, seed)
        for name, policy in policies.items():
            estimates[name].append(evaluator(np.eye(DOSES)[policy[states]]))
    for name, policy in policies.items():
        truth, values = ward.starts @ ward.values(policy), [x.value for x in estimates[name]]
        covered = sum(x.interval[0] <= truth <= x.interval[1] for x in estimates[name])
        width = np.mean([np.ptp(x.interval) for x in estimates[name]]) / 2
        logging.info("%s: %.3f, %.3f ± %.3f, in %d", name, truth, np.mean(values), width, covered)
        assert abs(np.mean(values) - truth) < (0.05 if name == "worse" else 0.02)
