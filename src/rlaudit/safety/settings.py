"""Settings files. Each format is read into YAML's tree of nodes, and checked by the same rules."""

import base64
import configparser
import io
import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import yaml

from rlaudit.safety.import_paths import check_key, check_value, is_allowed_path, is_import_key
from rlaudit.safety.keras_models import check_keras_object
from rlaudit.safety.lerobot import check_lerobot_object
from rlaudit.safety.pickle_files import check_inner_bytes, check_pickles
from rlaudit.safety.problems import ProblemLog
from rlaudit.safety.trainers import check_trainer_settings
from rlaudit.safety.yaml_nodes import (
    PYTHON_TAG,
    STANDARD_TAG,
    all_nodes,
    children_of,
    is_constructed,
    is_false,
    is_ordered_dict,
    is_text,
    pairs_in,
    to_node,
)
from rlaudit.safety.zarr_arrays import check_zarr_object
from rlaudit.storage.allowed_names import HARMLESS
from rlaudit.storage.pickles import LimitExceededError, parse_json

YAML_CODE = re.compile(r"!!python/|_target_:|%TAG|!<tag:")
"""Text with any of these is checked as YAML, wherever it is."""
_MAX_TEXT_BYTES = 2**20
"""The limit for YAML, TOML and INI, whose parsers are slow."""
_TRANSFORMERS_MODELS = re.compile(r"transformers\.models\.\w+\.modeling_\w+\.(?!Auto)[A-Z]\w+")
_DESCRIPTIONS = ("__doc__", "__module__", "module")
"""Fields with which Stable-Baselines3 describes a pickled object. It never reads them back."""


def check_yaml(content: bytes, name: str, log: ProblemLog) -> None:
    # Composing gives the tree of tags and text, and builds none of the objects.
    documents = list(yaml.compose_all(_within_limit(content), yaml.SafeLoader))
    nodes = list(all_nodes(*documents))
    array_classes = _array_classes(nodes)
    for node in nodes:
        if node not in array_classes:
            _check_tag(node.tag, log)
    _check_nodes(documents, log, is_zoo_config=name == "config.yml")


def check_toml(content: bytes, log: ProblemLog) -> None:
    check_settings(tomllib.loads(_within_limit(content).decode()), log)


def check_ini(content: bytes, log: ProblemLog) -> None:
    parser = configparser.RawConfigParser(strict=False, allow_no_value=True)
    parser.read_string("[top]\n" + _within_limit(content).decode("utf-8-sig"))
    sections = {
        name: {key: (value or "").strip("'\"") for key, value in section.items()}
        for name, section in parser.items()
    }
    if "handlers" in sections:
        log.inconclusive("configures logging, whose loader evaluates its classes and arguments")
    check_settings(sections, log)


def check_json(content: bytes, log: ProblemLog) -> None:
    """Check one JSON document, or one on each line."""
    documents: Iterable[Any]
    try:
        documents = [parse_json(content)]
    except (json.JSONDecodeError, LimitExceededError):
        if content and not io.BytesIO(content).readline().rstrip().endswith((b"}", b"]")):
            raise
        documents = (parse_json(line) for line in io.BytesIO(content) if line.strip())
    for document in documents:
        check_settings(document, log)


def check_msgpack(content: Any, log: ProblemLog) -> bool:
    """Check `content` if it is one MessagePack mapping, as Flax writes, and say whether it is."""
    import msgpack

    def counted(container: Any) -> Any:
        log.spend("settings values", len(container) + 1)
        return container

    try:
        settings = msgpack.unpackb(
            content,
            strict_map_key=False,
            object_hook=counted,
            list_hook=counted,
            ext_hook=lambda _code, data: data,
            max_array_len=log.limits["settings values"],
            max_map_len=log.limits["settings values"],
        )
    except LimitExceededError:
        raise
    except (ValueError, TypeError):
        return False
    check_settings(settings, log)
    return True


def check_settings(settings: Any, log: ProblemLog) -> None:
    """Check settings that are already plain Python values."""
    for value in _values(settings):
        if isinstance(value, bytes):  # msgpack-numpy pickles arrays of objects
            check_inner_bytes(value, log)
        elif isinstance(value, dict):
            check_keras_object(value, log)
            check_lerobot_object(value, log)
            check_zarr_object(value, log)
    _check_nodes([to_node(_without_pickles(settings, log))], log)


def check_embedded_json(text: str, log: ProblemLog) -> bool:
    """Check `text` if it is a JSON object, and say whether it is."""
    if text.lstrip().startswith("{"):
        with suppress(json.JSONDecodeError):
            check_settings(parse_json(text), log)
            return True
    return False


def check_embedded_yaml(text: str, log: ProblemLog) -> None:
    """Check `text` as YAML, if it has the tags or keys with which YAML names code."""
    if YAML_CODE.search(text):
        with (text_log := log.inside("(YAML text)")).reading("YAML"):
            check_yaml(text.encode(), "", text_log)


