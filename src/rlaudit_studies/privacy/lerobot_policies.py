"""LeRobot's own ACT and Diffusion policies, trained on the reaching task and then audited."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.modules import seeded_noise
from rlaudit.trajectories.trajectories import Trajectory
from rlaudit_studies.privacy.cameras import drawn_dataset
from rlaudit_studies.privacy.fair import LearnersRecord, audited
from rlaudit_studies.privacy.reaching import STATE, TOP

EPISODES = 50
PIXELS = 64
SCORED_STEPS = 8 * EPISODES
TRAINING_STEPS = {"act": 200, "diffusion": 1000}
"""They are short, because longer training gives every attack an AUC of 1."""
_BATCH = 32
_SETTINGS: dict[str, dict[str, Any]] = {
    "act": {
        "chunk_size": 4,
        "n_action_steps": 4,
        "dim_model": 32,
        "n_heads": 2,
        "dim_feedforward": 64,
        "n_encoder_layers": 1,
        "n_vae_encoder_layers": 1,
        "latent_dim": 4,
    },
    "diffusion": {
        "horizon": 4,
        "n_action_steps": 3,
        "down_dims": (32,),
        "kernel_size": 3,
        "diffusion_step_embed_dim": 16,
        "num_train_timesteps": 10,
        "crop_shape": None,
    },
}


def train(
    family: str,
    episodes: Sequence[Trajectory],
    steps: int,
    folder: Path,
    seed: Seed,
    *,
    settings: Mapping[str, Any] | None = None,
    start: Mapping[str, Tensor] | None = None,
    learning_rate: float = 3e-3,
) -> None:
    """Save a policy with one camera. Its ResNet-18 keeps its initial weights, to save time.

    Initial weights are random, except for those in `start`.
    """
    from lerobot.configs import FeatureType, PolicyFeature
    from lerobot.policies import factory

    data = {
        name: torch.tensor(np.concatenate([x.features[name][:] for x in episodes]))
        for name in (STATE, TOP)
    }
    data[TOP] = data[TOP].movedim(-1, 1) / 255
    data["action"] = torch.tensor(np.concatenate([x.actions for x in episodes]))
    config = factory.make_policy_config(
        family,
        input_features={
            STATE: PolicyFeature(FeatureType.STATE, (3,)),
            TOP: PolicyFeature(FeatureType.VISUAL, tuple(data[TOP].shape[1:])),
        },
        output_features={"action": PolicyFeature(FeatureType.ACTION, (3,))},
        pretrained_backbone_weights=None,
        push_to_hub=False,
        device="cpu",
        **{**_SETTINGS[family], **(settings or {})},
    )
    statistics = {name: _statistics(values) for name, values in data.items()}
    processors = factory.make_pre_post_processors(config, dataset_stats=statistics)
    with seeded_noise(seed.integer()):
        policy = factory.get_policy_class(family)(config)
        policy.load_state_dict(start or {}, strict=False)
        _optimise(policy, processors[0](data), [len(x) for x in episodes], steps, learning_rate)
    for part in (policy, *processors):
        part.save_pretrained(folder)


def _statistics(values: Tensor) -> dict[str, Tensor]:
    axes = (0, 2, 3) if values.ndim == 4 else (0,)
    reductions: dict[str, Any] = {
        "mean": torch.mean,
        "std": torch.std,
        "min": torch.amin,
        "max": torch.amax,
    }
    return {name: f(values, axes, keepdim=True)[0] for name, f in reductions.items()}


def _optimise(
    policy: Any, data: dict[str, Tensor], lengths: list[int], steps: int, learning_rate: float
) -> None:
    """Adam on the library's loss. The backbone's outputs are computed once, and then looked up."""
    backbone = next(x for name, x in policy.named_modules() if name.endswith("backbone"))
    outputs = backbone.eval().requires_grad_(False)(data[TOP])
    ends = torch.tensor(lengths).cumsum(0)
    last = (ends - 1).repeat_interleave(torch.tensor(lengths))
    first = last + 1 - torch.tensor(lengths).repeat_interleave(torch.tensor(lengths))
    history = policy.config.observation_delta_indices
    optimizer = torch.optim.Adam((x for x in policy.parameters() if x.requires_grad), fused=True)
    for step, rows in enumerate(torch.randint(len(last), (steps, _BATCH))):
        seen = rows
        if history is not None:
            seen = (rows[:, None] + torch.tensor(history)).maximum(first[rows, None])
        wanted = rows[:, None] + torch.tensor(policy.config.action_delta_indices)
        present = wanted.clamp(first[rows, None], last[rows, None])
        batch = {STATE: data[STATE][seen], TOP: data[TOP][seen], "action": data["action"][present]}
        if isinstance(outputs, Tensor):
            features: Any = outputs[seen.flatten()]
        else:
            features = {"feature_map": outputs["feature_map"][seen]}
        backbone.forward = lambda _, features=features: features
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - step / steps)
        optimizer.zero_grad()
        policy(batch | {"action_is_pad": wanted != present})[0].backward()
        optimizer.step()


def study_lerobot(alpha: float, seed: Seed) -> LearnersRecord:
    data_seed, training_seed, audit_seed = seed.split(3)
    audits = []
    with TemporaryDirectory() as folder:
        data, split = drawn_dataset(Path(folder, "data"), EPISODES, data_seed, PIXELS)
        members = [episode for episode in data if episode.id in split.members]
        for family, steps in TRAINING_STEPS.items():
            train(family, members, steps, Path(folder, family), training_seed)
            result = rlaudit.audit_privacy(
                Path(folder, family),
                data=data,
                split=split,
                scored_steps=SCORED_STEPS,
                alpha=alpha,
                seed=audit_seed.integer(),
            )
            audits.append(audited(f"LeRobot's {family}, {steps:,} steps", result))
    return LearnersRecord(audits=audits)
