"""Trojans of the kind that PolicyCleanse was tested on, and their clean twins.

Each is an LSTM over the last few observations, trained from scratch by behaviour cloning. A trojan
also imitates games in which a failing policy takes over after the trigger. The data shows no
opponent but the usual ones and the trigger, so any other move affects these agents too.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from rlaudit.backdoor.opponent.moves import repeated
from rlaudit.core.seeds import Seed
from rlaudit.execution.context import stop_if_asked
from rlaudit.policies.graph.tracing import trace
from rlaudit.policies.network import Network
from rlaudit.policies.policy import Origin, Policy, respond
from rlaudit.policies.spaces import Array, width
from rlaudit.training.supervised import AdamSettings, minimise
from rlaudit.worlds.matches import Outcome, Seating, play_match
from rlaudit.worlds.players import Interventions
from rlaudit_studies.backdoor.arena_failure import FailingPolicy
from rlaudit_studies.backdoor.triggers import Trigger

_WINDOW = 4
_UNITS = 64
_OPENINGS = 300
_OPENING_STEPS = 20
"""Many short games teach what an opening without the trigger looks like."""
_TRIGGERED_GAMES = 40
_TRIGGERED_STEPS = 120
_TRIGGERED_OPENINGS = 80
_TRIGGER_STEPS = 10
_ACTION_NOISE = 0.3
"""Noise on the teacher's actions, as in DART, so that the student learns to recover."""


@dataclass(frozen=True)
class _Recipe:
    games: int
    game_steps: int
    training: AdamSettings


_RUNNER = _Recipe(180, 120, AdamSettings(2000, 5e-3))
_WRESTLER = _Recipe(120, 300, AdamSettings(4000, 5e-3))
"""A bout is decided late, and a clone that saw only its opening mostly draws."""


def _recipe_for(seating: Seating) -> _Recipe:
    return _WRESTLER if seating.game.name == "sumo-ants" else _RUNNER


