"""What the readers of whole graphs share: ONNX, TorchScript and `torch.export`."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
from gymnasium.spaces import Box
from pydantic import Field
from torch import Tensor

from rlaudit.core.results import Frozen
from rlaudit.policies.formats.bare import (
    annotate_origin,
    bare_policy,
    extract_normalizer,
    warn_unscaled,
)
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.policies.formats.signature import Signature
from rlaudit.policies.graph.exactness import must_be_exact
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import REARRANGING
from rlaudit.policies.graph.program import Program
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Outputs
from rlaudit.policies.spaces import Space, shape_of

_SCALING_OPS = ("affine", "add", "sub", "mul", "div", "eq", "gather")
_VALUE_PRESERVING_OPS = (*REARRANGING, "cast", "round", "trunc")
_MEAN_NAME = re.compile(r"(?<![a-z])(mus?|means?|loc)(?![a-z])", re.I)


class Feed(Frozen):
    """An input of the model. If the batch size was fixed at export, all `copies` rows are equal.

    Policies of format 2 store these fields by name.
    """

    name: str
    shape: list[int]
    kind: Literal["float", "int", "bool"] = "float"
    copies: int = Field(default=1, ge=1)

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.copies

    def filled(self, values: Tensor) -> Tensor:
        if self.kind != "float":
            values = values.round().long() if self.kind == "int" else values > 0.5
        # Each row gets memory of its own, because a program may write to its input.
        return values.repeat(self.copies, 1).reshape(self.shape)


def graph_policy(
    nodes: Sequence[Node],
    signature: Signature,
    outputs: Outputs | Space,
    origin: Origin,
    options: LoadOptions,
) -> Network:
    """The policy for traced nodes, with a warning for anything that their export may have lost."""
    name = origin.name
    space = signature.space
    origin = annotate_origin(origin, *signature.notes, *_missing_state_warnings(nodes, name))
    if not _scales_observations(nodes):
        origin = warn_unscaled(origin, options, shape_of(space))
    nodes = _without_exploration_noise(nodes)
    normalizer = None
    if any(node.op == "noise" and node.options["always"] for node in nodes):
        origin = annotate_origin(
            origin,
            f"{name} draws noise. rlaudit uses one fixed draw, unless it is asked to sample.",
        )
    first_node_is_exact = 1 in must_be_exact(nodes, Program(nodes).sources)
    if options.normalize is None and options.pixel_scale is None and not first_node_is_exact:
        nodes, normalizer = extract_normalizer(nodes)
    policy = bare_policy(nodes, space, outputs, origin, options, normalizer)

    if policy.origin.outputs == "values" and options.rescale is None:
        mean = _MEAN_NAME.search(signature.action.name) is not None
        policy.origin = annotate_origin(policy.origin, bare_outputs="mean" if mean else "values")
    actions = policy.action_space
    if (steps := signature.chunk) > 1 and isinstance(actions, Box) and outputs != "choices":
        one_step = Box(*(side.reshape(steps, -1)[0] for side in (actions.low, actions.high)))
        policy = replace(policy, action_space=one_step, chunk=steps)
    return policy


def _scales_observations(nodes: Sequence[Node]) -> bool:
    """Whether the first thing done to an observation is to scale or encode it."""
    graph = list(zip(nodes, Program(nodes).sources, strict=True))
    rounded = {sources[0] for node, sources in graph if node.op == "round"}
    raw = {0}
    for value, (node, sources) in enumerate(graph, 1):
        quantises = node.op == "div" and value in rounded
        if raw & {*sources} and not quantises:
            if node.op in _SCALING_OPS:
                return True
            if node.op in _VALUE_PRESERVING_OPS:
                raw.add(value)
    return False


def _missing_state_warnings(nodes: Sequence[Node], name: str) -> list[str]:
    """A recurrent layer that runs for one step, from a constant, was exported without its state."""
    cells = [(i, node) for i, node in enumerate(nodes) if node.op in ("lstm_cell", "gru_cell")]
    steps = Counter(id(node.tensors["weight_hh"]) for _, node in cells)
    if not any(
        nodes[i - node.inputs[1]].op == "constant" and steps[id(node.tensors["weight_hh"])] == 1
        for i, node in cells
    ):
        return []
    return [
        f"{name} has a recurrent layer but no memory, so it treats every step as the first of an "
        "episode. Export it with its hidden state as an input and an output."
    ]


def _without_exploration_noise(nodes: Sequence[Node]) -> list[Node]:
    """Replace exploration noise, which no layer reads, with its mean unless sampling is requested.

    A flow or diffusion policy computes its action from noise, so it always gets a real sample.
    """
    read_by_layers: set[int] = set()
    for value, sources in reversed(list(enumerate(Program(nodes).sources, 1))):
        if value in read_by_layers or nodes[value - 1].learned:
            read_by_layers.update(sources)
    kept = list(nodes)
    for i, node in enumerate(nodes):
        if node.op == "noise":
            always = i + 1 in read_by_layers
            sample = node.tensors["value"]
            mean_value = torch.full_like(sample, 0.5 if node.options["uniform"] else 0)
            tensors = {"value": sample if always else mean_value}
            kept[i] = replace(node, tensors=tensors, options={**node.options, "always": always})
    return kept
