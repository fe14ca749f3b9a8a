import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from support import ZOO, needs_zoo, save_flat

import rlaudit
from rlaudit import InputError, Trajectories
from rlaudit.core.seeds import Seed
from rlaudit.execution.tasks import executing
from rlaudit.training.imitation import ImitationSettings
from rlaudit.training.private import imitate_privately
from rlaudit.training.recipes import Recipe
from rlaudit.worlds.environment import environment_for
from rlaudit_studies.privacy.leaks import log_play, train_on

audit = partial(rlaudit.audit_privacy, recipe_steps=150)


@needs_zoo
@pytest.mark.slow
def test_on_hopper_a_clone_of_the_members_is_found_and_another_is_cleared():
    oracle = rlaudit.load_policy(ZOO / "sac/Hopper-v3_1")
    environment = environment_for(oracle)
    data = log_play(oracle, environment, 150, 60, Seed(0))
    members, holdout, others = data[:50], data[50:100], data[100:]
    clones = train_on([members, others], environment, Recipe(hidden=(64, 64)), Seed(1))
    verdicts = [audit(clone, members, holdout, recipe_steps=1000).verdict for clone in clones]
    assert verdicts == ["finding", "no_finding"]


@pytest.mark.parametrize("threat", ["weights", "query"])
def test_a_leak_is_found_and_its_absence_is_not(logs, threat):
    leaky, tight = (
        audit(x, logs.members, logs.holdout, threat=threat) for x in (logs.leaky, logs.tight)
    )
    assert (leaky.verdict, tight.verdict, leaky.threat) == ("finding", "no_finding", threat)
    assert ("gradient" in leaky.auc_by_attack) == (threat == "weights")
    assert min(leaky.auc_by_attack[name] for name in ("paired", "rmia")) > 0.65


def test_a_function_can_only_be_queried(logs):
    assert audit(logs.leaky.act, logs.members, logs.holdout, recipe_steps=20).threat == "query"
    with pytest.raises(InputError, match="--threat query"):
        audit(logs.leaky.act, logs.members, logs.holdout, threat="weights", recipe_steps=1)


def test_an_attacker_who_only_watches_finds_less_and_accuses_no_innocent(continuous, monkeypatch):
    monkeypatch.setattr("rlaudit.privacy.attacks.threats._WATCHED_STEPS", 4000)
    monkeypatch.setattr("rlaudit.privacy.attacks.threats._CLONING", ImitationSettings(steps=800))
    sets = continuous.members, continuous.holdout
    leaky, tight = (
        audit(policy, *sets, env=continuous.env, threat="watch")
        for policy in (continuous.leaky, continuous.tight)
    )
    assert (leaky.verdict, tight.verdict) == ("finding", "no_finding")
    assert leaky.auc < audit(continuous.leaky, *sets).auc


def test_sets_from_two_sources_are_not_blamed_on_the_policy(continuous):
    result = audit(continuous.tight, continuous.members, continuous.log(40, 9, noise=0.5))
    assert (result.verdict, result.blind.passed) == ("inconclusive", False)


def test_scores_do_not_depend_on_order_labels_or_workers(continuous):
    def scores(members, holdout, workers):
        with executing(workers, None):
            result = audit(continuous.leaky, members, holdout)
        return {score.id: score.score for score in result.scores}

    members, holdout = continuous.members, continuous.holdout
    assert scores(members, holdout, 1) == scores(holdout[::-1], members[::-1], 2)


