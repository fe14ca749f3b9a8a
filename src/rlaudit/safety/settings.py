"""YAML settings: the tags that build Python objects, and the text that trainers run."""

import builtins
import re
from collections.abc import Iterator

import yaml

from rlaudit.safety.expressions import foreign_names
from rlaudit.safety.notes import Notes
from rlaudit.storage.allowed_names import HARMLESS
from rlaudit.storage.pickles import PastLimitError

IMPORTING_KEYS = ("_target_", "auto_map")
"""Hydra and Transformers import what settings name under these."""
_MOST_BYTES = 2**20
_STANDARD = "tag:yaml.org,2002:"
_PYTHON_TAG = re.compile(rf"{_STANDARD}python/(name|module|object(?:/apply|/new)?):(.*)", re.DOTALL)
_ZOO_EVALUATES = (
    *("normalize", "policy_kwargs", "monitor_kwargs", "replay_buffer_class"),
    *("replay_buffer_kwargs", "rollout_buffer_class", "rollout_buffer_kwargs", "env_kwargs"),
)
_ZOO_IMPORTS = ("policy", "env_wrapper", "vec_env_wrapper", "callback")
_ZOO_NAMES = re.compile(
    r"dict|nn|th|torch|\.nn|\.optim|HerReplayBuffer|RMSpropTFLike|"
    + "|".join(rf"\.{name}" for home, name in HARMLESS if home.startswith(("torch.nn", "torch.op")))
)
_ZOO_CLASSES = re.compile(
    r"""sb3_contrib\.common\.wrappers\.TimeFeatureWrapper
    |stable_baselines3\.common\.(atari_wrappers\.AtariWrapper|vec_env\.VecFrameStack)
    |(rl_zoo3|utils)\.wrappers\.(History|TimeFeature|ActionRepeat|ActionSmoothing|ActionNoise
        |DelayedReward|DoneOnSuccess|TruncatedOnSuccess|MaskVelocity|HistoryWrapperObsDict)
        (Wrapper)?
    |(rl_zoo3|utils)\.wrappers\.FrameSkip
    |(gym|gymnasium)\.wrappers\.(\w+\.)?(Flatten|Resize|Gray[Ss]cale)Observation
    |(gym_)?minigrid\.wrappers\.FlatObsWrapper""",
    re.VERBOSE,
)
_EVALUATED_CLASSES = re.compile(
    r"(\w+_)?(class_name|preprocessor|noise)|learning_rate_scheduler|(in|out)put_shape"
)
_TRAINER_KEYS = {"agent", "models", "policy", "algorithm", "actor", "runner"}
_TRAINER_CLASS = re.compile(r"(Shape\.|rsl_rl(\.[a-z_]+)+[.:])?[A-Z]\w*|")
_SKRL_FORMULAS = ("input", "output", "exploration_scheduler")
_SKRL_NAMES = re.compile(rf"min|max|abs|(?!({'|'.join(dir(builtins))})$)[A-Za-z]\w*")


def judge_yaml(content: bytes, name: str, notes: Notes) -> None:
    if len(content) > _MOST_BYTES:
        raise PastLimitError(f"it is over the limit of {_MOST_BYTES // 2**20} MB for settings")
    # Composing gives the tree of tags and text, and builds none of the objects.
    nodes = list(_nodes(*yaml.compose_all(content, yaml.SafeLoader)))
    pairs = [pair for node in nodes for pair in _pairs(node)]
    for node in nodes:
        _judge_tag(node.tag, notes)
    keys = {key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode)}
    for key in sorted(keys.intersection(IMPORTING_KEYS)):
        notes.doubt(f"names code to import, under '{key}'")
    if name == "config.yml" or "n_timesteps" in keys:
        if any(_is_built(node) and not _is_list_of_pairs(node) for node in nodes):
            notes.doubt("has settings that are worked out while it loads")
        for key, value in pairs:
            _judge_zoo_setting(key, value, notes)
    if keys & _TRAINER_KEYS:
        for key, value in pairs:
            _judge_trainer_setting(key, value, notes)


def _judge_tag(tag: str, notes: Notes) -> None:
    if python := _PYTHON_TAG.fullmatch(tag):
        module, _, name = python[2].rpartition(".")
        if python[1] == "module" or (module or "builtins", name) not in HARMLESS:
            notes.finding(f"has a tag that imports {python[2]}", python[2])
    elif not tag.startswith(_STANDARD):
        notes.doubt(f"has the tag {tag}, whose meaning is up to the program that reads it")


