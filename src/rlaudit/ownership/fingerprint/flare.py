"""FLARE (Tekgul and Asokan, arXiv 2307.14751): universal adversarial masks, and their vote."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from gymnasium.spaces import Box
from torch.nn import functional

from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, progress, run_cached
from rlaudit.ownership.fingerprint.sampling import add_clipped
from rlaudit.ownership.fingerprint.settings import FlareSettings
from rlaudit.ownership.result import FlareVote
from rlaudit.policies.live import wrap_live
from rlaudit.policies.network import Network
from rlaudit.policies.placement import placed
from rlaudit.policies.policy import Policy
from rlaudit.policies.spaces import Array
from rlaudit.worlds.environment import Environment
from rlaudit.worlds.rollouts import returns_of
from rlaudit.worlds.states import LONGEST_EPISODE, States

_SOURCE_STATES = 400
"""How many states the gradients are computed on."""
_TEST_STATES = 200
"""How many held-out states measure a mask's fooling rate and non-transferability."""
_PATIENCE = 25
"""Tries before a search on vectors or binary grids, where masks seldom pass, gives up."""


@dataclass(frozen=True, eq=False)
class Masks:
    values: Array
    """Shape (masks, ...), in the units of an observation. There may be none."""
    tries: int
    episode_length: int
    """The median over the owner's episodes."""


def make_masks(
    owner: Network,
    surrogates: Sequence[Network],
    states: States,
    settings: FlareSettings,
    seed: Seed,
) -> Masks:
    """Masks that change the owner's actions, and change other policies' in other ways."""
    # An environment is live code, and work that holds any is not cached.
    shared = (owner, list(surrogates), replace(states, environment=None), settings)
    (made,) = run_cached(_make_masks, shared, [seed], "Making masks")
    return Masks(made["values"], int(made["tries"]), int(np.median(states.lengths)))


