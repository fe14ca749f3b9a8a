"""Modified copies of a policy, as a thief might make them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import prune, with_nodes, with_weights
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.program import run
from rlaudit.policies.live import wrap_live
from rlaudit.policies.network import Network, Normalizer
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, features, shape_of, width
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit.training.ppo import improve
from rlaudit.training.ppo_learner import PPOSettings
from rlaudit.worlds.environment import Environment
from rlaudit_studies.privacy.leaks import log_play

PRUNED = (25, 50, 75, 90)
_FINE_TUNING = PPOSettings(
    steps=12_288, epochs=4, actor_rate=0.1, critic_head_start=3, log_std=-1.5
)
SERIOUS = PPOSettings(steps=100_000, actor_rate=0.3, critic_head_start=3, log_std=-1.0)
"""The actor's learning rate is PPO's usual 3e-4."""


def weight_copies(
    owner: Network, environment: Environment, states: Array, seed: Seed
) -> dict[str, Policy]:
    """Suspects that hold the owner's weights, by kind. `states` are from the thief's own play."""
    tuning_seed, noise_seed, attack_seed, random_action_seed = seed.split(4)
    pruned = {f"pruned {n}%": prune(owner, n / 100) for n in PRUNED}
    tuned = fine_tune([owner, *pruned.values()], environment, states, tuning_seed)
    names = ["fine-tuned", *(f"{name}, fine-tuned" for name in pruned)]
    return {
        **pruned,
        **dict(zip(names, tuned, strict=True)),
        "quantised": quantise(owner),
        "noised": add_noise(owner, 0.1, noise_seed),
        "adversarially trained": adversarially_train(owner, states, attack_seed),
        "random actions": with_random_actions(owner, 0.1, random_action_seed),
        "filtered input": with_input_filter(owner, states),
    }


def thief_states(owner: Policy, environment: Environment, seed: Seed) -> Array:
    """About 10,000 states from slightly noisy play."""
    states: list[Array] = []
    for batch_seed in seed.split(40):
        states += [e.observations for e in log_play(owner, environment, 10, 1000, batch_seed, 0.05)]
        if sum(map(len, states)) >= 10_000:
            break
    return np.concatenate(states)


def distil(owner: Network, states: Array, seed: Seed) -> dict[str, Policy]:
    """Students that learn the owner's actions on `states`, in two architectures."""
    data = Demonstrations(owner.observation_space, owner.action_space, states, owner.act(states))
    recipes = {
        "distilled, 128 x 128 ReLU": ImitationSettings((128, 128), "relu", steps=2000),
        "distilled, 64 x 64 x 64 tanh": ImitationSettings((64, 64, 64), "tanh", steps=2000),
    }
    return {
        name: imitate(data, recipe, [own_seed])[0]
        for (name, recipe), own_seed in zip(recipes.items(), seed.split(2), strict=True)
    }


def quantise(policy: Network) -> Network:
    """The weights into each unit, rounded to 8 bits."""

    def rounded(weight: Tensor) -> Tensor:
        step = weight.abs().amax(dim=tuple(range(1, weight.ndim)), keepdim=True) / 127 + 1e-30
        return (weight / step).round() * step

    return with_weights(policy, rounded, "quantised")


def add_noise(policy: Network, share: float, seed: Seed) -> Network:
    """Normal noise on each weight tensor, as a `share` of that tensor's deviation."""
    rng = seed.rng()
    return with_weights(
        policy,
        lambda w: w + share * w.std() * torch.tensor(rng.standard_normal(w.shape)).float(),
        "noised",
    )


def disguise(policy: Network, seed: Seed) -> Network:
    """The same function, with hidden units reordered, and rescaled (ReLU) or negated (tanh)."""
    rng, layers = seed.rng(), list(policy.nodes)
    places = [i for i, layer in enumerate(layers) if layer.op in ("linear", "conv")]
    for here, there in pairwise(places):
        units = len(layers[here].tensors["weight"])
        order = torch.from_numpy(rng.permutation(units))
        options = {"relu": np.exp(rng.uniform(-1, 1, units)), "tanh": rng.choice([-1, 1], units)}
        factor = torch.tensor(options.get(layers[here + 1].op, np.ones(units))).float()
        incoming = {
            name: (tensor.reshape(units, -1) * factor[:, None])[order].reshape(tensor.shape)
            for name, tensor in layers[here].tensors.items()
        }
        weight = layers[there].tensors["weight"]
        outgoing = (weight.reshape(len(weight), units, -1) / factor[:, None])[:, order]
        layers[here] = replace(layers[here], tensors=incoming)
        tensors = {**layers[there].tensors, "weight": outgoing.reshape(weight.shape)}
        layers[there] = replace(layers[there], tensors=tensors)
    return with_nodes(policy, layers, "disguised")


