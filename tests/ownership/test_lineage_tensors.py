"""`lineage` and `relate` on models of which only the tensors are known."""

import copy
import json

import numpy as np
import pytest
import safetensors.torch
import torch
from support import SHARED
from torch import nn
from torch.nn import functional

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.lineage.relations import relate
from rlaudit.ownership.lineage.tensor_layers import tensor_layers
from rlaudit.policies.weight_loading import load_weights
from rlaudit_studies.calibration import lineage_backbones

needs_field = pytest.mark.skipif(
    not (SHARED / "field").is_dir(), reason="the field files are not in ../shared"
)


def trained(module, inputs, seed, steps=120, rate=3e-3):
    module = copy.deepcopy(module)
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(module.parameters(), rate, fused=True)
    for _ in range(steps):
        x = torch.randn(64, *inputs, generator=generator)
        outputs = module(x)
        optimizer.zero_grad()
        functional.mse_loss(outputs, (2 * x.flatten(1)[:, : outputs.shape[1]]).sin()).backward()
        optimizer.step()
    return module


def mlp(seed, inputs=12, outputs=3, width=160):
    """Wider than the sample of units that is compared."""
    torch.manual_seed(seed)
    layers = nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, 48), nn.ReLU(), nn.Linear(48, outputs))


def edited(module, change):
    module = copy.deepcopy(module)
    for weight in (x for x in module.parameters() if x.ndim > 1):
        weight.data = change(weight.data)
    return module


def reordered(module):
    """The same function, with every hidden layer's units permuted and rescaled."""
    module = copy.deepcopy(module)
    layers = [layer for layer in module if hasattr(layer, "weight")]
    for here, there in zip(layers, layers[1:], strict=False):  # noqa: RUF007
        units = len(here.weight)
        order, scale = torch.randperm(units), torch.rand(units) + 0.5
        for x in (here.weight, here.bias):
            x.data = (x.data.reshape(units, -1) * scale[:, None])[order].reshape(x.shape)
        weight = there.weight.data.reshape(len(there.weight), units, -1)
        there.weight.data = (weight / scale[:, None])[:, order].reshape(there.weight.shape)
    return module


def with_layer(module, index, layer):
    module = copy.deepcopy(module)
    module[index] = layer
    return module


def lineage(owner, suspect, base=None):
    base = None if base is None else load_weights(base)
    return rlaudit.lineage(load_weights(owner), load_weights(suspect), base=base)


def relation(first, second):
    first, second = (tensor_layers(load_weights(x)) for x in (first, second))
    assert relate(first, second).relation == relate(second, first).relation
    return relate(first, second).relation


@pytest.fixture(scope="module")
def owner():
    return trained(mlp(0), (12,), seed=1)


SUSPECTS = {
    "unchanged": (lambda x: x, "same_weights", "finding"),
    "reordered": (reordered, "same_weights", "finding"),
    "in bfloat16": (
        lambda x: edited(x, lambda w: w.bfloat16().float()),
        "pruned_or_quantised",
        "finding",
    ),
    "pruned and reordered": (
        lambda x: reordered(edited(x, lambda w: w * (w.abs() > w.abs().median()))),
        "pruned_or_quantised",
        "finding",
    ),
    "fine-tuned": (lambda x: trained(x, (12,), 2, 10, 3e-4), "trained_further", "finding"),
    "fine-tuned and reordered": (
        lambda x: reordered(trained(x, (12,), 2, 10, 3e-4)),
        "trained_further",
        "finding",
    ),
    "a new first layer": (
        lambda x: with_layer(x, 0, nn.Linear(20, 160)),
        "shared_part",
        "inconclusive",
    ),
    "a new last layer": (
        lambda x: with_layer(x, 6, nn.Linear(48, 3)),
        "shared_part",
        "inconclusive",
    ),
    "the same seed": (lambda x: trained(mlp(0), (12,), 2), "shared_start", "inconclusive"),
    "another seed": (lambda x: trained(mlp(1), (12,), 1), "unrelated", "no_finding"),
}


@pytest.mark.parametrize("kind", SUSPECTS)
def test_each_kind_of_relative_gets_its_relation_and_its_verdict(kind, owner):
    make, expected, verdict = SUSPECTS[kind]
    suspect = make(owner)
    assert relation(owner, suspect) == expected
    assert lineage(owner, suspect).verdict == verdict


