"""Auditing a policy that is costly to query: one with cameras, or any LeRobot policy.

The policy is run on a bounded sample of each episode's steps, one episode at a time, and its
predictions are stored in a table. The shadow models cannot afford its architecture. They are small
networks on frozen features: the numeric inputs, and the principal components of a thumbnail of each
frame. The features do not come from the policy's own backbone, which was trained on the members.

The rest of the audit sees those features as the observations, a whole chunk as one action, and the
table as the policy.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np
from gymnasium.spaces import Box
from PIL import Image

from rlaudit.core.errors import InputError
from rlaudit.execution.tasks import progress
from rlaudit.policies.live import with_spaces
from rlaudit.policies.modules import seeded_noise
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array, Joined, is_image, unbounded
from rlaudit.privacy.attacks.queries import action_chunks
from rlaudit.training import recipes
from rlaudit.training.experience import Experience
from rlaudit.training.recipes import Recipe
from rlaudit.trajectories.trajectories import Trajectories, Trajectory
from rlaudit.worlds.logged import features_for, has_inputs_by_name

DEFAULT_STEPS = 2000
MIN_EPISODE_STEPS = 8
"""By default about `DEFAULT_STEPS` are scored in all, but at least this many of each episode."""
SAMPLES = 4
"""How many draws are averaged for a stochastic policy's actions, and for its loss."""
THUMBNAIL_SIZE = (12, 12)
IMAGE_COMPONENTS = 16
PCA_STEPS = 4000
"""How many thumbnails the principal components are estimated from."""
SHADOW_LAYERS = (64, 64)
SHADOW_EPOCHS = 60
MIN_SHADOW_STEPS = 50
"""The shadow models are small and stop early. Trained for longer, they memorise the few scored
steps, and their errors no longer show which episodes are hard to predict."""
_BATCH_SIZE = 8
"""How many frames of each camera are decoded at a time."""

Inputs = Mapping[str, Any]
"""One episode's features by name. A camera is decoded when it is indexed."""


@runtime_checkable
class EpisodePolicy(Protocol):
    """A policy that assembles its own inputs from an episode, including any earlier steps."""

    def episode_actions(self, observations: Inputs, steps: Array, seed: int) -> Array: ...

    def episode_loss(
        self, observations: Inputs, actions: Array, steps: Array, seed: int
    ) -> Array: ...


@dataclass(frozen=True)
class _Memoryless:
    """Any other policy with named inputs, as an `EpisodePolicy`."""

    policy: Policy
    space: Joined

    def episode_actions(self, observations: Inputs, steps: Array, seed: int) -> Array:
        chunks = []
        with seeded_noise(seed):
            for batch in _batches(steps):
                actions, state = self.policy.plan(self._join(observations, batch))
                if state.size:
                    raise InputError(
                        f"{self.policy.origin.name} has both cameras and memory, which the privacy "
                        "audit supports only for a LeRobot policy. Give a policy without memory."
                    )
                chunks.append(actions)
        return np.concatenate(chunks)

    def episode_loss(self, observations: Inputs, actions: Array, steps: Array, seed: int) -> Array:
        assert self.policy.loss is not None
        chunk = self.episode_actions(observations, steps[:1], seed).shape[1]
        losses = []
        with seeded_noise(seed):
            for batch in _batches(steps):
                targets = action_chunks(actions, chunk, batch) if chunk > 1 else actions[batch]
                loss = self.policy.loss(self._join(observations, batch), targets)
                losses.append(np.full(len(batch), loss.mean()))
        return np.concatenate(losses)

    def _join(self, observations: Inputs, steps: Array) -> Array:
        return self.space.join({name: values[steps] for name, values in observations.items()})


def needs_table(policy: Policy, data: Trajectories) -> bool:
    space = policy.observation_space
    if not has_inputs_by_name(space, data):
        return False
    return isinstance(policy, EpisodePolicy) or any(map(is_image, space.parts.values()))


@dataclass(frozen=True, eq=False)
class ScoredEpisode:
    inputs: Inputs
    actions: Array
    """All of its logged actions."""
    steps: Array
    """The steps that are scored."""