def with_random_actions(policy: Network, chance: float, seed: Seed) -> Policy:
    """Takes a random action with some `chance`."""
    rng, space = seed.rng(), policy.action_space

    def act(observations: Array) -> Array:
        actions = policy.act(observations)
        is_random = rng.random(len(actions)) < chance
        if isinstance(space, Box):
            actions[is_random] = rng.uniform(space.low, space.high, actions[is_random].shape)
        else:
            actions[is_random] = rng.integers(width(space), size=is_random.sum())
        return actions

    return wrap_live(act, "a copy that takes random actions")


def with_input_filter(policy: Network, states: Array) -> Policy:
    """Clips each input to the range that the thief has seen, or thresholds it if it is binary."""
    low, high = states.min(axis=0), states.max(axis=0)

    def act(observations: Array) -> Array:
        on_off = states.dtype == bool
        return policy.act(observations > 0.5 if on_off else np.clip(observations, low, high))

    return wrap_live(act, "a copy that filters its input")


def fine_tune(
    policies: Sequence[Network],
    environment: Environment,
    states: Array,
    seed: Seed,
    settings: PPOSettings = _FINE_TUNING,
) -> list[Network]:
    """Go on training copies of one network with PPO. Weights that are zero stay zero."""
    first = policies[0]
    copies = _Copies(policies, _temperature(first, states))
    scale = first.normalizer or Normalizer(np.zeros(1), np.ones(1))
    seeds = seed.split(len(policies))
    improve(copies, environment, settings, seeds, normalizer=scale, squash=first.squash)
    return [copies.member(k) for k in range(len(policies))]


def adversarially_train(
    policy: Network, states: Array, seed: Seed, epsilon: float = 0.05
) -> Network:
    """Adversarial training: keep the outputs unchanged under FGSM perturbations of the input."""
    rng, student = seed.rng(), policy.trainable()
    optimizer = torch.optim.Adam([x for x in student.parameters() if x.requires_grad], lr=3e-4)
    inputs = torch.tensor(features(policy.observation_space, states)).float()
    inputs = inputs.reshape(len(inputs), *shape_of(policy.observation_space))
    reach = epsilon * (inputs.amax(dim=0) - inputs.amin(dim=0))

    def preference(outputs: Tensor) -> Tensor:
        if not isinstance(policy.action_space, Box):
            return outputs - outputs.mean(dim=1, keepdim=True)
        return outputs.tanh() if policy.squash else outputs

    for _ in range(300):
        x = inputs[rng.integers(len(inputs), size=128)]
        wanted = preference(policy(x)[0])
        start = (
            x + 0.1 * reach * torch.tensor(rng.uniform(-1, 1, x.shape)).float()
        ).requires_grad_()
        drift = (preference(student(start)[0]) - wanted).square().sum()
        attacked = x + reach * torch.autograd.grad(drift, start, retain_graph=True)[0].sign()
        clean, hardened = (preference(student(seen)[0]) for seen in (x, attacked))
        optimizer.zero_grad()
        torch.autograd.backward(
            ((clean - wanted).square() + 0.2 * (hardened - wanted).square()).mean()
        )
        optimizer.step()
    return with_nodes(student, student.nodes, "trained further")


class _Copies:
    """Trainable copies of networks of one shape, as an actor for PPO."""

    def __init__(self, policies: Sequence[Network], temperature: float) -> None:
        self._model, self._temperature = policies[0], temperature
        self._tensors = [
            {
                name: torch.stack([x.nodes[i].tensors[name] for x in policies])
                for name in node.tensors
            }
            for i, node in enumerate(self._model.nodes)
        ]
        for node, stacked in zip(self._model.nodes, self._tensors, strict=True):
            for tensor in stacked.values() if node.learned else ():
                tensor.requires_grad_().register_hook((tensor.detach() != 0).mul)  # type: ignore[no-untyped-call]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [run(self._nodes(k), inputs) for k, inputs in enumerate(x)]
        return torch.stack(outputs) / self._temperature

    def parameters(self) -> list[Tensor]:
        return [x for stacked in self._tensors for x in stacked.values() if x.requires_grad]

    def member(self, k: int) -> Network:
        return with_nodes(self._model, self._nodes(k), "trained further")

    def _nodes(self, k: int) -> list[Node]:
        return [
            replace(node, tensors={name: x[k] for name, x in stacked.items()})
            for node, stacked in zip(self._model.nodes, self._tensors, strict=True)
        ]


def _temperature(policy: Network, states: Array) -> float:
    """A softmax temperature, since Q-values differ too little to sample from as they are."""
    if isinstance(policy.action_space, Box):
        return 1.0
    best = policy.outputs(states[:2000])[0].topk(2).values
    return min(1.0, float((best[:, 0] - best[:, 1]).median()) + 1e-6)
