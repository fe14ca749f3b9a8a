"""Families for `lineage`: policies that share the owner's start, and real copies among them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import torch

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import prune, with_weights
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import unbounded
from rlaudit.policies.stack import Stack
from rlaudit.training.fine_tuning import FitSettings, TrainingSet, fit
from rlaudit.training.ppo import improve, train_ppo
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import Environment, open_environment
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.ownership.copies import add_noise, disguise, quantise

_TASKS = ("CartPole-v1", "Acrobot-v1", "CartPole-v1", "Pendulum-v1")
_SIBLINGS, _USUAL_RATE = 4, 3e-4
_EXPORTS: tuple[Callable[[Network], Network], ...] = (
    lambda policy: with_weights(policy, lambda w: w.half().float(), "in float16"),
    lambda policy: with_weights(policy, lambda w: w.bfloat16().float(), "in bfloat16"),
    quantise,
)


def _fine_tuned(
    starts: Sequence[Network], environment: Environment, steps: int, rate: float, seed: Seed
) -> list[Network]:
    """Each of `starts` after more PPO, as one stack. They share their observation statistics."""
    layers = list(zip(*([x.tensors for x in p.nodes if x.units] for p in starts), strict=True))
    weights = (torch.stack([x["weight"].T for x in layer]).contiguous() for layer in layers)
    biases = (torch.stack([x["bias"][None] for x in layer]) for layer in layers)
    stack = Stack(tuple(weights), tuple(biases), starts[0].hidden_layers()[1])
    for tensor in stack.parameters():
        tensor.requires_grad_()
    settings = PPOSettings(steps, learning_rate=rate, critic_head_start=2)
    improve(stack, environment, settings, seed.split(len(starts)), normalizer=starts[0].normalizer)
    return [replace(start, nodes=stack.finished().nodes(k)) for k, start in enumerate(starts)]


def _cases(
    base: Network,
    owners: Sequence[Network],
    copies: dict[str, list[Network]],
    alpha: float,
    seed: Seed,
) -> list[Case]:
    """Each owner against the others, and against its own copies. All have their units reordered."""

    def case(owner: Network, suspect: Network, row: str) -> Case:
        result = rlaudit.lineage(owner, disguise(suspect, seed), base=base, alpha=alpha)
        return case_of(result, row=row, guilty=bool(row))

    innocent = [case(owner, other, "") for owner, other in permutations(owners, 2)]
    guilty = [
        case(owner, copy, f"lineage --base, {kind}")
        for kind, made in copies.items()
        for owner, copy in zip(owners, made, strict=False)
    ]
    return innocent + guilty


def _edited(owners: Sequence[Network], seed: Seed) -> dict[str, list[Network]]:
    edited = [prune(owners[0], 0.25), quantise(owners[1]), add_noise(owners[2], 0.02, seed)]
    return {"pruned, quantised or noised": edited}


def _one_checkpoint(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    base_seed, short_seed, long_seed, copy_seed = seed.split(4)
    environment = open_environment(_TASKS[group_number(seed) % len(_TASKS)])
    base = train_ppo(environment, PPOSettings(10_000), [base_seed])[0]
    owners = [
        *_fine_tuned([base] * 2, environment, 10_000, _USUAL_RATE, short_seed),
        *_fine_tuned([base] * 2, environment, 20_000, 1e-3, long_seed),
    ]
    copies = {"fine-tuned": _fine_tuned(owners, environment, 10_000, _USUAL_RATE, copy_seed)}
    return _cases(base, owners, copies | _edited(owners, copy_seed), alpha, copy_seed)


def _one_seed(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    start_seed, training_seed, copy_seed = seed.split(3)
    environment = open_environment("CartPole-v1")
    start = train_ppo(environment, PPOSettings(1, learning_rate=0), [start_seed])[0]
    owners = _fine_tuned([start] * _SIBLINGS, environment, 30_000, 1e-3, training_seed)
    serious = _fine_tuned(owners, environment, 100_000, _USUAL_RATE, copy_seed)
    return _cases(start, owners, {"fine-tuned for 100,000 steps": serious}, alpha, copy_seed)


def _one_data_set(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    base_seed, teacher_seed, data_seed, training_seed = seed.split(4)
    environment = open_environment("Pendulum-v1")
    base, teacher = (
        Network(
            environment.observation_space,
            environment.action_space,
            Stack.random([3, 64, 64, 1], "relu", [own]).finished(scale).nodes(0),
        )
        for own, scale in ((base_seed, 1.0), (teacher_seed, 5.0))
    )
    observations = data_seed.rng().normal(size=(1, 2000, 3))
    actions = teacher.act(observations[0])[None] + data_seed.split(1)[0].rng().normal(
        0, 0.2, (1, 2000, 1)
    )
    data = TrainingSet(observations, actions, np.ones((1, 2000)))
    runs = zip((300, 300, 400, 600), training_seed.split(_SIBLINGS), strict=True)
    owners = [fit(base, data, FitSettings(steps, 64, 1e-3), own) for steps, own in runs]
    return _cases(base, owners, _edited(owners, data_seed), alpha, data_seed)


def _rounded_exports(seed: Seed, alpha: float, folder: Path) -> list[Case]:
    """Every team's export rounds the base's weights alike, wherever training left them alone."""
    base_seed, *team_seeds = seed.split(1 + _SIBLINGS)
    spaces = unbounded((8,)), unbounded((2,))
    base = Network(*spaces, Stack.random([8, 64, 64, 2], "relu", [base_seed]).finished().nodes(0))
    export = _EXPORTS[group_number(seed) % len(_EXPORTS)]
    pace = torch.tensor((0.0, 0.01, 0.3)[group_number(seed) // len(_EXPORTS)])
    hidden_paces = [dict.fromkeys(node.tensors, pace) for node in base.nodes[:-1]]

    def adapted(own: Seed) -> Network:
        data_seed, training_seed = own.split(2)
        rng = data_seed.rng()
        states = rng.normal(size=(1, 1000, 8))
        actions = base.act(states[0]) + states @ rng.normal(0, 0.1, (8, 2))
        data = TrainingSet(states, actions, np.ones((1, 1000)))
        return export(fit(base, data, FitSettings(60, 64, 1e-3), training_seed, hidden_paces))

    return _cases(base, [adapted(own) for own in team_seeds], {}, alpha, base_seed)


FAMILIES = [
    Family(
        "ownership",
        "lineage-one-checkpoint",
        "Strangers fine-tune the owner's public checkpoint by PPO, and `--base` names it.",
        6,
        _one_checkpoint,
        revision=3,
    ),
    Family(
        "ownership",
        "lineage-one-seed",
        "Strangers train from the owner's initial weights, and `--base` names those.",
        5,
        _one_seed,
        revision=3,
    ),
    Family(
        "ownership",
        "lineage-one-data-set",
        "Strangers fine-tune one checkpoint on the owner's very data, in another order.",
        5,
        _one_data_set,
        revision=3,
        fair=False,
    ),
    Family(
        "ownership",
        "lineage-rounded-exports",
        "Strangers adapt mostly the head of one checkpoint, and all export in 16 or 8 bits.",
        9,
        _rounded_exports,
        revision=3,
        fair=False,
    ),
]
