"""Dictionary observations, from the environment to the audits."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from stable_baselines3 import PPO
from support import Noise, box, random_network

import rlaudit
from rlaudit import InputError
from rlaudit.policies.edits import prune
from rlaudit.policies.loading import as_policy
from rlaudit.policies.spaces import supported

PARTS = Dict([("state", box(8)), ("door", Discrete(3)), ("goal", box(2, 2))])
ACTIONS = box(3, bound=9)


def env():
    return Noise(PARTS, ACTIONS, 100)


def model(seed):
    return PPO("MultiInputPolicy", env(), seed=seed, policy_kwargs={"net_arch": [32]})


def test_a_key_finds_a_copy_as_a_file_and_as_code_that_takes_dictionaries(tmp_path):
    owner = model(0)
    owner.save(tmp_path / "owner.zip")
    rlaudit.fingerprint(tmp_path / "owner.zip", env, seed=0).save(tmp_path / "key")

    def code(seen):
        assert set(seen["door"]) <= {0, 1, 2} and seen["goal"].shape[1:] == (2, 2)
        return owner.predict(seen, deterministic=True)[0]

    results = [rlaudit.verify(tmp_path / "key", x, alpha=0.1) for x in (owner, code, model(1))]
    assert [result.verdict for result in results] == ["finding", "finding", "no_finding"]
    assert results[1].comparisons[0].score == pytest.approx(1, abs=0.01)


def test_a_batch_is_a_dictionary_of_arrays_or_a_list_of_dictionaries():
    policy, rows = as_policy(model(0)), [PARTS.sample() for _ in range(4)]
    columns = {key: np.array([row[key] for row in rows]) for key in PARTS}
    np.testing.assert_array_equal(policy.act(rows), policy.act(columns))
    for wrong, message in (
        ({"state": columns["state"]}, "door, goal, state are needed"),
        (rows[0], "Put the batch first"),
        (columns | {"goal": np.full((4, 2, 2), np.nan)}, "not finite"),
    ):
        with pytest.raises(InputError, match=message):
            policy.act(wrong)


def test_an_image_comes_back_as_the_environment_gave_it():
    space = Dict(view=Box(0, 255, (5, 6, 3), np.uint8), door=Discrete(3, start=-1))
    joined, row = supported(space, "", dictionary=True), space.sample()
    back = joined.split(joined.join({key: [value] for key, value in row.items()}))
    assert all(np.array_equal(back[key][0], row[key]) for key in row)


def test_the_same_size_under_other_keys_does_not_fit():
    renamed = Dict(state=box(8), door=Discrete(3), aim=box(2, 2))
    for policy, space in (
        (model(0), renamed),
        (model(0), box(13)),
        (random_network(box(13), ACTIONS, 0), PARTS),
    ):
        with pytest.raises(InputError, match=r"observes .*, but .* gives"):
            rlaudit.evaluate(policy, lambda: Noise(space, ACTIONS))  # noqa: B023


@pytest.mark.parametrize(
    "space, message",
    [
        (Dict(door=Discrete(3)), "no room for probes.*rlaudit lineage"),
        (Dict(inner=Dict(a=box(2))), "under 'inner' is a Dict"),
        (Tuple([box(2)]), "is a Tuple"),
    ],
)
def test_an_audit_that_cannot_apply_says_so(space, message):
    with pytest.raises(InputError, match=message):
        rlaudit.fingerprint(
            lambda seen: np.zeros((len(seen["door"]), 3)), lambda: Noise(space, ACTIONS)
        )


@pytest.mark.slow
@pytest.mark.parametrize("actions", [ACTIONS, Discrete(3)])
def test_a_large_dictionary_with_an_image_gets_probes(actions, monkeypatch):
    monkeypatch.setattr("rlaudit.worlds.states.ENOUGH_STEPS", 100)
    space = Dict(view=Box(0, 255, (20, 20, 3), np.uint8), state=box(8))
    owner, stranger = (random_network(box(1208), actions, seed) for seed in (0, 1))

    def code(network):
        def act(parts):
            assert parts["view"].dtype == np.uint8
            view = parts["view"].reshape(-1, 1200) / 128 - 1
            return network.act(np.c_[parts["state"], view])

        return act

    key = rlaudit.fingerprint(code(owner), lambda: Noise(space, actions), seed=0)
    same, pruned, other = (
        rlaudit.verify(key, code(x), alpha=0.1) for x in (owner, prune(owner, 0.1), stranger)
    )
    assert same.verdict == "finding"
    # The probes tell these two apart. The checks then withhold both verdicts, since the owner is
    # code and this environment has no task at which the other could be seen to succeed.
    assert pruned.comparisons[0].score > pruned.comparisons[0].bar > other.comparisons[0].score
    assert "shared_seed" in pruned.summary and other.verdict == "inconclusive"
