"""Making room for a code in a network whose last hidden layer has too low a rank.

On an easy task most of that layer's units are redundant. The head can then be refitted to a
subset of them, and the others get new random weights, which only a code uses.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy.linalg
import torch

from rlaudit.ownership.marks.episodes import with_intermediate_outputs
from rlaudit.ownership.marks.head import Head
from rlaudit.policies.graph.operations import ACTIVATIONS
from rlaudit.policies.spaces import Array
from rlaudit.worlds.replay import replay

_KEPT_SHARES = (0.25, 0.5, 0.75)
"""The shares of the units to refit the head to, in the order in which they are tried."""
_PREACTIVATION_STD = 1.5
"""The standard deviation of a reinitialised unit's input, on the usual states."""
_UNUSUAL_TOLERANCE = 0.1
"""How far refitting may move the outputs on unusual states, as a share of their deviation."""
_RIDGE = 0.02
"""The penalty that keeps the refitted weights within a few times the old ones."""
_WHITENING_FLOOR = 0.05
"""Directions of the input that are weaker than this share of the strongest are used less."""


def with_spare_units_reinitialized(
    head: Head,
    states: Sequence[Array],
    unusual: Sequence[Array],
    tolerance: float,
    rng: np.random.Generator,
) -> Head | None:
    """An equivalent network with new weights for its redundant units, or None if it has none.

    The head's outputs stay within `tolerance` on `states`, and close on `unusual` states.
    """
    network = head.network
    activation = network.program.sources[head.node_indices[0]][0] - 1
    if activation < 0 or network.nodes[activation].op not in ACTIVATIONS or not head.has_bias:
        return None
    node_index = network.program.sources[activation][0] - 1
    consumers = [
        i for i, x in enumerate(network.program.sources) if {node_index + 1, activation + 1} & {*x}
    ]
    layer = network.nodes[node_index]
    if node_index < 0 or layer.op != "linear" or "bias" not in layer.tensors:
        return None
    if consumers != [activation, *head.node_indices]:
        return None
    found = _without_spares(
        head, head.scores_and_features(states)[1], head.scores_and_features(unusual)[1], tolerance
    )
    if found is None:
        return None
    head, spare = found
    inputs = replay(
        with_intermediate_outputs(network, network.program.sources[node_index]).outputs, states
    )
    tensors = {name: tensor.clone() for name, tensor in layer.tensors.items()}
    for name, values in _new_units(inputs.astype(np.float64), len(spare), rng).items():
        tensors[name][spare] = torch.tensor(values, dtype=torch.float32)
    nodes = list(head.network.nodes)
    nodes[node_index] = replace(layer, tensors=tensors)
    return replace(head, network=replace(network, nodes=tuple(nodes)))


def _without_spares(
    head: Head, usual: Array, unusual: Array, tolerance: float
) -> tuple[Head, Array] | None:
    """The head refitted to the fewest units that will do, and the units that it then ignores."""
    weight = head.weight.astype(np.float64)
    mean = usual.mean(axis=0)
    usual = usual - mean
    unusual = unusual - mean
    unusual_tolerance = _UNUSUAL_TOLERANCE * (unusual @ weight.T).std(axis=0).mean()
    # The rows are scaled so that a total squared error of 1 meets the tolerances.
    rows = np.concatenate(
        [
            usual / (tolerance * len(usual) ** 0.5),
            unusual / (unusual_tolerance * len(unusual) ** 0.5),
        ]
    )
    ridge = _RIDGE / np.square(weight).sum(axis=1).mean()
    # QR decomposition with column pivoting puts the least redundant units first.
    order = scipy.linalg.qr(np.linalg.qr(rows, mode="r"), mode="r", pivoting=True)[1]
    for share in _KEPT_SHARES:
        kept, spare = np.split(order, [max(1, round(share * len(order)))])
        gram = rows[:, kept].T @ rows[:, kept] + ridge * np.eye(len(kept))
        change = -weight
        change[:, kept] = np.linalg.solve(
            gram, rows[:, kept].T @ rows[:, spare] @ weight[:, spare].T
        ).T
        if np.square(rows @ change.T).sum(axis=0).mean() <= 1:
            return head.perturbed(change, -change @ mean), spare
    return None


def _new_units(inputs: Array, count: int, rng: np.random.Generator) -> dict[str, Array]:
    """Parameters of units that each split the states at one of them, in a random direction."""
    variances, directions = np.linalg.eigh(np.atleast_2d(np.cov(inputs.T)))
    deviations = np.sqrt(variances.clip(min=0))
    whitening = deviations / (variances + (_WHITENING_FLOOR * deviations.max()) ** 2)
    weight = (rng.standard_normal((count, len(whitening))) * whitening) @ directions.T
    weight *= _PREACTIVATION_STD / (inputs @ weight.T).std(axis=0)[:, None]
    centres = inputs[rng.integers(len(inputs), size=count)]
    return {"weight": weight, "bias": -(weight * centres).sum(axis=1)}
