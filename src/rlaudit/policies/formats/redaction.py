"""Removing private text from the settings that a policy's file carries.

A training run records paths, addresses, accounts and tokens beside the weights. No policy needs
them in order to act, and a copy of its file goes to other people.
"""

import json
import pickletools
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

from rlaudit.storage.inert_pickle import Inert, path_of
from rlaudit.storage.pickles import parse_json

TRAINING_DATA_NAME = re.compile(
    r"replay|rollout|dataset|demos|demonstrations|trajectories|transitions|experience"
    r"|(^|\.)(buffer|memory)(\.|$)",
    re.IGNORECASE,
)
_PRIVATE_NAME = re.compile(
    r"""passw(or)?d | pwd | pgpass | (^|[._])pass_?$ | (?-i:[A-Z]_KEY$) | (access|auth|api)token
    | git_?diff | dataset | demos | (train|test|val|patient|subject|member)\w*_ids | secret
    | credential | (api|access|private|license)[_-]?key | wandb | comet
    | neptune | mlflow | clearml | tensorboard | stack_?trace
    | (^|[._ -])(token|auth|authorization|(log|save|out|output|work)?dirs?|directory|folder|paths?
        |logs?|url|uri|host|hostname|user|username|author|email|entity|storage|project|argv|cwd
        |command_line|(run|exp|experiment|study)_(name|id)|notes?)(\.\d+|\._\w+)*$""",
    re.VERBOSE | re.IGNORECASE,
)
"""Matches the dotted path of a setting whose value is likely to be private.

Indices and private attributes may follow the name, since OmegaConf keeps a value under `_val`.
"""
_PRIVATE_TEXT = re.compile(
    r"""(^|[\s"'=(,])(/[\w.-]+/|~/|\.\.?/|[a-z]:[\\/]|\\\\\w)  # a path
    | \w:// | \w@[\w-]+\.[a-z]  # a URL, or an email address
    | (passw(or)?d|secret|token|api[_-]?key)["']?\s*[=:]
    | \b(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-|AKIA)[\w-]{16}  # well-known tokens""",
    re.VERBOSE | re.IGNORECASE,
)
_ARRAY_CLASSES = ("numpy.", "_codecs.", "torch.")
"""The strings inside these objects describe or encode arrays, and must be kept."""
_MIN_ARRAY_BYTES = 16
"""A shorter byte string in a pickled array is metadata, not data."""
_TEXT_OPCODES = {"BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "UNICODE"}
_EMPTY_TEXT = b"X\0\0\0\0"


def is_private(text: str, name: str = "") -> bool:
    """Whether the value `text` of the setting `name` is likely to be private."""
    return bool(text and (_PRIVATE_NAME.search(name) or _PRIVATE_TEXT.search(text)))


def walk(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every value inside a decoded pickle, containers included, each with its dotted name."""
    pending = [(name, value)]
    seen = set()
    while pending:
        name, value = pending.pop()
        if isinstance(value, Inert | dict | list | tuple | set | frozenset):
            if id(value) in seen:  # a pickle can hold a cycle
                continue
            seen.add(id(value))
        yield name, value
        pending += reversed(_children(name, value))


def _children(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Inert):
        return [(name, part) for part in (*value.args, value.state, value.items)]
    if isinstance(value, dict):
        return [(f"{name}.{key}".lstrip("."), item) for key, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [(f"{name}.{i}".lstrip("."), item) for i, item in enumerate(value)]
    return []


def blank_strings(
    pickled: bytes, unwanted: Callable[[str], bool], zeroed: Collection[str | bytes] = ()
) -> bytes:
    """The same pickle with the unwanted strings made empty. Nothing in it is run.

    `zeroed` holds the data of arrays, which must keep its length.
    """
    operations = list(pickletools.genops(pickled))
    ends = [position for _, _, position in operations[1:]] + [len(pickled)]
    parts = []
    changed = False
    for (opcode, argument, start), end in zip(operations, ends, strict=True):
        if isinstance(argument, str | bytes) and argument in zeroed:
            code = b"X" if isinstance(argument, str) else b"B"
            parts.append(code + len(argument).to_bytes(4, "little") + bytes(len(argument)))
            changed = True
        elif opcode.name in _TEXT_OPCODES and unwanted(str(argument)):
            parts.append(_EMPTY_TEXT)
            changed = True
        elif opcode.name != "FRAME":  # frames are optional, and their lengths would now be wrong
            parts.append(pickled[start:end])
    return b"".join(parts) if changed else pickled


class Redactor:
    """Blanks private values, and remembers the names of the settings that held them."""

    def __init__(self) -> None:
        self.removed: dict[str, None] = {}
        """An ordered set."""

    def record(self, name: str) -> None:
        words = [word for word in name.split(".") if word[:1].isalpha()]
        self.removed[words[-1] if words else "text"] = None

    def settings(self, value: Any, name: str = "") -> Any:
        """A redacted copy of plain data, as parsed from JSON or YAML."""
        if isinstance(value, dict):
            return {key: self.settings(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, list):
            return [self.settings(item, name) for item in value]
        if isinstance(value, str) and is_private(value, name):
            self.record(name)
            return ""
        return value

    def text(self, text: str, name: str) -> str:
        """Embedded JSON keeps its structure. Other text loses its private lines."""
        try:
            parsed = parse_json(text)
        except ValueError:
            # An indented line continues the setting above it, as in YAML.
            lines = re.findall(r".*:[ \t|>-]*\n[ \t]+[^:\n]*(?:\n|\Z)|.*\n|.+", text)
            return "".join(self._line(line, name) for line in lines)
        cleaned = self.settings(parsed, name)
        return text if cleaned == parsed else json.dumps(cleaned)

    def pickle(self, pickled: bytes, decoded: Any) -> bytes:
        """A redacted copy of `pickled`. `decoded` is its content, as `Inert` records."""
        private: dict[str, str] = {}
        needed: set[str] = set()
        zeroed: set[str | bytes] = set()
        for name, value in walk(decoded):
            data = value.args[0] if path_of(value) == "_codecs.encode" else value
            is_array_data = data is not value or isinstance(value, bytes)
            if is_array_data and len(data) >= _MIN_ARRAY_BYTES and TRAINING_DATA_NAME.search(name):
                zeroed.add(data)
            if isinstance(value, Inert):
                needed.update(value.path.rsplit(".", 1))
                if path_of(value).startswith(_ARRAY_CLASSES):
                    needed.update(x for _, x in walk(value) if isinstance(x, str))
                elif path_of(value).startswith("pathlib"):
                    private |= dict.fromkeys(map(str, value.args), name)
            elif isinstance(value, dict):
                keys = [key for key in value if isinstance(key, str)]
                private |= {key: name for key in keys if is_private(key)}
                needed.update(key for key in keys if not is_private(key))
            elif isinstance(value, str) and is_private(value, name):
                private[value] = name
            elif isinstance(value, str) and private.get(value) != name:
                needed.add(value)
        # A pickle stores equal strings once, so one that is also used elsewhere has to stay.
        unwanted = private.keys() - needed
        for text in sorted(unwanted):
            self.record(private[text])
        return blank_strings(pickled, lambda text: text in unwanted, zeroed)

    def _line(self, line: str, name: str) -> str:
        setting = re.match(r"\s*([\w.-]+)\s*[:=]\s*\S", line)
        if is_private(line.strip(), name) or (setting and is_private(line, setting[1])):
            self.record(setting[1] if setting else name)
            return ""
        return line
