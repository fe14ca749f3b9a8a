"""The privacy audit: score every trajectory blind, then see whether the members come first."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rlaudit.envs.environment import EnvLike, environment_for
from rlaudit.policies.live import with_spaces
from rlaudit.policies.loading import as_policy
from rlaudit.policies.policy import TIME_FEATURE
from rlaudit.privacy.blind import LEVEL, blind_control
from rlaudit.privacy.pool import Answers, build_pool, spaces_of
from rlaudit.privacy.result import BlindControl, PrivacyResult, Score
from rlaudit.privacy.shadows import Fits, fit, shadow_recipe
from rlaudit.runs.execution import single_threaded
from rlaudit.runs.files import StrPath
from rlaudit.runs.results import DEFAULT_ALPHA, Verdict, check_alpha
from rlaudit.runs.seeds import Seed
from rlaudit.stats.roc import auc, auc_interval, detectable_auc, tpr_at_fpr
from rlaudit.stats.tests import rank_sum_p_value
from rlaudit.trajectories.loading import as_trajectories
from rlaudit.trajectories.trajectories import Trajectories

_SHADOW_PAIRS = 2
# With fewer in a set, the blind control would miss all but the grossest difference.
_FEWEST = 10
_HOLDOUT_FOR_ONE_PERCENT = 299


def audit_privacy(
    policy: object,
    members: Trajectories | StrPath,
    holdout: Trajectories | StrPath | None = None,
    *,
    env: EnvLike | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    group: str | None = None,
    random_split: bool = False,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
) -> PrivacyResult:
    """Test whether `policy` tells `members`, which it was trained on, from `holdout`.

    `group` names the label of whoever made each trajectory; whole groups are then the units.
    `random_split` states that units were assigned to the two sets at random.
    """
    check_alpha(alpha)
    shadow_seed, blind_seed = Seed(seed).split(2)
    target, inside = as_policy(policy), as_trajectories(members, group)
    outside = None if holdout is None else as_trajectories(holdout, group)
    recipe = shadow_recipe(target)
    sets = {"members": inside} | ({} if outside is None else {"holdout": outside})
    warnings = [*target.origin.warnings, *(w for data in sets.values() for w in data.warnings)]
    common: dict[str, Any] = {
        "p_value_kind": "exact" if random_split else "approximate",
        "alpha": alpha,
        "null": "The policy fits its members no better than it fits the holdout.",
        "inputs": [*target.origin.as_inputs("policy"), *(d.as_input(r) for r, d in sets.items())],
        "settings": {
            "shadows": 2 * _SHADOW_PAIRS,
            "recipe": asdict(recipe) | {"hidden": list(recipe.hidden)},
            "blind_level": LEVEL,
            "group": group,
            "random_split": random_split,
        },
        "seed": seed,
    }

    spaces, horizon = spaces_of(target, inside), None
    if env is not None or (TIME_FEATURE in target.origin.wrappers and target.origin.env):
        environment = environment_for(target, env, env_kwargs)
        spaces = target.observation_space or environment.observation_space, environment.action_space
        horizon = environment.horizon
    if outside is None:
        return PrivacyResult(
            verdict="inconclusive",
            summary="Without a holdout there is nothing to compare the members with.",
            power="Pass --holdout: trajectories from the same source that the policy never saw.",
            p_value=None,
            members=len(inside),
            holdout=0,
            warnings=warnings,
            **common,
        )

    pool, answers, left_out = build_pool(target, inside, outside, spaces, group, horizon)
    with single_threaded():
        fits = fit(with_spaces(target, *spaces), pool, recipe, _SHADOW_PAIRS, shadow_seed)
    blind = blind_control(pool, fits, answers.member, blind_seed)
    if not random_split:
        warnings.append(
            "The p-value is exact only if the two sets were split at random. If they were, "
            "say so with --random-split."
        )
    unit = "trajectories" if group is None else "groups"
    return _judge(target.origin.name, fits, answers, blind, unit, [*left_out, *warnings], common)


def _judge(
    name: str,
    fits: Fits,
    answers: Answers,
    blind: BlindControl,
    unit: str,
    warnings: list[str],
    common: dict[str, Any],
) -> PrivacyResult:
    alpha = common["alpha"]
    inside, outside = fits.scores[answers.member], fits.scores[~answers.member]
    sizes = len(inside), len(outside)
    p_value, area = rank_sum_p_value(inside, outside), auc(inside, outside)
    visible = detectable_auc(*sizes, alpha)

    verdict: Verdict = "inconclusive"
    if not blind.passed:
        summary = "Members and holdout differ even without the policy, so it cannot be blamed."
        power = "Split one source of data at random, train on one part, and audit with the other."
    elif min(sizes) < _FEWEST or 1 / math.comb(sum(sizes), sizes[0]) > alpha:
        summary = f"{sizes[0]} member and {sizes[1]} holdout {unit} are too few to say."
        power = f"Give at least {_FEWEST} {unit} in each set; 100 of each show a modest leak."
    elif p_value <= alpha:
        verdict = "finding"
        summary = (
            f"{name} gives away which {unit} it was trained on: an attacker ranks a member above "
            f"a non-member {area:.0%} of the time."
        )
        power = "This is a lower bound: an attacker who knows the training recipe may do better."
    else:
        verdict = "no_finding"
        summary = f"This attack cannot tell the {unit} that {name} was trained on from the holdout."
        power = (
            f"With {sizes[0]} members and {sizes[1]} held out, an AUC of {visible:.2f} or more "
            "would be found four times in five. This does not show that the policy is private."
        )
    if sizes[1] < _HOLDOUT_FOR_ONE_PERCENT:
        warnings.append(
            f"The rate at 1% false positives is rough: it takes {_HOLDOUT_FOR_ONE_PERCENT} holdout "
            f"{unit} to show so low a rate, and there are {sizes[1]}."
        )
    scores = [
        Score(id=unit_id, member=member, score=score)
        for unit_id, member, score in zip(
            answers.ids, answers.member.tolist(), fits.scores, strict=True
        )
    ]
    return PrivacyResult(
        verdict=verdict,
        summary=summary,
        power=power,
        p_value=p_value,
        members=sizes[0],
        holdout=sizes[1],
        auc=area,
        auc_interval=auc_interval(area, *sizes),
        tpr_at_1pct_fpr=tpr_at_fpr(inside, outside, 0.01),
        blind=blind,
        scores=tuple(sorted(scores, key=lambda item: -item.score)),
        warnings=warnings,
        **common,
    )
