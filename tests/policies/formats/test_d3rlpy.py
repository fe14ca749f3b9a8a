"""d3rlpy wrote each file and its actions: see `d3rlpy/write.py`."""

import json
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from support import Noise, box

import rlaudit
from rlaudit import InputError, load_policy, save_policy
from rlaudit.policies.edits import prune
from rlaudit.policies.live import with_spaces

FILES = Path(__file__).parent / "d3rlpy"
EXPECTED = dict(np.load(FILES / "expected.npz"))
NAMES = sorted(path.stem for path in FILES.glob("*.d3") if path.stem != "bear")


def assert_as_d3rlpy(policy, name):
    actions = policy.act(EXPECTED[f"{name}.observations"])
    assert actions.shape == EXPECTED[f"{name}.actions"].shape
    np.testing.assert_allclose(actions, EXPECTED[f"{name}.actions"], atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_actions_equal_the_librarys_from_its_file_and_from_ours(name, tmp_path):
    save_policy(FILES / f"{name}.d3", tmp_path / "ours")
    for path in (FILES / f"{name}.d3", tmp_path / "ours"):
        assert_as_d3rlpy(load_policy(path), name)


def test_weights_without_their_configuration_ask_for_it(cli):
    status, _, error = cli("inspect", FILES / "cql.pt")
    assert status == 2 and "--config" in error and "params.json" in error
    for config in ("params.json", "cql.d3"):
        assert_as_d3rlpy(load_policy(FILES / "cql.pt", config=FILES / config), "cql")


def test_another_runs_configuration_is_refused(tmp_path):
    params = json.loads((FILES / "params.json").read_text())
    params["config"]["params"]["actor_encoder_factory"]["params"]["hidden_units"] = [256, 256]
    (tmp_path / "params.json").write_text(json.dumps(params))
    for config in (tmp_path / "params.json", FILES / "dqn.d3"):
        with pytest.raises(InputError, match="does not fit"):
            load_policy(FILES / "cql.pt", config=config)


def test_the_datas_range_of_actions_is_kept_inside_wider_bounds():
    wide = Box(-2, 2, (2,))
    assert_as_d3rlpy(with_spaces(load_policy(FILES / "cql.d3"), box(3), wide), "cql")
    assert rlaudit.evaluate(FILES / "cql.d3", lambda: Noise(box(3), wide)).mean_return == 20


def test_a_continuous_policy_never_passes_for_logits():
    with pytest.raises(InputError, match="acts with 2 values"):
        rlaudit.evaluate(FILES / "sac.d3", lambda: Noise(box(3), Discrete(2)))


def test_random_actions_are_said_to_be_fixed_or_are_refused():
    assert "fixed" in load_policy(FILES / "bcq.d3").origin.warnings[0]
    with pytest.raises(InputError, match="at random"):
        load_policy(FILES / "bear.d3")


def test_pruning_reaches_the_weights_inside_an_ensemble():
    policy = prune(load_policy(FILES / "dqn_qr.d3"), 0.5)
    inner = [node.tensors["weight"] for node in policy.nodes if node.tensors]
    assert policy.nodes[-2].op == "concat" and all((weight == 0).any() for weight in inner)
