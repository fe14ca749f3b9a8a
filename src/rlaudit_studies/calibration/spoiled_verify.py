"""Copies that `verify` gets behind a faulty wrapper, or with a wrong key, reference or base."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from rlaudit import fingerprint, verify
from rlaudit.core.seeds import Seed
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit_studies.calibration.family import Family, group_number
from rlaudit_studies.calibration.ownership_mistakes import theft
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.spoiling import (
    SENTINEL,
    Audit,
    Edit,
    rounded_to,
    spoiled_cases,
    standardised,
    with_gaps,
)
from rlaudit_studies.ownership.clones import ROBOT
from rlaudit_studies.ownership.copies import quantise

TASKS = ("CartPole-v1", "Pendulum-v1", ROBOT)


def _smoothing(act: Edit, continuous: bool) -> Edit:
    """A controller that filters or holds its commands, and takes each row for the next step."""

    def smoothed(observations: Array) -> Array:
        actions = act(observations)
        if not continuous:
            return np.asarray(actions[np.arange(len(actions)) // 4 * 4])
        for t in range(1, len(actions)):
            actions[t] = 0.7 * actions[t - 1] + 0.3 * actions[t]
        return actions

    return smoothed


def _wrappers(copy: Network, states: Array, rng: Generator) -> dict[str, Edit]:
    act, continuous = copy.act, isinstance(copy.action_space, Box)
    mean, deviation = states.mean(axis=0), states.std(axis=0)
    last = np.arange(states.shape[1]) == states.shape[1] - 1

    def with_fallback(observations: Array) -> Array:
        actions = act(observations)
        actions[(np.abs(observations - mean) > 3 * deviation).any(axis=1)] = 0
        return actions

    wrappers: dict[str, Edit] = {
        "inputs normalised twice": lambda x: act((x - mean) / deviation),
        "a scaler refitted on each batch": lambda x: act(standardised(x)),
        "inputs cast to integers": lambda x: act(np.trunc(x)),
        "inputs rounded by a cache": lambda x: act(rounded_to(x, deviation / 2)),
        "an input left at zero": lambda x: act(np.where(last, 0, x)),
        "an input with another zero point": lambda x: act(x + last * deviation),
        "sensor noise left on": lambda x: act(x + rng.normal(0, 0.3 * deviation, x.shape)),
        "answers out of order": lambda x: rng.permutation(act(x)),
        "actions filtered across a batch": _smoothing(act, continuous),
        "a default action for unusual inputs": with_fallback,
    }
    if continuous:
        spread = act(states).std(axis=0)
        wrappers |= {
            "actions rounded": lambda x: rounded_to(act(x), spread / 2),
            "actions clipped to narrower bounds": lambda x: act(x).clip(-spread / 2, spread / 2),
        }
    return wrappers


def _key_logs(states: Array, rng: Generator) -> dict[str, Array]:
    """Unsuitable logs from which the owner makes the key."""
    calmest = np.argsort(np.square(standardised(states - np.median(states, axis=0))).sum(axis=1))
    return {
        "a key from a log with sentinels": with_gaps(states, 0.005, SENTINEL, rng),
        "a key from a log of calm running": states[calmest[: len(states) // 20]],
    }


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    theft_seed, key_seed, mistake_seed = seed.split(3)
    case = theft(TASKS[group_number(seed)], theft_seed)
    owner, rng = case.owner, mistake_seed.rng()
    make_key = partial(fingerprint, owner, seed=key_seed.integer())
    key = make_key(case.env, states=None if case.env else case.states)
    test: Callable[..., Audit] = partial(partial, verify, alpha=alpha, seed=key_seed.integer())
    # The most changed copy that the key finds is the hardest case that counts.
    pruned, tuned = case.copies
    found = (x for x in (tuned, pruned) if test(key, x.act)().verdict == "finding")
    copy = next(found, owner)
    other = tuned if copy is pruned else pruned

    def with_key_from(log: Array) -> Audit:
        return lambda: test(make_key(states=log), copy.act)()

    mistakes = {row: test(key, x) for row, x in _wrappers(copy, case.states, rng).items()}
    mistakes |= {row: with_key_from(x) for row, x in _key_logs(case.states, rng).items()}
    mistakes |= {
        "another copy among the references": test(key, copy.act, references=[other]),
        "the owner's export among the references": test(
            key, copy.act, references=[quantise(owner)]
        ),
        "an earlier checkpoint among the references": test(key, copy.act, references=[case.base]),
        "the owner's export as the base": test(key, copy.act, base=quantise(owner)),
    }
    return spoiled_cases(test(key, copy.act)(), mistakes)


FAMILIES = [
    Family(
        "ownership",
        "verify-user-mistakes",
        "A true copy answers through a faulty wrapper, or is tested with a key from an unsuitable "
        "log, or with a relative of the owner as a reference or base.",
        groups=len(TASKS),
        run=_spoiled,
        spoiled=True,
    )
]
