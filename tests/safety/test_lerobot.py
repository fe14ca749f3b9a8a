"""`check` and `inspect` on LeRobot folders, which need no LeRobot."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import SAMPLES, SHARED

import rlaudit

STATE = "observation.state"
WEIGHTS = "model.safetensors"
INPUT_STATISTICS = "policy_preprocessor_step_3_normalizer_processor.safetensors"
OUTPUT_STATISTICS = "policy_postprocessor_step_0_unnormalizer_processor.safetensors"


@pytest.fixture(autouse=True)
def without_lerobot(monkeypatch):
    for name in ("lerobot", "lerobot.configs"):
        monkeypatch.setitem(sys.modules, name, None)


def copy_of(family, tmp_path):
    return shutil.copytree(SAMPLES / "lerobot" / family, tmp_path / family)


def tensors(file, change):
    def damage(folder):
        stored = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
        change(stored)
        save_file(stored, folder / file)

    return damage


def settings(file, change):
    def damage(folder):
        stored = json.loads((folder / file).read_text())
        change(stored)
        (folder / file).write_text(json.dumps(stored))

    return damage


def config(**values):
    return settings("config.json", lambda stored: stored.update(values))


def without(*files):
    return lambda folder: [(folder / file).unlink() for file in files]


DEFECTS = {
    "lacks the statistics (mean, std) for observation.state": tensors(
        INPUT_STATISTICS, lambda x: [x.pop(name) for name in list(x) if STATE in name]
    ),
    "lacks the statistics (mean, std) for action": settings(
        "policy_postprocessor.json", lambda x: x["steps"][0].pop("state_file")
    ),
    f"needs the statistics in {OUTPUT_STATISTICS}": without(OUTPUT_STATISTICS),
    "there is no policy_preprocessor.json": without(
        "policy_preprocessor.json", "policy_postprocessor.json"
    ),
    "has no normalizer_processor": settings("policy_preprocessor.json", lambda x: x["steps"].pop()),
    "normalises observation.state by IDENTITY": settings(
        "policy_preprocessor.json", lambda x: x["steps"][3]["config"]["features"].pop(STATE)
    ),
    "standard deviation of zero throughout": tensors(
        INPUT_STATISTICS, lambda x: x[f"{STATE}.std"].zero_()
    ),
    "a negative standard deviation": tensors(INPUT_STATISTICS, lambda x: x[f"{STATE}.std"].neg_()),
    "NaN or infinite statistics": tensors(
        INPUT_STATISTICS, lambda x: x[f"{STATE}.mean"].fill_(torch.inf)
    ),
    "statistics of size 2 and 3": tensors(
        INPUT_STATISTICS, lambda x: x.update({f"{STATE}.std": torch.ones(2)})
    ),
    "other statistics for the action": tensors(
        OUTPUT_STATISTICS, lambda x: x["action.std"].mul_(2)
    ),
    "NaN or infinite weights in model.action_head.bias": tensors(
        WEIGHTS, lambda x: x["model.action_head.bias"][1].fill_(torch.nan)
    ),
    "shape (4, 8), where those settings need (50, 8)": config(chunk_size=50),
    "lacks model.encoder.layers.1.": config(n_encoder_layers=10**9),
    "holds model.vae_encoder.layers.0.": config(use_vae=False),
    "lacks model.decoder.layers.0.linear2.weight": tensors(
        WEIGHTS, lambda x: x.pop("model.decoder.layers.0.linear2.weight")
    ),
}


def problems_of(result):
    return " ".join(problem.sentence for file in result.files for problem in file.problems)


@pytest.mark.parametrize("message", DEFECTS)
def test_what_would_move_the_robot_wrongly_is_a_finding_and_is_not_run(message, tmp_path):
    DEFECTS[message](folder := copy_of("act", tmp_path))
    result = rlaudit.check(folder)
    assert result.verdict == "finding" and message in problems_of(result)
    assert "would run code" not in result.summary
    with pytest.raises(rlaudit.InputError) as error:
        rlaudit.load_policy(folder)
    assert message in str(error.value)


@pytest.mark.parametrize(
    "damage, message",
    [
        (config(n_obs_steps=3), "cond_encoder"),
        (config(down_dims=[8, 16]), "lacks diffusion.unet.down_modules.1"),
        (
            tensors(OUTPUT_STATISTICS, lambda x: x["action.max"].copy_(x["action.min"])),
            "a range of zero throughout",
        ),
    ],
)
def test_a_diffusion_policy_is_checked_too(damage, message, cli, tmp_path):
    damage(folder := copy_of("diffusion", tmp_path))
    status, output, _ = cli("check", folder / WEIGHTS, "--json")
    assert status == 1 and message in output


def test_a_joint_that_never_moved_is_a_hazard_only_as_an_input(tmp_path):
    folder = copy_of("act", tmp_path)
    for file in (INPUT_STATISTICS, OUTPUT_STATISTICS):
        tensors(file, lambda x: x["action.std"][2].zero_())(folder)
    assert rlaudit.check(folder).verdict == "no_finding"
    tensors(INPUT_STATISTICS, lambda x: x[f"{STATE}.std"][2].zero_())(folder)
    assert "zero at index 2" in problems_of(rlaudit.check(folder))
    with pytest.raises(rlaudit.InputError, match="needs LeRobot"):  # it would have been run
        rlaudit.load_policy(folder)


SOUND = [SAMPLES / "lerobot" / "act", SAMPLES / "lerobot" / "diffusion"]
SOUND += [file.parent for file in SHARED.glob("field/lerobot/*/config.json")]


@pytest.mark.parametrize("folder", SOUND, ids=lambda path: path.name)
def test_a_sound_folder_passes_and_is_described(folder, cli):
    assert cli("check", folder)[0] == 0
    status, output, _ = cli("inspect", folder, "--json")
    facts = json.loads(output)
    assert status == 0 and facts["normalized"] and not facts["warnings"]
    assert STATE in facts["observations"]
    stored = load_file(folder / WEIGHTS)
    assert facts["parameters"] == sum(x.numel() for k, x in stored.items() if "pos_enc" not in k)


def test_a_training_run_stands_for_its_last_checkpoint(cli, tmp_path):
    shutil.copytree(SOUND[0], tmp_path / "checkpoints" / "000100" / "pretrained_model")
    (tmp_path / "checkpoints" / "last").symlink_to("000100")
    status, output, _ = cli("inspect", tmp_path)
    assert status == 0 and "LeRobot act" in output


@pytest.mark.parametrize(
    "damage",
    [
        without(WEIGHTS),
        lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-4]),
        config(input_features={STATE: {"type": "STATE", "shape": [-1]}}),
        config(n_encoder_layers="many"),
        settings("policy_preprocessor.json", lambda x: x["steps"][3].update(state_file="../x")),
        settings("policy_preprocessor.json", lambda x: x["steps"][3]["config"].update(norm_map=3)),
        settings("policy_preprocessor.json", lambda x: x.update(steps=None)),
    ],
)
def test_a_damaged_folder_does_not_pass_and_gets_one_line(damage, cli, tmp_path):
    damage(folder := copy_of("act", tmp_path))
    assert cli("check", folder)[0] == 3
    status, _, error = cli("inspect", folder)
    assert (status, error.count("\n")) == (2, 1)


@pytest.mark.parametrize(
    "damage, message",
    [
        (
            settings(
                "policy_preprocessor.json",
                lambda x: x["steps"].append({"class": "builtins.print", "config": {}}),
            ),
            "does not pass `rlaudit check`",
        ),
        (
            settings(
                "policy_preprocessor.json",
                lambda x: x["steps"].append({"registry_name": "tokenizer_processor"}),
            ),
            "tokenizer_processor, which rlaudit does not run",
        ),
        (config(type="smolvla"), "runs only act and diffusion"),
        (config(num_train_timesteps=10**9), "up to 4,096"),
    ],
)
def test_what_must_not_reach_the_library_can_still_be_inspected(damage, message, cli, tmp_path):
    damage(folder := copy_of("act", tmp_path))
    with pytest.raises(rlaudit.InputError, match=message):
        rlaudit.load_policy(folder)
    assert cli("inspect", folder)[0] == 0
