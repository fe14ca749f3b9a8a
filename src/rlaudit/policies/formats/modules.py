"""A state dict, in the `torch.nn.Module` that the user names for it."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.fitting import UNIT_NOTE, fills_unit, sample_outputs
from rlaudit.policies.formats.answers import SCALING, Answers
from rlaudit.policies.formats.bare import bare_policy, given_normalizer, noting, origin_of
from rlaudit.policies.formats.moments import kept_apart
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.formats.user_modules import code_of, fill, input_shape, run_module, traced
from rlaudit.policies.live import LivePolicy, call_with, wrap_live
from rlaudit.policies.policy import Outputs, Policy
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.traceable import Traceable


def read_state_dict(saved: Any, path: Path, answers: Answers) -> Policy:
    answers.only("a state dict in your own module", "module", "rescale", *SCALING)
    make, label = code_of(answers.module)
    with blaming(f"{label} failed", "It must take no arguments, and return a torch.nn.Module."):
        module = copy.deepcopy(make) if isinstance(make, nn.Module) else make()
    if not isinstance(module, nn.Module):
        raise InputError(f"{label} gave a {type(module).__name__}. Return a torch.nn.Module.")
    fill(module, _state_dict(saved, module, path), str(path), label)
    normalizer, origin = kept_apart(saved, origin_of(path, answers), answers)
    origin = noting(origin, outputs="stretch" if answers.rescale == "env" else None)
    if not (hasattr(module, "step") or hasattr(module, "act")):
        shape = input_shape(module)
        if shape and (nodes := traced(partial(run_module, module), shape)):
            whole = not run_module(module, np.zeros((1, *shape))).is_floating_point()
            outputs: Outputs = "choices" if whole else "values"
            return bare_policy(nodes, unbounded(shape), outputs, origin, answers, normalizer)
        if shape and answers.rescale is None and _within_one(module, shape):
            origin = noting(origin, f"{path} {UNIT_NOTE} Pass --rescale.", outputs="unit")

    inner = wrap_live(module, str(path))
    assert isinstance(inner, LivePolicy)
    normalizer = normalizer or given_normalizer(answers, None, str(path))

    def step(
        observations: Any, state: Array | None, mask: Any = None, rng: Any = None
    ) -> tuple[Any, Any]:
        if normalizer is not None:
            observations = (
                normalizer(observations.reshape(len(observations), -1))
                .reshape(observations.shape)
                .astype(np.float32)
            )
        with torch.no_grad():
            actions, state = call_with(inner._user_step, observations, state, mask=mask, rng=rng)
        return answers.rescaled(actions), state

    spaces = inner.observation_space, inner.action_space
    traceable = None if inner.module is None else Traceable(module, normalizer, answers.bounds())
    return LivePolicy(step, origin, *spaces, dictionaries=True, module=traceable)


def _within_one(module: nn.Module, shape: tuple[int, ...]) -> bool:
    with suppress(Exception):  # its first layer need not show what it takes
        return fills_unit(sample_outputs(partial(run_module, module), shape))
    return False


def _state_dict(saved: Any, module: nn.Module, path: Path) -> dict[str, Tensor]:
    """The file itself, or the one entry of a checkpoint that has this module's names."""
    entries = dict(enumerate(saved)) if isinstance(saved, list) else saved
    nested = entries.items() if isinstance(entries, Mapping) else ()
    candidates = {
        k: x for k, v in [("", saved), *nested] if (x := _unwrapped(tensors_in(v), module))
    }
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    fitting = [k for k, x in candidates.items() if {n: t.shape for n, t in x.items()} == shapes]
    if len(fitting) > 1:
        raise InputError(
            f"{path} holds several networks that fit ({', '.join(map(str, fitting[:5]))}). "
            "Save the one that acts alone."
        )
    if fitting:
        return candidates[fitting[0]]
    return max(candidates.values(), key=lambda x: len(x.keys() & shapes.keys()), default={})


def _unwrapped(tensors: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    """Without the prefix that DataParallel adds."""
    if hasattr(module, "module") or not all(key.startswith("module.") for key in tensors):
        return tensors
    return {key.removeprefix("module."): tensor for key, tensor in tensors.items()}
