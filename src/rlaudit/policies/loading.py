"""Getting a `Policy` from whatever the user has."""

import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import safetensors.torch

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.core.user_code import import_named, names_code
from rlaudit.policies.formats import d3rlpy, hub
from rlaudit.policies.formats.arena import is_arena_file, read_arena
from rlaudit.policies.formats.bare import annotate_origin
from rlaudit.policies.formats.brax import read_brax
from rlaudit.policies.formats.cleanrl import read_cleanrl
from rlaudit.policies.formats.flare import read_flare
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.formats.ml_agents import read_ml_agents
from rlaudit.policies.formats.mlp import read_mlp
from rlaudit.policies.formats.modules import read_state_dict
from rlaudit.policies.formats.native import read_native
from rlaudit.policies.formats.onnx import read_onnx
from rlaudit.policies.formats.onnx_file import is_onnx
from rlaudit.policies.formats.parameter_trees import is_brax, is_flax_msgpack, read_tree
from rlaudit.policies.formats.programs.archive import read_archive
from rlaudit.policies.formats.rl_games import read_rl_games
from rlaudit.policies.formats.rsl_rl import read_rsl_rl
from rlaudit.policies.formats.sample_factory import read_sample_factory
from rlaudit.policies.formats.skrl import read_skrl
from rlaudit.policies.formats.tensors import MAX_BYTES, is_torch_file, load_saved
from rlaudit.policies.formats.tianshou import read_tianshou
from rlaudit.policies.formats.unsupported import MCAP, unsupported_format
from rlaudit.policies.formats.wrappers import check_only_tensors, unread_objects, without_prefixes
from rlaudit.policies.formats.zoo import read_zoo
from rlaudit.policies.graph.budget import TooCostlyError
from rlaudit.policies.lerobot.loading import load_lerobot
from rlaudit.policies.live import LivePolicy, wrap_live
from rlaudit.policies.policy import Policy, Source
from rlaudit.policies.served.model import ServedPolicy, names_url
from rlaudit.safety.loaded import file_warnings, foreign_callables
from rlaudit.settings.declaration import with_settings
from rlaudit.storage import store
from rlaudit.storage.files import StrPath, existing, expanded, first_bytes, read_limited, sha256
from rlaudit.storage.hub import names_hub
from rlaudit.storage.lerobot_folders import find_folder
from rlaudit.storage.pickles import LimitExceededError, unpickle
from rlaudit.storage.store import is_ours, is_safetensors
from rlaudit.storage.tensor_files import SHARD_INDEX, list_tensors, model_files, shard_files
from rlaudit.trajectories.loading import holds_trajectories

_SUPPORTED_FORMATS = (
    "Give a Stable-Baselines3 zip, an RL Zoo or LeRobot folder, an ONNX, TorchScript, CleanRL, "
    "d3rlpy or rlaudit file, a training library's checkpoint, a state dict, Brax or Flax "
    "parameters, or module:attribute."
)

_CHECKPOINT_READERS = (
    read_rsl_rl,
    read_rl_games,
    read_sample_factory,
    read_ml_agents,
    read_tianshou,
    read_skrl,
    read_flare,
    read_cleanrl,
)
"""Each returns None unless it recognises the names of the tensors."""


@dataclass(frozen=True)
class PolicyFile(LoadOptions):
    path: StrPath
    """The file, the folder or the address."""


@with_settings(PolicyFile)
def load_policy(file: PolicyFile) -> Policy:
    """Read a policy's file or folder, or `hf://owner/name`, and run none of its code.

    The keywords say what a file does not. One that is needed is asked for with an `InputError`,
    and one that does not apply is refused.
    """
    path = file.path
    options = LoadOptions(**{x.name: getattr(file, x.name) for x in fields(LoadOptions)})
    if names_hub(path):
        return _from_hub(str(path), options)
    with_suffix = Path(f"{os.fspath(path)}.zip")  # model.save("name") writes name.zip
    found = with_suffix if not os.path.lexists(path) and os.path.isfile(with_suffix) else path
    return read_file(existing(found), options)


