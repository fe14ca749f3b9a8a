"""Building a policy from nodes, for a file that does not record its spaces.

Such a policy is called bare. It takes its spaces from the first environment or log that it is used
with, and whatever depends on them is stored as an open question in its `Origin`.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.policies.fitting import (
    network_sample_outputs,
    rescaling_warnings,
    saturates_unit_range,
)
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.running_statistics import known_statistics, unrecognised_statistics
from rlaudit.policies.formats.statistics_files import read_statistics_file
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.graph.program import Program
from rlaudit.policies.network import Network, Normalizer, check_finite
from rlaudit.policies.policy import Origin, Outputs, Question
from rlaudit.policies.spaces import Joined, Space, shape_of, unbounded, width
from rlaudit.storage.files import existing, sha256


def origin_of(path: Path, options: LoadOptions, algorithm: str | None = None) -> Origin:
    files = [path, *(existing(x) for x in (options.config, options.normalize) if x is not None)]
    for file in files:
        if file.is_dir():
            raise InputError(f"{file} is a folder. Name the file itself.")
    return Origin(name=str(path), files={str(x): sha256(x) for x in files}, algorithm=algorithm)


def annotate_origin(origin: Origin, *warnings: str, **facts: object) -> Origin:
    return origin.model_copy(update={"warnings": (*origin.warnings, *warnings), **facts})


def with_open_question(origin: Origin, question: Question, text: str = "") -> Origin:
    """`origin` with a question that can be answered only once the spaces are known.

    Until then it has a warning, which is the policy's name followed by `text`.
    """
    warnings = [f"{origin.name} {text}"] if text else []
    return annotate_origin(
        origin, *warnings, open_questions=origin.open_questions | {question: text}
    )


def with_rescaling_question(origin: Origin) -> Origin:
    text = (
        "gives values in [-1, 1], and does not say whether they were rescaled to the actions. "
        "Pass --rescale."
    )
    return annotate_origin(with_open_question(origin, "rescale", text), outputs="unit")


def given_normalizer(options: LoadOptions, size: int | None, name: str) -> Normalizer | None:
    """The scaling that the user's options give for observations of `size` values."""
    if options.pixel_scale is not None:
        return Normalizer(np.zeros(1, np.float32), np.full(1, options.pixel_scale, np.float32))
    if options.normalize is None:
        return None
    path = existing(options.normalize)
    statistics = read_statistics_file(path, size)
    if statistics.parts:
        raise InputError(f"{path} is for a zip with dictionary observations, which {name} is not.")
    normalizer = statistics.normalizer
    if normalizer and not (np.isfinite(normalizer.mean).all() and (normalizer.std > 0).all()):
        raise InputError(f"{path} has invalid observation statistics. Save them again.")
    if normalizer and size is not None and len(normalizer.mean) != size:
        raise InputError(
            f"{path} has statistics of {len(normalizer.mean)} values, but {name} takes {size}. "
            "Name the file that was saved with this policy."
        )
    return normalizer


def bare_policy(
    layers: Sequence[Node],
    observations: Space,
    outputs: Outputs | Space,
    origin: Origin,
    options: LoadOptions,
    normalizer: Normalizer | None = None,
) -> Network:
    """A policy that takes its spaces from the first environment or log that it is used with.

    `outputs` is the action space if the outputs are known to be logits of discrete actions.
    """
    name = origin.name
    check_finite((t for layer in layers for t in layer.tensors.values()), name)
    if options.normalize is not None and isinstance(observations, Joined):
        raise LoadOptionError(f"--normalize does not apply to the several inputs of {name}.")
    normalizer = normalizer or given_normalizer(options, width(observations), name)
    actions: Space = unbounded((Program(layers).dry_run(width(observations))[0].numel(),))
    if not isinstance(outputs, str):
        actions, outputs = outputs, "choices"
    if options.rescale is not None and outputs == "choices":
        raise LoadOptionError(f"{name} chooses among discrete actions. Leave out --rescale.")
    policy = Network(observations, actions, tuple(layers), normalizer, origin=origin).checked()

    if bounds := options.bounds():
        origin = annotate_origin(origin, *rescaling_warnings(policy))
        low, high = bounds
        layers = (*layers, affine((high - low) / 2, (high + low) / 2))
        actions, outputs = Box(low, high, shape_of(actions), np.float32), "continuous"
    elif options.rescale == "env":
        outputs = "stretch"
    elif options.rescale is None and outputs == "values" and _outputs_in_unit_range(policy):
        outputs = "unit"
    if outputs == "unit" and options.rescale is None:
        origin = with_rescaling_question(origin)
    elif outputs == "unit":
        outputs = "values"
    origin = annotate_origin(origin, outputs=outputs)
    return replace(policy, nodes=tuple(layers), action_space=actions, origin=origin)


def extract_normalizer(nodes: Sequence[Node]) -> tuple[list[Node], Normalizer | None]:
    """Split a leading scale, shift and clip from `nodes`, and return them as a `Normalizer`.

    The policy then has the same form as one whose file stores its observation statistics apart.
    """
    scale, shift = np.ones(1), np.zeros(1)
    rest = list(nodes)

    def starts_with(op: str) -> bool:
        """Whether the first node is `op`, and no later node reads the input directly."""
        bypassed = any(back > i + 1 for i, node in enumerate(rest[1:]) for back in node.inputs)
        return len(rest) > 1 and rest[0].op == op and not bypassed

    while starts_with("affine") and (rest[0].tensors["scale"] > 0).all():
        factor, offset = (rest[0].tensors[k].double().numpy().ravel() for k in ("scale", "shift"))
        scale, shift = scale * factor, shift * factor + offset
        rest = rest[1:]
    if len(rest) == len(nodes):
        return rest, None
    clip = np.inf
    if starts_with("hardtanh") and rest[0].options["min_val"] == -rest[0].options["max_val"] < 0:
        clip = rest.pop(0).options["max_val"]
    mean, std = (np.array(x, np.float32) for x in np.broadcast_arrays(-shift / scale, 1 / scale))
    return rest, Normalizer(mean, std, clip)


def warn_unscaled(origin: Origin, options: LoadOptions, shape: tuple[int, ...] = ()) -> Origin:
    """`origin` with a warning about unscaled observations, unless an option gives the scaling."""
    if options.gives_scaling:
        return origin
    note = (
        f"{origin.name} does not scale its observations. If it was trained on scaled ones, its "
        f"actions are wrong: pass {'--pixel-scale' if len(shape) == 3 else '--normalize'}. "
        "If it was not, --raw-observations says so."
    )
    return annotate_origin(origin, note, silent_on_statistics=True)


def _outputs_in_unit_range(policy: Network) -> bool:
    if policy.nodes and policy.nodes[-1].op in ("tanh", "softsign"):
        return True
    return saturates_unit_range(network_sample_outputs(policy))


def embedded_normalizer(
    saved: Any, origin: Origin, options: LoadOptions
) -> tuple[Normalizer | None, Origin]:
    """The observation statistics that a checkpoint stores beside its weights.

    The user's scaling options take precedence. Any unknown entry that looks like statistics is
    named in a warning.
    """
    if options.gives_scaling:
        return None, origin
    if normalizer := known_statistics(saved):
        return normalizer, origin
    if not (unused := unrecognised_statistics(saved)):
        return None, origin
    note = (
        f"{origin.name} has the entries {', '.join(unused[:5])[:200]}, which were not used. If "
        "they are observation statistics, its actions are wrong: pass them as --normalize."
    )
    return None, annotate_origin(origin, note, lacks_statistics=True)
