"""Wrapping a function, a module or a model from the user's running program as a policy."""

import inspect
import io
import math
from collections.abc import Callable, Container
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch.utils._pytree import tree_map

from rlaudit.core.errors import InputError, as_input_error
from rlaudit.policies.choosing import choose
from rlaudit.policies.fitting import (
    check_unit_bounds,
    fit_to_spaces,
    rescaling_for,
    without_open_questions,
)
from rlaudit.policies.formats.sb3 import read_sb3
from rlaudit.policies.formats.sb3_data import Statistics
from rlaudit.policies.formats.user_modules import evaluating, run_module
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy, plain_settings
from rlaudit.policies.spaces import (
    Array,
    Joined,
    Space,
    describe,
    indices,
    shape_of,
    supported,
    width,
)
from rlaudit.policies.traceable import Traceable

Step = Callable[[Any, Array | None], tuple[Any, Any]]
_RECORDING_WRAPPERS = {"Monitor", "RecordEpisodeStatistics", "RecordVideo"}
"""These do not change an environment's behaviour."""


class LivePolicy(Policy):
    """The user's code, with its actions validated.

    With `dictionaries`, the code gets dictionary observations as the environment gives them.
    Otherwise it gets them concatenated into one vector, as rlaudit's own policies do.
    """

    def __init__(
        self,
        step: Step,
        origin: Origin,
        observations: Space | None,
        actions: Space | None,
        *,
        dictionaries: bool = False,
        module: torch.nn.Module | None = None,
        traceable: Traceable | None = None,
    ) -> None:
        self._user_step = step
        self._dictionaries = dictionaries
        self.origin = origin
        self.observation_space = observations
        self.action_space = actions
        self.module = module
        self.traceable = traceable

    def with_spaces(self, observations: Space, actions: Space) -> Policy:
        untraced = LivePolicy(
            self._user_step,
            without_open_questions(self.origin) if self.origin.outputs == "unit" else self.origin,
            observations if self.observation_space is None else self.observation_space,
            actions if self.action_space is None else self.action_space,
            dictionaries=self._dictionaries,
            module=self.module,
        )
        network = self.traceable.as_network(untraced) if self.traceable else None
        adapted = untraced if network is None else network
        adapted.loss = self.loss
        if isinstance(self.loss, _UserLoss):
            adapted.loss = replace(self.loss, space=untraced.observation_space)
        return adapted

    def _plan(
        self,
        observations: Array,
        state: Array | None,
        mask: Array | None,
        rng: np.random.Generator | None,
    ) -> tuple[Array, Array]:
        name = self.origin.name
        fix = "It must take a NumPy batch of observations, and return a batch of actions."
        with as_input_error(f"{name} failed on observations of shape {observations.shape}", fix):
            # Copies, since the code may work in place or reuse its buffers.
            memory = None if state is None or state.size == 0 else state.copy()
            space = self.observation_space
            inputs: Any = observations.copy()
            if self._dictionaries and isinstance(space, Joined):
                inputs = space.split(observations)
            with self._seeded_by(rng):
                outputs, memory = call_with(self._user_step, inputs, memory, mask=mask, rng=rng)
            actions = _to_numpy(outputs)
            state = np.zeros((len(observations), 0)) if memory is None else _to_numpy(memory)
        self._check_finite(actions)
        if actions.shape[:1] != observations.shape[:1] or state.shape[:1] != actions.shape[:1]:
            raise InputError(
                f"{name} answered {len(observations)} observations with actions of shape "
                f"{actions.shape} and a state of shape {state.shape}. Put the batch first in both."
            )
        if self.action_space is None:
            return actions[:, None], state
        return self._valid_actions(self.action_space, actions, mask, rng), state

    def _seeded_by(self, rng: np.random.Generator | None) -> AbstractContextManager[None]:
        """A module draws its noise from PyTorch's global generator, which `rng` then seeds."""
        if rng is None or self.module is None:
            return nullcontext()
        return seeded_noise(int(rng.spawn(1)[0].integers(2**63)))

    def _valid_actions(
        self, space: Space, actions: Array, mask: Array | None, rng: np.random.Generator | None
    ) -> Array:
        """Valid actions of shape (batch, steps, ...), from actions, logits or chunks of them."""
        shape = shape_of(space)
        logits = actions.ndim in (2, 3) and actions.shape[-1] == width(space) > 1
        if isinstance(space, Discrete) and logits:
            scores = actions.reshape(len(actions), -1, width(space))
            return choose(space, torch.from_numpy(scores), mask, rng)
        chunked = bool(shape) and actions.shape[2:] == shape
        if not chunked and actions[:1].size != math.prod(shape):
            raise InputError(
                f"{self.origin.name} gives actions of shape {actions.shape[1:]}, but an action "
                f"is {describe(space)}. Check that it is meant for this environment."
            )
        actions = actions.reshape(len(actions), -1, *shape)
        if isinstance(space, Box):
            if self.origin.outputs == "unit":
                check_unit_bounds(space, self.origin.name)
            if self.origin.outputs == "stretch":
                scale, shift = rescaling_for(space, self.origin.name)
                actions = actions * scale + shift
            return np.asarray(np.clip(actions, space.low, space.high))
        indices(space, actions.reshape(-1, *shape), f"The actions of {self.origin.name}")
        return actions.astype(np.int64)