def test_an_edit_outside_the_sampled_units_is_not_the_same_weights(owner):
    (layer,) = [x for x in tensor_layers(load_weights(owner)) if x.name == "2.weight"]
    unsampled = np.setdiff1d(np.arange(160), layer.sampled_channels)[0]
    changed = copy.deepcopy(owner)
    changed[2].weight.data[unsampled] += 1
    assert relation(owner, changed) == "trained_further"


def test_a_reordered_convolutional_network_is_followed_through_its_flattening():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 24, 3), nn.ReLU(), nn.Flatten()
    start = nn.Sequential(*layers, nn.Linear(24 * 9, 32), nn.ReLU(), nn.Linear(32, 2))
    network = trained(start, (3, 7, 7), seed=0)
    assert relation(network, reordered(network)) == "same_weights"


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("index, inputs, outputs", [(0, 20, 3), (6, 12, 5)], ids=["first", "last"])
def test_a_copy_for_another_robot_is_a_shared_part_and_a_finding_with_a_base(
    index, inputs, outputs, graphs, owner
):
    test = rlaudit.lineage if graphs else lineage
    fresh = mlp(3, inputs, outputs)[index]
    moved = trained(with_layer(owner, index, fresh), (inputs,), 4, 20, 3e-4)
    result = test(owner, moved)
    assert result.verdict == "inconclusive" and "shares 3 of the 4 layers" in result.summary
    assert test(owner, moved, base=mlp(0)).verdict == "finding"
    sibling = trained(with_layer(mlp(0), index, fresh), (inputs,), 5)
    assert test(owner, sibling, base=mlp(0)).verdict != "finding"


def test_a_checkpoint_needs_no_activation_and_its_critic_does_not_count(owner, cli, tmp_path):
    both = nn.ModuleDict({"actor": owner, "critic": mlp(5, outputs=1)})
    torch.save({"model_state_dict": both.state_dict() | {"std": torch.ones(3)}}, tmp_path / "a.pt")
    safetensors.torch.save_file(owner.state_dict(), tmp_path / "b.safetensors")
    status, output, _ = cli("lineage", tmp_path / "a.pt", tmp_path / "b.safetensors", "--json")
    assert status == 1 and json.loads(output)["settings"]["compared"] == "tensors"
    assert relation(tmp_path / "a.pt", tmp_path / "b.safetensors") == "same_weights"


def test_a_policy_that_acts_by_its_critic_is_more_than_its_encoder(owner):
    ours, theirs = (
        nn.ModuleDict({"encoder": owner[:4], "critic": trained(mlp(seed, 160), (160,), seed, 20)})
        for seed in (1, 2)
    )
    assert lineage(ours, theirs).verdict == "inconclusive"
    assert relation(ours, theirs) == "shared_part"


def test_a_file_of_countless_layers_is_refused(tmp_path):
    tensors = {f"{i}.weight": torch.ones(2, 2) for i in range(2001)}
    safetensors.torch.save_file(tensors, tmp_path / "many")
    with pytest.raises(rlaudit.InputError, match="limit of 2,000 layers"):
        rlaudit.lineage(tmp_path / "many", tmp_path / "many")


def test_weights_that_are_not_finite_are_refused(owner):
    with pytest.raises(rlaudit.InputError, match="NaN"):
        lineage(owner, edited(owner, lambda w: w * torch.nan))


@pytest.mark.parametrize("group", [0, 6], ids=["frozen", "fine-tuned"])
def test_strangers_with_one_backbone_and_one_seed_are_not_accused(group, monkeypatch, tmp_path):
    """At a low learning rate, their heads stay 99.99% alike."""
    monkeypatch.setattr(lineage_backbones, "_TEAMS", 2)
    cases = lineage_backbones.FAMILIES[0].run(Seed(0, (0, group)), 0.01, tmp_path)
    verdicts = {case.test: case.verdict for case in cases if not case.guilty}
    assert "finding" not in verdicts.values()
    assert verdicts["own seeds, with --base"] == "no_finding"


@needs_field
def test_lerobot_folders_are_compared_without_lerobot(cli):
    folder = SHARED / "field" / "lerobot"
    assert cli("lineage", folder / "act", folder / "act-tuned")[0] == 1
    assert cli("lineage", folder / "act", folder / "diffusion-untrained")[0] == 3


