"""The user's own code that touched the evidence. Its author may know the key, and frame anyone."""

import importlib
import inspect
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rlaudit.core.errors import as_input_error
from rlaudit.core.user_code import import_from_here, import_named, names_code
from rlaudit.ownership.marks.evidence import Suspect
from rlaudit.ownership.marks.trace_result import UserCode
from rlaudit.policies.spaces import Array
from rlaudit.storage.files import sha256
from rlaudit.trajectories.trajectories import Trajectories

MAX_LINEAR_ERROR = 1e-5
"""The error, in standard deviations, up to which a column is a linear function of others.

It allows for float32 rounding, and is far below any watermark.
"""


def user_code_of(suspect: Suspect) -> UserCode | None:
    """The code that stands between the suspect's file and what `trace` reads."""
    if isinstance(suspect, Trajectories):
        used = suspect.preprocessing
        return None if used is None else _describe("--preprocess", used.function)
    source = suspect.origin.source
    module = None if source is None else source.load_options.get("module")
    if module is None:
        return None
    return _describe("--module", import_named(module) if isinstance(module, str) else module)


def environment_code(env: object) -> UserCode | None:
    """The code behind `--env`, unless that is the id of an environment that was installed."""
    if isinstance(env, str) and names_code(env):
        return _describe("--env", import_named(env))
    if isinstance(env, str) and ":" in env:  # Gymnasium imports the module, which registers the id.
        import_from_here()
        with as_input_error(f"{env} could not be imported", "Check --env."):
            return _describe("--env", importlib.import_module(env.partition(":")[0]))
    return _describe("--env", env) if callable(env) else None


def code_name(code: object) -> str:
    """The name of a function or class, as `module:attribute`."""
    if inspect.ismodule(code):
        return code.__name__
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{getattr(named, '__qualname__', '')}"


def _describe(flag: Literal["--preprocess", "--module", "--env"], code: object) -> UserCode:
    while isinstance(code, partial):
        code = code.func
    is_named = inspect.isfunction(code) or inspect.isclass(code) or inspect.ismodule(code)
    named: Any = code if is_named else type(code)
    file = getattr(inspect.getmodule(named), "__file__", None)
    try:
        source = inspect.getsource(named)
    except (OSError, TypeError):  # It was typed at a prompt, or is compiled.
        source = None
    digest = sha256(Path(file)) if file and Path(file).is_file() else None
    return UserCode(flag=flag, name=code_name(code), source=source, file=file, sha256=digest)


def computed_action_columns(log: Trajectories) -> list[int]:
    """The action columns that preprocessing made up, rather than took from the table.

    A column is taken from the table if it is one of its columns, perhaps with rows left out, or a
    linear function of them. Neither can add a watermark, which is nonlinear in the state.
    """
    assert log.preprocessing is not None
    table = list(log.preprocessing.columns.values())
    actions = np.concatenate([episode.actions.reshape(len(episode), -1) for episode in log])
    return [
        i
        for i, column in enumerate(actions.T.astype(np.float64))
        if not any(_is_selection(column, original) for original in table)
        and not _is_linear(column, table)
    ]


def _is_selection(column: Array, original: Array) -> bool:
    values, pool = column.astype(np.float32), original.astype(np.float32)
    # --fill writes 0 before an episode's first value.
    if not np.isin(values, np.r_[pool, 0]).all():
        return False
    # Discrete actions occur in any column of choices, so they must also keep their order.
    return bool((values != values.round()).any()) or _is_subsequence(values.tolist(), pool.tolist())


def _is_subsequence(values: Iterable[float], pool: Iterable[float]) -> bool:
    remaining = iter(pool)
    return all(value in remaining for value in values)


def _is_linear(column: Array, table: list[Array]) -> bool:
    usable = [x for x in table if len(x) == len(column) and np.isfinite(x).all() and x.std() > 0]
    if len(column) <= 2 * len(usable):  # So few rows would fit anything.
        return False
    inputs = np.column_stack([np.ones(len(column)), *((x - x.mean()) / x.std() for x in usable)])
    errors = column - inputs @ np.linalg.lstsq(inputs, column)[0]
    return bool(errors.std() <= MAX_LINEAR_ERROR * column.std())
