"""The tuned constants of the checks of `trace`. None of them affects a p-value."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SlotThresholds:
    """What every kind of trace shares."""

    max_free_slot_p_value: float = 1e-5
    """A match with a slot that has no licensee is a finding only below this."""
    near_miss_level: float = 0.005
    """The chance that an innocent suspect is withheld because a licensee's slot scores highly."""


@dataclass(frozen=True)
class TraceThresholds(SlotThresholds):
    """Disagreement with the unmarked policy is 1 - r^2, or the share of choices that differ.

    A copy with a full-strength watermark has about 0.003, or 0.1 of its choices.
    """

    max_confirming_disagreement: float = 0.02
    """Up to this, the agreement itself shows that the inputs are the policy's own."""
    max_similar_disagreement: float = 0.25
    """Up to this, a suspect may be a copy with errors, so trial watermarks must survive them."""
    max_similar_choice_disagreement: float = 0.2
    """The same, for a log of discrete actions."""
    min_systematic_share: float = 0.3
    """The disagreement counts as noise unless the observations predict this share of it."""
    max_exact_repeat_error: float = 1e-4
    """A queried suspect whose actions change less than this on repetition has no noise."""
    max_repeat_error: float = 0.1
    """One whose actions change more than this is not a fixed function of its observations."""
    max_noise_disagreement: float = 0.7
    """Above this, noisy actions are taken to be unrelated to the observations."""
    max_noise_choice_disagreement: float = 0.35
    """The same, for discrete actions."""
    max_range_excess: float = 2.0
    """How far a column's typical value may lie outside the key's range, in widths of that range."""
    max_deviation_ratio: float = 30.0
    """Between a column's standard deviations in the log and in the key. Degrees give 57."""
    max_slope_ratio: float = 1.6
    """Between the slopes of a relation, such as of position to velocity, in the log and the key."""
    min_relation_fit: float = 0.45
    """The r^2 that such a relation must keep in the log."""
    max_roughness_ratio: float = 1.5
    """For a recurrent policy, between the typical step-to-step changes in the log and the key."""
    max_same_action_distance: float = 0.2
    """Actions are distributed like the owner's if their median `Profile` distance is below this."""
    max_same_observation_distance: float = 0.17
    """The same for observations, if there are at least `min_motion_columns`."""
    min_motion_steps: int = 300
    """A shorter log cannot show how the system moves."""
    min_motion_columns: int = 8
    """With fewer observations, independent policies often move alike."""
    max_explained_ratio: float = 0.25
    """A change to the inputs explains the disagreement only if it cuts it to this share."""
    max_zero_error: float = 0.005
    """In deviations of an action: how closely a copy repeats its action on one observation."""
    min_task_progress: float = 0.2
    """The share of the way from random play's return to the owner's that a suspect must get."""
    min_watermark_fit: float = 0.7
    """A code must explain this share of a systematic difference, for it to resemble a watermark."""
    min_weak_direction_power: float = 0.25
    """That code must also have this share of its power in the weaker half of the basis."""
    min_clear_weak_direction_power: float = 0.42
    """The same, if discrete actions differ much less than this key's watermark makes them."""
    max_watermark_disagreement: float = 0.25
    """A larger disagreement is never taken for a watermark."""
    max_preparation_share: float = 0.3
    """Reinitialising redundant units causes at most this share of a watermark's disagreement."""
    min_related_weight_cosine: float = 0.7
    """Above this, a file's weights derive from the owner's."""
    max_rounding_change: float = 0.02
    """A median change of the weights up to this share is rounding or quantisation."""
    near_miss_margin: float = 3.0
    """Trial watermarks that only nearly match must beat that level by this factor."""
