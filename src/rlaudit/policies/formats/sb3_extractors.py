"""The input stage of a Stable-Baselines3 network: dictionary observations and custom extractors."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from torch import Tensor, nn

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.fitting import rounding_nodes
from rlaudit.policies.formats.layers import clip_node
from rlaudit.policies.formats.sb3_data import Statistics
from rlaudit.policies.formats.user_modules import load_tensors_into, module_factory, try_trace
from rlaudit.policies.graph.nodes import Node, affine, branches, columns
from rlaudit.policies.spaces import Joined, Space, choices, is_image, shape_of, width
from rlaudit.storage.inert_pickle import Inert, as_array, path_of

_MAX_DEPTH = 5
_MAX_ITEMS = 100


def part_chains(
    space: Joined, order: list[str], statistics: Statistics | None, scale_pixels: bool, name: str
) -> dict[str, list[Node]]:
    """For each observation key, in the model's `order`, the nodes that select and preprocess it."""
    normalizers = statistics.parts if statistics else {}
    if (statistics and statistics.normalizer) or not normalizers.keys() <= space.parts.keys():
        raise InputError(
            f"The observation statistics are not those of the dictionary that {name} takes. "
            "Name the file that was saved with this policy."
        )
    chains = {}
    for key in order:
        part, span = space.parts[key], space.columns[key]
        chain = [columns(span.start, span.stop), *rounding_nodes(part)]
        if normalizer := normalizers.get(key):
            chain.append(affine(1 / normalizer.std, -normalizer.mean / normalizer.std))
            chain.append(clip_node(normalizer.clip))
        elif isinstance(part, Discrete | MultiDiscrete):
            chain.append(Node("onehot", {"choices": torch.tensor(choices(part))}))
        elif is_image(part) and scale_pixels:
            chain.append(affine(1 / 255, 0.0))
        chains[key] = chain
    return chains


def custom_extractor(
    module: object,
    space: Space,
    chains: Mapping[str, list[Node]],
    tensors: Mapping[str, Tensor],
    kwargs: Any,
    name: str,
) -> list[Node]:
    """The user's feature extractor with the file's weights, built as Stable-Baselines3 does."""
    factory, label = module_factory(module)
    given = Dict([(k, space.parts[k]) for k in chains]) if isinstance(space, Joined) else space
    fix = "It must take the observation space and the file's features_extractor_kwargs."
    with as_input_error(f"{label} failed", fix):
        extractor = factory(given, **_safe_arguments(kwargs, name))
    if not isinstance(extractor, nn.Module):
        raise InputError(f"{label} gave a {type(extractor).__name__}. Name the extractor's class.")
    load_tensors_into(extractor, tensors, name, label)

    def extract(x: Tensor) -> Tensor:
        inputs: Any = torch.unflatten(x, 1, _extractor_input_shape(space)) if not chains else {}
        if isinstance(space, Joined):
            values = torch.split(x, [width(space.parts[key]) for key in chains], dim=1)
            for key, value in zip(chains, values, strict=True):
                inputs[key] = torch.unflatten(value, 1, _extractor_input_shape(space.parts[key]))
        with torch.no_grad(), as_input_error(f"{label} failed on the observations of {name}", fix):
            features: Tensor = extractor(inputs)
        return features

    inputs = (
        sum(width(space.parts[k]) for k in chains) if isinstance(space, Joined) else width(space)
    )
    nodes = try_trace(extract, (inputs,))
    before = branches(*chains.values()) if chains else []
    return [*before, *([Node("code", options={"function": extract})] if nodes is None else nodes)]


def _extractor_input_shape(space: Space) -> tuple[int, ...]:
    """The shape in which an extractor gets one observation."""
    return (
        (width(space),) if isinstance(space, Discrete | MultiDiscrete) else shape_of(space) or (1,)
    )


def _safe_arguments(value: Any, name: str, depth: int = 0) -> Any:
    """The extractor's keyword arguments. The only classes allowed are PyTorch's activations."""
    if depth > _MAX_DEPTH or (isinstance(value, dict | list | tuple) and len(value) > _MAX_ITEMS):
        raise InputError(f"The extractor's settings in {name} are too large. Check the file.")
    if isinstance(value, dict):
        return {key: _safe_arguments(item, name, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_safe_arguments(item, name, depth + 1) for item in value)
    path = path_of(value)
    if isinstance(value, Inert) and path.endswith(".scalar"):
        return as_array(value).item()
    if isinstance(value, type) and path.startswith("torch.nn.modules.activation."):
        if path.rpartition(".")[2] in nn.modules.activation.__all__:
            return getattr(nn, path.rpartition(".")[2])
    elif not isinstance(value, Inert | type):
        return value
    raise InputError(
        f"The extractor's settings in {name} name {path}, and rlaudit runs no code that a file "
        "names. Name a function that loads the model, as module:attribute."
    )
