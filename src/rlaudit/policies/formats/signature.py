"""Classifying a graph's or served model's inputs and outputs as observation, memory or action."""

import math
import re
from dataclasses import dataclass, field, replace

from rlaudit.core.errors import InputError
from rlaudit.policies.formats.load_options import LoadOptionError, LoadOptions
from rlaudit.policies.spaces import Joined, Space, unbounded

_EPISODE_START = re.compile(r"episode_?starts?", re.I)
_MEMORY = re.compile(r"hidden|cell|lstm|gru|rnn|recurrent|memory|(^|_)[hc](x|n|t|\d*)($|_)", re.I)
_UNNAMED_MEMORY = re.compile(r"state|^(argument|input|arg)s?_?\d+", re.I)
_MASK = re.compile(r"((legal_|valid_)?actions?_)?masks?|(legal|valid|avail(able)?)_actions", re.I)
_NOISE = re.compile(r"(\w+_)?(noise|noisy_\w+)|eps(ilon)?", re.I)
_TIME = re.compile(r"t|time(_?steps?)?|sigma|k", re.I)
_IN_OR_OUT_WORD = re.compile(
    r"(?<![a-z])(ins?|inputs?|outs?|outputs?|next|new|prev|initial)(?![a-z])"
)
_ACTION = re.compile(r"(?<![a-z])(act(ion)?s?|logits|mu|mean|q_?values)(?![a-z])", re.I)
_NOT_ACTION = re.compile(
    r"(?<!q_)(?<!q)value|critic|log_?(prob|p\b|std)|std|sigma|shape|mask", re.I
)


@dataclass(frozen=True)
class Port:
    """A named input or output tensor of a model."""

    name: str
    shape: tuple[int, ...]
    """Its shape for one observation. Dynamic dimensions are 1."""
    is_integer: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def batched(self) -> bool:
        """Whether it has a batch dimension. A single vector does not."""
        return len(self.shape) > 1 or self.shape == (1,)

    @property
    def copies(self) -> int:
        """The batch size that was fixed at export."""
        return self.shape[0] if self.batched else 1

    @property
    def row(self) -> tuple[int, ...]:
        """The shape of one observation, without a time dimension of length 1."""
        shape = self.shape[1:] if self.batched else self.shape
        return shape[1:] if len(shape) == 2 and shape[0] == 1 else shape


