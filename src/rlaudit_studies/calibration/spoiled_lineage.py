"""Copies that `lineage` gets after a faulty conversion, or with its arguments confused."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.edits import prune, with_nodes, with_weights
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.network import Network
from rlaudit_studies.calibration.family import Family, group_number
from rlaudit_studies.calibration.ownership_mistakes import theft
from rlaudit_studies.calibration.records import Case
from rlaudit_studies.calibration.spoiled_verify import TASKS
from rlaudit_studies.calibration.spoiling import Audit, spoiled_cases
from rlaudit_studies.ownership.copies import quantise


def _with_layer(
    policy: Network, index: int, change: Callable[[Node], dict[str, Tensor]]
) -> Network:
    """A copy in which `change` gives new tensors to the dense layer with this index."""
    layer = [node for node in policy.nodes if node.units][index]
    changed = replace(layer, tensors={**layer.tensors, **change(layer)})
    return with_nodes(policy, [changed if x is layer else x for x in policy.nodes], "converted")


def _with_normaliser_folded_in(policy: Network) -> Network:
    """The same function, but for clipping: the first layer takes raw observations."""
    assert policy.normalizer is not None
    mean, std = (torch.tensor(x).float() for x in (policy.normalizer.mean, policy.normalizer.std))

    def folded(layer: Node) -> dict[str, Tensor]:
        weight = layer.tensors["weight"] / std
        return {"weight": weight, "bias": layer.tensors["bias"] - weight @ mean}

    return replace(_with_layer(policy, 0, folded), normalizer=None)


def _with_layer_unloaded(policy: Network, index: int, seed: Seed) -> Network:
    """A name in the checkpoint did not match, so one layer keeps PyTorch's initial weights."""
    rng = seed.rng()

    def initial(layer: Node) -> dict[str, Tensor]:
        bound = layer.tensors["weight"].shape[1] ** -0.5
        tensors = layer.tensors.items()
        return {name: x.new_tensor(rng.uniform(-bound, bound, x.shape)) for name, x in tensors}

    return _with_layer(policy, index, initial)


def _with_hidden_layer_dropped(policy: Network) -> Network:
    """The user's class has one hidden layer too few. Its activation goes with it."""
    nodes: Sequence[Node] = policy.nodes
    second = [i for i, node in enumerate(nodes) if node.units][1]
    return with_nodes(policy, [*nodes[:second], *nodes[second + 2 :]], "converted")


def _conversions(copy: Network, seed: Seed) -> dict[str, Network]:
    """Ways to get a suspect's weights wrong, when porting them from another format."""

    def converted(change: Callable[[Tensor], Tensor]) -> Network:
        return with_weights(copy, change, "converted")

    def row_scales(weight: Tensor) -> Tensor:
        return weight.abs().amax(dim=1, keepdim=True) / 127 + 1e-30

    def text_order(weight: Tensor) -> Tensor:
        return weight[:, np.argsort(np.arange(weight.shape[1]).astype(str))]

    return {
        "square weights transposed": converted(lambda w: w.T if len(w) == w.shape[1] else w),
        "weights reshaped in column order": converted(lambda w: w.T.reshape(w.shape)),
        "weight columns sorted as text": converted(text_order),
        "8-bit weights without their scales": converted(lambda w: (w / row_scales(w)).round()),
        "weight normalisation without its gains": converted(
            lambda w: torch.nn.functional.normalize(w, dim=1)
        ),
        "weights printed with one decimal": converted(lambda w: w.round(decimals=1)),
        "the normaliser folded into a layer": _with_normaliser_folded_in(copy),
        "the first layer not loaded": _with_layer_unloaded(copy, 0, seed),
        "a hidden layer not loaded": _with_layer_unloaded(copy, 1, seed),
        "a hidden layer left out": _with_hidden_layer_dropped(copy),
    }


def _spoiled(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    theft_seed, mistake_seed = seed.split(2)
    case = theft(TASKS[group_number(seed)], theft_seed)
    for copy in case.copies:
        yield from _cases(case.owner, copy, case.base, alpha, mistake_seed)


def _cases(
    owner: Network, copy: Network, base: Network, alpha: float, seed: Seed
) -> Iterator[Case]:
    def test(policy: Network, suspect: Network, base: Network | None = None) -> Audit:
        return partial(rlaudit.lineage, policy, suspect, base=base, alpha=alpha)

    suspects = _conversions(copy, seed)
    alone = {row: test(owner, suspect) for row, suspect in suspects.items()}
    yield from spoiled_cases(test(owner, copy)(), alone)

    with_base = {row: test(owner, suspect, base) for row, suspect in suspects.items()}
    with_base |= {
        "the owner and the base exchanged": test(base, copy, owner),
        "the suspect and the base exchanged": test(owner, base, copy),
        "the owner's export as the base": test(owner, copy, quantise(owner)),
        "the owner's pruned export as the owner": test(prune(owner, 0.5), copy, base),
    }
    yield from spoiled_cases(test(owner, copy, base)(), with_base)


FAMILIES = [
    Family(
        "ownership",
        "lineage-user-mistakes",
        "A true copy's weights are transposed, unscaled or partly loaded, or the owner, the "
        "suspect and the base are confused.",
        groups=len(TASKS),
        run=_spoiled,
        spoiled=True,
    )
]