def _make_masks(shared: tuple[Network, list[Network], States, FlareSettings], seed: Seed) -> Arrays:
    owner, surrogates, states, settings = shared
    owner = placed(owner)
    surrogates = [placed(surrogate) for surrogate in surrogates]
    rng = seed.rng()
    # Masks are made on half of the episodes, and tested on the other half.
    split_at = int(states.lengths[: (len(states.lengths) + 1) // 2].sum())
    source = rng.permutation(split_at)[:_SOURCE_STATES]
    held_out = states.observations[
        split_at + rng.permutation(len(states.observations) - split_at)[:_TEST_STATES]
    ]
    gradients = _gradients(owner, surrogates, states.observations[source])
    clean = owner.act(held_out)
    matching = [surrogate.act(held_out) == clean for surrogate in surrogates]
    size = settings.epsilon * states.span
    size = np.floor(size) if np.dtype(states.space.dtype).kind in "iu" else size

    kept: list[Array] = []
    tried: set[bytes] = set()
    tries = 0
    while len(kept) < settings.masks and tries < settings.tries:
        if tries == _PATIENCE and not kept and (not states.pixels or states.space.dtype == bool):
            break
        progress(f"{len(kept)} of {settings.masks}, after {tries} tries")
        tries += 1
        signs = np.sign(gradients[rng.permutation(len(source))[: settings.states]].sum(axis=0))
        if (signature := np.packbits([signs > 0, signs < 0]).tobytes()) in tried:
            continue
        tried.add(signature)
        mask = (size * signs).astype(np.float32)
        masked = add_clipped(states.space, held_out, mask)
        answers = owner.act(masked)
        fooling = float(np.mean(answers != clean))
        if fooling >= settings.fooling_rate and all(
            fooling * np.mean(surrogate.act(masked[same]) != answers[same])
            >= settings.non_transferability
            for surrogate, same in zip(surrogates, matching, strict=True)
            if same.any()
        ):
            kept.append(mask)
    values = np.array(kept, dtype=np.float32).reshape(len(kept), *held_out.shape[1:])
    return {"values": values, "tries": np.array(tries)}


def _gradients(owner: Network, surrogates: Sequence[Network], observations: Array) -> Array:
    """Each state's input gradient, which changes the owner's action and not the surrogates'."""
    gradients = []
    for block in np.array_split(observations, 1 + len(observations) // 64):
        x = torch.tensor(block, dtype=torch.float32, requires_grad=True)
        logits = owner(x)[0]
        chosen = logits.argmax(dim=1)
        helper_loss, agreeing = torch.zeros(len(x)), torch.zeros(len(x))
        for surrogate in surrogates:
            theirs = surrogate(x)[0]
            agrees = theirs.argmax(dim=1) == chosen
            helper_loss = helper_loss + agrees * functional.cross_entropy(
                theirs, chosen, reduction="none"
            )
            agreeing += agrees
        owner_loss = functional.cross_entropy(logits, chosen, reduction="none")
        loss = owner_loss - helper_loss / agreeing.clamp(min=1)
        gradients.append(torch.autograd.grad(loss.sum(), x)[0].numpy())
    return np.concatenate(gradients)


def vote(
    owner: Policy,
    suspect: Policy,
    masks: Masks,
    environment: Environment,
    window: int,
    worst_return: float,
    seed: Seed,
) -> FlareVote:
    """Play one episode a mask, masking a short window, and the same episodes without masks."""
    episode_seed, window_seed = seed.split(2)
    seeds = episode_seed.integers(len(masks.values))
    agreements, masked = masked_play(owner, suspect, masks, environment, window, seeds, window_seed)
    clean = returns_of(suspect, environment, seeds, LONGEST_EPISODE).mean()
    return_range = clean - worst_return
    return FlareVote(
        agreements=agreements,
        votes=votes_of(agreements),
        impact=(clean - masked.mean()) / return_range if return_range > 0 else None,
    )


def votes_of(agreements: Sequence[float | None]) -> int:
    return sum(share is not None and share > 0.5 for share in agreements)


def masked_play(
    owner: Policy,
    suspect: Policy,
    masks: Masks,
    environment: Environment,
    window: int,
    seeds: Sequence[int],
    seed: Seed,
    *,
    finish_episodes: bool = True,
) -> tuple[list[float | None], Array]:
    """For each mask, the suspect's agreement with the owner in its window, and the return.

    A window closes once its remaining steps could not change its vote, which spares the return.
    The agreement is None if the episode ended first. Unless `finish_episodes`, play stops after
    the last window.
    """
    assert isinstance(environment.observation_space, Box)
    count, space = len(masks.values), environment.observation_space
    values = (
        masks.values if masks.values.shape[1:] == space.shape else np.moveaxis(masks.values, 1, -1)
    )
    window_starts = seed.rng().integers(max(1, masks.episode_length // 2 - window), size=count)
    steps_agreed, steps_masked = np.zeros((2, count))

    class Masked:
        """The suspect behind the masks. Its state starts with the episode's index and step."""

        def step(self, observations: Array, state: Array | None) -> tuple[Array, Array]:
            clock = np.c_[np.arange(count), np.zeros(count)] if state is None else state[:, :2]
            episode, t = clock.T.astype(int)
            decided = (2 * steps_agreed > window) | (2 * (steps_masked - steps_agreed) >= window)
            inside = (window_starts[episode] <= t) & ~decided[episode]
            if inside.any():
                changed = add_clipped(space, observations[inside], values[episode[inside]])
                observations = observations.astype(changed.dtype)
                observations[inside] = changed
            actions, memory = suspect.step(observations, None if state is None else state[:, 2:])
            if inside.any():
                steps_agreed[episode[inside]] += actions[inside] == owner.act(observations[inside])
                steps_masked[episode[inside]] += 1
            return actions, np.c_[episode, t + 1, memory.reshape(len(observations), -1)]

    steps = LONGEST_EPISODE if finish_episodes else int(window_starts.max()) + window
    returns = returns_of(wrap_live(Masked(), suspect.origin.name), environment, seeds, steps)
    return [a / n if n else None for a, n in zip(steps_agreed, steps_masked, strict=True)], returns
