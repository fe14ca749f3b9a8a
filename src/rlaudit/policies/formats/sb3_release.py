"""Reducing a Stable-Baselines3 zip and its RL Zoo folder to what a distributed copy needs."""

import base64
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from rlaudit.policies.formats.redaction import Redactor, blank_strings, is_private
from rlaudit.policies.formats.settings import read_settings
from rlaudit.policies.network import Network
from rlaudit.storage.pickles import parse_json, unpickle

NEEDED_ENTRY = re.compile(
    r"data|(policy|pytorch_variables|tensors|.*optimizer)\.pth|_stable_baselines3_version"
)
"""The entries that the library's `load` reads. It requires the optimisers, so those are reset."""
_NEEDED_OBJECTS = ("policy_class", "policy_kwargs", "observation_space", "action_space")
_NORMALIZATION_EVIDENCE = ("_last_obs", "_last_original_obs")
"""One observation from training. It is the zip's only sign that it needs a VecNormalize file."""
_NEEDED_SETTINGS = {
    "args.yml": ("env", "env_kwargs"),
    "config.yml": ("normalize", "frame_stack", "env_wrapper", "vec_env_wrapper", "env_kwargs"),
}


def minimal_data(content: bytes, redactor: Redactor) -> bytes:
    """The zip's `data` entry without pickled training objects and without private text.

    Schedules, buffers and noise hold source paths and training data. `load` gives each setting that
    is missing its default.
    """
    data = {}
    for key, value in parse_json(content).items():
        pickled = isinstance(value, dict) and ":serialized:" in value
        if pickled and key in (*_NEEDED_OBJECTS, *_NORMALIZATION_EVIDENCE):
            # A class that was pickled by value names the file in which it was defined.
            cleaned = blank_strings(base64.b64decode(value[":serialized:"]), _is_source_path)
            data[key] = {
                ":type:": value.get(":type:"),
                ":serialized:": base64.b64encode(cleaned).decode(),
            }
        elif key in _NEEDED_OBJECTS or (not pickled and redactor.settings(value, key) == value):
            data[key] = value
    return json.dumps(data, indent=4).encode()


def _is_source_path(text: str) -> bool:
    return text.endswith(".py") and is_private(text)


def zoo_files(companions: Sequence[Path], policy: Network, redactor: Redactor) -> dict[str, bytes]:
    """By name, the settings and statistics that belong in the folder beside a copy of the zip."""
    if not companions:
        return {}
    documents: dict[str, dict[str, Any]] = {"args.yml": {"env_kwargs": None}}
    files = {}
    for path in companions:
        if path.suffix == ".yml":
            settings = read_settings(path)
            needed = _NEEDED_SETTINGS.get(path.name, settings)
            kept = {key: settings[key] for key in needed if key in settings}
            cleaned = _without_blanks(redactor.settings(kept))
            documents[path.name] = documents.get(path.name, {}) | cleaned
        else:
            content = path.read_bytes()
            files["vecnormalize.pkl"] = redactor.pickle(content, unpickle(content))
    documents["args.yml"]["env"] = policy.origin.env
    if files and "config.yml" in documents and not documents["config.yml"].get("normalize"):
        documents["config.yml"]["normalize"] = True  # the user named the statistics
    return {name: yaml.safe_dump(x).encode() for name, x in documents.items()} | files


def _without_blanks(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the redacted values, so that these keyword arguments get their defaults."""
    return {
        key: _without_blanks(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if value != ""
    }