def test_true_positive_rates_epsilon_and_batches_are_reported(continuous):
    holdout = continuous.log(300, 5)
    result = audit(continuous.leaky, continuous.members, holdout, random_split=True, batch_size=10)
    one_percent, a_tenth = result.rates
    assert one_percent.interval[0] < one_percent.tpr > 0.1
    assert (a_tenth.tpr, a_tenth.holdout_needed) == (None, 2995)
    assert result.epsilon_lower_bound > 1 and result.p_value_kind == "exact"
    assert result.scores[0].id.startswith("0/") and result.scores[0].holdout_as_high == 0
    batches = result.batches
    assert (batches.members, batches.members_found, batches.holdout) == (4, 4, 30)
    assert batches.holdout_flagged <= 2
    unsure = audit(continuous.leaky, continuous.members, holdout)
    assert (unsure.epsilon_lower_bound, unsure.p_value_kind) == (None, "approximate")


def test_copies_and_cut_copies_across_the_sets_are_reported_and_left_out(continuous):
    first, second = continuous.members[:2]
    double = replace(first, id="copy", observations=first.observations.astype(np.float64))
    cut = rlaudit.Trajectory(
        second.observations[:10], second.actions[:10], second.rewards[:10], "cut"
    )
    result = audit(continuous.leaky, continuous.members, [*continuous.holdout, double, cut])
    assert result.duplicates == [("0/0", "copy"), ("0/1", "cut")]
    assert (result.members, result.holdout) == (38, 40)
    assert any("both sets" in warning for warning in result.warnings)


def test_a_group_counts_once_and_may_not_straddle_the_sets(continuous):
    result = audit(continuous.leaky, continuous.members, continuous.holdout, group="player")
    assert (result.members, result.verdict, result.scores[0].id[:2]) == (20, "finding", "0-")
    with pytest.raises(InputError, match="both sets"):
        audit(continuous.leaky, continuous.members[:21], continuous.members[21:], group="player")


def test_without_a_holdout_the_recipe_is_audited_and_the_policy_is_not_judged(continuous):
    result = audit(continuous.tight, continuous.members, recipe_steps=400)
    assert (result.audited, result.verdict, result.members) == ("recipe", "inconclusive", 20)
    assert result.auc > 0.9 and "in place of the policy" in result.summary


def test_too_few_trajectories_are_inconclusive(continuous):
    result = audit(continuous.leaky, continuous.members[:3], continuous.holdout[:1])
    assert result.verdict == "inconclusive" and "too few" in result.summary


@pytest.mark.parametrize("recipe", [pytest.param("bcq", marks=pytest.mark.slow), "td3+bc"])
def test_offline_rl_leaks_through_its_saved_file(continuous, recipe, tmp_path):
    trainer = Recipe(recipe, (48, 48), 500)
    (policy,) = train_on([continuous.members], continuous.environment, trainer, Seed(0))
    rlaudit.save_policy(policy, tmp_path / "policy")
    sets = continuous.members, continuous.holdout
    result = audit(tmp_path / "policy", *sets, random_split=True, recipe_steps=100)
    assert (result.verdict, result.settings["recipe"]["name"]) == ("finding", recipe)
    assert "critic" in result.auc_by_attack


def test_a_policy_from_dp_sgd_can_be_attacked_with_shadows_of_its_kind(continuous, monkeypatch):
    asked = []

    def imitate(data, subsets, seeds, settings):
        asked.append((len(subsets), settings.epsilon))
        return imitate_privately(data, subsets, seeds, replace(settings, steps=20))

    monkeypatch.setattr("rlaudit.training.recipes.imitate_privately", imitate)
    sets = continuous.members, continuous.holdout
    result = rlaudit.audit_privacy(continuous.leaky, *sets, recipe="dp-sgd:8")
    assert asked == [(4, 8)] and result.settings["recipe"] == {"name": "dp-sgd:8"}
    with pytest.raises(InputError, match="Name it as --defence"):
        rlaudit.defend(continuous.leaky, *sets, recipe="dp-sgd:8")


@pytest.mark.parametrize("recipe", ["dp-sgd", "dp-sgd:nan", "dp-sgd:0", "dp-sgd:1e9"])
def test_dp_sgd_needs_a_usable_epsilon(continuous, recipe):
    with pytest.raises(InputError, match="needs an epsilon"):
        rlaudit.audit_privacy(continuous.leaky, continuous.members, recipe=recipe)


