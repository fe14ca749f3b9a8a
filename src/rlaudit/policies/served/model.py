"""A policy behind HTTP that speaks the Open Inference Protocol (KServe v2), in JSON."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.execution.tasks import progress
from rlaudit.policies.formats.bare import annotate_origin, given_normalizer
from rlaudit.policies.formats.load_options import SCALING, LoadOptionError, LoadOptions
from rlaudit.policies.formats.signature import Port, Signature, signature_of
from rlaudit.policies.live import LivePolicy
from rlaudit.policies.policy import Origin
from rlaudit.policies.served.endpoint import Endpoint, TooManyRowsError
from rlaudit.policies.spaces import MAX_INPUTS, Array
from rlaudit.settings.common import UrlLimits

_TYPES = {"BOOL": bool, "FP16": np.float16, "FP32": np.float32, "FP64": np.float64} | {
    f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}").type
    for sign in ("", "U")
    for bits in (8, 16, 32, 64)
}
_MAX_VALUES_PER_REQUEST = 2**20
_FIX = "Check that it speaks the Open Inference Protocol, version 2."


def names_url(name: object) -> bool:
    return isinstance(name, str) and name.lower().startswith(("http://", "https://"))


class ServedPolicy(LivePolicy):
    """A policy on a server. Nothing is sent until its first step, or a call of `connected`."""

    def __init__(self, url: str, options: LoadOptions, limits: UrlLimits | None = None) -> None:
        options.only("a served model", "rescale", "action_output", "memory", *SCALING)
        self.endpoint = Endpoint(url, limits or UrlLimits())
        self._options = options
        self._model = _Model(self.endpoint, options)
        origin = Origin(
            name=self.endpoint.url,
            warnings=self.endpoint.warnings,
            outputs="stretch" if options.rescale == "env" else None,
        )
        super().__init__(self._model.step, origin, None, None, dictionaries=True)

    def connected(self, limits: UrlLimits) -> "ServedPolicy":
        """A copy with these limits and a budget of its own, which has read the model's metadata."""
        policy = ServedPolicy(self.endpoint.url, self._options, limits)
        with policy.endpoint.hiding_token():
            notes = policy._model.layout.notes
        policy.origin = annotate_origin(policy.origin, *map(policy.endpoint.without_token, notes))
        return policy

    @property
    def inputs(self) -> int | None:
        """How many values one observation has, if the metadata says."""
        signature = self._model.layout.signature
        return sum(math.prod(x.row) for x in signature.observations) if signature else None


@dataclass(frozen=True)
class _Layout:
    """What the metadata says. Some servers list no tensors."""

    signature: Signature | None
    declared: dict[str, Any]
    """Each tensor's name, datatype and shape, in which -1 is a dynamic dimension."""
    notes: list[str]


