"""Checkpoints of skrl's PyTorch agents: the whole agent, or its modules stored apart."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlaudit.policies.formats.answers import Answers
from rlaudit.policies.formats.bare import noting, unscaled
from rlaudit.policies.formats.checkpoints import HIDDEN, Checkpoint, inputs_of
from rlaudit.policies.formats.moments import kept_apart
from rlaudit.policies.formats.settings import setting
from rlaudit.policies.formats.tensors import MAX_BYTES, load_saved, tensors_in
from rlaudit.policies.graph.nodes import Node, affine
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Outputs
from rlaudit.policies.spaces import Space
from rlaudit.storage.files import read_limited, sha256

_ROLES = ("policy", "q_network")
_PREPROCESSORS = ("observation_preprocessor", "state_preprocessor")
_COMPANY = {"optimizer", "policy_optimizer", "target_q_network", "target_policy", "critic_1"}
_NOT_ACTING = r"value|log_std"
_OUTPUT = re.compile(r"(?:([\d.]+)\*)?(?:(\w+)\()?(?:Shape\.)?ACTIONS\)?")


def read_skrl(saved: Any, path: Path, answers: Answers) -> Network | None:
    """None unless `saved` is such a checkpoint."""
    apart = any(map(_is_skrls, tensors_in(saved)))
    files = {key: path.with_name(name) for key, name in preprocessor_names(path.name).items()}
    beside = {key: file for key, file in files.items() if apart and file.is_file()}
    if apart:
        role = "q_network" if "q_network" in path.name else "policy"
        others = {k: load_saved(read_limited(x, MAX_BYTES), str(x)) for k, x in beside.items()}
        saved = {role: saved, **others}
    if not isinstance(saved, Mapping):
        return None
    role = next((role for role in _ROLES if tensors_in(saved.get(role))), "")
    state = tensors_in(saved.get(role))
    like_an_agent = saved.keys() & {*_PREPROCESSORS} or len(saved.keys() & {"value", *_COMPANY}) > 1
    if not state or not (like_an_agent or any(map(_is_skrls, state))):
        return None
    file = Checkpoint("skrl", state, path, answers, "activation", "config")
    file.find_settings(f"models.{role}")
    model = setting(file.settings, f"models.{role}")
    normalizer, origin = kept_apart(saved, file.origin, answers)
    file.origin = noting(origin, files=origin.files | {str(x): sha256(x) for x in beside.values()})
    if apart and normalizer is None:
        file.origin = unscaled(file.origin, answers)

    nodes = _layers(file)
    file.check_all_used(_NOT_ACTING)
    inputs, count = inputs_of(nodes[0]), nodes[-1].units
    if normalizer and len(normalizer.mean) != inputs and _PREPROCESSORS[0] not in saved:
        normalizer = None  # from version 2 on, the state's statistics are those of the critic
    hidden, last, scale = _described(file, model, nodes)
    outputs: Outputs | Space = "values"
    if role == "q_network":
        outputs = Discrete(count)
    elif model is None and "," not in (answers.activation or ""):
        file.note(
            f"{path} does not say what follows its last layer, so nothing was added. If its "
            "model ends in tanh, pass --activation NAME,tanh; if not, NAME,identity says so."
        )
    ending = file.last_activation(last)
    if not ending and any(key.startswith("log_std") for key in state):
        outputs = "continuous"
    nodes += ending if scale == 1 else [*ending, affine(scale, 0)]
    return file.policy(file.activated(nodes, hidden, "elu"), inputs, outputs, normalizer)


def _is_skrls(key: str) -> bool:
    return key == "log_std_parameter" or key.endswith("_container.0.weight")


def preprocessor_names(name: str) -> dict[str, str]:
    """policy_100.pt goes with state_preprocessor_100.pt, and best_policy.pt likewise."""
    names = {key: re.sub("|".join(_ROLES), key, name) for key in _PREPROCESSORS}
    return {key: other for key, other in names.items() if other != name}


def _layers(file: Checkpoint) -> list[Node]:
    """The model's modules in the order in which they were made, with activations between them."""
    nodes: list[Node] = []
    names = [name for name in file.children("") if not re.match(_NOT_ACTING, name)]
    for name in names:
        activated = name != names[-1]
        if file.has(f"{name}.weight_ih_l0"):
            nodes += file.recurrent(name)
        elif file.children(name):
            nodes += file.sequence(name, activated=activated)
        else:
            nodes += [file.layer(name), HIDDEN] if activated else [file.layer(name)]
        if not nodes or any(node.op == "conv" for node in nodes):
            raise file.unknown(name)
    return nodes


def _described(file: Checkpoint, model: Any, nodes: list[Node]) -> tuple[Any, Any, float]:
    """The hidden activation, the last one, and the scale of the outputs, as the settings say."""
    blocks = setting(model, "network") or []
    output = _OUTPUT.fullmatch(str(setting(model, "output") or "ACTIONS").replace(" ", ""))
    if not blocks:  # before version 1.3
        blocks = [{"activations": setting(model, "hidden_activation")}]
    names = ["STATES", *(block.get("name") for block in blocks)]
    hidden = {str(x) for block in blocks for x in np.ravel(block.get("activations") or [])}
    chained = all(
        block.get("input", name) in (name, "OBSERVATIONS" if name == "STATES" else name)
        for block, name in zip(blocks, names, strict=False)
    )
    if not output or not chained or len(hidden) > 1:
        raise file.unknown("models, which are no plain chain with one activation,")
    listed = [size for block in blocks for size in block.get("layers", [None])]
    file.check_sizes(setting(model, "hiddens") or listed, nodes[:-1])
    last = output[2] or setting(model, "output_activation") or None
    return min(hidden, default=None), last, float(output[1] or setting(model, "output_scale") or 1)
