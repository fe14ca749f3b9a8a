"""Finding the values of a graph in which an error in the last bit would change the action.

Readers turn a division by a constant into a product with its reciprocal, and leading arithmetic
into observation statistics, so that one policy looks the same in every format. Both can be off in
the last bit. That is harmless unless the result is rounded or compared: 41 * (1 / 41) is just
below 1 in float32, so its floor is 0.
"""

from collections.abc import Sequence

from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import REARRANGING

_DISCONTINUOUS = (
    *("ceil", "floor", "fmod", "remainder", "round", "sign", "trunc"),
    *("eq", "ge", "gt", "le", "lt", "ne"),
)
_EXACT_ON_ROUND_NUMBERS = (
    *REARRANGING,
    *("abs", "add", "affine", "hardtanh", "maximum", "minimum", "mul", "neg", "relu", "sub"),
    "where",
)
"""The results of other operations, such as layers, hit a rounding boundary only by chance."""


def must_be_exact(nodes: Sequence[Node], sources: Sequence[Sequence[int]]) -> set[int]:
    """The values that are rounded or compared, directly or after simple arithmetic.

    Value 0 is the input, and value i + 1 comes from `nodes[i]`, which reads `sources[i]`.
    """
    exact: set[int] = set()
    for i in reversed(range(len(nodes))):
        op = nodes[i].op
        integer_cast = op == "cast" and "int" in nodes[i].options["to"]
        passed_on = i + 1 in exact and op in _EXACT_ON_ROUND_NUMBERS
        if op in _DISCONTINUOUS or integer_cast or passed_on:
            exact.update(sources[i])
        elif op == "div" and i + 1 in exact:
            # The divisor may be a quantiser's computed step. The dividend is left alone, so that
            # a quantised model shows the same observation statistics as its original.
            exact.add(sources[i][1])
    return exact
