"""A table of people, a policy file, and no simulator."""

import json
import re
from dataclasses import replace

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from gymnasium.spaces import Box, Discrete
from scipy import stats

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.privacy.defences.off_policy import OffPolicyEvaluator
from rlaudit.privacy.splits import open_sets
from rlaudit.training import private
from rlaudit.training.experience import Experience
from rlaudit.training.private_scale import RELEASES, private_moments
from rlaudit.training.recipes import Recipe
from rlaudit_studies.privacy.hospital import COLUMNS, FLAGS, train_doses, write_stays

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def test_three_commands_take_a_raw_table_to_a_defended_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_stays(tmp_path / "icu.csv", 400, Seed(1))
    assert (
        cli("split", "icu.csv", "--group", "patient", "--seed", 0, "--out", "s.json", *FLAGS)[0]
        == 0
    )
    members = json.loads((tmp_path / "s.json").read_text())["members"]
    stays = rlaudit.load_trajectories("icu.csv", group="patient", **COLUMNS)
    own = [x for x in stays if x.labels["patient"] in members]
    rlaudit.save_policy(train_doses(own, Recipe(hidden=(48, 48), steps=1000), Seed(0)), "dose.onnx")

    common = ["dose.onnx", "--data", "icu.csv", "--split", "s.json", *FLAGS, "--recipe-steps", 1000]
    status, out, _ = cli("privacy", *common, "--json", "--report", "plain.html")
    audit = json.loads(out)
    assert (status, audit["p_value_kind"], audit["members"]) == (1, "exact", len(members))
    assert audit["epsilon_lower_bound"] > 0 and audit["scores"][0]["id"] in members
    page = (tmp_path / "plain.html").read_text()
    assert not re.search(r"P\d{5}", page) and "What an attacker needs" in page

    defences = ["--defence", "smaller-model:12", "--defence", "early-stopping:0.003"]
    options = ["--out", "safe.onnx", "--json", "--report", "d.html", "--seed", 918273645]
    status, out, _ = cli("defend", *common, *defences, *options)
    result = json.loads(out)
    original, small, untrained = result["defences"]
    assert (status, result["chosen"], result["measure"]) == (0, "smaller-model:12", "agreement")
    assert small["auc"] < original["auc"] - 0.1 and untrained["kept"] < 0.5
    assert small["mean_return"] is None and any(
        "not the policy's return" in x for x in result["warnings"]
    )
    page = (tmp_path / "d.html").read_text()
    assert "918273645" not in page and "Before and after" in page and "Recall of action 4" in page
    assert (small["accepted"], untrained["accepted"], len(small["recalls"])) == (True, False, 5)
    held_out = [x for x in stays if x.labels["patient"] not in members]
    safe = rlaudit.load_policy("safe.onnx")
    agreement = np.mean([np.mean(safe.act(x.observations) == x.actions.ravel()) for x in held_out])
    assert agreement == pytest.approx(small["held_out"]["value"], abs=0.03)

    again = json.loads(cli("privacy", "safe.onnx", *common[1:-2], "--json")[1])["settings"][
        "recipe"
    ]
    assert (again["name"], again["applied_to"]["steps"]) == ("smaller-model:12", 1000)


