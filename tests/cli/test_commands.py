import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from stable_baselines3 import PPO
from support import box, random_network, save_flat

import rlaudit
from rlaudit.worlds.environment import open_environment
from rlaudit.worlds.rollouts import play
from rlaudit.worlds.seating import open_game

KEYS = {"format", "audit", "verdict", "summary", "p_value", "alpha", "null", "warnings", "inputs"}
KEYS |= {"settings", "seed", "versions"}
# Each command, with a slot of one kind left open.
SLOTS = [
    ("policy", "evaluate {}"),
    ("policy", "fingerprint {} --out new.key"),
    ("policy", "fingerprint owner --reference {} --out new.key"),
    ("policy", "verify key {}"),
    ("policy", "lineage owner {}"),
    ("policy", "privacy {} --members data.npz --holdout other.npz"),
    ("policy", "scan {} --game sumo-discs"),
    ("key", "verify {} owner"),
    ("data", "privacy owner --members {} --holdout other.npz"),
    ("data", "privacy owner --members data.npz --holdout {}"),
    ("data", "monitor {} --states data.npz"),
]
FILES = {"policy": ["owner", "model.zip"], "key": ["key"], "data": ["data.npz"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    environment = open_environment("Acrobot-v1")
    owner, stranger = (
        random_network(environment.observation_space, Discrete(3), seed, env="Acrobot-v1")
        for seed in (3, 4)
    )
    rlaudit.save_policy(owner, folder / "owner")
    rlaudit.save_policy(stranger, folder / "stranger")
    rlaudit.save_policy(random_network(box(3), box(1), 0, env="Pendulum-v1"), folder / "misfit")
    rlaudit.fingerprint(owner, seed=0).save(folder / "key")
    PPO("MlpPolicy", "Acrobot-v1").save(folder / "model.zip")
    for name, seeds in (("data.npz", range(3)), ("other.npz", range(3, 6))):
        save_flat(folder / name, list(play(owner, environment, seeds, max_steps=9)))
    for name in ("owner", "model.zip", "key", "data.npz"):
        content = (folder / name).read_bytes()
        (folder / f"cut-{name}").write_bytes(content[: len(content) // 2])
    (folder / "empty").touch()
    (folder / "notes.txt").write_text("not a model")
    (folder / "folder").mkdir()
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def assert_refused(outcome, *words):
    status, out, err = outcome
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and err.count("\n") == 1
    assert all(word in err for word in words), err


@pytest.mark.parametrize("kind, command", [*SLOTS, ("any", "inspect {}")])
def test_a_missing_truncated_or_wrong_file_gets_one_line(cli, folder, kind, command):
    bad = ["missing", "empty", "notes.txt", "folder"]
    for other, names in FILES.items():
        bad += [f"cut-{name}" for name in names] + (names if kind not in (other, "any") else [])
    for name in bad:
        assert_refused(cli(*command.format(name).split()), name)
    assert not (folder / "new.key").exists()


@pytest.mark.parametrize(
    "command",
    [
        "evaluate misfit --env Acrobot-v1",
        "fingerprint misfit --env Acrobot-v1 --out new.key",
        "fingerprint owner --reference misfit --out new.key",
        "verify key misfit",
        "privacy misfit --members data.npz --holdout other.npz",
        "scan misfit --game sumo-discs",
    ],
)
def test_a_policy_that_does_not_fit_gets_one_line(cli, command):
    assert_refused(cli(*command.split()), "misfit")


@pytest.mark.parametrize(
    "command, word",
    [
        ("evaluate model.zip", "--env"),
        ("evaluate owner --env Acrobat-v1", "Did you mean Acrobot-v1"),
        ("evaluate owner --episodes 0", "--episodes"),
        ("evaluate owner --env-kwargs [1]", "JSON object"),
        ("evaluate owner --report data.npz", "not an HTML report"),
        ("verify key owner --alpha 2", "alpha"),
        ("verify key owner --alpha nan", "alpha"),
        ("verify key owner --digest 00", "digest"),
        ("fingerprint owner --out key", "--force"),
        ("fingerprint owner --out nowhere/key", "nowhere"),
        ("evaluate nomodule:policy --env Acrobot-v1", "nomodule"),
        ("verify key", "SUSPECT"),
    ],
)
def test_a_bad_argument_gets_one_line(cli, command, word):
    assert_refused(cli(*command.split()), word)


@pytest.mark.parametrize(
    "command, status, verdict",
    [
        ("verify key owner --alpha 0.1", 1, "finding"),
        ("verify key stranger --alpha 0.1", 0, "no_finding"),
        ("verify key owner --alpha 1e-100", 3, "inconclusive"),
        ("lineage owner stranger", 0, "no_finding"),
        ("lineage owner model.zip", 3, "inconclusive"),
    ],
)
def test_the_status_json_words_and_page_agree(cli, tmp_path, command, status, verdict):
    given, out, err = cli(*command.split(), "--json", "--report", tmp_path / "r.html")
    result = json.loads(out)
    assert (given, result["verdict"], err) == (status, verdict, "")
    assert result.keys() >= KEYS
    assert result["summary"] in cli(*command.split())[1]
    assert result["summary"] in (tmp_path / "r.html").read_text()


def test_a_judge_uses_the_digest_that_fingerprint_printed(cli, tmp_path):
    status, out, _ = cli("fingerprint", "owner", "--out", tmp_path / "k")
    digest = json.loads(cli("inspect", tmp_path / "k", "--json")[1])["digest"]
    assert status == 0 and digest in out
    judged = cli("verify", tmp_path / "k", "owner", "--digest", digest, "--alpha", 0.2, "--json")
    assert judged[0] == 1 and json.loads(judged[1])["fresh_probes"]


def test_inspect_and_evaluate(cli):
    assert json.loads(cli("inspect", "model.zip", "--json")[1])["kind"] == "policy"
    facts = json.loads(cli("inspect", "data.npz", "--json")[1])
    assert (facts["kind"], facts["episodes"], facts["steps"]) == ("trajectories", 3, 27)
    result = json.loads(cli("evaluate", "owner", "--episodes", 2, "--json")[1])
    assert result["mean_return"] == rlaudit.evaluate("owner", episodes=2).mean_return
    assert np.isfinite(result["std_return"])


def test_the_users_own_code_may_print_and_is_found_in_this_folder(cli, folder):
    (folder / "my_agent.py").write_text(
        "import numpy as np\n"
        "print('hello')\n"
        "def load():\n"
        "    return lambda seen: np.zeros(len(seen), int)\n"
    )
    status, out, _ = cli("evaluate", "my_agent:load", "--env", "MountainCar-v0", "--json")
    assert (status, json.loads(out)["mean_return"]) == (0, -200)


def test_our_own_fault_is_status_70(cli, monkeypatch):
    monkeypatch.delenv("RLAUDIT_DEBUG", raising=False)
    monkeypatch.setattr("rlaudit.worlds.evaluation.evaluate", lambda *a, **k: 1 / 0)
    status, _, err = cli("evaluate", "owner")
    assert status == 70 and "Traceback" not in err


def test_help_does_not_load_pytorch():
    code = "import sys; from rlaudit.cli.main import run; run(['--help']); print(*sys.modules)"
    words = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True
    ).stdout.split()
    assert "fingerprint" in words and "torch" not in words


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_leaves_early_is_no_fault(flags):
    command = [sys.executable, "-m", "rlaudit", "inspect", "owner", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_an_opponent_gets_its_own_answers(cli, tmp_path):
    path, game = tmp_path / "player.pt", open_game("sumo-discs")
    (inputs,), (outputs,) = (space.shape for space in game.spaces(0))
    torch.manual_seed(0)
    actor = torch.nn.Sequential(
        torch.nn.Linear(inputs, 8), torch.nn.ELU(), torch.nn.Linear(8, outputs)
    )
    weights = actor.state_dict(prefix="actor.") | {"std": torch.ones(outputs)}
    torch.save({"model_state_dict": weights}, path)
    playing = "evaluate", path, "--game", game.name, "--activation", "elu", "--opponent", path
    status, _, error = cli(*playing)
    assert status == 2 and "--opponent-reading" in error
    assert cli(*playing, "--opponent-reading", '{"activation": "elu"}')[0] == 0
