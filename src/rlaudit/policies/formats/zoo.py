"""An RL Zoo folder, or its flat copy from a model hub: a zip with its settings and statistics."""

import ast
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.formats.load_options import LoadOptionError
from rlaudit.policies.formats.sb3 import read_sb3
from rlaudit.policies.formats.sb3_data import read_statistics
from rlaudit.policies.formats.settings import read_settings
from rlaudit.policies.network import Network
from rlaudit.policies.policy import (
    ATARI_FIRE_RESET,
    ATARI_SKIP,
    TIME_FEATURE,
    ZERO_CONTACT_FORCES,
    Origin,
    plain_settings,
)
from rlaudit.storage.files import existing, sha256

_STATISTICS = ("vecnormalize.pkl", "vec_normalize.pkl")
_SETTINGS = ("config.yml", "args.yml", "env_kwargs.yml")
COMPANIONS = (*_SETTINGS, *_STATISTICS)
NOT_A_MODEL = "train_eval_metrics.zip"
"""The Zoo uploads its logs under this name."""
_CHECKPOINT = re.compile(r"(.+)_(\d+_steps)")
_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
_KNOWN_ATARI_OPTIONS = {"frame_skip", "clip_reward", "noop_max", "terminal_on_life_loss"}
"""The first is applied. The others matter only in training."""
_CONTACT_FORCE_SIZE = 84  # 14 bodies, each with three forces and three torques


def read_zoo(path: Path, normalize: Path | None, module: object = None) -> Network:
    """The policy in a folder, or in a zip together with the companion files beside it."""
    archive = existing(_only_zip(path)) if path.is_dir() else path
    folder = _settings_folder(archive)
    documents = {
        file.name: read_settings(file)
        for name in _SETTINGS
        if folder and (file := folder / name).exists()
    }
    config, args = documents.get("config.yml", {}), documents.get("args.yml", {})

    with as_input_error(f"The settings in {folder} are damaged", "Copy the whole folder again."):
        notes: list[str] = []
        if normalize is None:
            normalize, notes = _statistics_for(path, archive, folder, documents.get("config.yml"))
        files = [archive, *(folder / name for name in documents if folder), normalize]
        statistics = read_statistics(normalize) if normalize else None
        # As in the Zoo, the command line's settings override those of the hyperparameters.
        sources = (
            config.get("env_kwargs"),
            args.get("env_kwargs"),
            documents.get("env_kwargs.yml"),
        )
        env_kwargs = {k: v for source in sources for k, v in (_keywords(source) or {}).items()}
        origin = Origin(
            name=str(path),
            algorithm=args["algo"].upper() if "algo" in args else None,
            env=args.get("env", folder.name if folder and folder != archive.parent else None),
            env_kwargs=plain_settings(env_kwargs),
            wrappers=tuple(_wrappers(config)),
            warnings=tuple(notes),
        )
        frames = int(config.get("frame_stack") or 1) if "config.yml" in documents else None
    policy = read_sb3(archive, origin, statistics, frames, module)
    hashes = {str(file): sha256(file) for file in files if file}  # last, so errors come early
    policy.origin = policy.origin.model_copy(update={"files": hashes})
    return _with_contact_forces(policy)


def is_snapshot(archive: PurePath) -> bool:
    """Whether a callback saved this model during a run, beside the run's final one."""
    return archive.stem == "best_model" or _CHECKPOINT.fullmatch(archive.stem) is not None


def own_statistics(archive: PurePath) -> str | None:
    """The name under which CheckpointCallback saves the statistics of this checkpoint."""
    match = _CHECKPOINT.fullmatch(archive.stem)
    return f"{match[1]}_vecnormalize_{match[2]}.pkl" if match else None


