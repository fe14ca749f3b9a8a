"""`hf://` through the real `huggingface_hub`, against a stand-in on this machine."""

import hashlib
import json
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
from huggingface_hub import constants
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from support import SAMPLES

from rlaudit import InputError, load_policy

COMMIT = "c0ffee" + "0" * 34
D3RLPY = Path(__file__).parent / "formats" / "d3rlpy"


@pytest.fixture
def hub(serve, monkeypatch, tmp_path):
    """Serves these files as the repository me/agent, and gives the requests."""

    def start(files, sizes=None):
        def answer(request):
            path = unquote(urlsplit(request.path).path)
            revisions = ("", "/revision/v2", "/revision/refs/pr/1")
            if path.removeprefix("/api/models/me/agent") in revisions:
                listed = [
                    {"rfilename": name, "size": (sizes or {}).get(name, len(content))}
                    for name, content in files.items()
                ]
                info = {"id": "me/agent", "sha": COMMIT, "siblings": listed}
                return 200, json.dumps(info).encode(), {}
            if content := files.get(path.removeprefix(f"/me/agent/resolve/{COMMIT}/")):
                tag = hashlib.sha256(content).hexdigest()
                return 200, content, {"X-Repo-Commit": COMMIT, "ETag": f'"{tag}"'}
            return 404, b"{}", {"X-Error-Code": "RepoNotFound"}

        url, requests = serve(answer)
        monkeypatch.setenv("HF_ENDPOINT", url)
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_ASSETS_CACHE": tmp_path / "assets",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_TOKEN_PATH": str(tmp_path / "no token"),
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        return requests

    return start


