"""The experiments of Gomrokchi and others, under their split and under a random one."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from rlaudit.core.results import Frozen, Result
from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.privacy.attacks.classifiers import train_classifier
from rlaudit.privacy.attacks.paper import action_pairs, paper_metrics
from rlaudit.privacy.result import PaperMetrics
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.rollouts import returns_of
from rlaudit_studies.privacy.leaks import train_on
from rlaudit_studies.privacy.oracles import Oracle

SPLITS = ("another source", "random")
_BATCH = 50


@dataclass(frozen=True)
class Size:
    bcq_steps: int
    length: int
    studied_seeds: int
    """On how many seeds the settings are varied."""


class Variant(Frozen):
    name: str
    split: str
    metrics: PaperMetrics


class PaperRecord(Result):
    task: str
    returns: dict[str, float]
    """The target policy's return over whole episodes, by variant."""
    variants: list[Variant]


def study_paper(
    sources: tuple[Oracle, Oracle], size: Size, studies: bool, seed: Seed
) -> PaperRecord:
    """A BCQ target, and an attacker with a BCQ shadow on data of its own from the same oracles."""
    own_seed, other_seed, training_seed, play_seed, shuffle_seed, attack_seed = seed.split(6)
    environment = sources[0].environment()
    own = sources[0].log(700, size.length, environment, own_seed)
    other = sources[1].log(300, size.length, environment, other_seed)
    # For the target and then the shadow: members, and non-members under each of the splits.
    sets = [(own[:200], other[:200], own[200:400]), (own[400:600], other[200:], own[600:])]
    returns = {}

    def pairs_after(name: str, steps: int) -> list[list[Array]]:
        members = [groups[0] for groups in sets]
        policies = train_on(members, environment, Recipe("bcq", steps=steps), training_seed)
        returns[name] = returns_of(policies[0], environment, play_seed.integers(5)).mean()
        return [
            [action_pairs(policy, environment, group, size.length, play_seed) for group in groups]
            for policy, groups in zip(policies, sets, strict=True)
        ]

    def changed(change: Callable[[Array], Array]) -> list[list[Array]]:
        return [[change(group) for group in groups] for groups in pairs]

    pairs = pairs_after("as published", size.bcq_steps)
    plans = {"as published": (pairs, _BATCH), "blind": (changed(_without_policy), _BATCH)}
    if studies:
        rng = shuffle_seed.rng()
        early = size.bcq_steps // 30
        for steps in (size.length // 10, size.length // 2):
            plans[f"length {steps}"] = changed(itemgetter(np.s_[..., :steps])), _BATCH
        plans |= {f"batch {batch}": (pairs, batch) for batch in (5, 20)}
        plans["shuffled"] = changed(lambda group: _decorrelated(group, rng)), _BATCH
        plans[f"after {early} steps"] = pairs_after(f"after {early} steps", early), _BATCH

    variants = []
    for name, ((target, shadow), batch) in plans.items():
        for i, split in enumerate(SPLITS, start=1):
            single, together = (
                train_classifier(shadow[0], shadow[i], stack, attack_seed)
                for stack in (None, batch)
            )
            metrics = paper_metrics(single, together, (target[0], target[i]), batch, attack_seed)
            variants.append(Variant(name=name, split=split, metrics=metrics))
    return PaperRecord(task=sources[0].task, returns=returns, variants=variants)


def _without_policy(pairs: Array) -> Array:
    return pairs[:, : pairs.shape[1] // 2]


def _decorrelated(pairs: Array, rng: np.random.Generator) -> Array:
    """Each candidate assembled from actions drawn at random from all of its set."""
    logged, replayed = np.split(pairs, 2, axis=1)
    buffer = logged.swapaxes(1, 2).reshape(-1, logged.shape[1])
    drawn = buffer[rng.integers(len(buffer), size=(len(pairs), pairs.shape[2]))]
    return np.concatenate([drawn.swapaxes(1, 2), replayed], axis=1)