def with_spaces(policy: Policy, observations: Space, actions: Space) -> Policy:
    """`policy` with an environment's spaces, wherever its own were left open."""
    if isinstance(policy, Network):
        return fit_to_spaces(policy, observations, actions)
    return policy.with_spaces(observations, actions)


def traced_if_possible(policy: Policy) -> Policy:
    """The user's module as a network, where no environment gives its spaces; else `policy`."""
    traceable = policy.traceable if isinstance(policy, LivePolicy) else None
    network = traceable.as_network(policy) if traceable else None
    return policy if network is None else network


def wrap_live(thing: Any, name: str | None = None, *, dictionaries: bool = False) -> Policy:
    """A Stable-Baselines3 model, an object with `step` or `act`, a module, or a function."""
    bound_to = getattr(thing, "__self__", None)
    if getattr(thing, "__name__", "") == "predict" and hasattr(bound_to, "get_env"):
        thing = bound_to  # Stable-Baselines3's `predict` samples, and also returns a state
    origin = Origin(name=name or getattr(thing, "__name__", type(thing).__name__))
    if hasattr(thing, "predict") and hasattr(thing, "get_vec_normalize_env"):
        return _from_sb3(thing, origin)
    if hasattr(thing, "predict_action_chunk"):
        raise InputError(
            f"{origin.name} is a LeRobot policy without its processors, which hold its statistics. "
            "Give the folder to which it and both processors were saved."
        )
    module = thing if isinstance(thing, torch.nn.Module) else None
    traceable = None
    if hasattr(thing, "step"):
        step = thing.step
    elif hasattr(thing, "act"):
        step = _memoryless(thing.act)
    elif hasattr(thing, "predict") and hasattr(thing, "obs_to_tensor"):  # a model's `.policy`
        step = _sb3_step(thing, lambda observations: observations)
    elif isinstance(thing, torch.nn.Module):
        step = _memoryless(partial(run_module, thing))
        traceable = Traceable(thing)
    elif callable(thing):
        step = _memoryless(thing)
    else:
        raise InputError(
            f"{origin.name} is not a policy. Give an object with act or step, a "
            "Stable-Baselines3 model, a torch.nn.Module or a function."
        )
    declared = [getattr(thing, key, None) for key in ("observation_space", "action_space")]
    if isinstance(declared[0], Dict):
        what = f"The observation space of {origin.name}"
        declared[0] = supported(declared[0], what, dictionary=True)
    kinds = (Box, Discrete, MultiDiscrete, MultiBinary)
    observations, actions = (x if isinstance(x, kinds) else None for x in declared)
    live = LivePolicy(
        step,
        origin,
        observations,
        actions,
        dictionaries=dictionaries,
        module=module,
        traceable=traceable,
    )
    if inspect.isroutine(getattr(thing, "loss", None)):
        live.loss = _UserLoss(thing, observations)
    return live


@dataclass(frozen=True)
class _UserLoss:
    """The `loss` method of the user's object. It gets observations as that object's policy does."""

    owner: Any
    space: Space | None

    def __call__(self, observations: Array, actions: Array) -> Array:
        given: Any = observations.copy()
        if isinstance(self.space, Joined):
            given = self.space.split(observations)
        if not isinstance(self.owner, torch.nn.Module):
            return _to_numpy(self.owner.loss(given, actions.copy()))
        like = next(self.owner.parameters(), torch.zeros(()))
        inputs = tree_map(lambda values: torch.tensor(values).to(like), given)
        targets = torch.tensor(actions).to(like if actions.dtype.kind == "f" else like.device)
        with evaluating(self.owner):
            return _to_numpy(cast(Any, self.owner).loss(inputs, targets))