@dataclass(frozen=True)
class Signature:
    observations: list[Port]
    """Sorted by name."""
    memory: list[tuple[Port, Port]]
    starts: list[Port]
    """Episode-start flags, which reset the memory. They stay 0, since memory starts at zero."""
    action: Port
    notes: list[str]
    masks: list[Port] = field(default_factory=list)
    noise: list[Port] = field(default_factory=list)
    choices: Port | None = None
    """Discrete actions that go with the continuous ones in `action`."""

    @property
    def copies(self) -> int:
        return self.observations[0].copies

    @property
    def mask_size(self) -> int:
        return sum(port.size // port.copies for port in self.masks)

    @property
    def chunk(self) -> int:
        """The number of steps in an action chunk of shape (batch, steps, values), or else 1."""
        shape = self.action.shape
        return shape[1] if len(shape) == 3 and shape[0] == self.copies else 1

    @property
    def space(self) -> Space:
        parts = {port.name: unbounded(port.row) for port in self.observations}
        if len(parts) == 1:
            return next(iter(parts.values()))
        unbounded((sum(math.prod(port.row) for port in self.observations),))
        return Joined(parts)


def looks_like_memory(name: str) -> bool:
    return bool(_MEMORY.search(name) or _UNNAMED_MEMORY.search(name))


def graph_signature(
    inputs: list[Port], outputs: list[Port], options: LoadOptions, name: str
) -> Signature:
    """The signature of a graph that rlaudit runs itself, and so can feed masks and noise to."""
    names = {port.name for port in inputs}
    # Beside "observation" a mask is part of PettingZoo's dictionary, which the policy takes whole.
    kept = {"action_mask"} if names & {"observation", "observations"} else set()
    masks = [x for x in inputs[1:] if _MASK.fullmatch(x.name) and x.name not in kept]
    masks = [x for x in masks if x.size > x.copies]  # a single flag is a reset mask for memory
    noise = [x for x in inputs if len(inputs) > 1 and _NOISE.fullmatch(x.name)]
    if noise and any(map(_TIME.fullmatch, names)):
        raise InputError(
            f"{name} takes noise and a time, so it is one step of a diffusion or flow. Export the "
            "whole loop, from the observation and the noise to the actions."
        )
    rest = [port for port in inputs if port not in (*masks, *noise)]
    actions = _ml_agents_actions(outputs) if options.action_output is None else []
    merged = replace(options, action_output=actions[0].name) if actions else options
    signature = replace(signature_of(rest, outputs, merged, name), masks=masks, noise=noise)
    if len(actions) < 2:
        return signature
    note = (
        f"{name} has continuous and discrete actions. An action is its continuous values, followed "
        "by the number of each choice. --action-output picks one kind alone."
    )
    return replace(signature, choices=actions[1], notes=[*signature.notes, note])


def is_ml_agents(outputs: list[Port]) -> bool:
    return {"version_number", "memory_size"} <= {port.name for port in outputs}


def _ml_agents_actions(outputs: list[Port]) -> list[Port]:
    """ML-Agents' continuous and discrete action outputs, the deterministic ones if they exist."""
    ports = {port.name: port for port in outputs} if is_ml_agents(outputs) else {}
    names = ("continuous_actions", "discrete_actions")
    return [ports.get(f"deterministic_{name}", ports[name]) for name in names if name in ports]


def signature_of(
    inputs: list[Port], outputs: list[Port], options: LoadOptions, name: str
) -> Signature:
    starts = [port for port in inputs if _EPISODE_START.fullmatch(port.name)]
    inputs = [port for port in inputs if port not in starts]
    notes: list[str] = []
    if options.memory is not None:
        pairs = [pair.partition("=") for pair in options.memory.split(",") if pair.strip()]
        memory = [
            (_named(inputs, before, "input", name), _named(outputs, after, "output", name))
            for before, _, after in pairs
        ]
    else:
        memory, notes = _memory(inputs, outputs, name)
    for before, after in memory:
        if before.size != after.size:
            raise LoadOptionError(
                f"{after.name} cannot feed {before.name} in {name}. Check --memory."
            )
    observations = [port for port in inputs if all(port != before for before, _ in memory)]
    rest = [port for port in outputs if all(port != after for _, after in memory)]
    if not observations or not rest:
        raise InputError(f"{name} must take an observation and give an action. Check the model.")
    if options.action_output is not None:
        action = _named(outputs, options.action_output, "output", name)
    else:
        action = _action(rest, name)
        if len(rest) > 1 and not _ACTION.search(action.name):
            notes.append(
                f"The output '{action.name}' of {name} was read as its action. If it is not, pass "
                "--action-output."
            )
    return Signature(sorted(observations, key=lambda x: x.name), memory, starts, action, notes)


def _named(ports: list[Port], wanted: str, what: str, name: str) -> Port:
    for port in ports:
        if port.name == wanted.strip():
            return port
    raise InputError(f"{name} has no {what} '{wanted}'. Choose from {_listed(ports)}.")


def _listed(ports: list[Port]) -> str:
    return ", ".join(f"'{port.name[:60]}' {list(port.shape)}" for port in ports[:8])


def _stem(name: str) -> str:
    """What "h_in" and "h_out", "h0" and "hn", or "hidden" and "next_hidden" have in common."""
    stem = re.sub(r"[^a-z0-9]", "", _IN_OR_OUT_WORD.sub("", name.lower()))
    return stem[0] if re.fullmatch(r"[hc][01nxt]", stem) else stem


def _memory(
    inputs: list[Port], outputs: list[Port], name: str
) -> tuple[list[tuple[Port, Port]], list[str]]:
    """Pair recurrent inputs with outputs by name, or else by order. Also returns any warnings."""
    if len(inputs) < 2:
        return [], []
    pairs = []
    unpaired = []
    unused = list(outputs)
    numbered = _are_numbered(outputs)
    for port in inputs:
        stem = _stem(port.name)
        matches = [x for x in unused if stem and _stem(x.name) == stem and x.size == port.size]
        if len(matches) == 1:
            pairs.append((port, matches[0]))
            unused.remove(matches[0])
        elif _MEMORY.search(port.name) or (
            port != inputs[0]
            and (len(port.shape) == 3 or (numbered and looks_like_memory(port.name)))
        ):
            unpaired.append(port)
    ordered: list[tuple[Port, Port]] = []
    for port in reversed(unpaired):
        matches = [x for x in unused if x.shape == port.shape and not _ACTION.search(x.name)]
        if matches and len(unused) > 1:
            ordered.insert(0, (port, matches[-1]))
            unused.remove(matches[-1])
        elif _MEMORY.search(port.name):
            raise LoadOptionError(
                f"No output of {name} clearly feeds its input '{port.name}'. Pass --memory "
                f"INPUT=OUTPUT, or --memory '' if it has none. Its outputs: {_listed(outputs)}."
            )
    listed = ",".join(f"{before.name}={after.name}" for before, after in ordered)
    note = (
        f"The memory of {name} was paired by order, as {listed}. If that is wrong, pass --memory."
    )
    return pairs + ordered, [note] if ordered else []


def _are_numbered(outputs: list[Port]) -> bool:
    """Whether the outputs are the items of a tuple, which PyTorch's formats do not name."""
    return bool(outputs) and outputs[0].name == "0"


def _action(outputs: list[Port], name: str) -> Port:
    possible = [port for port in outputs if not _NOT_ACTION.search(port.name)]
    named = [port for port in possible if _ACTION.search(port.name)]
    min_size = min(port.size for port in outputs)
    for candidates in (
        outputs,
        [port for port in named if "deterministic" in port.name.lower()],
        named,
        [port for port in named if port.name.lower() in ("action", "actions")],
        # A value and a log-probability are each a single floating-point number.
        []
        if named or min_size > 1
        else [port for port in possible if port.is_integer or port.size > 1],
    ):
        if len(candidates) == 1:
            return candidates[0]
    if _are_numbered(outputs):
        return outputs[0]
    if possible == outputs and [port.shape for port in outputs] == [(1, 1), (1, 1), (1,)]:
        return outputs[0]  # Stable-Baselines3's action, value and log-probability
    raise LoadOptionError(
        f"{name} does not say which output is its action. Pass --action-output, with one of "
        f"{_listed(outputs)}."
    )
