"""The attack of Gomrokchi and others, "Membership Inference Attacks Against Temporally
Correlated Data in Deep Reinforcement Learning": replay each candidate, and classify the pair."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.privacy.attacks.classifiers import Classifier
from rlaudit.privacy.result import Decisions, PaperMetrics
from rlaudit.privacy.review import disjoint_batches
from rlaudit.stats.roc import decision_metrics
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import play

LONGEST = 200


def action_pairs(
    policy: Policy,
    environment: Environment,
    candidates: Sequence[Trajectory],
    steps: int,
    seed: Seed,
) -> Array:
    """Each candidate's actions above the policy's from the same first state.

    The shape is (candidates, 2 x action values, steps). A short sequence repeats its last action.
    """

    def padded(trajectory: Trajectory) -> Array:
        actions = as_vectors(environment.action_space, trajectory.actions[:steps])
        return np.pad(actions, ((0, steps - len(actions)), (0, 0)), mode="edge").T

    starts = np.array([candidate.observations[0] for candidate in candidates])
    seeds = seed.integers(len(starts))
    replays = play(policy, environment, seeds, max_steps=steps, observed=False, starts=starts)
    pairs = [np.r_[padded(a), padded(b)] for a, b in zip(candidates, replays, strict=True)]
    return np.array(pairs, dtype=np.float32)


def paper_metrics(
    single: Classifier, together: Classifier, sides: tuple[Array, Array], stack: int, seed: Seed
) -> PaperMetrics:
    """The paper's figures on the pairs of members and of non-members."""
    stacks = [side[disjoint_batches(len(side), stack, seed)] for side in sides]
    return PaperMetrics(
        individual=sweep(*map(single, sides)),
        collective=sweep(*map(together, stacks)) if all(map(len, stacks)) else [],
    )


def sweep(inside: Array, outside: Array) -> list[Decisions]:
    """At probabilities from 0.1 to 0.9."""
    return [
        Decisions(
            threshold=tenths / 10,
            count=len(inside) + len(outside),
            **decision_metrics(inside, outside, special.logit(tenths / 10)),
        )
        for tenths in range(1, 10)
    ]
