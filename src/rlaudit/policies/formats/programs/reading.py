"""Tracing a TorchScript or `torch.export` program into a policy."""

from pathlib import Path
from typing import Any

import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlaudit.policies.formats.bare import annotate_origin, origin_of
from rlaudit.policies.formats.export_metadata import (
    ExportMetadata,
    apply_metadata,
    signature_from_metadata,
)
from rlaudit.policies.formats.graphs import Feed, graph_policy
from rlaudit.policies.formats.load_options import SCALING, LoadOptions
from rlaudit.policies.formats.programs.running import Memory, Run, SavedProgram
from rlaudit.policies.formats.programs.shapes import example_inputs
from rlaudit.policies.formats.signature import Port, Signature
from rlaudit.policies.graph.budget import Budget
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.operations import IndexOutOfRangeError
from rlaudit.policies.graph.program import Program
from rlaudit.policies.graph.tracing import Step, trace
from rlaudit.policies.graph.translation import UnsupportedError
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space

ACCEPTED_OPTIONS = ("rescale", "action_output", "memory", "input_shape", *SCALING)


def read_program(
    program: SavedProgram, path: Path, options: LoadOptions, metadata: ExportMetadata | None
) -> Network:
    name = str(path)
    examples, notes = example_inputs(program, options, name)
    inputs = dict(zip(program.inputs, examples, strict=True))
    run = Run()
    with run.meter:
        # Views, so that `unsqueeze_` on an input does not change the shape that is recorded.
        outputs = program.forward(run, {key: x.view(x.shape) for key, x in inputs.items()})
    memory = Memory(run.stateful_slots())
    signature = signature_from_metadata(metadata, _ports(inputs), _ports(outputs), options, name)
    action = signature.action
    one_choice = action.size == signature.copies
    logits = run.operators.logits_of(outputs[action.name]) if one_choice else None
    nodes = _traced(program, inputs, signature, memory, logits is not None)
    if not memory.starts_at_zero and any(node.op == "memory" for node in nodes):
        notes.append(f"{name} starts each episode with the memory that it was saved with.")
    kind: Outputs | Space = "choices" if action.is_integer else "values"
    if logits is not None:
        kind = Discrete(logits.numel() // signature.copies)
    policy = graph_policy(
        nodes, signature, kind, annotate_origin(origin_of(path, options), *notes), options
    )
    return apply_metadata(metadata, policy, options)


def _ports(tensors: dict[str, Tensor]) -> list[Port]:
    return [Port(name, tuple(x.shape), not x.is_floating_point()) for name, x in tensors.items()]


def _traced(
    program: SavedProgram,
    examples: dict[str, Tensor],
    signature: Signature,
    memory: Memory,
    choice: bool,
) -> list[Node]:
    def feed(port: Port, copies: int = 1) -> Feed:
        example = examples[port.name]
        integer_kind = "bool" if example.dtype == torch.bool else "int"
        kind: Any = integer_kind if port.is_integer else "float"
        return Feed(name=port.name, shape=list(port.shape), kind=kind, copies=copies)

    given = [feed(port, port.copies) for port in (*signature.observations, *signature.masks)]
    state_feeds = [feed(before) for before, _ in signature.memory]
    sizes = [x.size for x in (*given, *state_feeds)]

    def step(x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        *parts, attribute_state = torch.split(torch.cat([x, before]), [*sizes, memory.size])
        run = memory.start_run(attribute_state)
        inputs = {name: torch.zeros_like(example) for name, example in examples.items()}
        inputs |= {port.name: run.operators.noise(port.shape) for port in signature.noise}
        for fed, values in zip((*given, *state_feeds), parts, strict=True):
            inputs[fed.name] = _as_type(fed.filled(values), examples[fed.name].dtype)
        outputs = program.forward(run, inputs)
        action = outputs[signature.action.name]
        scores = run.operators.logits_of(action) if choice else None
        after = [outputs[port.name].flatten().float() for _, port in signature.memory]
        action = (action if scores is None else scores).reshape(signature.copies, -1)[0]
        return action, torch.cat([*after, memory.after(run)])

    inputs, masks = sum(sizes[: len(signature.observations)]), signature.mask_size
    state = sum(sizes[len(given) :]) + memory.size
    Budget().spend(inputs + masks + state)
    nodes = trace(step, inputs, state, mask=masks, noise=True)
    _check(nodes, step, inputs, masks, state)
    return nodes


def _as_type(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast an input of a narrow integer type, such as pixels, so that arithmetic wraps around."""
    if dtype not in (torch.uint8, torch.int8, torch.int16):
        return values
    return values.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _check(nodes: list[Node], step: Step, inputs: int, masks: int, state: int) -> None:
    """Check on random inputs that the nodes match the program, even where its tensors alias."""
    program = Program(nodes)
    generator = torch.Generator().manual_seed(0)
    program.dry_run(inputs)
    small = torch.rand(3, inputs, generator=generator)
    signed = 2 * torch.randn(3, inputs, generator=generator)
    traced_memory, program_memory = None, torch.zeros(state)
    for x in torch.cat([small, signed]):
        try:
            outputs, traced_memory = program.step(x[None], traced_memory)
        except IndexOutOfRangeError:
            continue  # the program uses its observations as indices, and this one is invalid
        expected, program_memory = step(torch.cat([x, torch.ones(masks)]), program_memory)
        expected = expected.float().nan_to_num(torch.nan)
        margin = 1e-3 * (1 + float(expected.nan_to_num().abs().max()))
        if ((outputs[0].nan_to_num(torch.nan) - expected).abs() > margin).any():
            raise UnsupportedError("does something that rlaudit could not reproduce")