def test_a_zoo_repository_gives_its_policy_its_statistics_and_nothing_else(hub, cli, tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    env.obs_rms.update(np.random.default_rng(0).normal(1, 2, (50, 3)))
    model = PPO("MlpPolicy", env, seed=0)
    model.save(tmp_path / "model.zip")
    env.save(tmp_path / "stats.pkl")
    needed = {
        "ppo-Pendulum-v1.zip": (tmp_path / "model.zip").read_bytes(),
        "vec_normalize.pkl": (tmp_path / "stats.pkl").read_bytes(),
        "config.yml": b"normalize: true",
        "args.yml": b"env: Pendulum-v1",
    }
    others = ("train_eval_metrics.zip", "replay.mp4", "ppo-Pendulum-v1/policy.pth", "run.py")
    requests = hub(needed | dict.fromkeys(others, b"x"))

    seen = np.random.default_rng(1).normal(size=(9, 3))
    expected = model.predict(env.normalize_obs(seen), deterministic=True)[0]
    np.testing.assert_allclose(load_policy("hf://me/agent").act(seen), expected, atol=1e-6)
    status, output, _ = cli("evaluate", "hf://me/agent", "--episodes", 1, "--json")
    assert status == 0 and str(tmp_path) not in output
    names = {x["name"] for x in json.loads(output)["inputs"]}
    assert names == {f"hf://me/agent@{COMMIT}/{name}" for name in needed}

    fetched = [r.path.rpartition("/")[2] for r in requests if r.command == "GET"]
    assert sorted(x for x in fetched if not x.startswith("agent?")) == sorted(needed)
    assert not any(x in r.headers["User-Agent"] for r in requests for x in ("torch/", "agent/"))
    assert list((tmp_path / "assets").rglob("config.yml"))


def test_a_model_saved_during_a_run_gets_the_runs_settings_and_its_own_statistics(hub, tmp_path):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    PPO("MlpPolicy", env, seed=0).save(tmp_path / "model.zip")
    env.save(tmp_path / "stats.pkl")
    model, statistics = ((tmp_path / name).read_bytes() for name in ("model.zip", "stats.pkl"))
    files = dict.fromkeys(("best_model.zip", "rl_model_8_steps.zip"), model)
    files |= dict.fromkeys(
        ("Env/vecnormalize.pkl", "rl_model_vecnormalize_8_steps.pkl"), statistics
    )
    files |= {"Env/config.yml": b"normalize: true", "Env/args.yml": b"env: Pendulum-v1"}
    hub({f"run/{name}": content for name, content in files.items()})
    for name, used in (("best_model", "Env/vecnormalize"), ("rl_model_8_steps", "_8_steps")):
        origin = load_policy(f"hf://me/agent/run/{name}.zip").origin
        assert origin.env == "Pendulum-v1" and list(origin.files)[-1].endswith(f"{used}.pkl")


@pytest.mark.parametrize("revision", ["refs/pr/1", "refs%2Fpr%2F1"])
def test_a_checkpoint_of_a_pull_request_comes_with_its_settings(hub, revision):
    run = D3RLPY.with_name("checkpoints") / "sample_factory-separate"
    files = {name: (run / name).read_bytes() for name in ("config.json", "checkpoint_p0/best.pth")}
    requests = hub(files | {"checkpoint_p0/._best.pth": b"left by macOS"})
    for file in ("", "/checkpoint_p0/best.pth"):
        assert len(load_policy(f"hf://me/agent@{revision}{file}").origin.files) == 2
    assert "refs/pr/1" in unquote(requests[0].path)


def test_one_of_several_policies_is_named_with_its_revision(hub):
    hub({f"runs/{name}.d3": (D3RLPY / f"{name}.d3").read_bytes() for name in ("cql", "dqn")})
    with pytest.raises(InputError, match=r"Name one, as hf://me/agent/runs/cql\.d3"):
        load_policy("hf://me/agent")
    for address in ("hf://me/agent@v2/runs/dqn.d3", "hf://models/me/agent/runs/dqn.d3"):
        assert load_policy(address).origin.algorithm == "DQN"


@pytest.mark.parametrize(
    "address, files, message",
    [
        ("hf://me/absent", {}, "could not be fetched"),
        ("hf://me", {}, "hf://owner/name"),
        ("hf://models/me", {}, "hf://owner/name"),
        ("hf://datasets/me/agent", {}, "not in a model repository"),
        ("hf://me/agent", {"README.md": b"x"}, "holds no policy"),
        ("hf://me/agent/other.zip", {"a.zip": b"x"}, "has no file other.zip"),
        ("hf://me/agent", {"../a.onnx": b"x"}, "leaves the repository"),
        ("hf://me/agent", {"huge.onnx": b"x"}, "limit of 512 MB"),
    ],
)
def test_what_cannot_be_fetched_gets_one_line_and_no_download(hub, cli, address, files, message):
    requests = hub(files, {"huge.onnx": 2**40})
    status, _, error = cli("inspect", address)
    assert (status, error.count("\n")) == (2, 1) and message in error
    assert not any("resolve" in request.path for request in requests)


def test_a_lerobot_repository_is_inspected_and_all_of_it_is_checked(hub, cli, tmp_path):
    files = {file.name: file.read_bytes() for file in (SAMPLES / "lerobot" / "act").iterdir()}
    requests = hub(files | {"hubconf.py": b"print(1)"}, {"model.safetensors": 2**30})
    status, output, _ = cli("inspect", "hf://me/agent", "--json")
    assert status == 0 and str(tmp_path) not in output
    names = {x["name"] for x in json.loads(output)["inputs"]}
    assert names == {f"hf://me/agent@{COMMIT}/{name}" for name in files}
    assert not any("hubconf" in request.path for request in requests)

    status, output, _ = cli("check", "hf://me/agent", "--json")
    assert status == 1 and str(tmp_path) not in output
    flagged = [x["path"] for x in json.loads(output)["files"] if x["problems"]]
    assert flagged == [f"hf://me/agent@{COMMIT}/hubconf.py"]


def test_weights_that_the_disk_cannot_hold_are_not_downloaded(hub, cli):
    requests = hub({"huge.safetensors": b"x"}, {"huge.safetensors": 2**60})
    status, _, error = cli("check", "hf://me/agent")
    assert status == 2 and "GB of disk" in error
    assert not any("resolve" in request.path for request in requests)
