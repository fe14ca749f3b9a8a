"""`privacy` and `defend` as users run them: from files, with no setting changed."""

import json
from dataclasses import replace

import pytest
from support import save_flat

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.training.recipes import Recipe
from rlaudit_studies.privacy.sources import Controller

DATA = ["--data", "log.npz", "--split", "split.json", "--json"]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """A log, its split, a clone of the members, and a clone of other data from the same source."""
    monkeypatch.chdir(tmp_path)
    rng = Seed(0).rng()
    source = Controller.random(rng)
    log = [source.episode(rng, 10) for _ in range(160)]
    save_flat("log.npz", [replace(x, rewards=-abs(x.observations[:, 0])) for x in log])
    split = rlaudit.split("log.npz", out="split.json", seed=0)
    members = [x for x in rlaudit.load_trajectories("log.npz") if x.id in split.members]
    others = [source.episode(rng, 10) for _ in range(80)]
    for name, episodes in (("leaky", members), ("unrelated", others)):
        rlaudit.save_policy(
            source.clone(episodes, Recipe(hidden=(32, 32), steps=1500), Seed(1)), name
        )


@pytest.mark.parametrize("policy, verdict", [("leaky", "finding"), ("unrelated", "no_finding")])
def test_privacy(cli, files, policy, verdict):
    status, out, _ = cli("privacy", policy, *DATA)
    result = json.loads(out)
    assert (result["verdict"], status) == (verdict, int(verdict == "finding"))
    assert result["settings"]["recipe"]["steps"] == Recipe.steps


def test_defend(cli, files):
    status, out, _ = cli("defend", "leaky", *DATA, "--seed", 0, "--out", "safe")
    result = json.loads(out)
    rows = {row["name"]: row for row in result["defences"]}
    chosen = rows[result["chosen"]]
    assert status == 0 and len(rows) == 6
    assert chosen["auc"] < rows["none"]["auc"] - 0.15 and chosen["kept"] >= 0.9
    assert rlaudit.load_policy("safe").origin.defence.name == chosen["name"]
