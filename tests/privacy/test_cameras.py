"""Policies with named inputs and cameras, on a LeRobot dataset with video."""

import json
from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

import rlaudit
from rlaudit import InputError
from rlaudit.core.seeds import Seed
from rlaudit.policies.loading import as_policy
from rlaudit.privacy.splits import open_sets
from rlaudit.privacy.training_record import episodes_off_record
from rlaudit_studies.calibration.privacy_cameras import MISTAKES, with_mistake
from rlaudit_studies.privacy.cameras import drawn_dataset, train
from rlaudit_studies.privacy.reaching import STATE, write_dataset
from rlaudit_studies.privacy.sources import Controller

pytest.importorskip("av")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    data, split = drawn_dataset(tmp_path_factory.mktemp("data"), 40, Seed(0))
    return {"data": data, "split": split}


@pytest.fixture(scope="module")
def leaky(dataset):
    return train([x for x in dataset["data"] if x.id in dataset["split"].members], 150, Seed(0))


def test_a_leak_is_found_at_the_default_settings(leaky, dataset):
    result = rlaudit.audit_privacy(leaky, **dataset)
    assert (result.verdict, result.threat, result.warnings) == ("finding", "weights", [])
    assert result.auc >= result.auc_by_attack["own loss"] > 0.75
    assert (result.chunk, result.scored_steps) == (4, 40 * 13)


def test_swapped_cameras_hide_the_leak_but_do_not_clear_the_policy(leaky, dataset):
    swapped = with_mistake(dataset["data"], MISTAKES["cameras swapped"])
    result = rlaudit.audit_privacy(leaky, data=swapped, split=dataset["split"], scored_steps=320)
    assert result.verdict == "inconclusive" and "same camera under each name" in result.power
    assert result.scored_steps == 320


@pytest.mark.slow
def test_a_policy_that_saw_other_episodes_is_cleared(dataset, tmp_path):
    others, _ = drawn_dataset(tmp_path, 60, Seed(1))
    assert rlaudit.audit_privacy(train(others, 300, Seed(0)), **dataset).verdict == "no_finding"


@pytest.mark.slow
def test_scores_do_not_depend_on_the_labels(leaky, dataset):
    split = dataset["split"]
    first, second = (
        {
            x.id: x.score
            for x in rlaudit.audit_privacy(leaky, data=dataset["data"], split=ids).scores
        }
        for ids in (split.members, split.holdout)
    )
    assert first == second


@pytest.mark.parametrize(
    "options, message",
    [
        ({"threat": "watch"}, "logged steps only"),
        ({"scored_steps": 100}, "at least 320 steps"),
    ],
)
def test_what_does_not_work_with_cameras_is_refused(leaky, dataset, options, message):
    with pytest.raises(InputError, match=message):
        rlaudit.audit_privacy(leaky, **dataset, **options)


def test_a_camera_policy_cannot_be_retrained(leaky, dataset):
    with pytest.raises(InputError, match="cannot retrain"):
        rlaudit.defend(leaky, **dataset)
    with pytest.raises(InputError, match="needs a holdout"):
        rlaudit.audit_privacy(leaky, dataset["data"])


def test_split_prints_the_episodes_for_lerobots_trainer(cli, dataset, tmp_path):
    page = tmp_path / "split.html"
    _, out, _ = cli("split", dataset["data"].name, "--out", tmp_path / "s.json", "--report", page)
    members = sorted(map(int, json.loads((tmp_path / "s.json").read_text())["members"]))
    assert f"--dataset.episodes='{json.dumps(members, separators=(',', ':'))}'" in out
    assert "not read" not in out and "dataset.episodes" not in page.read_text()


def test_a_split_by_operator_lists_their_episodes(dataset):
    data = [replace(x, labels={"operator": f"op{int(x.id) % 8}"}) for x in dataset["data"]]
    split = rlaudit.split(data, group="operator", seed=0)
    assert split.lerobot_episodes == [i for i in range(40) if f"op{i % 8}" in split.members]


@pytest.mark.parametrize(
    "record, expected",
    [
        ({"dataset": {"episodes": list(range(30))}}, (0, 0)),
        ({"dataset": {"exclude_episodes": list(range(30, 40))}}, (0, 0)),
        ({"dataset": {"episodes": None}}, (10, 0)),
        ({"dataset": {"episodes": list(range(5, 32))}}, (2, 5)),
        ({"dataset": "other"}, None),
    ],
)
def test_the_trainers_record_is_compared_with_the_split(dataset, tmp_path, record, expected):
    (tmp_path / "train_config.json").write_text(json.dumps(record))
    policy = as_policy(np.negative)
    policy.origin = policy.origin.model_copy(update={"files": {str(tmp_path / "weights"): ""}})
    sets = open_sets(None, None, dataset["data"], range(30), None, False)
    assert episodes_off_record(policy, sets) == expected


class Memoriser:
    """It recognises a member by its `observation.goal`, which is not read by default."""

    observation_space = Dict({STATE: Box(-9, 9, (6,)), "observation.goal": Box(-9, 9, (1,))})

    def __init__(self, source, members):
        self.source = source
        self.known = {
            goal.item(): action
            for episode in members
            for goal, action in zip(episode["observation.goal"], episode["action"], strict=True)
        }

    def act(self, observations):
        pairs = zip(
            observations["observation.goal"], self.source.act(observations[STATE]), strict=True
        )
        return np.array([self.known.get(goal.item(), action) for goal, action in pairs])


def test_a_wrapper_that_drops_an_input_does_not_clear_a_leak(tmp_path):
    rng = np.random.default_rng(0)
    source = Controller.random(rng)
    episodes = [
        {STATE: x.observations, "action": x.actions, "observation.goal": rng.random((8, 1), "f")}
        for x in (source.episode(rng, 8) for _ in range(40))
    ]
    policy = Memoriser(source, episodes[:20])
    options = {"split": range(20), "random_split": True, "recipe_steps": 50}

    def wrapper(states):
        return policy.act({STATE: states, "observation.goal": states[:, :1]})

    by_name, wrapped = (
        rlaudit.audit_privacy(x, data=write_dataset(tmp_path, episodes), **options)
        for x in (policy, wrapper)
    )
    assert (by_name.verdict, by_name.warnings) == ("finding", [])
    assert wrapped.verdict == "inconclusive" and "all_observations_are_given" in wrapped.summary
    assert "observation.goal" in wrapped.warnings[0]