def call_with(function: Callable[..., Any], *arguments: Any, mask: Any, rng: Any) -> Any:
    """Call the user's `function`, with the mask and the generator if it has keywords for them."""
    if mask is None and rng is None:
        return function(*arguments)
    offered = dict.fromkeys(("mask", "action_mask", "action_masks"), mask) | {"rng": rng}
    given = {name: value for name, value in offered.items() if value is not None}
    accepted: Container[str] = ()
    with suppress(ValueError):  # a built-in function may have no signature
        accepted = inspect.signature(function).parameters
    return function(
        *arguments, **{name: value for name, value in given.items() if name in accepted}
    )


def _memoryless(act: Callable[[Array], Any]) -> Step:
    def step(observations: Array, _: object, mask: Any = None, rng: Any = None) -> tuple[Any, None]:
        return call_with(act, observations, mask=mask, rng=rng), None

    return step


def _to_numpy(value: Any) -> Array:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return np.array(value)


def _from_sb3(model: Any, origin: Origin) -> Policy:
    """Read the model as if from its zip, which gives us its weights; else call `predict`."""
    what = f"The observation space of {origin.name}"
    observations = supported(model.observation_space, what, dictionary=True)
    actions = supported(model.action_space, f"The action space of {origin.name}")
    frames = 1
    normalized_after_stack = False
    env = model.get_env()
    vec_normalize = model.get_vec_normalize_env()
    if env is not None:
        origin = origin.model_copy(update=_environment_settings(env.get_attr("spec", 0)[0]))
    while env is not None:
        if "stacked_obs" in vars(env):
            frames = env.stacked_obs.n_stack
            break
        normalized_after_stack |= env is vec_normalize
        env = vars(env).get("venv")

    statistics = None
    if vec_normalize is not None:
        statistics = Statistics(None)
        if vec_normalize.norm_obs:
            statistics = Statistics.of_moments(
                vec_normalize.obs_rms, vars, vec_normalize.epsilon, vec_normalize.clip_obs
            )
    if frames > 1 and normalized_after_stack and vec_normalize.norm_obs:
        raise InputError(
            f"{origin.name} normalises after stacking frames, which rlaudit does not reproduce. "
            "Give an object whose step method does both."
        )
    saved = io.BytesIO()
    try:
        with as_input_error(
            f"{origin.name} could not be saved", "Give an object with a step method."
        ):
            model.save(saved)
        network = read_sb3(saved, origin, statistics, frames)
    except InputError:
        if frames > 1:
            raise
        normalize = (
            vec_normalize.normalize_obs if vec_normalize else lambda observations: observations
        )
        return LivePolicy(
            _sb3_step(model, normalize), origin, observations, actions, dictionaries=True
        )
    return network


def _environment_settings(spec: EnvSpec | None) -> dict[str, Any]:
    """The id and the keywords that recreate an environment; nothing if it has custom wrappers."""
    registered = gym.registry.get(spec.id) if spec else None
    if (
        not (spec and registered)
        or {w.name for w in spec.additional_wrappers} - _RECORDING_WRAPPERS
    ):
        return {}
    defaults = registered.kwargs | {"max_episode_steps": registered.max_episode_steps}
    own = spec.kwargs | {"max_episode_steps": spec.max_episode_steps}
    changed = {key: value for key, value in own.items() if repr(value) != repr(defaults.get(key))}
    return {"env": spec.id, "env_kwargs": plain_settings(changed)}


def _sb3_step(model: Any, normalize: Callable[[Array], Array]) -> Step:
    def step(observations: Array, state: Array | None, mask: Any = None) -> tuple[Array, Any]:
        # The LSTM state is a pair of (layers, batch, units) arrays.
        memory = None if state is None else tuple(np.moveaxis(state, 0, 2))
        actions, memory = call_with(
            partial(model.predict, deterministic=True),
            normalize(observations),
            memory,
            mask=mask,
            rng=None,
        )
        return actions, None if memory is None else np.moveaxis(np.stack(memory), 2, 0)

    return step
