"""How well one policy fits each unit of the pool. Nothing here knows who is a member."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary

from rlaudit.policies.graph import bcq
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, as_vectors, choices, greedy_actions
from rlaudit.privacy.attacks.white_box import critic_loss, gradient_loss
from rlaudit.training.experience import Experience

_TINY = 1e-10


@dataclass(frozen=True, eq=False)
class Fit:
    errors: Array
    """The policy's answer less the logged action, as vectors: shape (steps, values)."""
    losses: dict[str, Array]
    """For each unit, and lower for a better fit. "fit" is always there."""


def measure_fit(policy: Policy, pool: Experience, *, weights: bool) -> Fit:
    """With `weights`, also use what only the holder of the policy's file can see."""
    space, logged = pool.action_space, as_vectors(pool.action_space, pool.actions)
    network = None
    if weights and isinstance(policy, Network):
        network = replace(policy, nodes=tuple(bcq.typical(policy.nodes)))
    discrete = network is not None and not isinstance(space, Box)
    answers = _replay(network or policy, pool, logits=discrete)
    vectors = _probabilities(pool, answers) if discrete else as_vectors(space, answers)
    errors = (vectors - logged).astype(np.float32)
    size = np.linalg.norm(errors, axis=1)
    losses = {
        "fit": pool.by_unit(np.log(pool.by_trajectory(size) + 1e-3 / pool.lengths)),
        # Taking logarithms first gives most weight to the steps that were memorised.
        "memorised": pool.unit_means(np.log(size + _TINY)),
    }
    if discrete:
        cross_entropy = -(logged * np.log(vectors + _TINY)).sum(axis=1)
        losses["fit"] = pool.by_unit(np.log(pool.by_trajectory(cross_entropy).clip(min=_TINY)))
    if network is not None and not network.recurrent:
        chosen = greedy_actions(space, torch.from_numpy(answers)) if discrete else answers
        white_box = {
            "gradient": gradient_loss(network, pool, errors),
            "critic": critic_loss(network, pool, chosen),
        }
        losses |= {name: loss for name, loss in white_box.items() if loss is not None}
    return Fit(errors, losses)


def _probabilities(pool: Experience, logits: Array) -> Array:
    values = torch.from_numpy(logits).double()
    if isinstance(pool.action_space, MultiBinary):
        values = torch.stack([torch.zeros_like(values), values], dim=2).flatten(1)
    parts = torch.split(values, choices(pool.action_space), dim=1)
    return torch.cat([part.softmax(dim=1) for part in parts], dim=1).numpy()


def _replay(policy: Policy, pool: Experience, *, logits: bool) -> Array:
    """The policy's answer at every logged step, end to end, with its memory of each episode."""

    def ask(observations: Array, state: Array | None) -> tuple[Array, Array]:
        if logits and isinstance(policy, Network):
            outputs, state = policy.outputs(observations, state)
            return outputs.numpy(), state
        return policy.step(observations, state)

    observations = pool.observations
    sample, state = ask(observations[:1], None)
    if state.size == 0:
        blocks = np.array_split(observations, 1 + len(observations) // 1024)
        return np.concatenate([ask(block, None)[0] for block in blocks])

    answers = np.zeros((len(observations), *sample.shape[1:]), dtype=sample.dtype)
    lengths = pool.lengths
    rows, memory = np.cumsum(lengths) - lengths, None
    while len(rows):
        answers[rows], memory = ask(observations[rows], memory)
        going = lengths > 1
        rows, lengths, memory = rows[going] + 1, lengths[going] - 1, memory[going]
    return answers
