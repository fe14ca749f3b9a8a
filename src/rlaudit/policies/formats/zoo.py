"""An RL Zoo folder, or its flat copy from a model hub: a zip, and the files that complete it."""

import ast
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from rlaudit.core.errors import InputError, blaming
from rlaudit.policies.formats.sb3 import read_sb3
from rlaudit.policies.formats.sb3_data import read_statistics
from rlaudit.policies.network import Network
from rlaudit.policies.policy import (
    ATARI_SERVE,
    TIME_FEATURE,
    ZERO_CONTACT_FORCES,
    Origin,
    plain_settings,
)
from rlaudit.storage.files import existing, read_limited, sha256

_STATISTICS = ("vecnormalize.pkl", "vec_normalize.pkl")
_SETTINGS = ("config.yml", "args.yml", "env_kwargs.yml")
COMPANIONS = (*_SETTINGS, *_STATISTICS)
NOT_A_MODEL = "train_eval_metrics.zip"
"""The Zoo uploads its logs under this name."""
_MOST_ALIASES = 12
_CONTACT_FORCES = 84


def read_zoo(path: Path, normalize: Path | None, module: object = None) -> Network:
    """The policy in a folder, or in a zip together with whatever lies beside it."""
    archive = existing(_only_zip(path)) if path.is_dir() else path
    folder = _settings_folder(archive)
    documents = {
        file.name: _read_yaml(file)
        for name in _SETTINGS
        if folder and (file := folder / name).exists()
    }
    config, args = documents.get("config.yml", {}), documents.get("args.yml", {})

    notes = []
    beside = _statistics_in(folder or archive.parent)
    with blaming(f"The settings in {folder} are damaged", "Copy the whole folder again."):
        normalized = _normalizes_observations(config.get("normalize", False))
        # The Zoo saves statistics only if it used them, whatever a damaged config leaves out.
        unsaid = "normalize" not in config and (folder is not None or path.is_dir())
        if normalize is None and (normalized or unsaid):
            normalize = beside
            if beside and unsaid and "config.yml" in documents:
                notes.append(f"{beside} was used, though config.yml does not ask for it.")
        if normalize is None and normalized:
            raise InputError(
                f"{path} was trained on normalised observations, but "
                f"{(folder or path) / _STATISTICS[0]} is missing. Restore it, or pass --normalize."
            )
        if normalize is None and beside and "config.yml" not in documents:
            notes.append(f"{beside} was not used. If it belongs to {path}, pass it as --normalize.")
        files = [archive, *(folder / name for name in documents if folder), normalize]
        statistics = read_statistics(normalize) if normalize else None
        env_kwargs = documents.get("env_kwargs.yml") or args.get("env_kwargs") or {}
        origin = Origin(
            name=str(path),
            algorithm=args["algo"].upper() if "algo" in args else None,
            env=args.get("env") or (folder.name if folder and folder != archive.parent else None),
            env_kwargs=plain_settings(env_kwargs),
            wrappers=tuple(_wrappers(config)),
            warnings=tuple(notes),
        )
        frames = int(config.get("frame_stack") or 1) if "config.yml" in documents else None
    policy = read_sb3(archive, origin, statistics, frames, module)
    hashes = {str(file): sha256(file) for file in files if file}  # last, so a refusal is quick
    policy.origin = policy.origin.model_copy(update={"files": hashes})
    return _with_contact_forces(policy)


def _only_zip(folder: Path) -> Path:
    zips = sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() == ".zip" and not file.name.startswith((".", NOT_A_MODEL))
    )
    # The Zoo names the final model after the folder of its settings.
    final = [file for file in zips if file.with_suffix("").is_dir()] or zips
    if len(final) != 1:
        found = ", ".join(file.name for file in zips[:5]) or "no policy"
        raise InputError(f"{folder} holds {found}. Name one model's zip, or its RL Zoo folder.")
    return final[0]


def _settings_folder(archive: Path) -> Path | None:
    parent = archive.parent
    for folder in (parent / archive.stem, parent):
        if _is_zoo_settings(folder):
            return folder
    if archive.stem == "best_model" or archive.stem.startswith("rl_model_"):
        folders = [folder for folder in parent.iterdir() if _is_zoo_settings(folder)]
        if len(folders) == 1:
            return folders[0]
    return None


def _is_zoo_settings(folder: Path) -> bool:
    """Any project may have a config.yml. The Zoo's comes with args.yml, or as an OrderedDict."""
    config = folder / "config.yml"
    if not config.is_file():
        return (folder / "args.yml").is_file() and _statistics_in(folder) is not None
    if (folder / "args.yml").is_file():
        return True
    with config.open("rb") as file:
        start = file.read(4096)
    return (
        re.search(rb"collections\.OrderedDict|^(n_timesteps|normalize):", start, re.M) is not None
    )


def _statistics_in(folder: Path) -> Path | None:
    return next((folder / name for name in _STATISTICS if (folder / name).exists()), None)


class _Loader(yaml.SafeLoader):
    """Reads Python tags as plain data."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        if self.aliases > _MOST_ALIASES:  # each can double the content
            raise ValueError(f"it is over the limit of {_MOST_ALIASES} aliases")
        return super().compose_node(parent, index)

    def untagged(self, suffix: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            items = self.construct_sequence(node, deep=True)
            return dict(*items) if suffix.endswith("collections.OrderedDict") else items
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return suffix.removeprefix("name:")


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _Loader.untagged)


def _read_yaml(path: Path) -> dict[str, Any]:
    with blaming(f"{path} is damaged or cut short", "Copy the whole folder again."):
        return dict(yaml.load(read_limited(path, 2**18), _Loader) or {})


def _normalizes_observations(setting: Any) -> bool:
    """The Zoo writes a flag, a mapping, or the Python source of one, which is only parsed."""
    if isinstance(setting, str):
        node = ast.parse(setting.strip(), mode="eval").body
        if isinstance(node, ast.Call):
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            return "norm_obs" not in given or bool(ast.literal_eval(given["norm_obs"]))
        setting = ast.literal_eval(node)
    return bool(setting.get("norm_obs", True) if isinstance(setting, dict) else setting)


def _wrappers(config: dict[str, Any]) -> list[str]:
    names = []
    for key in ("env_wrapper", "vec_env_wrapper"):
        entries = config.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            name, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
            if not isinstance(name, str):
                raise ValueError(f"{key} does not name a wrapper")
            stock = name.startswith(("sb3_contrib.", "rl_zoo3.", "utils.wrappers."))
            if stock and name.endswith(".TimeFeatureWrapper") and not options:
                names.append(TIME_FEATURE)
            elif name == "stable_baselines3.common.atari_wrappers.AtariWrapper" and not options:
                names.append(ATARI_SERVE)
            elif not name.endswith((".Monitor", ".VecMonitor")):
                names.append(name)
    return names


def _with_contact_forces(policy: Network) -> Network:
    """Old MuJoCo bindings reported every contact force as zero, and these agents rely on it."""
    origin = policy.origin
    if origin.env not in ("Ant-v2", "Ant-v3", "Humanoid-v2", "Humanoid-v3"):
        return policy
    if policy.normalizer is not None:
        end = len(policy.normalizer.mean) - (TIME_FEATURE in origin.wrappers)
        if policy.normalizer.mean[end - _CONTACT_FORCES : end].any():
            return policy
    wrappers = (ZERO_CONTACT_FORCES, *origin.wrappers)
    return replace(policy, origin=origin.model_copy(update={"wrappers": wrappers}))
