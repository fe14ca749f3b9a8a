"""A learned watermark decoder: a temporal convolutional network that reads a robot's motion.

From about a second of motion it predicts two things at each step: the policy's features in the
key's basis, and how far a watermark shifted each action. The shifts are the features times the
code, so a ridge regression of one prediction on the other estimates the code.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy.ndimage
import torch
from torch import Tensor
from torch.nn import functional

from rlaudit.core.errors import InputError
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import Arrays, progress, run_all, run_cached
from rlaudit.ownership.marks.estimation import downweighted
from rlaudit.ownership.marks.motion.alignment import recorded_at
from rlaudit.ownership.marks.motion.simulation import Simulator, Trial, episodes_in, simulate
from rlaudit.policies.spaces import Array


@dataclass(frozen=True)
class DecoderSettings:
    """No option changes these, so that nobody can try settings until a slot matches."""

    simulated_steps: int = 400_000
    """How many steps with trial codes the decoder is trained on."""
    trial_strength: float = 0.15
    """The strength of those codes. It is halved while they harm the policy too much."""
    max_trial_loss: float = 0.4
    """Too much is this share of the unmarked policy's mean return, or of its mean episode."""
    reference_steps: int = 8000
    """How many steps of the unmarked policy show what its motion looks like."""
    channels: int = 96
    dilations: tuple[int, ...] = (2, 5, 12)
    """One residual convolution for each, after a first one over seven steps."""
    updates: int = 4000
    batch_size: int = 16
    window: int = 80
    """The steps in one training example."""
    learning_rate: float = 3e-3
    weight_decay: float = 0.05
    shift_loss_weight: float = 2.0
    """The weight of the shifts' mean squared error, beside 1 for that of the features."""
    rates: tuple[float, ...] = (0.25, 0.4, 0.6, 0.6, 0.8, 1.0)
    """Training examples are recorded at one of these rates, in rows for each step."""
    noise_range: tuple[float, float] = (0.02, 0.8)
    """Their noise is log-uniform in this range, in standard deviations of a typical column."""
    max_gain_error: float = 0.1
    """Their columns are also rescaled by up to this share."""
    ridge: float = 0.3
    """The penalty of the final regression, relative to the predicted features' mean variance."""
    max_power_ratio: float = 3.0
    """A basis direction whose estimate has over this multiple of the median power is shrunk.

    A robot that differs from the simulator's adds large errors to a few directions.
    """


SETTINGS = DecoderSettings()
_TASK_STEPS = 25_000
"""The simulation is split into tasks of this many steps, which can run side by side."""
_MIN_EPISODE_STEPS = 16
_TREND_STEPS = 400
"""The width of the moving average that is subtracted from the motion, to remove slow drift."""
_MIN_SCALE_RATIO = 0.3
"""No input is scaled up by more than a column with this share of the typical deviation would be."""
_MAX_INPUT = 6.0
"""Inputs are clipped at this many deviations, so that a glitch in a recording does little harm."""
_MAX_LABEL = 4.0
"""Labels have a deviation near 1, and are clipped here so that a fall cannot swamp the loss."""


@dataclass(frozen=True, eq=False)
class Decoder:
    parameters: dict[str, Tensor]
    reference: Sequence[Array]
    """The unmarked policy's simulated motion, in episodes."""
    directions: int
    """The number of basis directions. The first outputs are theirs, and the rest are shifts."""

    @classmethod
    def trained(cls, simulator: Simulator) -> "Decoder":
        """Train one, unless the cache has it."""
        label = "Training the decoder"
        (arrays,) = run_cached(_train, simulator, [SETTINGS], label, threads=False)
        parameters = {k: torch.from_numpy(x) for k, x in arrays.items() if k.startswith("layer")}
        return cls(parameters, episodes_in(arrays), simulator.design.bases["behaviour"].shape[0])

    def estimate(self, episodes: Sequence[Array]) -> Array:
        """The code that explains motion which is at the simulator's rate and in its units."""
        inputs = torch.from_numpy(_inputs(episodes, self.reference)).T[None]
        outputs = _forward(self.parameters, inputs)[0].T.double().numpy()
        features, shifts = np.hsplit(outputs - outputs.mean(axis=0), [self.directions])
        gram = features.T @ features
        penalty = (SETTINGS.ridge * gram.diagonal().mean() + 1e-9) * np.eye(len(gram))
        code = np.linalg.solve(gram + penalty, features.T @ shifts)
        return downweighted(code, SETTINGS.max_power_ratio)


