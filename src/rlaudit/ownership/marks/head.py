"""A network's last dense layer, where a code can be embedded without any training."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
import torch
from gymnasium.spaces import Box, MultiBinary

from rlaudit.core.errors import InputError
from rlaudit.ownership.marks.episodes import with_intermediate_outputs
from rlaudit.policies.graph.nodes import is_chain
from rlaudit.policies.graph.program import run
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array, Space, choices, features, greedy_actions, width
from rlaudit.worlds.replay import replay


@dataclass(frozen=True, eq=False)
class Head:
    """One last layer, or several that read the same features, as for several choices."""

    network: Network
    node_indices: tuple[int, ...]
    hides_scores: bool
    """Whether the graph goes on to choose an action, so that only the head shows the logits."""

    @property
    def has_bias(self) -> bool:
        return all("bias" in self.network.nodes[i].tensors for i in self.node_indices)

    @property
    def weight(self) -> Array:
        """Shape (units, features)."""
        return np.concatenate([self.network.nodes[i].tensors["weight"] for i in self.node_indices])

    @cached_property
    def _probe(self) -> Network:
        network = self.network
        scores = [i + 1 for i in self.node_indices] if self.hides_scores else [len(network.nodes)]
        return with_intermediate_outputs(
            network, [*scores, *network.program.sources[self.node_indices[0]]]
        )

    def scores_and_features(self, episodes: Sequence[Array]) -> tuple[Array, Array]:
        """At each state, the raw actions or logits (the scores), and the head's input features."""
        return self._split(replay(self._probe.outputs, episodes))

    def step(self, observations: Array, memory: Array | None) -> tuple[Array, Array, Array]:
        """The scores, the features and the next memory, for one step of a batch of episodes."""
        outputs, memory = self._probe.outputs(observations, memory)
        return *self._split(outputs.numpy()), memory

    def _split(self, outputs: Array) -> tuple[Array, Array]:
        values = outputs.astype(np.float64)
        return values[:, : width(self.network.action_space)], values[:, -self.weight.shape[1] :]

    def actions(self, scores: Array) -> Array:
        """The deterministic actions for these scores, shape (states, components)."""
        space, squash = self.network.action_space, self.network.squash
        chosen = greedy_actions(space, torch.from_numpy(scores), squash=squash)
        return chosen.reshape(len(scores), -1)

    def perturbed(self, weight: Array | float, bias: Array) -> "Head":
        """The head with these added to its weights (units, features) and its biases (units,)."""
        changes = {"weight": np.broadcast_to(weight, self.weight.shape), "bias": bias}
        nodes = list(self.network.nodes)
        first = 0
        for i in self.node_indices:
            rows = slice(first, first + nodes[i].units)
            first = rows.stop
            tensors = {"bias": torch.zeros(nodes[i].units)} if bias.any() else {}
            tensors = {
                name: tensor + torch.tensor(changes[name][rows], dtype=tensor.dtype)
                for name, tensor in {**tensors, **nodes[i].tensors}.items()
            }
            nodes[i] = replace(nodes[i], tensors=tensors)
        return replace(self, network=replace(self.network, nodes=tuple(nodes)))

    def slopes(self, shifts: Array, episodes: Sequence[Array], features: Array) -> Array:
        """How far each continuous action moves if all of `shifts` (rows, units) are applied.

        It is a central difference at full size, so an action near its bound counts in part.
        `features` are the head's inputs on `episodes`.
        """
        up, down = (
            self.actions(self.perturbed(0.0, sign * shifts.sum(axis=0))._scores(episodes, features))
            for sign in (1, -1)
        )
        return np.asarray((up - down) / 2)

    def _scores(self, episodes: Sequence[Array], features: Array) -> Array:
        """The layers before the head need not run again, if nothing after it reads them."""
        tail = self.network.nodes[self.node_indices[0] :]
        if not is_chain(tail) or any(node.op == "memory" for node in self.network.nodes):
            return self.scores_and_features(episodes)[0]
        scores = run(tail, torch.from_numpy(features).float()).flatten(1)
        return scores[:, : width(self.network.action_space)].double().numpy()


def score_contrasts(space: Space) -> Array:
    """An orthonormal basis of the score changes that can change an action: (contrasts, scores)."""
    if isinstance(space, Box | MultiBinary):
        return np.eye(width(space))
    # Adding one number to all the logits of a choice changes nothing, hence Helmert contrasts.
    return np.asarray(scipy.linalg.block_diag(*map(scipy.linalg.helmert, choices(space))))


def find_head(network: Network, states: Array) -> tuple[Head, Array]:
    """The head, and the change of its units that moves each score contrast by 1.

    Of several last layers, as in a dueling network, it is the one that moves the most contrasts.
    """
    wanted = score_contrasts(network.action_space)
    found = []
    for node_indices in _last_layers(network):
        head = Head(network, node_indices, hides_scores=False)
        jacobian = _mean_jacobian(head, states[:: 1 + len(states) // 32])
        if jacobian.any():
            # Every step of a chunk of actions gets the same code.
            steps = np.kron(np.eye(network.chunk), wanted) @ jacobian
            shifts = (
                np.linalg.pinv(steps, rcond=1e-4) @ np.tile(np.eye(len(wanted)), network.chunk).T
            )
            found.append((np.linalg.matrix_rank(shifts), node_indices, head, shifts.T))
        elif len(head.weight) == wanted.shape[1] and not isinstance(network.action_space, Box):
            found.append((len(wanted), node_indices, replace(head, hides_scores=True), wanted))
    if not found:
        raise InputError(
            f"{network.origin.name} does not end in a dense layer that gives its actions or their "
            "logits, which is where a watermark goes. Pass --env if its actions are discrete, or "
            "distil it into such a network."
        )
    return max(found, key=lambda candidate: candidate[:2])[2:]


def _last_layers(network: Network) -> list[tuple[int, ...]]:
    """The dense layers with no other layer between them and the output, grouped by their input."""
    nodes = network.nodes
    sources = network.program.sources
    reaches_output = {len(nodes)}
    groups = defaultdict[int, list[int]](list)
    for i in reversed(range(len(nodes))):
        if i + 1 in reaches_output and nodes[i].op == "linear":
            groups[sources[i][0]].insert(0, i)
        elif i + 1 in reaches_output and not nodes[i].units:
            reaches_output.update(sources[i])
    shapes = network.program.shapes(width(network.observation_space) * network.frames)
    return [
        tuple(node_indices)
        for source, node_indices in groups.items()
        if shapes[source].numel() == nodes[node_indices[0]].tensors["weight"].shape[1]
    ]


def _mean_jacobian(head: Head, states: Array) -> Array:
    """The mean derivative of each output by each of the head's units, shape (outputs, units)."""
    # A negligible change gives a bias to a layer that has none, so that it has a gradient.
    network = head.perturbed(0.0, np.full(len(head.weight), 1e-30)).network.trainable()
    biases = [network.nodes[i].tensors["bias"] for i in head.node_indices]
    inputs = torch.tensor(features(network.observation_space, states), dtype=torch.float32)
    outputs = network(inputs)[0].mean(dim=0)
    if not outputs.requires_grad:
        return np.zeros((len(outputs), len(head.weight)))
    rows = [
        torch.cat(torch.autograd.grad(output, biases, retain_graph=True, materialize_grads=True))
        for output in outputs
    ]
    return torch.stack(rows).nan_to_num().double().numpy()