def named_policy(name: str, **keywords: Any) -> Policy:
    """What the user typed: a path, an address, or `module:attribute` for what makes a policy.

    The keywords are those of `load_policy`.
    """
    options = LoadOptions(**keywords)
    if names_url(name):
        return ServedPolicy(name, options)
    if not names_code(name):
        return load_policy(name, **keywords)
    if options.normalize is not None:
        raise LoadOptionError(
            f"--normalize is for files. Let {name} normalise its own observations."
        )
    options.only(f"{name}, which is code")
    factory = import_named(name)
    with as_input_error(f"{name} failed", "It must take no arguments, and return a policy."):
        made = factory()
    return made if isinstance(made, Policy) else wrap_live(made, name, dictionaries=True)


def as_policy(thing: object) -> Policy:
    """A `Policy` as it is, a path loaded, or a live object wrapped."""
    if isinstance(thing, Policy):
        return thing
    if names_url(thing):
        return ServedPolicy(str(thing), LoadOptions())
    if isinstance(thing, str | os.PathLike):
        return load_policy(thing)
    return wrap_live(thing, dictionaries=True)


def holds_policy(source: Path) -> bool:
    """Whether a file is in a format that only policies have. It may still be damaged."""
    if not source.is_file():
        return False
    with existing(source).open("rb") as file:
        start = file.read(64)
        file.seek(max(0, source.stat().st_size - 2**16))  # a zip lists its entries at its end
        first_entry = start[30:34]
        is_sb3 = start.startswith(b"PK") and (
            first_entry == b"data" or b"policy.pth" in file.read()
        )
    if is_sb3 or is_torch_file(source) or is_onnx(source) or d3rlpy.is_bundle(start):
        return True
    return is_brax(start) or unsupported_format(source) not in (None, MCAP)


def holds_log(name: StrPath) -> bool:
    """Whether a path that may hold either a policy or trajectories holds trajectories."""
    return not (os.path.isfile(name) and holds_policy(Path(name))) and holds_trajectories(name)


def read_file(source: Path, options: LoadOptions) -> Policy:
    try:
        policy = _by_content(source, options)
    except InputError as error:
        if not isinstance(reason := error.__cause__, LimitExceededError | TooCostlyError):
            raise
        raise InputError(
            f"{source} is too large to read: {reason}. If you trust it, name a function that "
            "loads it, as module:attribute."
        ) from reason
    warnings = (*file_warnings(map(Path, policy.origin.files)), *policy.origin.warnings)
    given = {name: getattr(options, name) for name in options.given}
    given |= {name: _absolute(given[name]) for name in given.keys() & {"normalize", "config"}}
    files = {_absolute(file): digest for file, digest in policy.origin.files.items()}
    loaded = Source(path=_absolute(source), files=files, load_options=given)
    policy.origin = policy.origin.model_copy(update={"warnings": warnings, "source": loaded})
    return policy


def _absolute(path: StrPath) -> str:
    """Symbolic links are not resolved, since the files beside the link are those that were read."""
    return os.path.abspath(expanded(path))  # noqa: PTH100


def _by_content(source: Path, options: LoadOptions) -> Policy:
    if options.module is None and (folder := find_folder(source)):
        options.only("a LeRobot policy")
        return load_lerobot(folder)
    if files := large_model_files(source):
        return _from_large_model(files, source, options)
    start = b"" if source.is_dir() else first_bytes(source, 64)
    if is_safetensors(source) and is_ours(source):
        policy = read_native(source)
        if options.normalize is not None:
            raise LoadOptionError(f"{source} scales its own observations. Leave out --normalize.")
        options.only("an rlaudit policy")
        return policy
    with as_input_error(f"{source} is damaged or cut short", "Save or download it again."):
        if is_safetensors(source):
            weights = safetensors.torch.load(read_limited(source, MAX_BYTES))
            return _from_weights(dict(sorted(weights.items())), source, options, ordered=False)
        if is_torch_file(source):
            content = read_limited(source, MAX_BYTES)
            if program := read_archive(content, source, options):
                return program
            saved = load_saved(content, str(source), any_objects=True)
            return _from_weights(saved, source, options, ordered=True)
        if start and is_onnx(source):
            return read_onnx(source, options)
        if d3rlpy.is_bundle(start):
            return d3rlpy.read_bundle(unpickle(read_limited(source, MAX_BYTES)), source, options)
        if is_brax(start):
            return read_brax(read_tree(read_limited(source, MAX_BYTES)), source, options)
        if unsupported := unsupported_format(source):
            raise unsupported.error(source)
        if arrays := _from_arrays(source, start, options):
            return arrays
    is_pickle = start.startswith(b"\x80")
    if is_pickle and (foreign := foreign_callables([source], note_truncation=False)):
        raise InputError(
            f"{source} is a pickle that could run code: it refers to {', '.join(foreign[:5])}. "
            f"{_SUPPORTED_FORMATS}"
        )
    if is_arena_file(source):
        options.only("an agent of the MuJoCo arena")
        return read_arena(source)[0]
    if not holds_policy(source) and holds_trajectories(source):
        raise InputError(f"{source} holds data, not a policy. {_SUPPORTED_FORMATS}")
    if source.is_dir() or start.startswith(b"PK"):
        return _from_zip(source, options)
    raise InputError(f"{source} is not a policy file that rlaudit knows. {_SUPPORTED_FORMATS}")


