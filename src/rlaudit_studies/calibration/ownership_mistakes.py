"""True copies that are given to `verify` and `lineage` with a mistake in the inputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlaudit import fingerprint, lineage, verify
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.references import ppo_recipe
from rlaudit.policies.edits import prune
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit
from rlaudit.training.ppo import train_ppo
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.ownership.clones import ROBOT, Recipe, clone, source_for
from rlaudit_studies.ownership.copies import add_noise, thief_states
from rlaudit_studies.ownership.mistakes import MISTAKES

_TASKS = ("CartPole-v1", "Pendulum-v1", ROBOT)
_PPO_STEPS = {"CartPole-v1": 30_000, "Pendulum-v1": 60_000}


@dataclass(frozen=True)
class Theft:
    """An owner, what it was trained from, and a pruned and a fine-tuned copy of it."""

    base: Network
    owner: Network
    copies: list[Network]
    states: Array
    env: str | None


def theft(task: str, seed: Seed) -> Theft:
    base_seed, state_seed, owner_seed, copy_seed = seed.split(4)
    if task == ROBOT:
        source = source_for(ROBOT, base_seed)
        states = source.record(state_seed)
        recipe = Recipe((64, 64), "relu", True, True, False, 2e-3)
        (base,) = clone(source, [states], recipe, base_seed)
    else:
        environment = open_environment(task)
        (base,) = train_ppo(environment, ppo_recipe(environment, _PPO_STEPS[task]), [base_seed])
        states = thief_states(base, environment, state_seed)
    owner = _trained_further(base, states, 200, owner_seed)
    copies = [
        prune(owner, 0.1),
        add_noise(_trained_further(owner, states, 10, copy_seed), 0.005, copy_seed),
    ]
    return Theft(base, owner, copies, states, None if task == ROBOT else task)


def _trained_further(policy: Network, states: Array, steps: int, seed: Seed) -> Network:
    """Fine-tuned on its own actions, from observations with a little noise."""
    noisy = states + seed.rng().normal(0, 0.3, states.shape) * states.std(axis=0)
    data = TrainingSet(noisy[None], policy.act(states)[None], np.ones((1, len(states))))
    return fit(policy, data, FitSettings(steps, 64, 5e-4), seed)


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    theft_seed, key_seed, mistake_seed = seed.split(3)
    case = theft(_TASKS[group_number(seed)], theft_seed)
    owner, base = case.owner, case.base
    states = None if case.env else case.states
    key = fingerprint(owner, case.env, states=states, seed=key_seed.integer())
    seeds = mistake_seed.split(len(MISTAKES))
    for number, (mistake, own_seed) in enumerate(zip(MISTAKES.values(), seeds, strict=True)):
        suspect = mistake(case.copies[(number + group_number(seed)) % 2], own_seed)
        yield case_of(verify(key, suspect, alpha=alpha), row="verify, a file")
        yield case_of(verify(key, suspect.act, alpha=alpha), row="verify, actions alone")
        yield case_of(lineage(owner, suspect, alpha=alpha), row="lineage")
        yield case_of(lineage(owner, suspect, base=base, alpha=alpha), row="lineage --base")

    wrong_log = np.roll(case.states, 1, axis=1) * 180 / np.pi
    wrong_key = fingerprint(owner, states=wrong_log, seed=key_seed.integer())
    later = _trained_further(owner, case.states, 100, mistake_seed)
    unrelated = add_noise(base, 100, mistake_seed)
    for copy in case.copies:
        for suspect_form in (copy, copy.act):
            yield case_of(verify(wrong_key, suspect_form, alpha=alpha), row="verify, wrong log")
        for wrong_base in (later, unrelated, copy, owner):
            result = lineage(owner, copy, base=wrong_base, alpha=alpha)
            yield case_of(result, row="lineage, wrong base")


FAMILIES = [
    Family(
        "ownership",
        "ownership-mistakes",
        "A true copy is given with the wrong normaliser, activation, order or scale, or is tested "
        "with the wrong log or base.",
        len(_TASKS),
        _spoiled,
        spoiled=True,
    )
]