def test_the_users_trainer_makes_the_shadows(cli, continuous, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_recipe.py").write_text(
        "import numpy as np\n"
        "sizes = []\n"
        "def train(data, seed):\n"
        "    sizes.append(len(data))\n"
        "    x = np.concatenate([t.observations for t in data])\n"
        "    w = np.linalg.lstsq(x, np.concatenate([t.actions for t in data]))[0]\n"
        "    data[0].observations[:] = np.nan\n"
        "    return lambda seen: seen @ w\n"
    )
    rlaudit.save_policy(continuous.leaky, "policy")
    save_flat("in.npz", continuous.members), save_flat("out.npz", continuous.holdout)
    command = "privacy policy --members in.npz --holdout out.npz --recipe own_recipe:train"
    status, out, _ = cli(*command.split(), "--json")
    assert (status, json.loads(out)["threat"]) == (1, "query")
    assert __import__("own_recipe").sizes == [40] * 4
    assert cli(*command.split(), "--report", "r.html")[1].startswith("FINDING")
    page = (tmp_path / "r.html").read_text()
    assert "that needs a holdout of 299" in page and "Most exposed" in page


@pytest.mark.parametrize(
    "options, message",
    [
        ({"holdout": []}, "no episodes"),
        ({"recipe": "sac"}, "no recipe"),
        ({"recipe": "bcq"}, "continuous actions"),
        ({"recipe": lambda data, seed: 1 / 0, "recipe_steps": None}, "ZeroDivisionError"),
        ({"shadows": 5}, "even number"),
        ({"attack": "paper", "threat": "query"}, "Leave out"),
        ({"threat": "watch"}, "--env"),
        ({"attack": "loss"}, "--attack is 'loss'"),
    ],
)
def test_bad_input_is_refused(discrete, options, message):
    with pytest.raises(InputError, match=message):
        audit(discrete.leaky, discrete.members, **{"holdout": discrete.holdout} | options)


def test_a_holdout_inside_the_members_is_refused(discrete):
    with pytest.raises(InputError, match="wholly within"):
        audit(discrete.leaky, discrete.members, Trajectories(discrete.members[:5]))


def test_swapped_sets_are_not_cleared(continuous):
    result = audit(continuous.leaky, continuous.holdout, continuous.members)
    assert result.verdict == "inconclusive" and "swapped" in result.power


def test_data_in_other_units_is_noticed(continuous):
    def changed(**columns):
        return [
            [replace(e, **{k: f(getattr(e, k)) for k, f in columns.items()}) for e in data]
            for data in (continuous.members, continuous.holdout)
        ]

    with pytest.raises(InputError, match="outside the bounds"):
        audit(continuous.leaky, *changed(actions=lambda a: 100 * a))
    result = audit(continuous.leaky, *changed(observations=lambda x: 5 * x + 3))
    assert result.verdict == "inconclusive" and "--normalize" in result.power


def test_a_leak_is_not_cleared_at_an_alpha_that_ties_put_out_of_reach(discrete):
    known = {
        x.tobytes(): a
        for e in discrete.members
        for x, a in zip(e.observations, e.actions, strict=True)
    }

    def table(seen):
        return np.array([known.get(x.tobytes(), 0) for x in seen])

    sets = discrete.members, discrete.holdout
    result = audit(
        table,
        *sets,
        attack="paired",
        recipe=lambda *_: discrete.tight,
        recipe_steps=None,
        alpha=1e-6,
    )
    assert result.auc > 0.9 and result.verdict == "inconclusive"


def test_trajectories_may_be_lists_but_not_paths(discrete):
    assert rlaudit.Trajectory([[0.0], [1.0]], [0, 1]).observations.shape == (2, 1)
    with pytest.raises(InputError, match="one file's path"):
        audit(discrete.leaky, ["members.npz"], discrete.holdout)
