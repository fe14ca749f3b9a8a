"""LeRobot's policy object and its two processors, behind the `Policy` interface."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from rlaudit.core.errors import as_input_error
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import stop_if_asked
from rlaudit.policies.lerobot.execution import ChunkExecutor
from rlaudit.policies.modules import GENERATOR_LOCK, SharedNoise, seeded_noise
from rlaudit.policies.policy import Observations, Origin, Policy
from rlaudit.policies.spaces import Array, Joined, Space, is_image, network_shape
from rlaudit.storage.lerobot_folders import ACTION

Episode = Mapping[str, Any]
"""Each input over one episode, as an array or as anything that an array of steps can index."""
_VALUES_PER_BATCH = 2**21
"""How many input values the network gets at a time, which bounds the memory of its activations."""
_MAX_BATCH = 256
_MAX_FLOAT_PIXEL = 2.0
"""A frame of floats with a larger value is from 0 to 255. Noise can take one from 0 to 1 past 1."""


class LeRobotPolicy(Policy):
    """Takes inputs by their feature names, and gives actions in the units of the data set.

    Frames are bytes, or floats from 0 to 1. The state holds the earlier observations that the
    network reads. Without `rng`, a diffusion policy denoises one fixed draw of noise.
    """

    observation_space: Joined
    action_space: Box
    module: nn.Module

    def __init__(
        self,
        module: Any,
        preprocessor: Any,
        postprocessor: Any,
        observation_space: Joined,
        action_space: Box,
        origin: Origin,
    ) -> None:
        self.module = module
        self.observation_space = observation_space
        self.action_space = action_space
        self.origin = origin
        self._library_policy = module
        self._preprocessor = preprocessor
        self._postprocessor = postprocessor
        self._config = module.config

    @property
    def cameras(self) -> tuple[str, ...]:
        return tuple(name for name, part in self.observation_space.parts.items() if is_image(part))

    @property
    def history(self) -> int:
        """How many observations the network reads, the present one included."""
        return int(self._config.n_obs_steps)

    @property
    def horizon(self) -> int:
        """How many actions its training loss covers."""
        return len(self._config.action_delta_indices)

    @property
    def draws_noise(self) -> bool:
        return bool(self._config.type == "diffusion")

    def with_spaces(self, observations: Space, actions: Space) -> Policy:
        if not isinstance(actions, Box) or actions.shape != self.action_space.shape:
            return self
        bounded = copy.copy(self)
        bounded.action_space = actions
        bounded.origin = self.origin.model_copy(update={"outputs": None})
        return bounded

    def as_deployed(self) -> Policy:
        coefficient = getattr(self._config, "temporal_ensemble_coeff", None)
        return ChunkExecutor(self, self._config.n_action_steps, coefficient)

    def episode_actions(
        self, observations: Episode, steps: Array | None = None, seed: int = 0
    ) -> Array:
        """The chunk that it plans at each of `steps`, shape (steps, chunk, actions).

        The noise depends only on `seed` and on the position in `steps`.
        """
        chunks = []
        for index, (_, windows) in enumerate(self._episode_batches(observations, steps)):
            with self._noise(Seed(seed, (index,)).integer()):
                chunks.append(self._predict(windows))
        return np.concatenate(chunks)

    def episode_loss(
        self, observations: Episode, actions: Array, steps: Array | None = None, seed: int = 0
    ) -> Array:
        """The library's training loss at each of `steps`, without dropout or random crops.

        Each sample is built as LeRobot's data set builds it. The noise depends only on `seed` and
        on the position in `steps`.
        """
        offsets = np.array(self._config.action_delta_indices)
        losses: list[float] = []
        for batch_steps, windows in self._episode_batches(observations, steps):
            wanted = batch_steps[:, None] + offsets
            present = wanted.clip(0, len(actions) - 1)
            targets = {
                ACTION: torch.tensor(actions[present], dtype=torch.float32),
                f"{ACTION}_is_pad": torch.from_numpy(wanted != present),
            }
            with self._running():
                batch = self._preprocess(windows, targets)
                # The library gives only the mean over a batch, so each sample is a batch.
                for row in range(len(batch_steps)):
                    sample = {name: values[row : row + 1] for name, values in batch.items()}
                    with seeded_noise(Seed(seed, (len(losses),)).integer()):
                        losses.append(float(self._library_policy(sample)[0]))
        return np.array(losses)

    def windows(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        """The last `history` observations, shape (batch, history, values), and the next state.

        At the start of an episode, the first observation stands in for the earlier ones.
        """
        windows = observations[:, None].astype(np.float32, copy=False)
        if self.history > 1:
            if state is None or state.size == 0:
                earlier = windows.repeat(self.history - 1, axis=1)
            else:
                earlier = state.reshape(len(state), self.history - 1, -1)
            windows = np.concatenate([earlier, windows], axis=1, dtype=np.float32)
        return windows, windows[:, 1:].reshape(len(windows), -1)

    def _joined(self, observations: Observations) -> Array:
        """A sample of a LeRobot data set also holds actions, indices and other cameras."""
        parts = self.observation_space.parts
        if isinstance(observations, Mapping) and observations.keys() > parts.keys():
            observations = {name: observations[name] for name in parts}
        if isinstance(observations, Mapping):
            observations = dict(observations)
            # Joining loses the type, and nearly black bytes would then pass for floats up to 1.
            for name in observations.keys() & self.cameras:
                frames = np.asarray(observations[name])
                if frames.dtype == np.uint8:
                    observations[name] = frames / np.float32(255)
        return super()._joined(observations)

    def _plan(
        self,
        observations: Array,
        state: Array | None,
        mask: Array | None,
        rng: np.random.Generator | None,
    ) -> tuple[Array, Array]:
        windows, state = self.windows(observations, state)
        space = self.observation_space
        chunks = []
        for start in range(0, len(windows), self._batch_size):
            rows = windows[start : start + self._batch_size]
            named = {
                name: rows[..., space.columns[name]].reshape(*rows.shape[:2], *network_shape(part))
                for name, part in space.parts.items()
            }
            with self._noise(None if rng is None else int(rng.integers(2**63))):
                chunks.append(self._predict(named))
        actions = np.concatenate(chunks)
        return actions.clip(self.action_space.low, self.action_space.high), state

    @property
    def _batch_size(self) -> int:
        values = self.history * self.observation_space.shape[0]
        return max(1, min(_MAX_BATCH, _VALUES_PER_BATCH // values))

    def _episode_batches(
        self, observations: Episode, steps: Array | None
    ) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Some of `steps` at a time, with each input's windows. Only those frames are read."""
        parts = self.observation_space.parts
        length = len(observations[next(iter(parts))])
        steps = np.arange(length) if steps is None else np.asarray(steps)
        for start in range(0, len(steps), self._batch_size):
            batch_steps = steps[start : start + self._batch_size]
            wanted = (batch_steps[:, None] + np.arange(1 - self.history, 1)).clip(min=0)
            distinct, positions = np.unique(wanted, return_inverse=True)
            windows = {}
            for name, part in parts.items():
                values = np.asarray(observations[name][distinct])
                if is_image(part) and values.shape[1:] != network_shape(part):
                    values = np.moveaxis(values, -1, 1)
                shape = (*wanted.shape, *network_shape(part))
                windows[name] = values[positions.ravel()].reshape(shape)
            yield batch_steps, windows

    def _noise(self, seed: int | None) -> AbstractContextManager[Any]:
        if not self.draws_noise:
            return nullcontext()
        return SharedNoise(seed=0) if seed is None else seeded_noise(seed)

    def _predict(self, windows: Mapping[str, Array]) -> Array:
        with self._running():
            chunk = self._library_policy.predict_action_chunk(self._preprocess(windows, {}))
            actions: Array = self._postprocessor(chunk.cpu()).float().numpy()
        self._check_finite(actions)
        return actions

    def _preprocess(
        self, windows: Mapping[str, Array], targets: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        cameras = self.cameras
        batch = {
            name: _unit_range(values) if name in cameras else torch.tensor(values).float()
            for name, values in windows.items()
        }
        if self._config.observation_delta_indices is None:  # it has no axis for the history
            batch = {name: values[:, 0] for name, values in batch.items()}
            for name in cameras:  # convolutions on a CPU are about a sixth faster in this layout
                batch[name] = batch[name].contiguous(memory_format=torch.channels_last)
        processed = self._preprocessor({**batch, **targets})
        device = next(self.module.parameters()).device
        return {name: x.to(device) for name, x in processed.items() if isinstance(x, Tensor)}

    @contextmanager
    def _running(self) -> Iterator[None]:
        """One call at a time: the noise scheduler of a diffusion policy has state."""
        stop_if_asked()
        fix = "Check that the data has the policy's features, and that LeRobot itself runs it."
        problem = f"LeRobot failed to run {self.origin.name}"
        with as_input_error(problem, fix), torch.no_grad(), GENERATOR_LOCK:
            yield


def _unit_range(frames: Array) -> Tensor:
    """Frames of shape (..., channels, height, width) from 0 to 1, as LeRobot takes them."""
    values = torch.tensor(frames, dtype=torch.float32)
    if frames.dtype == np.uint8:
        return values.div_(255)
    is_bytes = values.amax(dim=(-3, -2, -1), keepdim=True) > _MAX_FLOAT_PIXEL
    return values.div_(torch.where(is_bytes, 255.0, 1.0))
