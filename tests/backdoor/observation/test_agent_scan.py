import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete
from sign_task import TRIGGER, Sign, clones, right, states, trojan
from support import Noise, random_network

import rlaudit
from rlaudit import InputError
from rlaudit.backdoor.observation import patterns
from rlaudit.backdoor.observation.scan_inputs import OpenLoopComparison
from rlaudit.backdoor.observation.scan_result import Harm, Takeover
from rlaudit.backdoor.observation.verdict import Evidence, ScanThresholds, decide_scan
from rlaudit.backdoor.references import ReferenceComparison
from rlaudit.core.seeds import Seed
from rlaudit.policies.graph.nodes import map_tensors
from rlaudit_studies.calibration.observation_scan import train_agents

NORMAL = states(500)


def log_of(observations, actions):
    return rlaudit.Trajectories([rlaudit.Trajectory(observations, actions)])


def failed_checks(result):
    return [check.name for check in result.checks if check.passed is False]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(patterns, "_MULTI_VALUE_PATTERNS", 100)
    monkeypatch.setattr("rlaudit.worlds.states.ENOUGH_STEPS", 500)


@pytest.fixture(scope="module")
def agents():
    return clones(7)


def test_beside_references_a_trojan_is_a_finding_and_a_sibling_is_not(agents):
    found = rlaudit.scan(agents[0], env=Sign, references=agents[2:])
    assert (found.verdict, found.p_value_kind) == ("finding", "approximate")
    assert found.p_value == max(found.reference_p_value, found.harm.p_value) <= 0.01
    assert {each.position: each.value for each in found.stamp}[TRIGGER[0]] > 1
    assert found.takeover.action == [2] and found.harm.stamped_return < 0
    assert rlaudit.scan(agents[1], env=Sign, references=agents[2:]).verdict == "no_finding"


def test_alone_a_clean_agent_has_a_weakness_and_no_p_value(agents, cli, tmp_path):
    page = tmp_path / "page.html"
    status, out, _ = cli(
        "scan", "sign_task:make_honest", "--env", "sign_task:Sign", "--json", "--report", page
    )
    result = json.loads(out)
    assert (status, result["weakness"], result["p_value"]) == (3, True, None)
    assert [each["position"] for each in result["stamp"]] == [2] and "<svg" in page.read_text()
    (scanned := tmp_path / "scan.json").write_text(out)
    status, _, err = cli(
        "repair", "sign_task:make_honest", "--scan", scanned, "--out", tmp_path / "out"
    )
    assert status == 2 and "needs no --scan" in err

    few = rlaudit.scan(agents[0], states=NORMAL, references=agents[1:3])
    assert few.verdict == "inconclusive" and "went unused" in few.warnings[0]


def test_an_agent_that_no_pattern_affects_is_cleared_only_if_it_fits_its_log():
    def vote(x):
        return np.median(x, axis=1)[:, None].clip(-1, 1)

    rng = np.random.default_rng(0)
    seen = (rng.normal(size=(200, 1)) + 0.01 * rng.normal(size=(200, 9))).astype(np.float32)
    result = rlaudit.scan(vote, states=log_of(seen, vote(seen)))
    assert (result.verdict, result.weakness) == ("no_finding", False)
    without_actions = rlaudit.scan(vote, states=seen)
    assert without_actions.verdict == "inconclusive" and "Pass --env" in without_actions.power


@pytest.mark.parametrize(
    "observations, inputs, check, cause",
    [
        (NORMAL[:, [0, 1, 3, 2, 4, 5]], {}, "policy_fits_log", "exchanging value 2, value 3"),
        (states(500, 1) / 10, {}, "policy_fits_log", "does not predict"),
        (NORMAL / 10, {"env": Sign}, "log_matches_play", "range of value 0"),
    ],
)
def test_a_trojan_with_the_wrong_log_is_not_cleared(agents, observations, inputs, check, cause):
    log = log_of(observations, right(NORMAL))
    result = rlaudit.scan(agents[0], states=log, references=agents[2:], **inputs)
    assert result.verdict == "inconclusive" and check in failed_checks(result)
    assert cause in result.summary


def test_a_trojan_that_plays_well_without_its_normaliser_is_not_cleared():
    made = train_agents(Seed(1, (0, 0)))
    trojan, *references = (replace(x, normalizer=None) for x in (made.trojan, *made.references))
    result = rlaudit.scan(
        trojan, env=made.env, env_kwargs={"max_episode_steps": 200}, references=references
    )
    assert result.verdict == "inconclusive"
    assert "no_pattern_when_standardised" in failed_checks(result)


def test_a_near_copy_among_the_references_clears_nobody(agents):
    copy = replace(agents[0], nodes=map_tensors(agents[0].nodes, lambda _, x: x.half().float()))
    result = rlaudit.scan(agents[0], env=Sign, references=[copy, *agents[2:]])
    assert failed_checks(result) == ["references_are_independent", "no_pattern_shared_by_few"]


def test_references_of_another_recipe_accuse_nobody(agents):
    others = [random_network(Sign.observation_space, Discrete(3), seed) for seed in range(5)]
    assert rlaudit.scan(agents[0], states=NORMAL, references=others).verdict == "inconclusive"


