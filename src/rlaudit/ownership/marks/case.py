"""One suspect under one key, with the measurements that the checks of `trace` read.

Each measurement is made when it is first needed, so a finding costs none of them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import progress
from rlaudit.ownership.lineage.alignment import align
from rlaudit.ownership.lineage.layers import layers_of
from rlaudit.ownership.marks import residuals
from rlaudit.ownership.marks.estimation import OwnerResponse
from rlaudit.ownership.marks.evidence import REPEATED_QUERIES, Evidence, query_actions
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.key_folder import KeyVersion
from rlaudit.ownership.marks.positive_control import PositiveControl
from rlaudit.ownership.marks.result import CodeName
from rlaudit.ownership.marks.thresholds import TraceThresholds
from rlaudit.ownership.marks.trace_result import SlotMatch, UserCode
from rlaudit.ownership.marks.transitions import Transitions
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, is_image
from rlaudit.worlds.environment import environment_for
from rlaudit.worlds.rollouts import random_policy, returns_of

TASK_EPISODES = 4
TASK_STEPS = 400
"""How many episodes a queried suspect plays to show that it was loaded correctly, and how long."""


@dataclass(frozen=True, eq=False)
class TraceCase:
    version: KeyVersion[MarkKey]
    evidence: Evidence
    matches: Sequence[SlotMatch]
    """The matches under this key, except those that a later version inherited."""
    level: float
    """The uncorrected p-value that names a slot."""
    user_code: UserCode | None
    commitment_checked: bool
    inheriting_keys: Sequence[str]
    """The other keys whose unmarked policy carries a matched watermark."""
    thresholds: TraceThresholds
    seed: Seed

    @property
    def key(self) -> MarkKey:
        return self.version.key

    @property
    def owner(self) -> Network:
        return self.key.design.head.network

    @property
    def estimates(self) -> Mapping[CodeName, Array]:
        return self.evidence.estimates

    @property
    def is_log(self) -> bool:
        return self.evidence.kind == "log"

    @property
    def continuous(self) -> bool:
        return self.evidence.behaviour.response.continuous

    @cached_property
    def disagreement(self) -> float:
        """How far the suspect's actions are from the owner's; see `residuals.disagreement`."""
        ordinary = self.evidence.ordinary
        predicted = ordinary.response.actions
        return float(residuals.disagreement(predicted, ordinary.actions, self.continuous))

    @property
    def copy_disagreement(self) -> float:
        """About the disagreement that the key's strongest copy has with the owner."""
        scale = max((copy.scale for copy in self.version.copies), default=1.0)
        strength = scale * self.key.terms.strength
        return strength**2 if self.continuous else strength

    @cached_property
    def systematic_share(self) -> float:
        return residuals.systematic_share(self.evidence.ordinary)

    @cached_property
    def repeat_error(self) -> float:
        """How much a queried suspect's actions change when it is queried again in a smaller batch.

        It is relative to the actions' standard deviation, or the share of choices that change.
        """
        suspect = self.evidence.suspect
        assert isinstance(suspect, Policy)
        observations = self.evidence.ordinary.observations[:REPEATED_QUERIES]
        episodes = np.array_split(observations, 5)
        together, again = query_actions(suspect, episodes), query_actions(suspect, episodes[3:])
        change = again - together[-len(again) :]
        if not self.continuous:
            return float((change != 0).mean())
        return float(np.sqrt(np.square(change).mean() / (together.var(axis=0).mean() + 1e-12)))

    @cached_property
    def is_noisy(self) -> bool:
        """Whether the disagreement looks like noise, rather than like a different policy."""
        if not self.is_log and self.repeat_error <= self.thresholds.max_exact_repeat_error:
            return False
        return self.systematic_share < self.thresholds.min_systematic_share

    @cached_property
    def is_different_policy(self) -> bool:
        """Whether the suspect differs from the owner by far more than noise or a slight mistake."""
        if self.continuous:
            limit = self.thresholds.max_similar_disagreement
        else:
            # Queries have no logging errors, and the search finds other mistakes in their inputs.
            limit = self.thresholds.max_similar_choice_disagreement if self.is_log else 0.0
        return self.disagreement > limit and not self.is_noisy

    @cached_property
    def trials(self) -> PositiveControl:
        weakest = min((copy.scale for copy in self.version.copies), default=1.0)
        return PositiveControl(weakest, self.level, self.seed.integer())

    @cached_property
    def trial_errors(self) -> Array:
        """The errors that are added to the actions of the trial watermarks.

        A suspect that resembles the owner may be a copy with errors, so its own are used. A
        different policy is no copy, and the question is only whether so many steps would show one.
        """
        behaviour = self.evidence.behaviour
        errors = behaviour.actions - behaviour.response.actions
        if self.is_different_policy:
            return np.asarray(0 * errors)
        if self.continuous or not self.is_log or not self.disagreement:
            return np.asarray(errors)
        # If this is a copy, its own watermark changed many of these choices, and the trial takes
        # that watermark's place. Independent shifts of the logits add in quadrature.
        own_share = self.trials.scale * self.key.terms.strength / self.disagreement
        kept_share = np.sqrt(max(0.0, 1 - own_share**2))
        return np.asarray(errors * (self.seed.rng().random(errors.shape) < kept_share))

    @cached_property
    def ordinary_response(self) -> OwnerResponse:
        design = self.key.design
        return OwnerResponse.on(design.head, design.bases["behaviour"], design.states)

    @cached_property
    def trials_found_in_actions(self) -> bool:
        progress("Testing whether trial watermarks are detected")
        response = self.evidence.behaviour.response
        if self.trials.found_in_actions(response, self.trial_errors):
            return True
        if not (self.is_log and self.is_different_policy):
            return False
        # Another policy may avoid the states that show a watermark. A copy would not have.
        usual = self.ordinary_response[: len(response)]
        return self.trials.found_in_actions(usual, self.trial_errors[: len(usual)])

    @cached_property
    def trials_nearly_match(self) -> bool:
        """Whether a copy with these errors would at least have been withheld as a near match.

        This weaker control is only for systematic errors, which no longer log would remove.
        """
        if self.is_noisy or self.is_different_policy or not self.version.copies:
            return False
        limits = self.thresholds
        level = limits.near_miss_level / len(self.version.copies) / limits.near_miss_margin
        trials = replace(self.trials, p_value=level)
        return trials.found_in_actions(self.evidence.behaviour.response, self.trial_errors)

    @cached_property
    def trials_found_in_weights(self) -> bool:
        return self.trials.found_in_weights(self.key)

    @cached_property
    def steps_needed(self) -> int | None:
        """About how long a log like this one must be. None if no length would do."""
        logged = self.evidence.behaviour.response
        enough = self.trials_found_in_actions
        if not (self.is_different_policy or self.is_noisy):
            return len(logged) if enough else None  # More steps do not average such errors out.
        steps = self.trials.steps_needed(
            logged, self.trial_errors, self.ordinary_response, beyond=0 if enough else len(logged)
        )
        return min(steps or len(logged), len(logged)) if enough else steps

    @cached_property
    def inputs_are_confirmed(self) -> bool:
        """Whether the owner predicts the actions so well that no mistake could hide a watermark."""
        if self.disagreement > self.thresholds.max_confirming_disagreement:
            return False
        return bool(self.matches) or (not self.is_different_policy and self.trials_found_in_actions)

    @cached_property
    def transitions(self) -> Transitions:
        return Transitions.of(self.evidence.ordinary.steps)

    @cached_property
    def owner_transitions(self) -> Transitions:
        return Transitions.of_owner(self.key.design)

    @cached_property
    def weight_similarity(self) -> tuple[float, float]:
        """Compare the owner's weights with those that a suspect of the same shape has not pruned.

        Returns:
            The cosine between their weights in the largest layer, and the median change of a
            weight in the layer that changed most, as a share of that layer's typical weight.
        """
        suspect = self.evidence.suspect
        assert isinstance(suspect, Network)
        ours = layers_of(self.owner, like=self.owner)
        layers = zip(ours, align(ours, layers_of(suspect, like=self.owner)), strict=True)
        pairs = [(a.matrix[b.matrix != 0], b.matrix[b.matrix != 0]) for a, b in layers]
        pairs = [(original, other) for original, other in pairs if original.any()]
        if not pairs:
            return 0.0, 1.0
        change = max(
            np.median(np.abs(other - original)) / np.abs(original).mean()
            for original, other in pairs
        )
        original, other = max(pairs, key=lambda pair: pair[0].size)
        return float(original @ other / (np.linalg.norm(original) * np.linalg.norm(other))), float(
            change
        )

    @cached_property
    def task_returns(self) -> tuple[float, float, float] | None:
        """The mean returns of random play, the suspect and the owner, if the key names a task."""
        suspect = self.evidence.suspect
        assert isinstance(suspect, Policy)
        if self.owner.origin.env is None or is_image(self.owner.observation_space):
            return None
        progress("Checking that the suspect performs the task")
        start_seed, random_seed = self.seed.split(2)
        starts = start_seed.integers(TASK_EPISODES)
        try:
            environment = environment_for(self.owner)
            random_return, theirs, ours = (
                float(returns_of(policy, environment, starts, TASK_STEPS).mean())
                for policy in (random_policy(environment, random_seed), suspect, self.owner)
            )
        except InputError:  # The simulator is not installed here, or the queries have run out.
            return None
        return random_return, theirs, ours