def large_model_files(source: Path) -> list[Path]:
    """The safetensors files of a model folder, of an index of shards, or of one large file."""
    if source.is_dir():
        return [] if any(source.glob("*.zip")) else model_files(source)  # a Zoo folder comes first
    if source.name == SHARD_INDEX:
        return shard_files(source)
    if not is_safetensors(source) or (size := source.stat().st_size) <= MAX_BYTES:
        return []
    return [] if size <= store.MAX_BYTES and is_ours(source) else [source]


def _from_large_model(files: list[Path], source: Path, options: LoadOptions) -> Policy:
    if options.module is None:
        raise LoadOptionError(
            f"{source} holds only weights. To run them, pass --module module:attribute, a class "
            "or a function that builds the network. `inspect`, `check` and `lineage` need none."
        )
    list_tensors(*files)  # refuses damaged files and shards that overlap
    state = {name: x for file in files for name, x in safetensors.torch.load_file(file).items()}
    policy = read_state_dict(state, files[0], options)
    hashes = policy.origin.files | {str(file): sha256(file) for file in files[1:]}
    policy.origin = annotate_origin(policy.origin, name=str(source), files=hashes)
    return policy


def _from_arrays(source: Path, start: bytes, options: LoadOptions) -> Policy | None:
    """The network in a pickle or msgpack file of arrays, such as Flax's; None if there is none."""
    is_pickle = start.startswith(b"\x80") and not holds_trajectories(source)
    if not (is_pickle or is_flax_msgpack(start)):
        return None
    content = read_limited(source, MAX_BYTES)
    if b"kernel" not in content and b".weight" not in content:
        return None
    tree = read_tree(content)
    check_only_tensors(tree, source)
    return read_mlp(without_prefixes(tree), source, options, ordered=False)


def _from_weights(saved: Any, source: Path, options: LoadOptions, *, ordered: bool) -> Policy:
    check_only_tensors(saved, source)
    policy = _read_weights(saved, source, options, ordered=ordered)
    policy.origin = annotate_origin(policy.origin, *unread_objects(saved, source))
    return policy


def _read_weights(saved: Any, source: Path, options: LoadOptions, *, ordered: bool) -> Policy:
    if options.module is not None:
        return read_state_dict(saved, source, options)
    if d3rlpy.is_d3rlpy_weights(saved):
        return d3rlpy.read_weights(saved, source, options)
    saved = without_prefixes(saved)
    for read in _CHECKPOINT_READERS:
        if policy := read(saved, source, options):
            return policy
    if policy := read_mlp(saved, source, options, ordered=ordered):
        return policy
    raise LoadOptionError(
        f"{source} is a PyTorch file in which rlaudit found no network that it knows. For a state "
        "dict, pass --module module:attribute, a class or a function that builds the network. "
        "For a pickled module, save its state_dict() or export ONNX."
    )


def _from_zip(source: Path, options: LoadOptions) -> Policy:
    options.only("a Stable-Baselines3 model", "normalize", "module")
    normalize = None if options.normalize is None else existing(options.normalize)
    network = read_zoo(source, normalize, options.module)
    if not any(node.op == "code" for node in network.nodes):
        return network
    return LivePolicy(network.step, network.origin, network.observation_space, network.action_space)


def _from_hub(address: str, options: LoadOptions) -> Policy:
    source, downloaded = hub.fetch(address)
    with downloaded.addresses_in_errors():
        policy = read_file(existing(source), options)
    policy.origin = hub.hub_origin(policy.origin, downloaded)
    return policy
