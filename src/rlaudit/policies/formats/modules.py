"""Loading a state dict into the `torch.nn.Module` that the user names with `--module`."""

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
from rlaudit.policies.fitting import sample_outputs, saturates_unit_range
from rlaudit.policies.formats.bare import (
    annotate_origin,
    bare_policy,
    embedded_normalizer,
    given_normalizer,
    origin_of,
    with_rescaling_question,
)
from rlaudit.policies.formats.load_options import SCALING, LoadOptions
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.formats.user_modules import (
    input_shape,
    load_tensors_into,
    module_factory,
    run_module,
    try_trace,
)
from rlaudit.policies.formats.wrappers import without_prefixes
from rlaudit.policies.live import LivePolicy, call_with, wrap_live
from rlaudit.policies.policy import Outputs, Policy
from rlaudit.policies.spaces import Array, unbounded
from rlaudit.policies.traceable import Traceable

_MAX_SUBMODULES = 100


def read_state_dict(saved: Any, path: Path, options: LoadOptions) -> Policy:
    options.only("a state dict in your own module", "module", "rescale", *SCALING)
    factory, label = module_factory(options.module)
    with as_input_error(
        f"{label} failed", "It must take no arguments, and return a torch.nn.Module."
    ):
        module = copy.deepcopy(factory) if isinstance(factory, nn.Module) else factory()
    if not isinstance(module, nn.Module):
        raise InputError(f"{label} gave a {type(module).__name__}. Return a torch.nn.Module.")
    load_tensors_into(module, _state_dict(saved, module, path), str(path), label)
    normalizer, origin = embedded_normalizer(saved, origin_of(path, options), options)
    origin = annotate_origin(origin, outputs="stretch" if options.rescale == "env" else None)
    if not (hasattr(module, "step") or hasattr(module, "act")):
        shape = input_shape(module)
        if shape and (nodes := try_trace(partial(run_module, module), shape)):
            is_integer = not run_module(module, np.zeros((1, *shape))).is_floating_point()
            outputs: Outputs = "choices" if is_integer else "values"
            return bare_policy(nodes, unbounded(shape), outputs, origin, options, normalizer)
        if shape and options.rescale is None and _outputs_in_unit_range(module, shape):
            origin = with_rescaling_question(origin)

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
    traceable = inner.traceable and Traceable(module, normalizer, options.bounds())
    policy = LivePolicy(
        step, origin, *spaces, dictionaries=True, module=module, traceable=traceable
    )
    # The module's loss would get observations and actions that are not scaled as it expects.
    if normalizer is None and options.rescale in (None, "no"):
        policy.loss = inner.loss
    return policy


def _outputs_in_unit_range(module: nn.Module, shape: tuple[int, ...]) -> bool:
    with suppress(Exception):  # its first layer may not reveal the input's shape
        return saturates_unit_range(sample_outputs(partial(run_module, module), shape))
    return False


def _state_dict(saved: Any, module: nn.Module, path: Path) -> dict[str, Tensor]:
    """The state dict in `saved` whose names and shapes match `module`, or else the closest one."""
    shapes = {key: value.shape for key, value in module.state_dict().items()}
    # Its real names may look like a wrapper's prefixes.
    for version in (saved, without_prefixes(saved)):
        candidates = _candidates(version, next(iter(shapes), ""))
        matching = [
            k for k, x in candidates.items() if {n: t.shape for n, t in x.items()} == shapes
        ]
        if len(matching) > 1:
            raise InputError(
                f"{path} holds several networks that match the module "
                f"({', '.join(matching[:5])}). Save the policy's network in a file of its own."
            )
        if matching:
            return candidates[matching[0]]
    return max(candidates.values(), key=lambda x: len(x.keys() & shapes.keys()), default={})


def _candidates(saved: Any, first_key: str) -> dict[str, dict[str, Tensor]]:
    """Every state dict in `saved`, and every Lightning submodule that has `first_key`."""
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
