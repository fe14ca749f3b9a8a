import csv
import shutil

import numpy as np
import pytest
from support import PONG, ZOO, needs_pong, needs_zoo

from rlaudit import InputError, evaluate, load_policy

pytestmark = needs_zoo
ROWS = list(csv.DictReader((ZOO / "returns.csv").read_text().splitlines())) if ZOO.is_dir() else []
HOPPER = ZOO / "ppo" / "Hopper-v3_1"


def assert_expected_actions(policy, folder):
    expected = np.load(folder / "expected.npz")
    np.testing.assert_allclose(policy.act(expected["observations"]), expected["actions"], atol=1e-4)


@pytest.mark.parametrize("row", ROWS, ids=[row["folder"] for row in ROWS])
def test_each_agent_acts_as_in_stable_baselines3(row):
    assert_expected_actions(load_policy(ZOO / row["folder"]), ZOO / row["folder"])


def slow_unless_the_first_on_its_robot(row):
    first = next(other for other in ROWS if other["environment"] == row["environment"])
    slow = row is not first and "-v3" in row["folder"]
    return pytest.param(row, id=row["folder"], marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize("row", [slow_unless_the_first_on_its_robot(row) for row in ROWS])
def test_each_agent_scores_as_in_stable_baselines3(row):
    result = evaluate(load_policy(ZOO / row["folder"]))
    error = np.hypot(float(row["std_return"]), result.std_return) / np.sqrt(10)
    assert result.env == row["environment"]
    assert abs(result.mean_return - float(row["mean_return"])) <= 3 * error + 0.5


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(HOPPER, tmp_path / "Hopper-v3_1", copy_function=shutil.copyfile)


@pytest.mark.parametrize("name", ["Hopper-v3.zip", "best_model.zip", "rl_model_500_steps.zip"])
def test_a_zip_inside_the_folder_finds_its_statistics(folder, name):
    shutil.copyfile(HOPPER / "Hopper-v3.zip", folder / name)
    assert_expected_actions(load_policy(folder / name), HOPPER)
    assert_expected_actions(load_policy(folder), HOPPER)


def test_the_flat_layout_of_a_hub_copy(tmp_path):
    shutil.copyfile(HOPPER / "Hopper-v3.zip", tmp_path / "ppo-Hopper-v3.zip")
    shutil.unpack_archive(tmp_path / "ppo-Hopper-v3.zip", tmp_path / "ppo-Hopper-v3")
    for name in ("config.yml", "args.yml", "vecnormalize.pkl"):
        shutil.copyfile(HOPPER / "Hopper-v3" / name, tmp_path / name.replace("vec", "vec_"))
    for path in (tmp_path, tmp_path / "ppo-Hopper-v3.zip"):
        assert_expected_actions(load_policy(path), HOPPER)
        assert load_policy(path).origin.env == "Hopper-v3"


def test_missing_statistics_are_refused_by_name_unless_given_apart(folder, tmp_path):
    moved = shutil.move(folder / "Hopper-v3" / "vecnormalize.pkl", tmp_path / "stats.pkl")
    with pytest.raises(InputError, match=r"vecnormalize\.pkl is missing"):
        load_policy(folder)
    assert_expected_actions(load_policy(folder, normalize=moved), HOPPER)


def test_another_environments_statistics_are_refused():
    with pytest.raises(InputError, match=r"shape \(6,\)"):
        load_policy(HOPPER, normalize=ZOO / "ppo/Acrobot-v1_1/Acrobot-v1/vecnormalize.pkl")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_saved_on_windows_read_the_same(folder, encoding):
    for file in (folder / "Hopper-v3").glob("*.yml"):
        file.write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert_expected_actions(load_policy(folder), HOPPER)


def test_a_config_cut_short_does_not_silently_drop_the_statistics(folder):
    (folder / "Hopper-v3" / "config.yml").write_text("")
    with pytest.raises(InputError, match="is empty"):
        load_policy(folder)
    text = "!!python/object/apply:collections.OrderedDict\n- - - gamma\n    - 0.9\n"
    (folder / "Hopper-v3" / "config.yml").write_text(text)
    assert_expected_actions(load_policy(folder), HOPPER)


def test_nothing_in_the_settings_is_evaluated(folder, tmp_path):
    ran = tmp_path / "ran"
    (folder / "Hopper-v3" / "config.yml").write_text(
        f"normalize: \"dict(norm_obs=True, gamma=open('{ran}', 'w'))\"\n"
        f"policy_kwargs: !!python/object/apply:builtins.open ['{ran}', w]\n"
    )
    assert_expected_actions(load_policy(folder), HOPPER)
    assert not ran.exists()


@pytest.mark.parametrize(
    "file, text, message",
    [
        ("args.yml", "env: 'planted:Hopper-v5'", "names code"),
        ("args.yml", "{env: Hopper-v3, env_kwargs: {xml_file: other.xml}}", "--env-kwargs"),
        ("config.yml", "{normalize: true, env_wrapper: planted.Wrapper}", "planted.Wrapper"),
    ],
)
def test_a_file_cannot_choose_code_or_files_for_the_environment(folder, file, text, message):
    (folder / "Hopper-v3" / file).write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(folder)


@needs_pong
@pytest.mark.parametrize("name", ["a2c", "dqn", pytest.param("ppo", marks=pytest.mark.slow)])
def test_flares_pong_agents_win_every_point(name):
    assert evaluate(PONG / f"{name}.pt", "ALE/Pong-v5", episodes=1).mean_return == 21
