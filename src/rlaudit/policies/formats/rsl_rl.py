"""Checkpoints of rsl_rl, which legged_gym, Isaac Lab and mjlab train with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlaudit.policies.formats.answers import SCALING, Answers, LoadOptionError
from rlaudit.policies.formats.checkpoints import Checkpoint, clipped, inputs_of
from rlaudit.policies.formats.moments import kept_apart, normalizer_of
from rlaudit.policies.formats.settings import setting
from rlaudit.policies.formats.tensors import tensors_in
from rlaudit.policies.graph.nodes import Node, affine, columns
from rlaudit.policies.network import Network

_DEVIATIONS = ("std", "log_std", "distribution.std_param", "distribution.log_std_param")
_NOT_ACTING = r"(log_)?std$|distribution\.|critic|teacher|memory_[ct]\."


def read_rsl_rl(saved: Any, path: Path, answers: Answers) -> Network | None:
    """None unless `saved` is such a checkpoint."""
    if not (found := _acting_part(saved)):
        return None
    state, role, names = found
    file = Checkpoint("rsl_rl", state, path, answers, "activation", "config")
    places = (role, "policy", f"runner.{role}", "runner.policy")
    file.find_settings(*(f"{place}.activation" for place in places))
    model = setting(
        file.settings, *(x for x in places if setting(file.settings, f"{x}.activation"))
    )

    statistics, memory, mlp = names
    normalizer, file.origin = kept_apart(saved, file.origin, answers)
    normalizer = normalizer_of(file.part(statistics)) or normalizer
    layers = file.sequence(mlp, activated=False)
    nodes = [*file.recurrent(memory), *layers]
    file.check_all_used(_NOT_ACTING)
    file.check_sizes(setting(model, f"{role}_hidden_dims", "hidden_dims"), layers[:-1])
    flags = setting(model, f"{role}_obs_normalization", "obs_normalization")
    wanted = flags is True or setting(file.settings, "empirical_normalization") is True
    if wanted and not normalizer and not set(SCALING) & set(answers.given):
        raise LoadOptionError(
            f"The settings of {path} say that it normalises observations, but it holds no "
            "statistics. Pass --normalize, or --raw-observations."
        )

    nodes += _mean(file, model, layers[-1].units)
    if isinstance(bound := setting(file.settings, "clip_actions"), int | float) and bound > 0:
        nodes.append(clipped(bound))
    nodes = file.activated(nodes, setting(model, "activation"), "elu")
    return file.policy(nodes, inputs_of(nodes[0]), "continuous", normalizer)


def _acting_part(saved: Any) -> tuple[Any, str, tuple[str, str, str]] | None:
    """Its state dict, its role, and the names of its statistics, memory and dense layers."""
    if not isinstance(saved, Mapping):
        return None
    for role in ("student", "actor"):
        state = tensors_in(saved.get(f"{role}_state_dict"))  # from version 4 on
        if "iter" in saved and any(key.startswith("mlp.") for key in state):
            return state, role, ("obs_normalizer", "rnn.rnn", "mlp")
        state = tensors_in(saved.get("model_state_dict", saved))
        if f"{role}.0.weight" in state and ("iter" in saved or "std" in state):
            return state, role, (f"{role}_obs_normalizer", f"memory_{role[0]}.rnn", role)
    return None


def _mean(file: Checkpoint, model: Any, outputs: int) -> list[Node]:
    """From the last layer to the action. A deviation that is no parameter is its second half."""
    kind = str(setting(model, "distribution_cfg.class_name"))
    if "Beta" in kind:
        raise file.unknown(kind)
    if file.has("distribution.range_scale"):
        scale, shift = (file.tensors[f"distribution.range_{x}"] for x in ("scale", "offset"))
        return [columns(0, outputs // 2), Node("tanh"), affine(scale, shift)]
    if any(map(file.has, _DEVIATIONS)) or outputs % 2:
        return []
    if model is None:
        file.note(
            f"{file.path} has no deviation of its own, so the first half of its outputs were taken "
            "as the mean of a Gaussian. Pass the run's settings as --config to be sure."
        )
    elif "Heteroscedastic" not in kind and not setting(model, "state_dependent_std"):
        return []
    return [columns(0, outputs // 2)]
