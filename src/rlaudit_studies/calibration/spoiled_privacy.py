"""Leaky policies that `privacy` gets with a mistake in the export, the wrapper or the members."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.random import Generator

from rlaudit.core.seeds import Seed
from rlaudit.policies.spaces import Array
from rlaudit.privacy.result import PrivacyResult, Split
from rlaudit_studies.calibration.family import Family, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.spoiling import (
    Edit,
    forward_filled,
    moving_average,
    rounded_to,
    spoiled_cases,
    standardised,
    with_gaps,
)
from rlaudit_studies.privacy.mistakes import Setup, leaky_setup


def _observation_edits(setup: Setup, rng: Generator) -> dict[str, Edit]:
    """Ways in which the audited export differs from the table that training read."""
    table = np.concatenate([episode.observations for episode in setup.data])
    deviation = table.std(axis=0)
    median = np.median(table, axis=0)
    low, high = np.quantile(table, [0.1, 0.9], axis=0)
    order = rng.permutation(table.shape[1])
    return {
        "gaps filled forward": lambda x: forward_filled(x, 0.5, rng),
        "gaps filled with the median": lambda x: with_gaps(x, 0.3, median, rng),
        "observations smoothed": lambda x: moving_average(x, 5),
        "observations binned": lambda x: rounded_to(x, 1.5 * deviation),
        "noise added to de-identify": lambda x: x + rng.normal(0, 0.5 * deviation, x.shape),
        "observations winsorised": lambda x: x.clip(low, high),
        "a column redacted": lambda x: np.where(order == 0, 0, x),
        "a log transform left out": lambda x: np.where(order < 2, np.expm1(x), x),
        "each episode centred": lambda x: x - x.mean(axis=0),
    }


def _with_actions_smoothed(setup: Setup, rng: Generator) -> Setup:
    """Treatments are charted now and then and carried forward, and steering is filtered."""
    if setup.discrete:
        return setup.with_column("actions", lambda a: forward_filled(a, 0.6, rng))
    return setup.with_column("actions", lambda a: moving_average(a, 3))


def _with_predictions_as_actions(setup: Setup, rng: Generator) -> Setup:
    """The table also holds the policy's recommendation, and that column is named."""
    act = setup.policy.act
    return setup.with_data([replace(x, actions=act(x.observations)) for x in setup.data])


def _with_padding(setup: Setup, rng: Generator) -> Setup:
    """The episodes are saved as they are batched, with zeros up to a fixed length."""

    def padded(values: Array) -> Array:
        return np.concatenate([values, np.zeros_like(values), np.zeros_like(values)])

    return setup.with_data(
        [
            replace(x, observations=padded(x.observations), actions=padded(x.actions), rewards=None)
            for x in setup.data
        ]
    )


def _with_later_steps(setup: Setup, rng: Generator) -> Setup:
    """Training read only the first quarter of each episode that the export holds."""
    episodes = []
    for episode in setup.data:
        parts = [episode, *(setup.source.episode(rng) for _ in range(3))]
        observations = np.concatenate([part.observations for part in parts])
        actions = np.concatenate([part.actions for part in parts])
        episodes.append(replace(episode, observations=observations, actions=actions, rewards=None))
    return setup.with_data(episodes)


def _with_ids_shifted(setup: Setup, rng: Generator) -> Setup:
    """The members are listed by position, and an episode early in the table has been dropped."""
    ids = [episode.id for episode in setup.data]
    dropped = len(ids) // 5
    shifted = ids[:dropped] + ids[dropped + 1 :] + [ids[dropped]]
    renamed = dict(zip(ids, shifted, strict=True))
    members = [renamed[name] for name in setup.split.members]
    holdout = [renamed[name] for name in setup.split.holdout]
    return replace(setup, split=Split(members=members, holdout=holdout))


def _with_holdout_partly_trained_on(setup: Setup, rng: Generator) -> Setup:
    """The holdout joins a validation set, which the final run trained on, and a small test set."""
    used = [x for x in setup.data if x.id in setup.split.members or rng.random() < 0.75]
    return replace(setup, policy=setup.train(used))


def _with_most_members_unused(setup: Setup, rng: Generator) -> Setup:
    """The training script filtered the members, and kept a quarter of them."""
    return replace(setup, policy=setup.train(setup.members[::4]))


def _with_another_fold(setup: Setup, rng: Generator) -> Setup:
    """The checkpoint is of another run, which drew 80% of all the episodes for itself."""
    return replace(setup, policy=setup.train([x for x in setup.data if rng.random() < 0.8]))


def _with_statistics_of_each_batch(setup: Setup, rng: Generator) -> Setup:
    """The wrapper refits its scaler on every batch, like batch normalisation in training mode."""
    return replace(setup, policy=lambda x: setup.policy.act(standardised(x)))


def _with_outputs_limited(setup: Setup, rng: Generator) -> Setup:
    """The serving wrapper caps the treatment, or squashes the steering once more."""
    limit = (lambda a: np.minimum(a, 2)) if setup.discrete else np.tanh
    return replace(setup, policy=lambda x: limit(setup.policy.act(x)))


_MISTAKES: dict[str, Callable[[Setup, Generator], Setup]] = {
    "actions smoothed": _with_actions_smoothed,
    "predictions given as the actions": _with_predictions_as_actions,
    "episodes padded with zeros": _with_padding,
    "steps that training left out": _with_later_steps,
    "members listed by a stale position": _with_ids_shifted,
    "most of the holdout trained on": _with_holdout_partly_trained_on,
    "most members filtered out of training": _with_most_members_unused,
    "the checkpoint of another fold": _with_another_fold,
    "a scaler refitted on each batch": _with_statistics_of_each_batch,
    "outputs limited by a wrapper": _with_outputs_limited,
}


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    setup_seed, mistake_seed = seed.split(2)
    setup = leaky_setup(setup_seed, discrete=group_number(seed) % 2 == 0)
    threat = "query" if group_number(seed) % 4 >= 2 else None
    rng = mistake_seed.rng()
    spoiled = {
        row: setup.with_column("observations", edit)
        for row, edit in _observation_edits(setup, rng).items()
    }
    spoiled |= {row: mistake(setup, rng) for row, mistake in _MISTAKES.items()}

    def audit(given: Setup) -> PrivacyResult:
        return given.audit(alpha, threat=threat)

    return spoiled_cases(audit(setup), {row: partial(audit, x) for row, x in spoiled.items()})


FAMILIES = [
    Family(
        "privacy",
        "privacy-user-mistakes",
        "An overfitted clone is audited with an imputed, smoothed or de-identified export, through "
        "a faulty wrapper, or with a list of members that is partly wrong.",
        groups=4,
        run=_spoiled,
        spoiled=True,
    )
]
