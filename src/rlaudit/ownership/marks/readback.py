"""Tracing the copies that `mark` makes or finds, with the estimator and the test of `trace`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rlaudit.ownership.marks.codes import all_codes, p_values_of
from rlaudit.ownership.marks.episodes import affordable
from rlaudit.ownership.marks.estimation import OwnerResponse, weighted_estimate
from rlaudit.ownership.marks.key import MarkKey
from rlaudit.ownership.marks.result import CodeName
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import Array
from rlaudit.worlds.replay import replay

_CODES: tuple[CodeName, ...] = ("behaviour", "weights")
IDENTIFICATION_ALPHA = 1e-6
"""The level for identifying a file in the folder. It is strict, since the key records it."""
_LARGE_NETWORK_QUERIES = 800
"""A large copy is read back from only this many of the queries that `trace` makes."""


@dataclass(frozen=True)
class IdentifiedWatermark:
    """The watermark that a copy carries."""

    slot: int
    draw: int
    scale: float


@dataclass(frozen=True, eq=False)
class ReadBack:
    """Traces many copies of one policy, and computes the unmarked policy's response only once."""

    key: MarkKey
    alpha: float

    def codes_traced(self, copy: Network, slot: int, draw: int) -> list[CodeName]:
        """The codes by which `trace` would name `slot` for this copy."""
        traced = []
        for name, estimate in self._estimates(copy).items():
            code = self.key.codebook.code(name, slot, draw, estimate.shape)
            if self._p_values(estimate, code[None])[0] <= self.alpha:
                traced.append(name)
        return traced

    def identify(self, copy: Network) -> IdentifiedWatermark | None:
        """The clearest watermark in a policy with the owner's layers, if it carries one."""
        terms = self.key.terms
        p_values = np.ones(terms.slots * terms.draws)
        for name, estimate in self._estimates(copy).items():
            codes = all_codes(self.key.codebook, name, terms.slots, terms.draws, estimate.size)
            p_values = np.minimum(p_values, self._p_values(estimate, codes))
        if p_values.min() > IDENTIFICATION_ALPHA:
            return None
        slot, draw = divmod(int(p_values.argmin()), terms.draws)
        return IdentifiedWatermark(
            slot, draw, self._scale(copy, self.key.marked_network(slot, draw))
        )

    @cached_property
    def _queries(self) -> list[Array]:
        design = self.key.design
        queries = design.queries["behaviour"]
        if self.key.has_discrete_actions:  # A choice tells so little that all are needed.
            return list(queries)
        return affordable(design.head.network, queries, _LARGE_NETWORK_QUERIES)

    @cached_property
    def _response(self) -> OwnerResponse:
        design = self.key.design
        return OwnerResponse.on(design.head, design.bases["behaviour"], self._queries)

    def _estimates(self, copy: Network) -> dict[CodeName, Array]:
        actions = replay(copy.step, self._queries)
        from_actions = weighted_estimate(
            self._response, actions.reshape(len(actions), -1).astype(np.float64)
        )
        estimates = zip(_CODES, (from_actions, self.key.weight_code.estimate(copy)), strict=True)
        return {name: estimate for name, estimate in estimates if estimate is not None}

    def _p_values(self, estimate: Array, codes: Array) -> Array:
        """The p-value of each code, with Bonferroni's correction."""
        return self.key.tests * p_values_of(estimate, codes)

    def _scale(self, copy: Network, full_strength: Network) -> float:
        """The size of the change in the last layer, relative to that of a full-strength copy."""
        head = self.key.design.head
        changes = [
            np.concatenate([network.nodes[i].tensors["weight"] for i in head.node_indices])
            - head.weight
            for network in (copy, full_strength)
        ]
        return float(f"{np.linalg.norm(changes[0]) / np.linalg.norm(changes[1]):.3g}")