def _without_pickles(settings: Any, log: ProblemLog) -> Any:
    """Check the pickles that Stable-Baselines3 keeps in its settings, and return the rest."""
    if not isinstance(settings, dict):
        return settings
    rest = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict) and ":serialized:" in value:
            with (field_log := log.inside(key)).reading("a pickle"):
                check_pickles(base64.b64decode(value[":serialized:"].encode()), field_log)
            rest[key] = {name: item for name, item in value.items() if name not in _DESCRIPTIONS}
    return rest


def _check_nodes(roots: list[yaml.Node], log: ProblemLog, *, is_zoo_config: bool = False) -> None:
    check_trainer_settings(roots, log, is_zoo_config=is_zoo_config)
    waiting = [("", root) for root in roots]
    seen = set()
    while waiting:
        if (entry := waiting.pop()) in seen:  # an alias can put one node under several keys
            continue
        seen.add(entry)
        log.spend("settings values", 1)
        key, node = entry
        _check_node(key, node, log)
        if not isinstance(node, yaml.ScalarNode):
            waiting += reversed(list(_children(key, node, log)))


def _check_node(key: str, node: yaml.Node, log: ProblemLog) -> None:
    text = node.value if isinstance(node, yaml.ScalarNode) else None
    if key == "trust_remote_code" and not is_false(node):
        log.finding("lets Transformers download and run code", key)
    elif "attn_implementation" in key and "/" in (text or ""):
        log.finding(f"has Transformers download and run the kernel {text}", text)
    elif is_import_key(key) and (is_constructed(node) or node.tag.endswith("binary")):
        log.inconclusive(f"computes its '{key}' while it loads")
    elif text and not node.tag.endswith("null") and not check_embedded_json(text, log):
        check_value(key, text, log)
        check_embedded_yaml(text, log)


def _children(key: str, node: yaml.Node, log: ProblemLog) -> Iterator[tuple[str, yaml.Node]]:
    """Each node in `node`, with the key that says what it is."""
    if is_ordered_dict(node):
        pairs = [pair.value for items in node.value for pair in items.value]
    elif isinstance(node, yaml.MappingNode):
        pairs = [] if _is_log_file_handler(node) or _is_known_base_model(node) else node.value
    else:
        yield from ((key, item) for item in node.value)
        return
    for name, value in pairs:
        if isinstance(name, yaml.ScalarNode):
            check_key(key, name.value, log)
            yield key if is_import_key(key) else name.value, value
        else:
            yield from ((key, name), (key, value))


def _is_log_file_handler(node: yaml.MappingNode) -> bool:
    """Whether it is the handler in Hydra's own settings, which only appends to a .log file."""
    match _texts_in(node, "class", "filename", "formatter"):
        case ["logging.FileHandler", filename, _]:
            return filename.endswith(".log")
    return False


def _is_known_base_model(node: yaml.MappingNode) -> bool:
    """Whether it is PEFT's record of an adapter's base model, and names a library's own class."""
    path = ".".join(_texts_in(node, "parent_library", "base_model_class"))
    return is_allowed_path(path) or _TRANSFORMERS_MODELS.fullmatch(path) is not None


def _texts_in(node: yaml.MappingNode, *keys: str) -> list[str]:
    """The strings under `keys`, or none of them if the mapping holds anything else."""
    texts = {key.value: item.value for key, item in node.value if is_text(key) and is_text(item)}
    is_exact = len(node.value) == len(keys) and texts.keys() == set(keys)
    return [texts[key] for key in keys] if is_exact else []


def _array_classes(nodes: list[yaml.Node]) -> set[yaml.Node]:
    """The references to NumPy's array class that go only to the function that rebuilds an array."""
    uses = Counter(child for node in nodes for child in children_of(node))
    argument_lists = [
        value
        for node in nodes
        if re.fullmatch(r".*/apply:numpy\._?core\.multiarray\._reconstruct", node.tag)
        for key, value in pairs_in(node)
        if key.value == "args" and isinstance(value, yaml.SequenceNode) and uses[value] == 1
    ]
    first_arguments = Counter(node for items in argument_lists for node in items.value[:1])
    return {
        node
        for node, count in first_arguments.items()
        if node.tag == f"{STANDARD_TAG}python/name:numpy.ndarray" and count == uses[node]
    }


def _check_tag(tag: str, log: ProblemLog) -> None:
    if python := PYTHON_TAG.fullmatch(tag):
        module, _, name = python[2].rpartition(".")
        if python[1] == "module" or (module or "builtins", name) not in HARMLESS:
            log.finding(f"has a tag that imports {python[2]}", python[2])
        elif python[1] != "name" and re.fullmatch(r"(builtins\.)?str", python[2]):
            log.inconclusive("computes a string while it loads")
    elif not tag.startswith(STANDARD_TAG):
        log.inconclusive(f"has the tag {tag}, whose meaning depends on the program that reads it")


def _values(value: Any) -> Iterator[Any]:
    """`value` and every value in it."""
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


def _within_limit(content: bytes) -> bytes:
    if len(content) > _MAX_TEXT_BYTES:
        raise LimitExceededError(
            f"it is over the limit of {_MAX_TEXT_BYTES // 2**20} MB for settings"
        )
    return content
