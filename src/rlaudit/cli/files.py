"""The commands `inspect`, `export` and `evaluate`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import rlaudit
from rlaudit.cli.arguments import Arguments, load_log, load_policy
from rlaudit.cli.output import Output, Printing
from rlaudit.cli.progress import working
from rlaudit.cli.running import Running
from rlaudit.core.errors import InputError
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.settings.evaluation import EvaluateSettings
from rlaudit.settings.tables import TableOptions

if TYPE_CHECKING:
    from rlaudit.ownership.marks.result import MarkResult
    from rlaudit.ownership.result import KeyFacts
    from rlaudit.policies.inspection import PolicyFacts, TrajectoryFacts


def inspect(
    *,
    file: Annotated[str, Argument(metavar="FILE", help="A policy, trajectories or a key.")],
    load_options: LoadOptions,
    table: TableOptions,
    output: Printing,
) -> None:
    """Say what a file holds, without running any of its code."""
    from rlaudit.safety.loaded import file_warnings

    with working():
        path = Path(os.path.expanduser(file))
        inside = (
            x for pattern in ("[!.]*.zip", "[!.]*.pkl", "*/[!.]*.pkl") for x in path.glob(pattern)
        )
        named = [
            *(inside if os.path.exists(path) and path.is_dir() else [path]),
            load_options.normalize,
        ]
        local = [Path(x) for x in named if x is not None and os.path.isfile(x)]
        try:
            facts = _facts(file, load_options, table)
        except InputError as error:
            unsafe = file_warnings(local, findings_only=True)
            raise InputError(" ".join([str(error), *unsafe])) from error
        if facts.kind == "trajectories":
            warnings = [*facts.warnings, *file_warnings(local, findings_only=True)]
            facts = facts.model_copy(update={"warnings": warnings})
    output.finish(facts)


def _facts(
    file: str, load_options: LoadOptions, table: TableOptions
) -> "PolicyFacts | TrajectoryFacts | KeyFacts | MarkResult":
    from rlaudit.ownership.data_marks.key import DataKey
    from rlaudit.ownership.fingerprint.key import is_key, load_key
    from rlaudit.ownership.folder_marks.key import FolderKey
    from rlaudit.ownership.marks.key import Key, MarkKey, is_mark_key
    from rlaudit.policies.inspection import inspect_policy, inspect_trajectories, inspect_weights
    from rlaudit.policies.loading import holds_log
    from rlaudit.policies.weight_loading import is_weights_only
    from rlaudit.storage.files import expanded
    from rlaudit.storage.store import stored_kind

    if not load_options.given and is_weights_only(file):
        return inspect_weights(file)
    if is_key(file):
        return load_key(file).describe()
    if is_mark_key(file):
        key_types: dict[str, type[Key]] = {x.KIND: x for x in (MarkKey, FolderKey, DataKey)}
        return key_types[stored_kind(expanded(file))].load(file).describe()
    if holds_log(file):
        # A recording of motion has no actions to name.
        observations_only = table.observation_columns is not None and table.action_columns is None
        return inspect_trajectories(load_log(file, table, observations_only=observations_only))
    return inspect_policy(load_policy(file, load_options))


def export(
    *,
    policy: Annotated[
        str,
        Argument(metavar="POLICY", help="A file or folder, hf://owner/name, or module:attribute."),
    ],
    out: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="Its suffix is .onnx, .pt (TorchScript), .safetensors, or the policy's own.",
        ),
    ],
    force: Annotated[bool, Option("--force", help="Overwrite an existing policy.")] = False,
    load_options: LoadOptions,
    output: Printing,
) -> None:
    """Write a policy in the format that the file's suffix names.

    A file that acts differently when it is read back is not written, and the exit status is 3.
    """
    from rlaudit.core.results import Input
    from rlaudit.policies.inspection import inspect_policy
    from rlaudit.policies.writing import write_policy
    from rlaudit.storage.files import sha256

    with working():
        loaded = load_policy(policy, load_options)
        written = write_policy(loaded, out, force=force)
        facts = inspect_policy(loaded)
        files = [Input(role="written", name=str(path), sha256=sha256(path)) for path in written]
    output.finish(facts.model_copy(update={"inputs": [*facts.inputs, *files]}))


def evaluate(
    *, arguments: Annotated[Arguments, EvaluateSettings], output: Output, running: Running
) -> None:
    """Play a policy and give its return."""
    with working(running):
        result = rlaudit.evaluate(**arguments.load())
    output.finish(result)
