from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from sb3_contrib import RecurrentPPO
from support import ZOO, Noise, box, needs_zoo, random_network

import rlaudit
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.probes import Probes
from rlaudit.ownership.fingerprint.queries import Queries
from rlaudit.policies.edits import prune
from rlaudit.policies.loading import as_policy
from rlaudit.training.imitation import Demonstrations, ImitationSettings, imitate
from rlaudit_studies.ownership import copies

HOPPERS = ("a2c", "ars", "ppo", "sac", "tqc", "trpo")


@needs_zoo
@pytest.mark.parametrize(
    "algorithm",
    [x if x == "sac" else pytest.param(x, marks=pytest.mark.slow) for x in HOPPERS],
)
def test_each_hopper_finds_its_pruned_copy_and_accuses_no_other(algorithm, full_imitators):
    agents = {name: rlaudit.load_policy(ZOO / name / "Hopper-v3_1") for name in HOPPERS}
    owner = agents.pop(algorithm)
    key = rlaudit.fingerprint(owner, seed=0)
    linear = algorithm == "ars"  # which has no fingerprint
    other = "inconclusive" if linear else "no_finding"
    pruned = rlaudit.verify(key, prune(owner, 0.25))
    assert pruned.verdict == "finding" and "weights" in pruned.decided_by
    assert linear or pruned.comparisons[0].score > pruned.comparisons[0].bar
    assert {rlaudit.verify(key, agent).verdict for agent in agents.values()} == {other}


def test_copies_are_found(world):
    for copy in (world.owner, prune(world.owner, 0.2), copies.quantise(world.owner)):
        result = world.verify(copy)
        assert (result.verdict, result.p_value_kind) == ("finding", "approximate")
        assert "imitates" in result.null


def test_strangers_and_constants_are_cleared(world):
    constant = world.owner.act(np.zeros((1, 12)))
    suspects = [*map(world.stranger, range(1, 21)), lambda seen: constant.repeat(len(seen), 0)]
    assert {world.verify(suspect).verdict for suspect in suspects} == {"no_finding"}


def test_a_copy_that_takes_random_actions_is_found_and_such_a_stranger_is_not(world):
    assert world.verify(copies.with_random_actions(world.owner, 0.2, Seed(0))).verdict == "finding"
    assert (
        world.verify(copies.with_random_actions(world.stranger(1), 0.2, Seed(0))).verdict
        == "no_finding"
    )


def test_a_suspect_that_is_all_noise_is_inconclusive(world):
    assert (
        world.verify(copies.with_random_actions(world.owner, 1.0, Seed(0))).verdict
        == "inconclusive"
    )


def test_an_alpha_that_the_references_cannot_reach_is_inconclusive(continuous):
    result = continuous.verify(continuous.owner, alpha=1e-100)
    assert result.verdict == "inconclusive"
    assert "--alpha" in result.power


def test_no_number_of_references_makes_the_p_value_exact(continuous):
    strangers = [continuous.stranger(seed) for seed in range(1, 40)]
    many, few = (
        continuous.verify(continuous.owner, references=r, env=None)
        for r in (strangers, strangers[:5])
    )
    assert (many.verdict, many.p_value_kind) == ("finding", "approximate") and many.p_value <= 0.05
    assert (few.verdict, few.p_value_kind) == ("finding", "approximate")
    assert "independently trained" in few.null


def test_the_suspect_and_repeats_are_no_references(continuous):
    one, two = continuous.stranger(1), continuous.stranger(2)
    result = continuous.verify(continuous.owner, references=[one, one, two, continuous.owner])
    assert (result.verdict, result.comparisons[0].references) == ("finding", "imitators")
    assert any("left out" in warning for warning in result.warnings)


def test_distillation_is_a_claim_of_its_own_and_needs_independent_references(continuous):
    states = np.random.default_rng(0).uniform(-1, 1, (5000, 12)).astype(np.float32)
    owner = continuous.owner
    data = Demonstrations(owner.observation_space, owner.action_space, states, owner.act(states))
    (pupil,) = imitate(data, ImitationSettings(steps=600), [Seed(0)])
    strangers = [continuous.stranger(seed) for seed in range(1, 7)]
    assert [c.claim for c in continuous.verify(pupil).comparisons] == ["copy"]
    unsure = continuous.verify(pupil, references=strangers)
    assert "as a distillation" not in unsure.summary
    options = {"references": strangers, "same_sources": True}
    result = continuous.verify(pupil, **options)
    habits = result.comparisons[1]
    assert (result.verdict, habits.claim) == ("finding", "distillation")
    assert habits.score > habits.bar and habits.p_value < 0.025
    assert continuous.verify(continuous.stranger(9), **options).verdict == "no_finding"