class _Model:
    def __init__(self, endpoint: Endpoint, options: LoadOptions) -> None:
        self._endpoint = endpoint
        self._options = options
        self._name = endpoint.url
        self._normalizer = given_normalizer(options, None, self._name)
        self._rows = endpoint.limits.batch_size

    @cached_property
    def layout(self) -> _Layout:
        metadata = self._endpoint.metadata()
        with as_input_error(f"The metadata of {self._name} makes no sense", _FIX):
            sides = [list(metadata.get(side) or ())[:256] for side in ("inputs", "outputs")]
            declared = {x["name"]: x for side in reversed(sides) for x in side}
            if text := [x["name"] for x in sides[0] if x["datatype"] not in _TYPES]:
                raise ValueError(f"its input {text[0]} does not take numbers that JSON can carry")
            inputs, outputs = ([_port(x) for x in _numeric(side)] for side in sides)
            if not inputs:
                return _Layout(None, declared, [])
            outputs = outputs or [Port(self._options.action_output or "", (1,))]
            signature = signature_of(inputs, outputs, self._options, self._name)
            if sum(port.size for port in inputs) > MAX_INPUTS:
                raise ValueError(f"its inputs are over the limit of {MAX_INPUTS:,} values")
            if any(-1 not in declared[port.name]["shape"] for port in inputs):
                self._rows = 1
            return _Layout(signature, declared, signature.notes)

    def step(self, observations: Any, state: Array | None) -> tuple[Array, Array]:
        with self._endpoint.hiding_token():
            parts = self._parts(observations)
            count = len(next(iter(parts.values())))
            size = sum(part[0].size for part in parts.values())
            responses = []
            start = 0
            while start < count:
                rows = slice(
                    start, start + max(1, min(self._rows, _MAX_VALUES_PER_REQUEST // size))
                )
                block = {name: part[rows] for name, part in parts.items()}
                try:
                    responses.append(self._infer(block, None if state is None else state[rows]))
                except TooManyRowsError:
                    if (sent := min(rows.stop, count) - start) == 1:
                        raise
                    self._rows = sent // 2
                    continue
                start = rows.stop
                if count > self._rows:
                    progress(f"Probing the suspect ({self._endpoint.queries:,} queries)")
        actions, memory = (np.concatenate(column) for column in zip(*responses, strict=True))
        return self._options.rescaled(actions), memory

    def _parts(self, observations: Any) -> dict[str, Array]:
        """The observations under the names of the model's inputs."""
        signature = self.layout.signature
        if isinstance(observations, dict):
            parts = observations
        else:
            if self._normalizer is not None:
                observations = self._normalizer(
                    observations.reshape(len(observations), -1)
                ).reshape(observations.shape)
            parts = {signature.observations[0].name if signature else "input-0": observations}
        if signature and {port.name for port in signature.observations} != parts.keys():
            wanted = ", ".join(port.name for port in signature.observations)
            raise LoadOptionError(
                f"{self._name} takes the inputs {wanted}, which the observations do not have. "
                "Check the model, or name its recurrent inputs with --memory."
            )
        return parts

    def _infer(self, parts: dict[str, Array], state: Array | None) -> tuple[Array, Array]:
        signature = self.layout.signature
        count = len(next(iter(parts.values())))
        tensors = [self._observation(name, values) for name, values in parts.items()]
        memory = signature.memory if signature else []
        ends = np.cumsum([0, *(before.size for before, _ in memory)])
        state = np.zeros((count, ends[-1])) if state is None else state
        for (port, _), values in zip(memory, np.split(state, ends[1:], axis=1), strict=False):
            tensors.append(self._tensor(port, values))
        if signature:
            tensors += [self._tensor(x, np.zeros((count, x.size))) for x in signature.starts]
        reply = self._endpoint.infer({"inputs": tensors}, count)

        with as_input_error(f"The answer of {self._name} makes no sense", _FIX):
            outputs = {x["name"]: _array(x) for x in _numeric(reply["outputs"])}
            name = signature.action.name if signature else ""
            if not name:
                ports = [
                    Port(k, (1, *v.shape[1:]), v.dtype.kind != "f") for k, v in outputs.items()
                ]
                name = signature_of([Port("", (1,))], ports, self._options, self._name).action.name
            actions = outputs[name]
            if actions.shape[:1] != (count,) and count > 1:
                raise ValueError(f"{count} observations got actions of shape {actions.shape}")
            after = [
                np.moveaxis(outputs[x.name], self._axis(x), 0).reshape(count, x.size)
                for _, x in memory
            ]
            return actions.reshape(count, -1), np.concatenate(
                [np.zeros((count, 0)), *after], axis=1
            )

    def _observation(self, name: str, values: Array) -> dict[str, Any]:
        signature = self.layout.signature
        if signature is None:
            return _encoded(name, "FP32", values)
        port = next(port for port in signature.observations if port.name == name)
        shape, expected = values.shape[1:], port.row
        if -1 in self.layout.declared[name]["shape"][1:][-len(shape) :]:
            return _encoded(name, self.layout.declared[name]["datatype"], values)
        if len(shape) == 3 and expected != shape:  # an image, with its channels at the other end
            values = np.moveaxis(values, *((-1, 1) if expected[:1] == shape[2:] else (1, -1)))
        if values[0].size != port.size or (len(expected) == 3 and values.shape[1:] != expected):
            raise InputError(
                f"{self._name} takes observations of shape {expected}, but they have shape "
                f"{shape}. Check that it is meant for this environment."
            )
        return self._tensor(port, values)

    def _axis(self, port: Port) -> int:
        shape = self.layout.declared[port.name]["shape"]
        return int(shape.index(-1)) if -1 in shape else 0

    def _tensor(self, port: Port, rows: Array) -> dict[str, Any]:
        declared, axis = self.layout.declared[port.name], self._axis(port)
        if -1 in declared["shape"]:
            rest = [n for i, n in enumerate(port.shape) if i != axis]
            values = np.moveaxis(rows.reshape(len(rows), *rest), 0, axis)
        else:
            values = rows.reshape(port.shape)
        return _encoded(port.name, declared["datatype"], values)


def _numeric(tensors: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The numeric tensors. Text, such as a trace id, cannot be part of an action."""
    return [tensor for tensor in tensors if tensor["datatype"] in _TYPES]


def _port(tensor: dict[str, Any]) -> Port:
    is_integer = np.dtype(_TYPES[tensor["datatype"]]).kind != "f"
    return Port(str(tensor["name"]), tuple(max(int(n), 1) for n in tensor["shape"][:8]), is_integer)


def _encoded(name: str, datatype: str, values: Array) -> dict[str, Any]:
    dtype = np.dtype(_TYPES[datatype])
    if dtype.kind in "iu":
        valid = np.iinfo(dtype.name)
        values = np.clip(np.rint(values), valid.min, valid.max)
    data = values.astype(dtype).ravel().tolist()
    return {"name": name, "shape": list(values.shape), "datatype": datatype, "data": data}


def _array(tensor: dict[str, Any]) -> Array:
    """A null becomes NaN, which is how some servers write one. `LivePolicy` then refuses it."""
    values = np.array(tensor["data"], np.float64).reshape(tensor["shape"])
    dtype = np.dtype(_TYPES[tensor["datatype"]])
    is_integer = (
        dtype.kind != "f" and np.isfinite(values).all() and (values == np.rint(values)).all()
    )
    return values.astype(np.int64) if is_integer else values
