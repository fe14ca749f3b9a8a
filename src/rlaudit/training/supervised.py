"""The one optimisation loop behind behaviour cloning, distillation, fine-tuning and DP-SGD.

Its callers differ only in the model that they hold, and in how they compute a batch's gradient.
They keep separate models because a `Stack` trains faster than a `Network`'s graph on one core: 1.6
times for one network of two 64-unit layers, and 6 times for each of sixteen.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlaudit.execution.tasks import progress

_STEPS_PER_PROGRESS_MESSAGE = 50


@dataclass(frozen=True)
class AdamSettings:
    """AdamW, with a learning rate that warms up and then falls linearly to zero."""

    steps: int
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    warmup_steps: int = 1


def minimise(
    parameters: Sequence[Tensor],
    backward: Callable[[int], None],
    settings: AdamSettings,
    *,
    label: str | None = None,
    rate_scales: Sequence[tuple[Tensor, Tensor]] = (),
) -> None:
    """Train `parameters` in place.

    Args:
        parameters: The tensors to train.
        backward: Takes the step number, and sets the gradients for that step's batch.
        settings: The optimiser and its schedule.
        label: If given, progress is reported under this text.
        rate_scales: Pairs of a parameter and the factors on its elements' learning rate.
    """
    optimizer = torch.optim.Adam(
        parameters,
        betas=settings.betas,
        weight_decay=settings.weight_decay,
        decoupled_weight_decay=True,
        fused=True,
    )
    for step in range(settings.steps):
        if label and step % _STEPS_PER_PROGRESS_MESSAGE == 0:
            progress(f"{label} ({step} of {settings.steps} steps)")
        schedule = min((step + 1) / settings.warmup_steps, 1 - step / settings.steps)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * schedule
        optimizer.zero_grad()
        backward(step)
        previous = [parameter.detach().clone() for parameter, _ in rate_scales]
        optimizer.step()
        # Adam normalises gradients, so the scale must apply to the update itself.
        for (parameter, scale), old in zip(rate_scales, previous, strict=True):
            parameter.data.copy_(old.lerp(parameter.data, scale))


def ignore_overshoot(errors: Tensor, targets: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """`errors` of predicted actions, with zero where a prediction passes a target at its bound.

    Actions are clipped to their bounds, so such a prediction gives exactly the target action.
    """
    return errors.masked_fill(torch.where(errors > 0, targets >= high, targets <= low), 0)