def test_references_can_be_trained_on_request():
    owner = random_network(box(4, bound=np.inf), Discrete(2), 0, env="CartPole-v1")
    key = rlaudit.fingerprint(owner, train_references=3, reference_steps=1024, seed=0)
    assert rlaudit.verify(key, owner, alpha=0.1).comparisons[0].references == "independent"


@pytest.mark.parametrize(
    "actions", [box(2, bound=5), pytest.param(Discrete(3), marks=pytest.mark.slow)]
)
def test_a_recurrent_owner(actions):
    def env():
        return Noise(box(8), actions, length=100)

    def network(seed):
        size = {"lstm_hidden_size": 32}
        model = RecurrentPPO("MlpLstmPolicy", env(), seed=seed, policy_kwargs=size)
        with torch.no_grad():
            model.policy.action_net.weight *= 100
        return as_policy(model)

    owner = network(0)
    key = rlaudit.fingerprint(owner, env, seed=0)
    assert rlaudit.verify(key, prune(owner, 0.05), alpha=0.05).verdict == "finding"
    assert rlaudit.verify(key, network(1), alpha=0.05).verdict == "no_finding"


def test_an_owner_that_is_a_function_with_several_discrete_actions(tmp_path):
    actions = MultiDiscrete([3, 2])
    owner, stranger = (random_network(box(12), actions, seed) for seed in (0, 1))
    key = rlaudit.fingerprint(owner.act, lambda: Noise(box(12), actions), seed=0)
    key.save(tmp_path / "key")
    assert key.digest is None
    assert rlaudit.verify(tmp_path / "key", owner, alpha=0.05).verdict == "finding"
    # With no weights to compare, only play can show that the stranger was read correctly.
    unplayed = rlaudit.verify(tmp_path / "key", stranger, alpha=0.05)
    assert unplayed.verdict == "inconclusive" and "--env" in unplayed.power
    played = rlaudit.verify(tmp_path / "key", stranger, env=lambda: Noise(box(12), actions))
    assert played.verdict == "no_finding"


def test_an_owner_without_a_fingerprint_is_refused():
    with pytest.raises(rlaudit.InputError, match="hardly ever changes"):
        rlaudit.fingerprint(lambda seen: np.zeros(len(seen), int), "CartPole-v1")


def test_a_judges_fresh_probes_undo_a_key_that_frames_an_innocent(discrete):
    key, innocent = discrete.key, discrete.stranger(1)
    queries, answers = key.probes.queries, key.probes.answers
    agrees = (innocent.act(queries.observations) == answers).reshape(2, -1).all(axis=0)
    chosen = np.tile(agrees, 2)
    picked = Queries(queries.observations[chosen], queries.context[chosen])
    probes = Probes(
        key.probes.action_space, picked, answers[chosen], key.probes.baseline[:, agrees]
    )
    framing = replace(key, probes=probes)

    options = {"env": discrete.env, "alpha": 0.05}
    trusting = rlaudit.verify(framing, innocent, **options)
    assert trusting.verdict == "finding"
    assert any("--digest" in warning for warning in trusting.warnings)
    options |= {"digest": key.digest, "seed": 7}
    judged = rlaudit.verify(framing, innocent, **options)
    assert (judged.verdict, judged.fresh_probes) == ("no_finding", True)
    assert rlaudit.verify(framing, discrete.owner, **options).verdict == "finding"


def test_the_digest_refuses_a_key_for_a_policy_swapped_in_later(discrete):
    swapped = replace(discrete.key, owner=discrete.stranger(1))
    with pytest.raises(rlaudit.InputError, match="not the one that the digest commits to"):
        rlaudit.verify(swapped, discrete.stranger(1), digest=discrete.key.digest)


def test_a_key_is_private_opens_the_same_and_gives_away_nothing(discrete, tmp_path):
    secret = 918273645546372819
    key = rlaudit.fingerprint(discrete.owner, discrete.env, seed=secret)
    key.save(tmp_path / "key")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    with pytest.raises(rlaudit.InputError, match="--force"):
        key.save(tmp_path / "key")
    stored = rlaudit.load_key(tmp_path / "key")
    fresh, again = (rlaudit.verify(k, discrete.stranger(1), alpha=0.2) for k in (key, stored))
    assert (fresh.comparisons, key.digest) == (again.comparisons, stored.digest)
    rlaudit.write_report([again, stored.describe()], tmp_path / "report.html")
    shown = again.to_json() + stored.describe().to_json() + (tmp_path / "report.html").read_text()
    assert str(secret) not in shown + repr(stored)


def test_a_copy_that_clips_its_input_is_not_cleared(discrete):
    def clipping(seen):
        return discrete.owner.act(np.clip(seen, -1, 1))

    assert discrete.verify(clipping).verdict != "no_finding"
    strangers = [discrete.stranger(seed) for seed in range(1, 6)]
    assert discrete.verify(clipping, references=strangers).verdict == "finding"
