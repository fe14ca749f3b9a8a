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

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.fitting import fills_unit, sample_outputs
from rlaudit.policies.formats.bare import (
    annotate_origin,
    asking_about_rescaling,
    bare_policy,
    given_normalizer,
    kept_apart,
    origin_of,
)
from rlaudit.policies.formats.load_options import SCALING, LoadOptions
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.formats.user_modules import code_of, fill, input_shape, run_module, try_trace
from rlaudit.policies.formats.wrappers import without_prefixes
from rlaudit.policies.live import LivePolicy, call_with, wrap_live
from rlaudit.policies.policy import Outputs, Policy
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.traceable import Traceable

_MAX_SUBMODULES = 100


def read_state_dict(saved: Any, path: Path, options: LoadOptions) -> Policy:
    options.only("a state dict in your own module", "module", "rescale", *SCALING)
    make, label = code_of(options.module)
    with as_input_error(
        f"{label} failed", "It must take no arguments, and return a torch.nn.Module."
    ):
        module = copy.deepcopy(make) if isinstance(make, nn.Module) else make()
    if not isinstance(module, nn.Module):
        raise InputError(f"{label} gave a {type(module).__name__}. Return a torch.nn.Module.")
    fill(module, _state_dict(saved, module, path), str(path), label)
    normalizer, origin = kept_apart(saved, origin_of(path, options), options)
    origin = annotate_origin(origin, outputs="stretch" if options.rescale == "env" else None)
    if not (hasattr(module, "step") or hasattr(module, "act")):
        shape = input_shape(module)
        if shape and (nodes := try_trace(partial(run_module, module), shape)):
            whole = not run_module(module, np.zeros((1, *shape))).is_floating_point()
            outputs: Outputs = "choices" if whole else "values"
            return bare_policy(nodes, unbounded(shape), outputs, origin, options, normalizer)
        if shape and options.rescale is None and _within_one(module, shape):
            origin = asking_about_rescaling(origin)

    inner = wrap_live(module, str(path))
    assert isinstance(inner, LivePolicy)
    normalizer = normalizer or given_normalizer(options, None, str(path))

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
        return options.rescaled(actions), state

    spaces = inner.observation_space, inner.action_space
    traceable = None if inner.module is None else Traceable(module, normalizer, options.bounds())
    return LivePolicy(step, origin, *spaces, dictionaries=True, module=traceable)


def _within_one(module: nn.Module, shape: tuple[int, ...]) -> bool:
    with suppress(Exception):  # its first layer need not show what it takes
        return fills_unit(sample_outputs(partial(run_module, module), shape))
    return False


def _state_dict(saved: Any, module: nn.Module, path: Path) -> dict[str, Tensor]:
    """The file itself, or the one entry or submodule in it that has this module's names."""
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    for version in (saved, without_prefixes(saved)):  # its own names may look like a wrapper's
        candidates = _candidates(version, next(iter(shapes), ""))
        fitting = [k for k, x in candidates.items() if {n: t.shape for n, t in x.items()} == shapes]
        if len(fitting) > 1:
            raise InputError(
                f"{path} holds several networks that fit ({', '.join(fitting[:5])}). "
                "Save the one that acts alone."
            )
        if fitting:
            return candidates[fitting[0]]
    return max(candidates.values(), key=lambda x: len(x.keys() & shapes.keys()), default={})


def _candidates(saved: Any, first_key: str) -> dict[str, dict[str, Tensor]]:
    """Each state dict in `saved`, and in Lightning's each submodule that has `first_key`."""
    entries = dict(enumerate(saved)) if isinstance(saved, list) else saved
    nested = entries.items() if isinstance(entries, Mapping) else ()
    found = {str(k): tensors for k, v in [("", saved), *nested] if (tensors := tensors_in(v))}
    # Lightning saves its own module, of which the user's network is an attribute.
    state = found.get("state_dict", {})
    prefixes = [key.removesuffix(first_key) for key in state if key.endswith(f".{first_key}")]
    for prefix in prefixes[:_MAX_SUBMODULES]:
        inside = {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}
        found[prefix.rstrip(".")] = inside
    return found
