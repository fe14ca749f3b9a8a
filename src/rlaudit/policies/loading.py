"""Getting a `Policy` from whatever the user has, and saving one."""

import os
from pathlib import Path
from typing import Any

from rlaudit.errors import InputError, blaming
from rlaudit.policies.formats.answers import Answers
from rlaudit.policies.formats.flare import read_flare
from rlaudit.policies.formats.native import read_native, to_record
from rlaudit.policies.formats.tensors import is_torch_file
from rlaudit.policies.formats.zoo import read_zoo
from rlaudit.policies.live import wrap_live
from rlaudit.policies.network import NetworkPolicy
from rlaudit.policies.policy import Policy
from rlaudit.runs.files import StrPath, existing, first_bytes
from rlaudit.runs.store import is_safetensors, write_record
from rlaudit.runs.user_code import import_named, names_code
from rlaudit.trajectories.loading import holds_trajectories

_KINDS = "Give a Stable-Baselines3 zip, an RL Zoo folder, an rlaudit policy or module:attribute."


def load_policy(path: StrPath, *, normalize: StrPath | None = None) -> Policy:
    """Read a Stable-Baselines3 zip, an RL Zoo folder or an rlaudit policy; run none of its code.

    `normalize` names a VecNormalize file that was saved apart from a Stable-Baselines3 model.
    """
    with_suffix = Path(f"{os.fspath(path)}.zip")  # model.save("name") writes name.zip
    source = existing(
        with_suffix if not os.path.lexists(path) and os.path.isfile(with_suffix) else path
    )
    if holds_trajectories(source):
        raise InputError(f"{source} holds data, not a policy. {_KINDS}")
    if is_safetensors(source) or is_torch_file(source):
        policy = read_native(source) if is_safetensors(source) else read_flare(source)
        if normalize is not None:
            raise InputError(f"{source} scales its own observations. Leave out --normalize.")
        return policy
    if source.is_dir() or first_bytes(source).startswith(b"PK"):
        return read_zoo(source, None if normalize is None else existing(normalize))
    raise InputError(f"{source} is not a policy file that rlaudit knows. {_KINDS}")


def named_policy(name: str, *, normalize: StrPath | None = None, **answers: Any) -> Policy:
    """What the user typed: a path, or `module:attribute` for a function that makes a policy."""
    Answers(**answers).only(name)
    if not names_code(name):
        return load_policy(name, normalize=normalize)
    if normalize is not None:
        raise InputError(f"--normalize is for files. Let {name} normalise its own observations.")
    make = import_named(name)
    with blaming(f"{name} failed", "It must take no arguments, and return a policy."):
        made = make()
    return made if isinstance(made, Policy) else wrap_live(made, name)


def as_policy(thing: object) -> Policy:
    """A `Policy` as it is, a path loaded, or a live object wrapped."""
    if isinstance(thing, Policy):
        return thing
    if isinstance(thing, str | os.PathLike):
        return load_policy(thing)
    return wrap_live(thing)


def save_policy(policy: object, path: StrPath, *, force: bool = False) -> None:
    """Write a policy, with its observation statistics, as one safetensors file."""
    network = as_policy(policy)
    if not isinstance(network, NetworkPolicy):
        raise InputError(
            f"{network.origin.name} is code, which a file cannot hold. "
            "Save a loaded policy or a Stable-Baselines3 model."
        )
    write_record(path, "policy", to_record(network), force=force)
