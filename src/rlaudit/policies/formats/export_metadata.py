"""The metadata that rlaudit adds to an exported graph, so that it loads as the same policy."""

import base64
from dataclasses import replace
from typing import Any

import safetensors.numpy
from gymnasium.spaces import Box

from rlaudit.core.errors import InputError
from rlaudit.core.results import Frozen
from rlaudit.policies.formats.load_options import LoadOptions
from rlaudit.policies.formats.native import origin_from_header, origin_to_header, spaces_to_arrays
from rlaudit.policies.formats.signature import Port, Signature, graph_signature, signature_of
from rlaudit.policies.network import Network
from rlaudit.policies.spaces import space_from_arrays
from rlaudit.storage.pickles import parse_json

METADATA_KEY = "rlaudit"
"""Its name among an ONNX model's metadata, and among a TorchScript archive's extra files."""
_FORMAT = 1


class ExportMetadata(Frozen):
    format: int = _FORMAT
    output: str
    """The name of the output that holds continuous actions, or the logits of discrete ones."""
    memory: str
    """The recurrent inputs and the outputs that feed them, in the syntax of `--memory`."""
    chunk: int
    origin: dict[str, Any]
    spaces: str
    """The arrays of both spaces, as safetensors in base64."""


def metadata_json(policy: Network, output: str, memory: str) -> str:
    spaces = base64.b64encode(safetensors.numpy.save(spaces_to_arrays(policy))).decode()
    origin = origin_to_header(policy.origin)
    return ExportMetadata(
        output=output, memory=memory, chunk=policy.chunk, origin=origin, spaces=spaces
    ).model_dump_json()


def read_metadata(text: str | bytes | None, name: str) -> ExportMetadata | None:
    if text is None:
        return None
    if (content := parse_json(text))["format"] > _FORMAT:
        raise InputError(f"{name} was written by a later rlaudit. Upgrade it.")
    return ExportMetadata.model_validate(content)


def signature_from_metadata(
    metadata: ExportMetadata | None,
    inputs: list[Port],
    outputs: list[Port],
    options: LoadOptions,
    name: str,
) -> Signature:
    """The graph's signature, from the user's options, the metadata, or else the tensors' names."""
    if metadata is None:
        return graph_signature(inputs, outputs, options, name)
    memory = metadata.memory if options.memory is None else options.memory
    merged = replace(options, action_output=options.action_output or metadata.output, memory=memory)
    return signature_of(inputs, outputs, merged, name)


def apply_metadata(
    metadata: ExportMetadata | None, policy: Network, options: LoadOptions
) -> Network:
    """`policy` with the spaces and origin that were exported, unless the user says otherwise."""
    if metadata is None:
        return policy
    origin = origin_from_header(metadata.origin, policy.origin.name, policy.origin.files)
    if {*options.given} - {"raw_observations"}:
        # The user's options change how the file is read, but not how its weights were trained.
        return replace(policy, origin=policy.origin.model_copy(update={"defence": origin.defence}))
    arrays = safetensors.numpy.load(base64.b64decode(metadata.spaces))
    observations, actions = (
        space_from_arrays(arrays, f"{x}_space") for x in ("observation", "action")
    )
    # The graph takes a discrete observation as an index, but `Network` would one-hot encode it.
    if not isinstance(observations, Box):
        observations = policy.observation_space
    if options.raw_observations:
        origin = origin.model_copy(update={"silent_on_statistics": False})
    return replace(
        policy,
        observation_space=observations,
        action_space=actions,
        origin=origin,
        chunk=metadata.chunk,
    ).checked()