def _judge_zoo_setting(key: yaml.Node, value: yaml.Node, notes: Notes) -> None:
    if key.value in _ZOO_IMPORTS:
        for named in _class_names(value):
            name = str(named.value) if isinstance(named, yaml.ScalarNode) else ""
            if not name or name == "<<":
                notes.doubt(f"does not name its '{key.value}' plainly")
            elif "." in name and not _ZOO_CLASSES.fullmatch(name):
                notes.finding(f"has RL Zoo import {name}, as its '{key.value}'", name)
    elif key.value in _ZOO_EVALUATES and _is_text(value):
        if key.value == "normalize" and value.value.isidentifier():  # nothing calls its value
            return
        for name in foreign_names(value.value, _ZOO_NAMES):
            notes.finding(f"has RL Zoo evaluate its '{key.value}', which refers to {name}", name)


def _judge_trainer_setting(key: yaml.Node, value: yaml.Node, notes: Notes) -> None:
    """RSL-RL and skrl evaluate the names of classes, and skrl writes source from its `models`."""
    if not isinstance(key, yaml.ScalarNode):
        return
    if _EVALUATED_CLASSES.fullmatch(key.value):
        if _is_built(value) and "python/name:" not in value.tag:
            notes.doubt(f"works out its '{key.value}' while it loads")
        elif _is_text(value) and not _TRAINER_CLASS.fullmatch(value.value):
            reason = f"has RSL-RL or skrl evaluate {value.value}, as its '{key.value}'"
            if key.value.endswith("noise") and re.fullmatch(r"[\w .-]*", value.value):
                notes.doubt(reason)  # many programs have a word of their own under that key
            else:
                notes.finding(reason, value.value)
    elif key.value == "exploration_scheduler" and _is_text(value):
        _judge_formula(key.value, value.value, notes)
    elif key.value == "models":
        _judge_skrl_models(value, notes)


def _judge_skrl_models(models: yaml.Node, notes: Notes) -> None:
    nodes = list(_nodes(models))
    pairs = [pair for node in nodes if isinstance(node, yaml.MappingNode) for pair in node.value]
    if not any(key.value in ("network", *_SKRL_FORMULAS) for key, _ in pairs):
        return
    formulas = {value: key.value for key, value in pairs if key.value in _SKRL_FORMULAS}
    for node in nodes:
        if _is_built(node):
            notes.doubt("has settings that are worked out while it loads")
        elif _is_text(node) and node in formulas:
            _judge_formula(formulas[node], node.value, notes)
        elif _is_text(node) and not re.fullmatch(r"[\w.+-]*|<<", node.value):
            notes.doubt(f"has text among its models that skrl could run: {node.value[:80]}")


def _judge_formula(key: str, formula: str, notes: Notes) -> None:
    for name in foreign_names(formula, _SKRL_NAMES):
        notes.finding(f"has skrl run its '{key}', which refers to {name}", name)


def _is_text(node: yaml.Node) -> bool:
    return node.tag.endswith(("str", "unicode", "value"))


def _is_list_of_pairs(node: yaml.Node) -> bool:
    """Whether it is an OrderedDict as PyYAML writes one."""
    if not node.tag.endswith("OrderedDict") or not isinstance(node, yaml.SequenceNode):
        return False
    return all(
        isinstance(items, yaml.SequenceNode)
        and all(isinstance(pair, yaml.SequenceNode) for pair in items.value)
        for items in node.value
    )


def _class_names(value: yaml.Node) -> list[yaml.Node]:
    """RL Zoo takes a name, or a mapping from a name to its arguments, or a list of those."""
    names = []
    for item in value.value if isinstance(value, yaml.SequenceNode) else [value]:
        if isinstance(item, yaml.MappingNode):
            names += [name for name, _ in item.value]
        elif not item.tag.endswith("null"):
            names.append(item)
    return names


def _is_built(node: yaml.Node) -> bool:
    return _PYTHON_TAG.fullmatch(node.tag) is not None


def _pairs(node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
    """An OrderedDict is written as a list of lists of two."""
    if isinstance(node, yaml.MappingNode):
        return list(node.value)
    if isinstance(node, yaml.SequenceNode) and len(node.value) == 2:
        return [(node.value[0], node.value[1])]
    return []


def _nodes(*roots: yaml.Node) -> Iterator[yaml.Node]:
    """Each once, however many aliases it has."""
    waiting, seen = list(roots), set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if isinstance(node, yaml.MappingNode):
                waiting += [part for pair in node.value for part in pair]
            elif isinstance(node, yaml.SequenceNode):
                waiting += node.value
