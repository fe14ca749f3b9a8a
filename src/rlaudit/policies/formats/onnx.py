"""Reading an ONNX model, by tracing the part of its graph that computes the action into nodes."""

from dataclasses import replace
from pathlib import Path

from gymnasium.spaces import Discrete, MultiDiscrete

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.bare import annotate_origin, origin_of
from rlaudit.policies.formats.export_metadata import (
    METADATA_KEY,
    apply_metadata,
    read_metadata,
    signature_from_metadata,
)
from rlaudit.policies.formats.graphs import graph_policy
from rlaudit.policies.formats.load_options import OWN_CODE, SCALING, LoadOptions
from rlaudit.policies.formats.onnx_file import read_model
from rlaudit.policies.formats.onnx_plan import Call
from rlaudit.policies.formats.onnx_run import DryRun
from rlaudit.policies.formats.signature import Port, Signature, is_ml_agents
from rlaudit.policies.graph.translation import UnsupportedError
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space
from rlaudit.storage.files import sha256

_RESHAPING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Cast", "Dropout")
_FLOAT = 1  # ONNX's type code for float32
_SATURATION_NOTE = (
    "has int8 weights, which rlaudit multiplies exactly. On x86 processors without VNNI, ONNX "
    "Runtime can overflow on such weights, and then acts differently."
)


def read_onnx(path: Path, options: LoadOptions) -> Network:
    options.only("an ONNX model", "rescale", "action_output", "memory", *SCALING)
    name = str(path)
    with as_input_error(f"{path} is damaged or cut short", "Export or download it again."):
        model = DryRun(proto := read_model(path), path)
        properties = {entry.key: entry.value for entry in proto.metadata_props}
        metadata = read_metadata(properties.get(METADATA_KEY), name)
        signature = signature_from_metadata(metadata, model.inputs, model.outputs, options, name)
        for port in (signature.action, signature.choices, *(x for _, x in signature.memory)):
            if port and port.name in model.failures:
                raise InputError(f"{path} {model.failures[port.name]}")
        output, outputs = _action(model, signature)
        signature = _without_unused_time_step(signature, model.dependencies(signature, output)[1])
        plan, constants = model.plan(signature, output)
        try:
            nodes = plan.traced(constants)
        except UnsupportedError as error:
            raise InputError(f"{path} {error}. {OWN_CODE}") from error
        origin = origin_of(path, options)
        if model.has_full_range_int8_weights():
            origin = annotate_origin(origin, f"{name} {_SATURATION_NOTE}")
        files = origin.files | {str(file): sha256(file) for file in sorted(model.weights.files)}
        policy = graph_policy(
            nodes, signature, outputs, annotate_origin(origin, files=files), options
        )
        return apply_metadata(metadata, policy, options)


def _without_unused_time_step(signature: Signature, needed: set[str]) -> Signature:
    """Motion-tracking policies take a time step only to output their reference motion."""
    kept = [x for x in signature.observations if x.name in needed or x.name != "time_step"]
    return replace(signature, observations=kept or signature.observations)


def _action(model: DryRun, signature: Signature) -> tuple[str, Outputs | Space]:
    """The name and kind of the value to compute. Logits are preferred, for their gradients."""
    port = signature.action
    copies = signature.copies
    if signature.choices:
        best = [
            model.add("ArgMax", [x], axis=-1) for x in _branches(model, signature.choices, copies)
        ]
        choices = [model.add("Cast", [x], to=_FLOAT) for x in best or [signature.choices.name]]
        return model.add("Concat", [port.name, *choices], axis=1), "continuous"
    if branches := _branches(model, port, copies):
        sizes = [model.values[logits].numel() // copies for logits in branches]
        if len(branches) == 1:
            return branches[0], Discrete(sizes[0])
        return model.add("Concat", branches, axis=-1), MultiDiscrete(sizes)
    if port.is_integer:
        return port.name, "choices"
    if is_ml_agents(model.outputs) and port.name.endswith("continuous_actions"):
        return port.name, "continuous"
    node = _producer(model, port.name)
    while node and node.op in ("QuantizeLinear", "DequantizeLinear"):
        node = _producer(model, node.inputs[0])
    return port.name, "unit" if node and node.op == "Tanh" else "values"


def _branches(model: DryRun, port: Port, copies: int) -> list[str]:
    """The logits behind each discrete action in `port`; empty if `port` holds anything else."""
    node = _producer(model, port.name)
    parts = node.inputs if node and node.op == "Concat" else [port.name]
    # Before its release 14, ML-Agents gave log-probabilities, and left the choice to the game.
    if not (
        is_ml_agents(model.outputs) and port.name == "discrete_actions" and not port.is_integer
    ):
        choices = [_producer(model, part) for part in parts]
        if port.size != copies * len(parts):
            return []
        parts = [x.inputs[0] for x in choices if x and x.op in ("ArgMax", "Multinomial")]
        if len(parts) != len(choices):
            return []
    return [_logits(model, part, copies) for part in parts]


def _logits(model: DryRun, name: str, copies: int) -> str:
    """The value before any softmax or its logarithm, which do not change the choice."""
    while node := _producer(model, name):
        if node.op == "Log":
            node = _producer(model, node.inputs[0])
            if node and node.op == "Add" and model.values[node.inputs[1]].ndim == 0:
                node = _producer(model, node.inputs[0])  # that only keeps the logarithm finite
            if not (node and node.op == "Softmax"):
                break
        if not _keeps_order(model, node, copies):
            break
        name = node.inputs[0]
    return name


def _keeps_order(model: DryRun, node: Call, copies: int) -> bool:
    shape = model.values[node.outputs[0]].shape
    if node.op not in ("Sub", "Softmax", "LogSoftmax") or len(shape) != 2 or shape[0] != copies:
        return False
    if node.op == "Sub":
        return [model.values[x].shape for x in node.inputs] == [shape, (copies, 1)]
    return node.attributes.get("axis", 1) in (1, -1)


def _producer(model: DryRun, name: str) -> Call | None:
    """The operator that computes a value, skipping those that only reshape it."""
    node = model.producers.get(name)
    while node and node.op in _RESHAPING:
        before, after = model.values[node.inputs[0]], model.values[node.outputs[0]]
        if (
            before.numel() != after.numel()
            or before.is_floating_point() > after.is_floating_point()
        ):
            break
        node = model.producers.get(node.inputs[0])
    return node
