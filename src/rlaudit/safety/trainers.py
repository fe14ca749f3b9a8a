"""The settings that RL Zoo, RSL-RL and skrl pass to `eval`, or import by a short name."""

import builtins
import re

import yaml

from rlaudit.safety.expressions import disallowed_names
from rlaudit.safety.import_paths import is_allowed_path
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.yaml_nodes import all_nodes, is_constructed, is_ordered_dict, is_text, pairs_in
from rlaudit.storage.allowed_names import HARMLESS

_ZOO_EVALUATES = (
    *("normalize", "policy_kwargs", "monitor_kwargs", "replay_buffer_class"),
    *("replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs", "env_kwargs"),
)
_ZOO_IMPORTS = ("policy", "env_wrapper", "vec_env_wrapper", "callback")
_ZOO_NAMES = re.compile(
    r"dict|nn|th|torch|\.nn|\.optim|HerReplayBuffer|RMSpropTFLike|"
    + "|".join(
        rf"\.{name}" for module, name in HARMLESS if module.startswith(("torch.nn", "torch.op"))
    )
)
_EVALUATED_CLASSES = re.compile(
    r"(\w+_)?(class_name|preprocessor|noise)|learning_rate_scheduler|(in|out)put_shape"
)
_TRAINER_KEYS = {"agent", "models", "policy", "algorithm", "actor", "runner"}
_TRAINER_CLASS = re.compile(r"(Shape\.)?[A-Z]\w*|")
_SKRL_FORMULAS = ("input", "output", "exploration_scheduler")
_SKRL_NAMES = re.compile(rf"min|max|abs|(?!({'|'.join(dir(builtins))})$)[A-Za-z]\w*")


def check_trainer_settings(roots: list[yaml.Node], log: ProblemLog, *, is_zoo_config: bool) -> None:
    nodes = list(all_nodes(*roots))
    pairs = [pair for node in nodes for pair in pairs_in(node)]
    keys = {key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode)}
    if is_zoo_config or "n_timesteps" in keys:
        if any(is_constructed(node) and not is_ordered_dict(node) for node in nodes):
            log.inconclusive("has settings that are computed while it loads")
        for key, value in pairs:
            _check_zoo_setting(key, value, log)
    if keys & _TRAINER_KEYS:
        for key, value in pairs:
            _check_trainer_setting(key, value, log)


def check_class_names(pairs: list[tuple[str, str]], log: ProblemLog) -> None:
    """Check the (key, string) pairs of a pickle, if they are settings that RSL-RL evaluates."""
    if any(key in _TRAINER_KEYS for key, _ in pairs):
        for key, text in pairs:
            if key.endswith("class_name") and not _is_trainer_class(text):
                log.finding(f"has RSL-RL evaluate {text}, as its '{key}'", text)


def _check_zoo_setting(key: yaml.Node, value: yaml.Node, log: ProblemLog) -> None:
    if key.value in _ZOO_IMPORTS:
        for named in _class_names(value):
            name = str(named.value) if isinstance(named, yaml.ScalarNode) else ""
            if not name or name == "<<":
                log.inconclusive(f"does not give its '{key.value}' as a plain string")
            elif "." in name and not is_allowed_path(name):
                log.finding(f"has RL Zoo import {name}, as its '{key.value}'", name)
    elif key.value in _ZOO_EVALUATES and is_text(value):
        if key.value == "normalize" and value.value.isidentifier():  # nothing calls its value
            return
        for name in disallowed_names(value.value, _ZOO_NAMES):
            log.finding(f"has RL Zoo evaluate its '{key.value}', which refers to {name}", name)


def _check_trainer_setting(key: yaml.Node, value: yaml.Node, log: ProblemLog) -> None:
    """RSL-RL and skrl evaluate the names of classes, and skrl writes source from its `models`."""
    if not isinstance(key, yaml.ScalarNode):
        return
    if _EVALUATED_CLASSES.fullmatch(key.value):
        if is_constructed(value) and "python/name:" not in value.tag:
            log.inconclusive(f"computes its '{key.value}' while it loads")
        elif is_text(value) and not _is_trainer_class(value.value):
            reason = f"has RSL-RL or skrl evaluate {value.value}, as its '{key.value}'"
            if key.value.endswith("noise") and re.fullmatch(r"[\w .-]*", value.value):
                log.inconclusive(reason)  # other programs use that key for a plain word
            else:
                log.finding(reason, value.value)
    elif key.value == "exploration_scheduler" and is_text(value):
        _check_formula(key.value, value.value, log)
    elif key.value == "models":
        _check_skrl_models(value, log)


def _check_skrl_models(models: yaml.Node, log: ProblemLog) -> None:
    nodes = list(all_nodes(models))
    pairs = [pair for node in nodes if isinstance(node, yaml.MappingNode) for pair in node.value]
    if not any(key.value in ("network", *_SKRL_FORMULAS) for key, _ in pairs):
        return
    formulas = {value: key.value for key, value in pairs if key.value in _SKRL_FORMULAS}
    for node in nodes:
        if is_constructed(node):
            log.inconclusive("has settings that are computed while it loads")
        elif is_text(node) and node in formulas:
            _check_formula(formulas[node], node.value, log)
        elif is_text(node) and not re.fullmatch(r"[\w.+-]*|<<", node.value):
            log.inconclusive(f"has text among its models that skrl could run: {node.value[:80]}")


def _check_formula(key: str, formula: str, log: ProblemLog) -> None:
    for name in disallowed_names(formula, _SKRL_NAMES):
        log.finding(f"has skrl run its '{key}', which refers to {name}", name)


def _is_trainer_class(text: str) -> bool:
    is_stock = text.startswith(("rsl_rl", "torch.")) and is_allowed_path(text)
    return is_stock or _TRAINER_CLASS.fullmatch(text) is not None


def _class_names(value: yaml.Node) -> list[yaml.Node]:
    """RL Zoo takes a name, or a mapping from a name to its arguments, or a list of those."""
    names = []
    for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
        if isinstance(item, yaml.MappingNode):
            names += [name for name, _ in item.value]
        elif not item.tag.endswith("null"):
            names.append(item)
    return names