@needs_field
@pytest.mark.parametrize(
    "first, second, expected",
    [
        ("torchscript/dance.pt", "onnx/dance.onnx", "same_weights"),
        ("ml-agents/3DBall-499255.pt", "ml-agents/3DBall-511255.onnx", "same_weights"),
        ("lerobot/act", "lerobot/act-tuned", "trained_further"),
        ("onnx/berkeley-a.onnx", "onnx/berkeley-b.onnx", "shared_start"),
        ("onnx/berkeley-a.onnx", "onnx/berkeley-legs.onnx", "unrelated"),
        ("onnx/limx-gym.onnx", "onnx/limx-lab.onnx", "unrelated"),
        ("godot/reach-1.onnx", "godot/reach-2.onnx", "unrelated"),
    ],
)
def test_the_relations_of_files_that_other_people_ship(first, second, expected):
    assert relation(SHARED / "field" / first, SHARED / "field" / second) == expected


@pytest.fixture(scope="module")
def resnet():
    hub = pytest.importorskip("huggingface_hub")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        download = hub.hf_hub_download
        try:
            return download("timm/resnet18.a1_in1k", "model.safetensors", token=False)
        except Exception as error:  # The client raises those of its HTTP library too.
            pytest.skip(f"ResNet-18 cannot be downloaded: {type(error).__name__}")


@pytest.mark.parametrize("rate", [0, 1e-4], ids=["frozen", "changed"])
def test_a_shared_resnet_18_is_a_shared_part_and_no_finding(rate, resnet, owner, cli, tmp_path):
    public = {k: x for k, x in safetensors.torch.load_file(resnet).items() if "fc." not in k}

    def save(name, head, seed):
        """A seeded change of low rank stands in for fine-tuning the backbone."""
        torch.manual_seed(seed)
        tensors = {f"model.head.{k}": x for k, x in head.state_dict().items()}
        for key, x in public.items():
            change = (
                rate * torch.randn(len(x), 1, 1, 1) * torch.randn(x.shape[1:]) if x.ndim == 4 else 0
            )
            tensors[f"model.backbone.{key}"] = x + change
        safetensors.torch.save_file(tensors, tmp_path / name)
        return tmp_path / name

    ours = save("ours", owner, 0)
    stranger = save("stranger", trained(mlp(1), (12,), 1), 1)
    same_seed = save("same-seed", trained(mlp(0), (12,), 2), 2)
    tuned = save("tuned", trained(owner, (12,), 2, 10, 3e-4), 0)

    status, output, _ = cli("lineage", ours, stranger)
    text = " ".join(output.split())
    assert status == 3 and "model.backbone (20 of 20 layers)" in text
    assert "not shared model.head" in text
    untrained = save("untrained", mlp(0), 0)
    rounded = {k: x.half() for k, x in safetensors.torch.load_file(untrained).items()}
    safetensors.torch.save_file(rounded, tmp_path / "rounded")
    assert rlaudit.lineage(untrained, tmp_path / "rounded").verdict == "finding"
    assert rlaudit.lineage(ours, resnet).verdict == "inconclusive"
    assert rlaudit.lineage(ours, stranger, base=resnet).verdict == "no_finding"
    for base in (None, resnet):
        assert rlaudit.lineage(ours, same_seed, base=base).verdict == "inconclusive"
        assert rlaudit.lineage(ours, tuned, base=base).verdict == "finding"


def test_a_large_difference_that_looks_random_is_not_called_quantisation():
    for steps, size, relation in ((120, 0.05, "pruned_or_quantised"), (10, 0.35, "shared_start")):
        owner = trained(mlp(0), (12,), seed=0, steps=steps)
        layers = tensor_layers(load_weights(owner))
        other = edited(owner, lambda x, size=size: x + size * x.std() * torch.randn_like(x))
        assert relate(layers, tensor_layers(load_weights(other))).relation == relation


def test_pruning_or_rescaling_a_run_with_the_same_seed_does_not_make_it_a_copy():
    owner, sibling = (trained(mlp(0), (12,), seed, steps=40, rate=3e-4) for seed in (0, 1))
    pruned = edited(sibling, lambda x: x * (x.abs() > x.abs().median()))
    for other in (sibling, pruned, reordered(sibling)):
        layers = [tensor_layers(load_weights(x)) for x in (owner, other)]
        assert {relate(*layers).relation, relate(*layers[::-1]).relation} == {"shared_start"}