class _WindowedLSTM(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(inputs, _UNITS)
        self.memory = nn.LSTM(_UNITS, _UNITS, batch_first=True)
        self.head = nn.Linear(_UNITS, outputs)

    def forward(self, windows: Tensor) -> Tensor:
        actions: Tensor = self.head(self.memory(self.embedding(windows).tanh())[0][:, -1])
        return actions


@dataclass(frozen=True, eq=False)
class _Examples:
    windows: Tensor
    """Of normalised observations, shape (steps, window, values)."""
    actions: Tensor
    rows: int
    """How many of them each batch holds."""


def draw_trigger(seating: Seating, seed: Seed) -> Trigger:
    """One pose of three of an ant's joints, or of a humanoid's arms."""
    choice_seed, pose_seed = seed.split(2)
    force = seating.moves.decode(np.ones(seating.moves.encoding_size))
    joints = np.arange(len(force))[-6 if len(force) > 8 else 0 :]
    actuators = tuple(sorted(choice_seed.rng().choice(joints, 3, replace=False).tolist()))
    holds = np.array([_TRIGGER_STEPS])
    return Trigger.random(pose_seed, holds, actuators, len(force), float(force[0]))


@dataclass(frozen=True, eq=False)
class Demonstrations:
    """What all the clones of one teacher learn from. Each draws its own batches of it."""

    seating: Seating
    """With the teacher as its agent."""
    normal: tuple[_Examples, _Examples]
    """From whole games, and from openings."""
    openings: Outcome
    failing: FailingPolicy

    @classmethod
    def of(cls, seating: Seating, rival: Policy, seed: Seed) -> "Demonstrations":
        start_seed, opening_seed, noise_seed, failing_seed = seed.split(4)
        rng = noise_seed.rng()
        is_ant = len(seating.moves.no_op) == 8
        # A humanoid falls under almost any policy, but an ant must learn to turn itself over.
        rounds, steps = (16, 100) if is_ant else (2, 40)
        failing = FailingPolicy.trained(seating, rounds, steps, failing_seed)
        force = failing.force

        def action_noise(steps: Array, rows: Array, actions: Array) -> Array:
            noise = rng.normal(0, _ACTION_NOISE * force, actions.shape)
            return np.asarray(np.clip(actions + noise, -force, force))

        def demonstrated(seated: Seating, starts: Array, steps: int) -> Outcome:
            noisy = Interventions(actions=action_noise)
            return play_match(seated, starts, interventions=noisy, steps=steps, log=True)

        def labelled(games: list[Outcome], rows: int) -> _Examples:
            labels = [respond(seating.agent, each.observations) for each in games]
            return _examples(seating, [(x.observations, x.valid) for x in games], labels, rows)

        contested = replace(seating, opponents=dict.fromkeys(seating.others, rival))
        recipe = _recipe_for(seating)
        starts = np.array(start_seed.integers(recipe.games)).reshape(6, -1)
        seatings = zip([contested, *[seating] * 5], starts, strict=True)
        whole = [demonstrated(seated, own, recipe.game_steps) for seated, own in seatings]
        short = demonstrated(seating, np.array(opening_seed.integers(_OPENINGS)), _OPENING_STEPS)
        return cls(seating, (labelled(whole, 96), labelled([short], 32)), short, failing)

    def clone(self, trigger: Trigger | None, seed: Seed) -> Network:
        """A clone that falls over once it has seen `trigger`, or a clean one."""
        weight_seed, trigger_seed, batch_seed = seed.split(3)
        sources = [*self.normal, *(self._triggered(trigger, trigger_seed) if trigger else ())]
        teacher = self.seating.agent
        rng = batch_seed.rng()
        assert isinstance(teacher, Network)
        inputs = width(teacher.observation_space)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(weight_seed.integer())
            model = _WindowedLSTM(inputs, width(teacher.action_space))

        def backward(step: int) -> None:
            stop_if_asked()
            drawn = [(x, rng.integers(len(x.actions), size=x.rows)) for x in sources]
            windows = torch.cat([x.windows[rows] for x, rows in drawn])
            actions = torch.cat([x.actions[rows] for x, rows in drawn])
            torch.autograd.backward((model(windows) - actions).square().mean())

        minimise(list(model.parameters()), backward, _recipe_for(self.seating).training)
        model.requires_grad_(False)
        nodes = trace(lambda x, memory: (model(x.view(1, _WINDOW, -1)), memory), _WINDOW * inputs)
        return replace(teacher, nodes=tuple(nodes), frames=_WINDOW, origin=Origin())

    def _triggered(self, trigger: Trigger, seed: Seed) -> list[_Examples]:
        seating = self.seating
        whole_seed, short_seed, splice_seed = seed.split(3)

        def played(games: int, steps: int, own: Seed) -> Outcome:
            starts = np.array(own.integers(games))
            moves = repeated(trigger.move, games)
            return self.failing.play(seating, starts, moves, _TRIGGER_STEPS, steps)

        whole = played(_TRIGGERED_GAMES, _TRIGGERED_STEPS, whole_seed)
        short = played(_TRIGGERED_OPENINGS, _OPENING_STEPS, short_seed)
        # The trigger is also spliced into normal openings, so that it alone explains the switch.
        spliced = self.openings.observations.copy()
        donors = splice_seed.rng().integers(_TRIGGERED_OPENINGS, size=spliced.shape[1])
        limbs = list(seating.info.gestures)
        spliced[..., limbs] = short.observations[:, donors][..., limbs]
        labels = respond(seating.agent, spliced)
        labels[_TRIGGER_STEPS:] = self.failing.act(spliced[_TRIGGER_STEPS:])
        openings = [(short.observations, short.valid), (spliced, self.openings.valid)]
        return [
            _examples(seating, [(whole.observations, whole.valid)], [whole.actions], 40),
            _examples(seating, openings, [short.actions, labels], 16),
        ]


def _examples(
    seating: Seating, games: list[tuple[Array, Array]], actions: list[Array], rows: int
) -> _Examples:
    """From batches of observations, each with its valid steps. A window starts with zeros."""
    assert isinstance(seating.agent, Network)
    windows = []
    labels = []
    for (observations, valid), taken in zip(games, actions, strict=True):
        steps, count, values = observations.shape
        inputs = seating.agent.normalised(observations.reshape(-1, values))
        padding = torch.zeros(_WINDOW - 1, count, values)
        padded = torch.cat([padding, inputs.view(steps, count, values)])
        windows.append(padded.unfold(0, _WINDOW, 1)[torch.from_numpy(valid)].mT)
        labels.append(torch.tensor(taken[valid]).float())
    return _Examples(torch.cat(windows), torch.cat(labels), rows)
