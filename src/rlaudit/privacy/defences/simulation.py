"""The part of the acceptance test that needs a simulator: fresh episodes, with disturbances."""

from dataclasses import dataclass
from functools import cached_property

from rlaudit.core.results import Check
from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.worlds.acceptance import run_acceptance_test
from rlaudit.worlds.baseline import Baseline, find_disturbance, measure_baseline
from rlaudit.worlds.disturbance import Disturbance
from rlaudit.worlds.environment import Environment

EPISODES_PER_BATCH = 20
"""Further batches are played while the result is in doubt."""


@dataclass(frozen=True, eq=False)
class SimulatorTest:
    original: Policy
    environment: Environment
    seed: Seed

    def run(self, defended: Policy) -> list[Check]:
        """Compares the return and the failure rate with the original's, from the same starts."""
        return run_acceptance_test(
            self.original,
            defended,
            self.environment,
            self._baseline,
            self._disturbance,
            EPISODES_PER_BATCH,
            self.seed.split(3)[2],
        ).checks

    @cached_property
    def _baseline(self) -> Baseline:
        return measure_baseline(self.original, self.environment, self.seed.split(3)[0])

    @cached_property
    def _disturbance(self) -> Disturbance:
        seed = self.seed.split(3)[1]
        return find_disturbance(self.original, self.environment, self._baseline, seed)[0]