def _scales(reference: Sequence[Array]) -> Array:
    deviations = np.concatenate(reference).std(axis=0)
    return np.asarray(np.maximum(deviations, _MIN_SCALE_RATIO * np.median(deviations) + 1e-9))


def _inputs(episodes: Sequence[Array], reference: Sequence[Array]) -> Array:
    """Each column twice: less its moving average, and less its mean over all episodes.

    Neither depends on a recording's offsets. The first suits a gait, and the second a posture.
    """
    motion = np.concatenate(episodes)
    trend = [scipy.ndimage.uniform_filter1d(x, _TREND_STEPS, axis=0) for x in episodes]
    both = np.c_[motion - np.concatenate(trend), motion - motion.mean(axis=0, dtype=np.float64)]
    return np.asarray(both / np.tile(_scales(reference), 2), np.float32)


def _forward(parameters: dict[str, Tensor], inputs: Tensor) -> Tensor:
    """From (batch, inputs, steps) to (batch, outputs, steps)."""

    def convolve(layer: int, values: Tensor, dilation: int = 1) -> Tensor:
        weight, bias = parameters[f"layer{layer}.weight"], parameters[f"layer{layer}.bias"]
        return functional.conv1d(values, weight, bias, 1, weight.shape[2] // 2 * dilation, dilation)

    hidden = convolve(0, inputs.clamp(-_MAX_INPUT, _MAX_INPUT))
    for layer, dilation in enumerate(SETTINGS.dilations, start=1):
        hidden = hidden + convolve(layer, functional.gelu(hidden), dilation)
    return convolve(len(SETTINGS.dilations) + 1, hidden)


def _train(simulator: Simulator, settings: DecoderSettings) -> Arrays:
    """The decoder's parameters, and the reference motion."""
    reference_seed, pilot_seed, trials_seed, training_seed = simulator.seed.split(4)
    reference = simulate(simulator, Trial(0.0, settings.reference_steps, reference_seed))
    usual_length = reference["lengths"].mean()
    if usual_length < _MIN_EPISODE_STEPS:
        raise InputError(
            f"The policy's episodes in {simulator.environment.name} last {usual_length:.0f} steps, "
            "which is too short to show its motion. Check --env."
        )
    strength = trial_strength(simulator, reference, settings, pilot_seed)
    tasks = max(1, settings.simulated_steps // _TASK_STEPS)
    trials = [
        Trial(strength, settings.simulated_steps // tasks, seed, for_training=True)
        for seed in trials_seed.split(tasks)
    ]
    played = run_all(partial(simulate, simulator), trials, "Playing trial codes", threads=False)
    with torch.inference_mode(False), torch.enable_grad():
        parameters = _fit(
            [episode for part in played for episode in episodes_in(part)],
            np.concatenate([part["labels"] for part in played]),
            episodes_in(reference),
            simulator.design.bases["behaviour"].shape[0],
            settings,
            training_seed.rng(),
        )
    return reference | {name: tensor.detach().numpy() for name, tensor in parameters.items()}


def trial_strength(
    simulator: Simulator, reference: Arrays, settings: DecoderSettings, seed: Seed
) -> float:
    """A strength at which trial copies still move like the unmarked policy in `reference`.

    Length alone does not show that, since some tasks go on after the robot has fallen over.
    """
    returns = reference["returns"]
    min_return = returns.mean() - settings.max_trial_loss * max(abs(returns.mean()), returns.std())
    min_length = (1 - settings.max_trial_loss) * reference["lengths"].mean()
    strength = settings.trial_strength
    for pilot_seed in seed.split(3):
        pilot = simulate(simulator, Trial(strength, 1, pilot_seed, for_training=True))
        if pilot["returns"].mean() >= min_return and pilot["lengths"].mean() >= min_length:
            break
        strength /= 2
    return strength


def _fit(
    episodes: Sequence[Array],
    labels: Array,
    reference: Sequence[Array],
    directions: int,
    settings: DecoderSettings,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """AdamW with a one-cycle schedule.

    Windows may span two episodes, which teaches the network to bear the gaps in a recording.
    """
    inputs = _inputs(episodes, reference)
    parameters = _initial_parameters(inputs.shape[1], labels.shape[1], settings, rng)
    optimizer = torch.optim.AdamW(
        parameters.values(), settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, settings.learning_rate, total_steps=settings.updates, pct_start=0.1
    )
    augment = _Augmentation(reference, settings, rng)
    for update in range(settings.updates):
        if update % 100 == 0:
            progress(f"update {update:,} of {settings.updates:,}")
        starts = rng.integers(len(inputs) - settings.window, size=(settings.batch_size, 1))
        rows = starts + np.arange(settings.window)
        outputs = _forward(parameters, torch.from_numpy(augment(inputs[rows])).mT).mT
        errors = (outputs - torch.from_numpy(labels[rows]).clamp(-_MAX_LABEL, _MAX_LABEL)).square()
        shift_loss = settings.shift_loss_weight * errors[..., directions:].mean()
        optimizer.zero_grad()
        torch.autograd.backward(errors[..., :directions].mean() + shift_loss)
        optimizer.step()
        schedule.step()
    return parameters


def _initial_parameters(
    inputs: int, outputs: int, settings: DecoderSettings, rng: np.random.Generator
) -> dict[str, Tensor]:
    """PyTorch's default initialisation, drawn from our own generator."""
    hidden = settings.channels
    shapes = [(hidden, inputs, 7), *[(hidden, hidden, 3)] * len(settings.dilations)]
    parameters = {}
    for layer, shape in enumerate([*shapes, (outputs, hidden, 1)]):
        weight = rng.uniform(-1, 1, shape) / np.sqrt(shape[1] * shape[2])
        parameters[f"layer{layer}.weight"] = torch.tensor(weight).float().requires_grad_()
        parameters[f"layer{layer}.bias"] = torch.zeros(shape[0], requires_grad=True)
    return parameters


class _Augmentation:
    """Gives the network's inputs the faults of a recording: its rate, noise, units and offsets."""

    def __init__(
        self, reference: Sequence[Array], settings: DecoderSettings, rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._rng = rng
        self._scales = _scales(reference)
        # A recording of one activity has another mean than the whole simulation has.
        self._mean_errors = np.std([x.mean(axis=0) for x in reference], axis=0) / self._scales
        # Recording is linear, so it is enough to find once what it does to motion and to noise.
        self._resamplings = [recorded_at(rate, settings.window) for rate in settings.rates]

    def __call__(self, windows: Array) -> Array:
        """`windows` has the shape (batch, steps, inputs)."""
        rng = self._rng
        each_window = len(windows), 1, 1
        each_column = len(windows), 1, len(self._scales)
        to_rows, to_steps = self._resamplings[rng.integers(len(self._resamplings))]
        # Noise lies between the same in every column and proportional to the column's deviation.
        shares = (np.median(self._scales) / self._scales) ** np.sqrt(rng.random(each_window))
        low, high = self._settings.noise_range
        levels = shares * low * (high / low) ** rng.random(each_window)
        noise = rng.standard_normal((len(windows), len(to_rows), len(self._scales)), np.float32)
        rows = to_rows @ windows + np.tile(levels.astype(np.float32) * noise, 2)
        offsets = self._mean_errors * rng.random(each_window) * rng.standard_normal(each_column)
        rows[..., len(self._scales) :] += offsets
        rows *= np.tile(1 + self._settings.max_gain_error * rng.uniform(-1, 1, each_column), 2)
        return np.asarray(to_steps @ rows)