def _statistics_for(
    path: Path, archive: Path, folder: Path | None, config: dict[str, Any] | None
) -> tuple[Path | None, list[str]]:
    """The VecNormalize file that belongs to `archive`, and any warnings about that choice."""
    if (own := own_statistics(archive)) and archive.with_name(own).is_file():
        return archive.with_name(own), []
    statistics_file = _statistics_in(folder or archive.parent)
    normalized = _normalizes_observations((config or {}).get("normalize", False))
    # The Zoo saves statistics only if it used them, whatever a damaged config leaves out.
    is_unspecified = "normalize" not in (config or {}) and (folder is not None or path.is_dir())
    if normalized and not statistics_file:
        raise LoadOptionError(
            f"{path} was trained on normalised observations, but "
            f"{(folder or path) / _STATISTICS[0]} is missing. Restore it, or pass --normalize."
        )
    if not statistics_file or not (normalized or is_unspecified):
        note = f"{statistics_file} was not used. If it belongs to {path}, pass it as --normalize."
        return None, [note] if statistics_file and config is None else []
    notes = []
    if is_unspecified and config is not None:
        notes.append(f"{statistics_file} was used, though config.yml does not ask for it.")
    if folder not in (None, archive.parent) and is_snapshot(archive):
        notes.append(
            f"{archive} was saved during its run, but has the run's final statistics, "
            f"{statistics_file}, so its actions may differ. If you kept its own statistics, pass "
            "them as --normalize."
        )
    return statistics_file, notes


def _only_zip(folder: Path) -> Path:
    zips = sorted(
        file
        for file in folder.iterdir()
        if file.suffix.lower() == ".zip" and not file.name.startswith((".", NOT_A_MODEL))
    )
    # The Zoo names the final model after the folder of its settings.
    final = [file for file in zips if file.with_suffix("").is_dir()] or zips
    if len(final) != 1:
        others = (x for pattern in ("[!.]*.pt*", "*/[!.]*.pt*") for x in folder.glob(pattern))
        found = ", ".join(str(x.relative_to(folder)) for x in (zips or sorted(others))[:5])
        raise InputError(
            f"{folder} holds {found or 'no policy'}. Name one model's file, or an RL Zoo folder."
        )
    return final[0]


def _settings_folder(archive: Path) -> Path | None:
    parent = archive.parent
    for folder in (parent / archive.stem, parent):
        if _is_zoo_settings(folder):
            return folder
    if is_snapshot(archive) or archive.stem.startswith("rl_model_"):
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


def _keywords(setting: Any) -> Any:
    """The Zoo writes a value, or its Python source, such as dict(a=1), which is only parsed."""
    if not isinstance(setting, str):
        return setting
    node = ast.parse(setting.strip(), mode="eval").body
    if isinstance(node, ast.Call):
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    return ast.literal_eval(node)


def _literal(node: ast.expr) -> Any:
    """The literal's value, or else its source text, which is never passed to an environment."""
    try:
        return ast.literal_eval(node)
    except ValueError:
        return ast.unparse(node)


def _normalizes_observations(setting: Any) -> bool:
    setting = _keywords(setting)
    return bool(setting.get("norm_obs", True) if isinstance(setting, dict) else setting)


def _wrappers(config: dict[str, Any]) -> list[str]:
    names = []
    for key in ("env_wrapper", "vec_env_wrapper"):
        entries = config.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            name, options = next(iter(entry.items())) if isinstance(entry, dict) else (entry, None)
            if not isinstance(name, str):
                raise ValueError(f"{key} does not name a wrapper")
            is_built_in = name.startswith(("sb3_contrib.", "rl_zoo3.", "utils.wrappers."))
            if is_built_in and name.endswith(".TimeFeatureWrapper") and not options:
                names.append(TIME_FEATURE)
            elif name == _ATARI_WRAPPER and set(options or ()) <= _KNOWN_ATARI_OPTIONS:
                skip = int((options or {}).get("frame_skip", 4))
                names += (
                    [ATARI_FIRE_RESET] if skip == 4 else [ATARI_FIRE_RESET, f"{ATARI_SKIP}{skip}"]
                )
            elif not name.endswith((".Monitor", ".VecMonitor")):
                names.append(name)
    return names


def _with_contact_forces(policy: Network) -> Network:
    """Old MuJoCo bindings reported every contact force as zero, and these agents rely on it."""
    origin = policy.origin
    if not re.fullmatch("(Ant|Humanoid|HumanoidStandup)-v[23]", origin.env or ""):
        return policy
    if policy.normalizer is not None:
        end = len(policy.normalizer.mean) - (TIME_FEATURE in origin.wrappers)
        if policy.normalizer.mean[end - _CONTACT_FORCE_SIZE : end].any():
            return policy
    wrappers = (ZERO_CONTACT_FORCES, *origin.wrappers)
    return replace(policy, origin=origin.model_copy(update={"wrappers": wrappers}))