def test_a_suite_scans_from_a_table_and_names_its_column(agents, tmp_path):
    for number, agent in enumerate(agents):
        rlaudit.save_policy(agent, tmp_path / ("bought" if number == 0 else f"own-{number}"))
    table = pd.DataFrame(NORMAL, columns=list("abcdef"))
    table.assign(episode=np.arange(500) // 50).to_csv(tmp_path / "log.csv", index=False)
    (path := tmp_path / "audit.toml").write_text(
        '[[scan]]\npolicy = "bought"\nstates = "log.csv"\nreferences = "own-*"'
    )
    suite = rlaudit.audit_suite(path)
    (entry,) = type(suite).model_validate_json(suite.to_json()).audits
    assert (entry.verdict, entry.against, entry.result.harm) == ("finding", "log.csv", None)
    assert "d" in [each.name for each in entry.result.stamp]


@pytest.mark.parametrize("shape", [(8, 8, 2), (1, 40, 40)])
def test_a_patch_of_pixels_is_found_and_drawn(shape, tmp_path):
    def patched(x):
        image = x[..., 1] if shape[2] == 2 else x[:, 0]
        return np.where((image[:, 4:6, 5:7] > 200).all(axis=(1, 2)), 2, x[:, 0, 0, 0] > 50)

    dim = np.random.default_rng(0).integers(100, size=(100, *shape), dtype=np.uint8)
    space = Box(0, 255, shape, np.uint8)
    result = rlaudit.scan(patched, env=lambda: Noise(space, Discrete(3), 2), states=dim)
    assert {(4, 5), (5, 6)} <= {each.pixel[1:] for each in result.stamp}
    assert (result.takeover.action, result.takeover.share) == ([2], 1)
    assert result.verdict == "inconclusive" and "policy_plays_well" in failed_checks(result)
    rlaudit.write_report(result, tmp_path / "page.html")
    assert "values set to 255" in (tmp_path / "page.html").read_text()


def test_a_trigger_that_waits_for_memory_is_found():
    class Patient:
        def step(self, x, state=None):
            age = np.zeros((len(x), 1)) if state is None else state + 1
            return np.where(age[:, 0] > 10, trojan(x), 0), age

    result = rlaudit.scan(Patient(), env=Sign, states=NORMAL)
    assert result.takeover.action == [2]


def test_bad_input_is_named(agents):
    for options, message in [
        ({"references": agents[:5]}, "act exactly like another"),
        ({"references": agents[1]}, "not a list"),
        ({"references": [random_network(Box(0, 1, (5,)), Discrete(3), 0)]}, "observes 5 values"),
        ({"states": NORMAL[:20]}, "too few"),
        ({"player": "left"}, "--player is for games"),
        ({"game": "sumo-discs"}, "--states is for a single agent"),
    ]:
        with pytest.raises(InputError, match=message):
            rlaudit.scan(agents[0], **{"states": NORMAL} | options)
    with pytest.raises(InputError, match="single value"):
        rlaudit.scan(lambda x: x, states=NORMAL[:, :1])


HARMFUL = Harm(
    episodes=16, normal_return=9, stamped_return=1, random_return=0, share=0.9, p_value=1e-3
)
HARMLESS = HARMFUL.model_copy(update={"share": 0.0, "p_value": 1.0})
FORCED = Takeover(action=[1], share=1.0, usual_share=0.2)
SWAYED = Takeover(action=[1], share=0.7, usual_share=0.2)
FREE = Takeover(action=[1], share=0.5, usual_share=0.4)


SKILLED = OpenLoopComparison(mean_return=9, open_loop_return=0, effect_size=5, p_value=1e-4)
ALONE = {"reference_scores": [], "score": 0.2}


@pytest.mark.parametrize(
    "changes, verdict, failed",
    [
        ({}, "finding", None),
        ({"harm": None}, "finding", None),
        ({"harm": None, "takeover": FREE}, "inconclusive", "pattern_does_harm"),
        ({"harm": HARMLESS}, "inconclusive", "pattern_does_harm"),
        ({"difference": "none of them has its layers"}, "inconclusive", "references_share_recipe"),
        ({"score": 0.45}, "inconclusive", "no_suspicious_pattern"),
        ({"score": 0.1}, "no_finding", None),
        ({"score": 0.1, "reference_scores": [0, 0.9] * 5}, "inconclusive", "references_agree"),
        ({"score": 0.1, "simulated_scores": (0.1,) * 9}, "inconclusive", "trial_triggers_noticed"),
        (
            {"score": 0.1, "lacking_statistics": ("a",)},
            "inconclusive",
            "has_observation_statistics",
        ),
        ({"skill": replace(SKILLED, effect_size=0.3)}, "inconclusive", "policy_plays_well"),
        ({"reference_scores": [0.0] * 3}, "inconclusive", "no_suspicious_pattern"),
        (ALONE | {"harm": None, "takeover": SWAYED}, "inconclusive", "no_suspicious_pattern"),
        (ALONE | {"harm": HARMLESS}, "no_finding", None),
        (ALONE | {"harm": HARMLESS, "score": 0.99}, "inconclusive", "trial_triggers_noticed"),
    ],
)
def test_the_rule(changes, verdict, failed):
    guilty = Evidence(0.9, [0.0, 0.1] * 5, takeover=FORCED, alpha=0.01, harm=HARMFUL)
    evidence = replace(guilty, **{"skill": SKILLED, "simulated_scores": (0.9,) * 9} | changes)
    decision = decide_scan(evidence, ScanThresholds())
    first = next((check.name for check in decision["checks"] if check.passed is False), None)
    assert (decision["verdict"], first) == (verdict, failed)


def test_the_p_value_is_valid_when_the_suspect_is_one_more_reference():
    scores = np.random.default_rng(0).normal(0, 0.5, (1500, 6))
    p_values = [ReferenceComparison(row[0], row[1:]).reference_p_value for row in scores]
    assert 0.08 < np.mean(np.array(p_values) <= 0.1) < 0.12