@pytest.mark.parametrize("name", ["icu.csv", "icu.parquet"])
def test_people_are_split_before_the_other_columns_have_a_meaning(cli, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_stays(tmp_path / "icu.csv", 30, Seed(0))
    pyarrow.parquet.write_table(pyarrow.csv.read_csv("icu.csv"), "icu.parquet")
    status, out, _ = cli("split", name, "--group", "Patient", "--seed", 1, "--out", "s.json")
    assert status == 0 and "exactly as it is" in out

    stays = rlaudit.load_trajectories(name, group="Patient", **COLUMNS)
    sets = open_sets(None, None, stays, "s.json", None, False)
    members = {x.labels["Patient"] for x in sets.members}
    assert sets.kind == "drawn" and members == {
        *rlaudit.split(stays, group="Patient", seed=1).members
    }
    assert open_sets(None, None, list(stays), "s.json", None, False).kind == "unknown"
    status, _, err = cli("split", name, "--group", "person", "--out", "other.json")
    assert status == 2 and "no column 'person'" in err


def test_a_page_names_people_only_if_asked(continuous, tmp_path):
    def named(data):
        return [replace(x, id=f"Ann Lee {x.id}") for x in data]

    members = named(continuous.members)
    holdout = [*named(continuous.holdout), replace(members[0], id="Bo Roe")]
    result = rlaudit.audit_privacy(
        continuous.leaky, members, holdout, recipe_steps=50, random_split=True
    )
    for show_ids in (False, True):
        rlaudit.write_report(result, tmp_path / "page.html", show_ids=show_ids)
        page = (tmp_path / "page.html").read_text()
        assert ("Ann Lee" in page, "Bo Roe" in page, "Most exposed" in page) == (
            show_ids,
            show_ids,
            True,
        )


def bandit(count, rng, share=0.3):
    """Two steps. Action 1 is logged at random, and adds the state to the last reward."""
    episodes = []
    for state, action in zip(rng.normal(size=count), rng.random(count) < share, strict=True):
        states = np.array([[state, 0, 0], [0, 1, state * action]])
        rewards = np.array([0, state * action + rng.normal(0, 0.5)])
        episodes.append(rlaudit.Trajectory(states, np.array([action, 0], int), rewards))
    return Experience(Box(-np.inf, np.inf, (3,)), Discrete(2), episodes, np.arange(count))


def test_the_off_policy_estimate_finds_the_return_of_a_policy_that_made_no_log():
    covered, truth = [], stats.norm.pdf(0)
    for seed in range(20):
        logs = bandit(400, np.random.default_rng(seed))
        chosen = np.eye(2)[(logs.observations[:, 0] > 0).astype(int)]
        low, high = OffPolicyEvaluator(logs, Seed(seed))(chosen).interval
        covered.append(low < truth < high and low > 0.1)
    assert sum(covered) >= 17


def test_a_private_scale_fits_columns_of_any_size_and_ignores_one_person():
    rng = np.random.default_rng(0)
    level, spread = np.array([37, 0, 5e4, 1e-3]), np.array([0.7, 1, 2e4, 1e-4])
    values, people = rng.normal(level, spread, (6000, 4)), np.arange(6000) // 3
    values[:3] = 1e9
    centre, scale = private_moments(values, people, private.PrivateSettings(8).scale_noise, rng)
    assert (np.abs(centre - level) < 0.3 * spread).all()
    assert (scale > spread / 2).all() and (scale < 4 * spread).all()


def test_the_private_scale_is_paid_for_out_of_epsilon():
    from opacus.accountants import RDPAccountant

    settings, accountant = private.PrivateSettings(2.0, steps=20), RDPAccountant()
    sigma = private.noise_multiplier(settings, with_scale=True)
    accountant.history = [(settings.scale_noise, 1, RELEASES), (sigma, settings.rate, 20)]
    assert 1.9 < accountant.get_epsilon(settings.delta) <= 2


@pytest.mark.parametrize("name", ["discrete-bcq", "discrete-cql"])
def test_discrete_offline_rl_does_better_than_the_data(name):
    logs = bandit(600, np.random.default_rng(0), share=0.5)
    logs = replace(
        logs, trajectories=[replace(x, rewards=5 * x.rewards) for x in logs.trajectories]
    )
    (policy,) = Recipe(name, (16, 16), 500)(logs, np.ones((1, 600), bool), [Seed(0)])
    assert policy.act(np.array([[-1.5, 0, 0], [1.5, 0, 0]])).tolist() == [0, 1]

    result = rlaudit.audit_privacy(
        policy, logs.trajectories[:20], logs.trajectories[20:40], recipe_steps=2
    )
    assert result.settings["recipe"]["name"] == name
