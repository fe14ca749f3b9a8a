"""A LeRobot folder is watermarked and traced from its tensors, with no need for LeRobot."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from support import SAMPLES

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.folder_marks.recordings import Schedule
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit.policies.lerobot.execution import _ensembled
from rlaudit_studies.speed.lerobot import write_large_policy

MODEL = "model.safetensors"
STORED = "26c4b050742bb024eba316d5bc0cb9848272b27bb822c0ecd9aad9181456f985"


def random_tensors(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {f"model.layers.{i}.weight": (192, 160) for i in range(8)}
    shapes |= {"model.backbone.conv.weight": (64, 16, 3, 3), "model.head.bias": (6,)}
    return {name: 0.05 * torch.randn(x, generator=generator) for name, x in shapes.items()}


def write_policy(folder, tensors, metadata=None):
    """A family that rlaudit cannot run, whether or not LeRobot is installed."""
    write_large_policy(folder, 2000, Seed(0))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / MODEL, metadata)
    return folder


def mark(policy, out, licensees="acme", **settings):
    with fixed_secret(str(out.name)):
        return rlaudit.mark(policy, licensees=licensees, out=out, **{"slots": 20, **settings})


@pytest.fixture(scope="module")
def sold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sold")
    mark(write_policy(folder / "owner", random_tensors(0)), folder / "out", ["acme", "bolt"])
    return folder


def traced(sold, tmp_path, tensors):
    return rlaudit.trace(sold / "out", write_policy(tmp_path / "suspect", tensors))


def noisy(tensors, size):
    torch.manual_seed(0)
    return {name: x + size * x.std() * torch.randn_like(x) for name, x in tensors.items()}


def permuted(tensors):
    torch.manual_seed(0)
    return {
        name: x[torch.randperm(len(x))][:, torch.randperm(x.shape[1])] if x.ndim > 1 else x
        for name, x in tensors.items()
    }


def int8(weight):
    step = weight.abs().max() / 127
    return (weight / step).round() * step


THEFTS = {
    "unchanged": lambda tensors: tensors,
    "bfloat16": lambda tensors: {name: x.bfloat16() for name, x in tensors.items()},
    "int8": lambda tensors: {name: int8(x) for name, x in tensors.items()},
    "pruned": lambda tensors: {name: x * (x.abs() > 0.03) for name, x in tensors.items()},
    "rescaled": lambda tensors: {name: 3 * x for name, x in tensors.items()},
    "renamed": lambda tensors: {f"w{i}": x for i, x in enumerate(reversed(tensors.values()))},
    "noisy": lambda tensors: noisy(tensors, 0.01),
    "permuted": permuted,
}


@pytest.mark.parametrize("theft", THEFTS)
def test_an_altered_copy_is_traced_to_its_licensee(theft, sold, tmp_path):
    result = traced(sold, tmp_path, THEFTS[theft](load_file(sold / "out/bolt" / MODEL)))
    assert (result.verdict, result.licensees) == ("finding", ["bolt"])
    assert result.p_value_kind == "exact"


def test_two_licensees_who_average_their_copies_are_both_named(sold, tmp_path):
    one, other = (load_file(sold / "out" / name / MODEL) for name in ("acme", "bolt"))
    result = traced(sold, tmp_path, {name: (x + other[name]) / 2 for name, x in one.items()})
    assert sorted(result.licensees) == ["acme", "bolt"]


def test_a_state_dict_of_a_copy_is_traced_from_the_command_line(sold, tmp_path, cli):
    torch.save(load_file(sold / "out/acme" / MODEL), tmp_path / "rival.pt")
    status, out, _ = cli("trace", sold / "out", tmp_path / "rival.pt", "--json")
    assert status == 1 and json.loads(out)["licensees"] == ["acme"]
    assert "acme" in cli("inspect", sold / "out/marks.key")[1]


def test_strangers_and_the_original_are_cleared_even_with_a_shared_backbone(sold, tmp_path):
    backbone = {k: x for k, x in random_tensors(0).items() if "backbone" in k}
    for tensors in (random_tensors(0), random_tensors(1), random_tensors(2) | backbone):
        assert traced(sold, tmp_path, tensors).verdict == "no_finding"


def test_a_copy_that_changed_too_much_or_has_another_key_is_never_cleared(sold, tmp_path):
    mark(sold / "owner", tmp_path / "other")
    suspects = {
        "trial_watermarks_are_read": noisy(load_file(sold / "out/acme" / MODEL), 0.5),
        "key_fits_suspect": load_file(tmp_path / "other/acme" / MODEL),
        "suspect_can_be_compared": {"layer.weight": torch.ones(40, 50)},
    }
    for check, tensors in suspects.items():
        result = traced(sold, tmp_path, tensors)
        assert result.verdict == "inconclusive" and check in result.summary


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_copy_keeps_its_types_and_zeros_and_changes_no_more_than_rounding(dtype, tmp_path):
    tensors = {name: (x * (x > -0.05)).to(dtype) for name, x in random_tensors(0).items()}
    mark(write_policy(tmp_path / "owner", tensors), tmp_path / "out")
    copy = load_file(tmp_path / "out/acme" / MODEL)
    for name, old in tensors.items():
        assert copy[name].dtype == dtype and (copy[name][old == 0] == 0).all()
        change = (copy[name].float() - old.float()).norm() / old.float().norm()
        assert change < (0.002 if dtype == torch.bfloat16 else 0.0005)
    assert rlaudit.trace(tmp_path / "out", tmp_path / "out/acme").licensees == ["acme"]


def test_a_copy_holds_no_training_state_private_text_or_unmarked_twin(tmp_path):
    live = random_tensors(0)
    averaged = {f"ema.{name}": x for name, x in noisy(live, 0.02).items()}
    tied = {"model.tied.weight": live["model.layers.0.weight"].clone()}
    checkpoint = tmp_path / "run"
    policy = write_policy(
        checkpoint / "pretrained_model", live | averaged | tied, {"note": "by hunter2"}
    )
    (checkpoint / "training_state").mkdir()
    save_file(live, policy / "model_ema.safetensors")
    (policy / "train_config.json").write_text('{"wandb": {"entity": "hunter2"}}')
    config = json.loads((policy / "config.json").read_text())
    config |= {"repo_id": "hunter2/act", "cache": "/home/hunter2/cache"}
    (policy / "config.json").write_text(json.dumps(config))

    result = mark(checkpoint, tmp_path / "out")
    files = list((tmp_path / "out/acme").iterdir())
    assert len(files) == 6 and not any(b"hunter2" in file.read_bytes() for file in files)
    assert "train_config.json" in str(result.warnings) and "repo_id" in str(result.warnings)
    copy = load_file(tmp_path / "out/acme" / MODEL)
    assert copy["model.tied.weight"].equal(copy["model.layers.0.weight"])
    from_average = {name: copy[f"ema.{name}"] for name in live}
    assert traced(tmp_path, tmp_path, from_average).licensees == ["acme"]


def test_a_copy_keeps_the_tokenizer_and_the_model_names_that_its_policy_needs(tmp_path):
    policy = write_policy(tmp_path / "owner", random_tensors(0))
    needed = {"base_model_path": "nvidia/GR00T-N1.5-3B", "action_token": "<|action|>"}
    config = json.loads((policy / "config.json").read_text()) | needed
    (policy / "config.json").write_text(json.dumps(config))
    (policy / "tokenizer").mkdir()
    (policy / "tokenizer/tokenizer.json").write_text('{"merges": ["http://"]}')
    processor = json.loads((policy / "policy_preprocessor.json").read_text())

    def declare(name):
        step = {"registry_name": "tokenizer_processor", "artifacts": {"tokenizer_name": name}}
        text = json.dumps({"steps": [*processor["steps"], step]})
        (policy / "policy_preprocessor.json").write_text(text)

    declare("tokenizer")
    mark(policy, tmp_path / "out")
    assert json.loads((tmp_path / "out/acme/config.json").read_text()) == config
    assert "http://" in (tmp_path / "out/acme/tokenizer/tokenizer.json").read_text()
    (policy / "link").symlink_to(tmp_path / "out/acme/config.json")
    for name, problem in (
        (".", "cannot be|outside"),
        ("../out", "not in its"),
        ("link", "outside"),
    ):
        declare(name)
        with pytest.raises(rlaudit.InputError, match=problem):
            mark(policy, tmp_path / "other")


def test_a_snapshot_of_links_in_the_hub_cache_is_copied_as_files(sold, tmp_path):
    blobs = shutil.copytree(sold / "owner", tmp_path / "blobs")
    snapshot = tmp_path / "snapshots/main"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / str(number)))
    mark(snapshot, tmp_path / "out")
    assert not any(file.is_symlink() for file in (tmp_path / "out/acme").iterdir())
    assert rlaudit.trace(tmp_path / "out", snapshot).verdict == "no_finding"


def test_a_stored_key_keeps_its_commitment_and_traces_its_copy():
    folder = SAMPLES / "folder-marks-1"
    result = rlaudit.trace(
        folder / "key.safetensors", folder / "bolt.safetensors", commitment=STORED
    )
    assert result.licensees == ["bolt"] and result.matches[0].score > 0.5


def test_flattened_weights_beside_the_policy_stop_every_copy(tmp_path):
    tensors = random_tensors(0)
    tensors["snapshot"] = torch.cat([x.flatten() for x in tensors.values()])
    result = mark(write_policy(tmp_path / "owner", tensors), tmp_path / "out")
    assert "snapshot" in result.rejected[0].reason and not (tmp_path / "out").exists()


def test_shards_are_watermarked_where_they_lie(tmp_path):
    policy = write_policy(tmp_path / "owner", {})
    (policy / MODEL).unlink()
    tensors = random_tensors(0)
    shards = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in tensors.items() if shards[name] == shard}, policy / shard)
    (policy / f"{MODEL}.index.json").write_text(json.dumps({"weight_map": shards}))
    mark(policy, tmp_path / "out")
    with safetensors.safe_open(tmp_path / "out/acme/model-1.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    assert rlaudit.trace(tmp_path / "out", tmp_path / "out/acme").licensees == ["acme"]


def test_a_lost_copy_is_written_again_and_an_old_key_finds_later_ones(sold, tmp_path):
    out = tmp_path / "out"
    first = mark(sold / "owner", out)
    shutil.copy(out / "marks.key", tmp_path / "backup")
    shutil.rmtree(out / "acme")
    again = mark(sold / "owner", out, ["acme", "bolt"])
    assert again.commitment == first.commitment and again.copies[0] == first.copies[0]
    digests = sorted(hashlib.sha256(x.read_bytes()).hexdigest() for x in (out / "acme").iterdir())
    listing = "".join(f"{digest}\n" for digest in digests)
    assert first.copies[0].sha256 == hashlib.sha256(listing.encode()).hexdigest()
    shutil.copy(tmp_path / "backup", out / "marks.key")
    assert "does not list bolt" in str(mark(sold / "owner", out, "cog").warnings)


def test_mistaken_inputs_are_refused_with_their_fix(sold, tmp_path):
    owner = sold / "owner"
    with pytest.raises(rlaudit.InputError, match="copy of 'acme'"):
        mark(sold / "out/acme", tmp_path / "out")
    with pytest.raises(rlaudit.InputError, match="lies inside"):
        mark(owner, owner / "out")
    with pytest.raises(rlaudit.InputError, match="--states"):
        mark(owner, tmp_path / "out", strength=0.05)
    broken = {name: x / 0 for name, x in random_tensors(0).items()}
    with pytest.raises(rlaudit.InputError, match="NaN"):
        mark(write_policy(tmp_path / "broken", broken), tmp_path / "out")
    with pytest.raises(rlaudit.InputError, match="weights alone"):
        rlaudit.trace(sold / "out", lambda observations: observations)


def test_a_folder_that_mixes_kinds_of_keys_is_not_traced_with_half_of_them(
    sold, licensed, tmp_path
):
    shutil.copy(licensed.key, tmp_path / "one.key")
    shutil.copy(sold / "out/marks.key", tmp_path / "other.key")
    with pytest.raises(rlaudit.InputError, match="both LeRobot policies and other"):
        rlaudit.trace(tmp_path, sold / "out/acme")


def test_temporal_ensembling_is_replayed_as_a_robot_executes_it():
    chunks = np.random.default_rng(0).normal(size=(9, 4, 2))
    pending = np.zeros((1, 4, 2))
    for step, action in enumerate(Schedule(1, 0.3).executed(chunks, 9)):
        pending = _ensembled(pending, chunks[step, None], step, 0.3)
        np.testing.assert_allclose(action, pending[0, 0], rtol=1e-5)
        pending = np.roll(pending, -1, axis=1)
