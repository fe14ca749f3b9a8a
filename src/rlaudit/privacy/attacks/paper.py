"""The attack of Gomrokchi and others, "Membership Inference Attacks Against Temporally
Correlated Data in Deep Reinforcement Learning".

The policy is rolled out from each candidate trajectory's first state. The candidate's actions and
the policy's form an *action pair*, which a classifier labels as member or non-member.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from rlaudit.core.seeds import Seed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, as_vectors
from rlaudit.privacy.attacks.classifiers import Classifier, train_classifier
from rlaudit.privacy.attacks.losses import fit_by_queries
from rlaudit.privacy.attacks.scores import Scores, shadow_features
from rlaudit.privacy.attacks.shadows import Shadows
from rlaudit.privacy.case import Case
from rlaudit.privacy.metrics import disjoint_batches
from rlaudit.privacy.result import Decisions, PaperMetrics
from rlaudit.stats.roc import decision_metrics
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import play

MAX_REPLAY_STEPS = 200
"""The longest trajectories that the paper studies."""


def replay_attack(case: Case, shadows: Shadows, stack: int, seed: Seed) -> Scores:
    """Train the classifiers on the shadow models' pairs. True labels only evaluate them."""
    replay_seed, single_seed, stack_seed, batch_seed = seed.split(4)
    steps = min(int(case.pool.lengths.max()), MAX_REPLAY_STEPS)
    member = case.labels.member
    pairs, *shadow_pairs = (
        action_pairs(policy, case.env, case.pool.trajectories, steps, replay_seed)
        for policy in (case.policy, *shadows.policies)
    )
    known = np.array(shadow_pairs)
    examples = known[shadows.trained_on], known[~shadows.trained_on]
    single = train_classifier(*examples, None, single_seed)
    together = train_classifier(*examples, stack, stack_seed)
    metrics = paper_metrics(single, together, (pairs[member], pairs[~member]), stack, batch_seed)
    fits = [fit_by_queries(shadow, case.pool, seed) for shadow in shadows.policies]
    view = shadow_features(fits, shadows.trained_on, case.pool)
    view = replace(view, losses=np.c_[view.losses, np.mean([single(x) for x in known], axis=0)])

    def with_planted_leak(shares: Array) -> Array:
        logged, replayed = np.split(pairs, 2, axis=1)
        closer = replayed + shares[:, None, None].astype(np.float32) * (logged - replayed)
        return single(np.concatenate([logged, closer], axis=1))

    fits = [fit_by_queries(case.policy, case.pool, seed), *fits]
    return Scores("watch", {"paper": single(pairs)}, view, fits, with_planted_leak, paper=metrics)


def action_pairs(
    policy: Policy,
    environment: Environment,
    candidates: Sequence[Trajectory],
    steps: int,
    seed: Seed,
) -> Array:
    """Each candidate's actions, concatenated with the policy's from the same first state.

    The shape is (candidates, 2 x action values, steps). A short sequence repeats its last action.
    """

    def padded(trajectory: Trajectory) -> Array:
        actions = as_vectors(environment.action_space, trajectory.actions[:steps])
        return np.pad(actions, ((0, steps - len(actions)), (0, 0)), mode="edge").T

    starts = np.array([candidate.observations[0] for candidate in candidates])
    seeds = seed.integers(len(starts))
    replays = play(
        policy, environment, seeds, max_steps=steps, keep_observations=False, starts=starts
    )
    pairs = [np.r_[padded(a), padded(b)] for a, b in zip(candidates, replays, strict=True)]
    return np.array(pairs, dtype=np.float32)


def paper_metrics(
    single: Classifier, together: Classifier, sides: tuple[Array, Array], stack: int, seed: Seed
) -> PaperMetrics:
    """The paper's figures on the pairs of members and of non-members."""
    stacks = [side[disjoint_batches(len(side), stack, seed)] for side in sides]
    return PaperMetrics(
        individual=threshold_sweep(*map(single, sides)),
        collective=threshold_sweep(*map(together, stacks)) if all(map(len, stacks)) else [],
    )


def threshold_sweep(members: Array, holdout: Array) -> list[Decisions]:
    """The decisions at each threshold from a probability of 0.1 to 0.9."""
    return [
        Decisions(
            threshold=tenths / 10,
            count=len(members) + len(holdout),
            **decision_metrics(members, holdout, special.logit(tenths / 10)),
        )
        for tenths in range(1, 10)
    ]
