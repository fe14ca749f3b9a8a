from dataclasses import replace

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from stable_baselines3 import PPO
from support import PONG, Noise, needs_pong

import rlaudit
from rlaudit import FlareSettings
from rlaudit.core.seeds import Seed
from rlaudit.ownership.fingerprint.flare import Masks, make_masks, masked_play, vote, votes_of
from rlaudit.ownership.fingerprint.sampling import add_clipped
from rlaudit.policies.edits import prune
from rlaudit.policies.loading import as_policy
from rlaudit.worlds.environment import environment_for, open_environment
from rlaudit.worlds.rollouts import play
from rlaudit.worlds.states import States, played_states

LOOSE = FlareSettings(epsilon=0.4, fooling_rate=0.5, non_transferability=0.2, masks=5, states=3)


@pytest.fixture(scope="module")
def table(discrete):
    environment = open_environment(discrete.env)
    return environment, played_states(discrete.owner, environment, Seed(0))


def test_masks_are_distinct_bounded_and_pass_both_gates(discrete, table):
    owner, helper, states = discrete.owner, discrete.stranger(1), table[1]
    masks = make_masks(owner, [helper], states, LOOSE, Seed(0)).values
    assert len(np.unique(masks, axis=0)) == 5
    assert (np.abs(masks) <= 0.4 * states.span + 1e-6).all()
    observations = states.observations
    same = helper.act(observations) == owner.act(observations)
    for mask in masks:
        masked = add_clipped(states.space, observations, mask)
        fooling = np.mean(owner.act(masked) != owner.act(observations))
        assert fooling > 0.4
        assert fooling * np.mean((helper.act(masked) != owner.act(masked))[same]) > 0.1


def test_no_mask_passes_against_a_helper_that_is_the_owner(discrete, table):
    masks = make_masks(discrete.owner, [discrete.owner], table[1], LOOSE, Seed(0))
    assert (len(masks.values), masks.tries) == (0, 25)


def test_a_mask_is_applied_in_the_first_half_until_its_vote_is_settled(discrete, table):
    seen = []

    def suspect(observations):
        seen.append(observations[0, 0] > 5)
        return discrete.owner.act(observations)

    masks = Masks(np.full((1, 12), 10, np.float32), 1, 100)
    result = vote(discrete.owner, as_policy(suspect), masks, table[0], 20, 0.0, Seed(0))
    masked = np.flatnonzero(seen)
    assert len(masked) == 11 and masked[-1] == masked[0] + 10 < 50
    assert (result.agreements, result.votes, result.impact) == ([1.0], 1, 0.0)


def test_masks_picked_to_frame_an_innocent_win_the_vote_but_not_the_verdict(discrete, table):
    owner, innocent, states = discrete.owner, discrete.stranger(1), table[1]
    candidates = 3 * np.random.default_rng(0).choice([-1, 1], (200, 12)).astype(np.float32)
    observations = states.observations[:100]
    agreement = [
        np.mean(owner.act(observations + m) == innocent.act(observations + m)) for m in candidates
    ]
    masks = Masks(candidates[np.argsort(agreement)[-10:]], 200, 100)
    options = {"env": discrete.env, "alpha": 0.05}
    framing = replace(discrete.key, masks=masks)
    framed = rlaudit.verify(framing, innocent, **options)
    assert framed.flare.says_copy and framed.verdict == "no_finding"
    judged = rlaudit.verify(framing, innocent, digest=framing.digest, seed=3, **options)
    assert not (judged.flare and judged.flare.says_copy) and judged.verdict == "no_finding"


def test_a_helper_is_not_judged_by_the_masks_that_it_shaped(discrete):
    helper = discrete.stranger(1)
    key = rlaudit.fingerprint(
        discrete.owner, discrete.env, references=[helper], flare=LOOSE, seed=0
    )
    own, helped = (rlaudit.verify(key, x, env=discrete.env, alpha=0.2) for x in (key.owner, helper))
    assert own.flare.votes == 5
    assert helped.flare is None and "helped" in helped.flare_note


def test_convolutional_policies_from_stable_baselines3(tmp_path):
    def env():
        return Noise(Box(0, 255, (36, 36, 1), np.uint8), Discrete(3), length=500)

    for seed in (0, 1):
        size = {"features_extractor_kwargs": {"features_dim": 32}}
        PPO("CnnPolicy", env(), seed=seed, policy_kwargs=size).save(tmp_path / f"{seed}.zip")
    owner = rlaudit.load_policy(tmp_path / "0.zip")
    # An untrained network has one favourite action. Centring its outputs makes it choose.
    frames = np.random.default_rng(0).integers(256, size=(200, 1, 36, 36), dtype=np.uint8)
    owner.nodes[-1].tensors["bias"] -= owner.outputs(frames)[0].mean(dim=0)
    key = rlaudit.fingerprint(owner, env, flare=FlareSettings(tries=5), seed=0)
    assert rlaudit.verify(key, prune(owner, 0.02), env=env).verdict == "finding"
    assert rlaudit.verify(key, tmp_path / "1.zip", env=env).verdict == "no_finding"


@pytest.mark.slow
def test_mspacman_runs(monkeypatch):
    for module in (
        "worlds.states",
        "ownership.fingerprint.references",
        "ownership.fingerprint.flare",
    ):
        monkeypatch.setattr(f"rlaudit.{module}.LONGEST_EPISODE", 60)
    monkeypatch.setattr("rlaudit.worlds.states.ENOUGH_STEPS", 100)
    monkeypatch.setattr("rlaudit.ownership.fingerprint.imitators._IMAGE_IMITATORS", 3)
    size = {"features_extractor_kwargs": {"features_dim": 16}}
    game = open_environment("ALE/MsPacman-v5").make()
    owner = as_policy(PPO("CnnPolicy", game, seed=0, n_steps=64, policy_kwargs=size))
    flare = FlareSettings(fooling_rate=0, non_transferability=0, masks=2, window=5)
    monkeypatch.setattr("rlaudit.ownership.fingerprint.key_generation._MAX_SURROGATES", 1)
    key = rlaudit.fingerprint(owner, "ALE/MsPacman-v5", flare=flare, seed=0)
    result = rlaudit.verify(key, owner, alpha=0.3)
    assert (result.verdict, result.flare.votes) == ("finding", 2)


@pytest.mark.slow
@needs_pong
def test_on_pong_the_vote_tells_a_pruned_copy_from_a_held_out_agent():
    owner, helper, held_out = (rlaudit.load_policy(PONG / f"{n}.pt") for n in ("ppo", "a2c", "dqn"))
    environment = environment_for(owner, "ALE/Pong-v5")
    frames = np.concatenate(
        [e.observations for e in play(owner, environment, [0, 1], max_steps=300)]
    )
    states = States(environment.observation_space, frames, np.array([300, 300]), np.zeros(2))
    masks = make_masks(owner, [helper], states, FlareSettings(masks=5), Seed(0))
    votes = [
        votes_of(
            masked_play(owner, x, masks, environment, 40, range(5), Seed(1), finish_episodes=False)[
                0
            ]
        )
        for x in (prune(owner, 0.25), held_out)
    ]
    assert votes[0] >= 4 and votes[1] <= 2
