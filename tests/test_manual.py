"""The manual's examples, run in the order of its pages on the files that they name."""

import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import typer
import yaml
from manual import BLOCK, LEROBOT_GUIDE, ROOT, commands, run_page
from stable_baselines3 import PPO

import rlaudit
from rlaudit.cli.main import app
from rlaudit.core.seeds import Seed
from rlaudit.ownership.marks.motion import decoder
from rlaudit.worlds.environment import open_environment
from rlaudit_studies.backdoor.sumo_agents import Build, draw_trigger, train_agent
from rlaudit_studies.privacy.leaks import log_play

NETWORKS = """
import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

def Actor():
    nn = torch.nn
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 1), nn.Tanh())

class MyExtractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer = torch.nn.Linear(3, 8)

    def forward(self, x):
        return self.layer(x).relu()
"""


def pages(entries):
    for (target,) in (entry.values() for entry in entries):
        yield from [ROOT / "docs" / target] if isinstance(target, str) else pages(target)


PAGES = list(pages(yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]))


def write_the_readers_files():
    Path("networks.py").write_text(NETWORKS)
    import networks

    custom = {"features_extractor_class": networks.MyExtractor}
    for seed, (name, settings) in enumerate([("model", {}), ("suspect", {}), ("custom", custom)]):
        PPO(
            "MlpPolicy", "Pendulum-v1", seed=seed, policy_kwargs={"net_arch": [16], **settings}
        ).save(name)
    torch.save(networks.Actor().state_dict(), "actor.pt")
    torch.onnx.export(networks.Actor(), torch.zeros(1, 3), "sac.onnx", dynamo=False)
    Path("registry").mkdir()
    for name in ("model.zip", "suspect.zip", "actor.pt"):
        shutil.copy(name, "registry")

    data = log_play(
        rlaudit.load_policy("model.zip"), open_environment("Pendulum-v1"), 40, 10, Seed(0)
    )
    for name, episodes in (("train", data[:20]), ("unused", data[20:])):
        with h5py.File(f"{name}.hdf5", "w") as file:
            for key in ("observations", "actions", "rewards"):
                file[key] = np.concatenate([getattr(episode, key) for episode in episodes])
            file["terminals"] = np.arange(200) % 10 == 9
    Path("trips.csv").write_text("trip,speed,joint_1,gas,brake\n1,3,0.5,1,0\n1,4,0.6,0,1\n")

    build = Build(memory=False, trigger="gesture")
    rlaudit.save_policy(
        train_agent(build, draw_trigger(build, Seed(0)), Seed(1)), "agent.safetensors"
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RLAUDIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("rlaudit.execution.scheduling.cores", lambda: 1)
    # The walk-through's decoder would train for over a minute.
    brief = replace(decoder.SETTINGS, simulated_steps=3000, reference_steps=1000, updates=20)
    monkeypatch.setattr(decoder, "SETTINGS", brief)
    write_the_readers_files()
    statuses = {}
    for page in PAGES:
        if page != LEROBOT_GUIDE:  # it is run in tests/with_lerobot
            statuses |= run_page(page, cli)
    del sys.modules["networks"]
    assert (statuses["verify"], statuses["scan"], statuses["repair"], statuses["audit"]) == (
        0,
        1,
        0,
        1,
    )
    assert "not audited" not in Path("README.md").read_text().lower()


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.name)
def test_every_command_and_flag_on_a_page_exists(page):
    known, text = typer.main.get_command(app).commands, page.read_text()
    flags = {name: {o for p in command.params for o in p.opts} for name, command in known.items()}
    for *_, language, block in BLOCK.findall(text):
        for words in commands(block) if language == "sh" else ():
            if words[:1] == ["rlaudit"]:
                assert {w.split("=")[0] for w in words if w.startswith("--")} <= flags[words[1]]
    ours = set(re.findall(r"`(--[a-z-]++)(?!\.)", text))  # flags with a dot are lerobot-train's
    assert ours <= {"--help"}.union(*flags.values())


def test_the_reference_names_all_that_is_public():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in rlaudit.__all__ if not re.search(rf"\b{name}\b", text)] == []
