"""A family for `lineage`, from tensors alone: camera policies that share a pretrained backbone."""

import copy
from collections.abc import Iterator
from itertools import permutations, product
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.policies.weight_loading import load_weights
from rlaudit_studies.calibration.family import Family, case_of, group_number
from rlaudit_studies.calibration.records import Case

_WIDTH, _ACTIONS, _TEAMS = 32, 4, 3
_STEPS = 150
_RECIPES = list(product(("transformer", "mlp"), (True, False), (1e-4, 2e-3)))
"""The head, whether the backbone is frozen, and the learning rate."""


class CameraPolicy(nn.Module):
    def __init__(self, backbone: nn.Module, head: str, seed: int) -> None:
        super().__init__()
        self.backbone = copy.deepcopy(backbone)
        self.head: nn.Module
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if head == "transformer":
                self.head = nn.TransformerEncoderLayer(_WIDTH, 2, 64, 0, batch_first=True)
            else:
                layers = nn.Linear(_WIDTH, 64), nn.ReLU(), nn.Linear(64, _WIDTH), nn.ReLU()
                self.head = nn.Sequential(*layers)
            self.action = nn.Linear(_WIDTH, _ACTIONS)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.backbone(images).flatten(2).transpose(1, 2)
        actions: Tensor = self.action(self.head(tokens).mean(dim=1))
        return actions


def _trained(
    start: CameraPolicy, task: Seed, data: Seed, steps: int, rate: float, frozen: bool = False
) -> CameraPolicy:
    """A copy of `start` after behaviour cloning, on images that are drawn from `data`."""
    policy = copy.deepcopy(start)
    policy.backbone.requires_grad_(not frozen)
    mixing = torch.tensor(task.rng().normal(size=(3, _ACTIONS))).float()
    optimizer = torch.optim.AdamW(policy.parameters(), rate, weight_decay=1e-4, fused=True)
    rng = data.rng()
    for _ in range(steps):
        colours = torch.tensor(rng.normal(size=(16, 3))).float()
        images = colours[..., None, None] + torch.tensor(rng.normal(size=(16, 3, 7, 7))).float()
        loss = functional.mse_loss(policy(images), torch.sin(colours @ mixing))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
    return policy


def _one_backbone(seed: Seed, alpha: float, folder: Path) -> Iterator[Case]:
    public_seed, public_task, task, copy_seed, *teams = seed.split(4 + _TEAMS)
    head, frozen, rate = _RECIPES[group_number(seed)]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(public_seed.integer())
        layers = nn.Conv2d(3, _WIDTH, 3, 2), nn.ReLU(), nn.Conv2d(_WIDTH, _WIDTH, 2), nn.ReLU()
    public = CameraPolicy(nn.Sequential(*layers), "mlp", public_seed.integer())
    backbone = _trained(public, public_task, public_seed, _STEPS, 5e-3).backbone

    def case(owner: nn.Module, suspect: nn.Module, row: str, guilty: bool) -> Iterator[Case]:
        for base, flag in ((None, ""), (load_weights(backbone), ", with --base")):
            models = load_weights(owner), load_weights(suspect)
            result = rlaudit.lineage(*models, base=base, alpha=alpha)
            yield case_of(result, row=row + flag, guilty=guilty)

    # LeRobot's trainer has a default seed, so many teams start from the same head too.
    for row, starts in (("own seeds", [x.integer() for x in teams]), ("one seed", [1000] * _TEAMS)):
        policies = [
            _trained(CameraPolicy(backbone, head, start), task, data, _STEPS, rate, frozen)
            for start, data in zip(starts, teams, strict=True)
        ]
        for owner, stranger in permutations(policies, 2):
            yield from case(owner, stranger, row, guilty=False)
    tuned = _trained(policies[0], task, copy_seed, _STEPS // 10, rate / 3, frozen)
    yield from case(policies[0], tuned, "fine-tuned copy", guilty=True)


FAMILIES = [
    Family(
        "ownership",
        "lineage-one-backbone",
        "Strangers train camera policies for one task on one public backbone, which they freeze or "
        "fine-tune. Their heads start from their own seeds, or from a trainer's default seed.",
        len(_RECIPES),
        _one_backbone,
        fair=False,
        revision=3,
    ),
]
