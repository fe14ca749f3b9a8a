"""Loading weights into the user's own `torch.nn.Module`, and tracing it where that is possible.

A traced module can be saved, stored in a key, compared by `lineage` and repaired. An untraced one
can only be queried for actions.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.user_code import import_named, names_code
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.policies.graph.nodes import Node
from rlaudit.policies.graph.program import Program
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.network import check_finite


def module_factory(module: object) -> tuple[Any, str]:
    """The class or function that `--module` names, and a label for it in messages."""
    if isinstance(module, str) and names_code(module):
        return import_named(module), module
    if not callable(module):
        raise LoadOptionError(f"--module is '{module}'. Write it like my_networks:Actor.")
    return module, getattr(module, "__name__", type(module).__name__)


def load_tensors_into(
    module: nn.Module, tensors: Mapping[str, Tensor], name: str, label: str
) -> None:
    """Load `tensors` into `module`. Their names and shapes must match exactly."""
    own = module.state_dict()
    problems = [
        *(f"it lacks {key}" for key in own if key not in tensors),
        *(f"the module has no {key}" for key in tensors if key not in own),
        *(
            f"{key} has shape {tuple(tensors[key].shape)}, not {tuple(own[key].shape)}"
            for key in own
            if key in tensors and tensors[key].shape != own[key].shape
        ),
    ]
    fix = "Name the network that these weights were saved from."
    if problems:
        raise InputError(f"{name} does not fit {label}: {problems[0][:200]}. {fix}")
    check_finite(tensors.values(), name)
    with as_input_error(f"{name} does not fit {label}", fix):
        module.load_state_dict(tensors)
    module.eval()


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. The module's training flags are restored afterwards."""
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad():
            module.eval()
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def run_module(module: nn.Module, observations: Any) -> Any:
    like = next(module.parameters(), torch.zeros(()))
    with evaluating(module):
        if isinstance(observations, dict):
            return module({k: torch.as_tensor(v).to(like) for k, v in observations.items()})
        return module(torch.as_tensor(observations).to(like))


def input_shape(module: nn.Module) -> tuple[int] | None:
    """The input size of the first dense layer, if the module accepts that size and rejects more."""

    def accepts(size: int) -> bool:
        try:
            run_module(module, torch.zeros(2, size))
        except Exception:  # the user's code may raise anything
            return False
        return True

    size = next((x.in_features for x in module.modules() if isinstance(x, nn.Linear)), 0)
    return (size,) if size and accepts(size) and not accepts(size + 1) else None


def try_trace(act: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> list[Node] | None:
    """Trace `act` into nodes with flat inputs. None if they would not reproduce its outputs."""
    size = math.prod(shape)
    x = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))
    x *= torch.logspace(-1, 2, 6).reshape(-1, *[1] * len(shape))
    try:
        nodes = trace(lambda flat, memory: (act(flat.reshape(1, *shape)), memory), size)
        program = Program(nodes)
        program.dry_run(size)
        # Twice, since code that keeps any state responds differently the second time.
        for expected in (act(x.clone()), act(x.clone())):
            actual = program.step(x.reshape(len(x), size))[0]
            torch.testing.assert_close(
                actual, expected.reshape(len(x), -1).float(), rtol=1e-3, atol=1e-4
            )
    except Exception:  # the user's code may raise anything
        return None
    return nodes