class PredictionTable(Policy):
    """The policy's predictions at the scored steps, looked up by those steps' frozen features."""

    def __init__(
        self, policy: Policy, pool: Experience, source: str, max_chunk: int, max_steps: int | None
    ) -> None:
        """`pool` has the episodes with their features, in an order that ignores membership."""
        space = policy.observation_space
        assert isinstance(space, Joined)
        if not isinstance(policy.action_space, Box | None):
            raise InputError(
                f"{policy.origin.name} has cameras and discrete actions. With video, the privacy "
                "audit supports only continuous actions."
            )
        if policy.action_space is None:
            policy = with_spaces(policy, space, unbounded(pool.actions.shape[1:] or (1,)))
        self.origin = policy.origin
        self._policy = policy if isinstance(policy, EpisodePolicy) else _Memoryless(policy, space)
        if isinstance(policy, EpisodePolicy) or policy.loss is not None:
            self.loss = self._stored_loss
        inputs = [features_for(space, episode, source) for episode in pool.trajectories]

        first, second = (self._policy.episode_actions(inputs[0], np.arange(1), i) for i in (0, 1))
        if first[0, 0].size != pool.actions[0].size:
            raise InputError(
                f"{source} has actions of shape {pool.actions.shape[1:]}, but those of "
                f"{self.origin.name} have shape {first.shape[2:]}. Give the dataset that it was "
                "trained on."
            )
        self.samples = 1 if np.allclose(first, second) else SAMPLES
        self.chunk = min(first.shape[1], max_chunk, max(1, int(np.median(pool.lengths)) // 2))
        count = _steps_per_episode(len(inputs), max_steps)
        self.episodes = [
            ScoredEpisode(own, episode.actions, _spaced_steps(len(episode), self.chunk, count))
            for own, episode in zip(inputs, pool.trajectories, strict=True)
        ]

        features = _frozen_features(space, self.episodes)
        trajectories = [
            Trajectory(own, self.logged(episode), id=original.id, labels=original.labels)
            for own, episode, original in zip(
                features, self.episodes, pool.trajectories, strict=True
            )
        ]
        self.observation_space = unbounded(features[0].shape[1:])
        self.action_space = unbounded(trajectories[0].actions.shape[1:])
        self.pool = Experience(
            self.observation_space, self.action_space, trajectories, pool.unit_of
        )

    def shadow_recipe(self, steps: int | None) -> Recipe:
        """Behaviour cloning for `steps`, or else for `SHADOW_EPOCHS` on half of the pool."""
        by_epochs = SHADOW_EPOCHS * int(self.pool.lengths.sum()) // (2 * recipes.BATCH_SIZE)
        default = min(max(by_epochs, MIN_SHADOW_STEPS), Recipe.steps)
        return Recipe(hidden=SHADOW_LAYERS, steps=steps or default)

    def logged(self, episode: ScoredEpisode) -> Array:
        """The logged chunk at each scored step, shape (steps, chunk x values)."""
        return action_chunks(episode.actions, self.chunk, episode.steps).reshape(
            len(episode.steps), -1
        )

    def predict(self, episode: ScoredEpisode) -> Array:
        """Run the policy. Every episode gets the same noise, so that noise cannot rank them."""
        draws = [
            self._policy.episode_actions(episode.inputs, episode.steps, seed)[:, : self.chunk]
            for seed in range(self.samples)
        ]
        return np.asarray(np.mean(draws, axis=0).reshape(len(episode.steps), -1))

    def _step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
        rows = [self._predictions.get(row.tobytes()) for row in observations]
        if any(row is None for row in rows):
            raise InputError(f"{self.origin.name} was run only on the logged steps.")
        return np.array(rows), np.zeros((len(rows), 0))

    def _stored_loss(self, observations: Array, actions: Array) -> Array:
        return self._losses[observations.tobytes(), actions.tobytes()]

    @cached_property
    def _predictions(self) -> dict[bytes, Array]:
        predictions = []
        for number, episode in enumerate(self.episodes, start=1):
            progress(f"Running the policy on episode {number} of {len(self.episodes)}")
            predictions += list(self.predict(episode))
        return dict(
            zip((row.tobytes() for row in self.pool.observations), predictions, strict=True)
        )

    @cached_property
    def _losses(self) -> dict[tuple[bytes, bytes], Array]:
        losses: dict[tuple[bytes, bytes], Array] = {}
        draws = SAMPLES
        for episode, scored in zip(self.episodes, self.pool.trajectories, strict=True):
            progress(
                f"Computing the policy's loss on episode {len(losses) + 1} of {len(self.episodes)}"
            )
            own = [
                self._policy.episode_loss(episode.inputs, episode.actions, episode.steps, seed)
                for seed in range(draws)
            ]
            if np.array_equal(own[0], own[-1]):
                draws = 1
            losses[scored.observations.tobytes(), scored.actions.tobytes()] = np.mean(own, axis=0)
        return losses


def _steps_per_episode(episodes: int, max_steps: int | None) -> int:
    if max_steps is None:
        return max(MIN_EPISODE_STEPS, DEFAULT_STEPS // episodes)
    if max_steps < MIN_EPISODE_STEPS * episodes:
        needed = MIN_EPISODE_STEPS * episodes
        raise InputError(f"The attack scores at least {needed:,} steps. Raise --scored-steps.")
    return max_steps // episodes


def _spaced_steps(length: int, chunk: int, count: int) -> Array:
    """Up to `count` evenly spaced steps whose chunks end within the episode, if any do."""
    return np.unique(np.linspace(0, max(0, length - chunk), count).round().astype(int))


def _batches(steps: Array) -> list[Array]:
    return np.split(steps, range(_BATCH_SIZE, len(steps), _BATCH_SIZE))


def _frozen_features(space: Joined, episodes: list[ScoredEpisode]) -> list[Array]:
    """For each episode, the features of its scored steps, shape (steps, features)."""
    columns = []
    for name, part in space.parts.items():
        if is_image(part):
            progress(f"Decoding {name}")
            thumbnails = [
                _thumbnail(frame)
                for episode in episodes
                for batch in _batches(episode.steps)
                for frame in episode.inputs[name][batch]
            ]
            columns.append(_principal_components(np.array(thumbnails)))
        else:
            values = np.concatenate([x.inputs[name][x.steps] for x in episodes])
            columns.append(values.reshape(len(values), -1))
    ends = np.cumsum([len(episode.steps) for episode in episodes])
    return np.split(np.concatenate(columns, axis=1, dtype=np.float32), ends[:-1])


def _thumbnail(frame: Array) -> Array:
    if frame.shape[0] < frame.shape[2]:
        frame = np.moveaxis(frame, 0, -1)
    channels = (Image.fromarray(frame[..., i].astype(np.uint8)) for i in range(frame.shape[2]))
    return np.ravel([np.asarray(x.resize(THUMBNAIL_SIZE, Image.Resampling.BOX)) for x in channels])


def _principal_components(thumbnails: Array) -> Array:
    sample = thumbnails[:: 1 + len(thumbnails) // PCA_STEPS].astype(np.float32)
    axes = np.linalg.eigh(np.cov(sample, rowvar=False))[1][:, -IMAGE_COMPONENTS:]
    return np.asarray((thumbnails - sample.mean(axis=0)) @ axes.astype(np.float32))
