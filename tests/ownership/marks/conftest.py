from types import SimpleNamespace

import numpy as np
import pytest
from support import box, random_network

import rlaudit
from rlaudit.ownership.marks.key import fixed_secret
from rlaudit.policies.edits import with_weights


@pytest.fixture(autouse=True)
def repeatable_keys():
    """With fresh secrets, each innocent suspect would be named in a share alpha of the runs."""
    with fixed_secret("tests"):
        yield


@pytest.fixture(scope="package")
def licensed(tmp_path_factory):
    """An untrained robot with six actions, watermarked at full strength for four licensees."""
    folder = tmp_path_factory.mktemp("licensed")
    network = random_network(box(12, bound=50), box(6, bound=50), seed=1, hidden=(48, 48))
    rlaudit.save_policy(with_weights(network, lambda w: w, "saved"), folder / "owner.safetensors")
    states = np.random.default_rng(0).normal(size=(1500, 12)).astype(np.float32)
    np.save(folder / "states.npy", states)
    names, out = ["acme", "bolt", "cog", "dyno"], folder / "out"
    owner = rlaudit.load_policy(folder / "owner.safetensors")
    with fixed_secret("licensed"):
        marks = rlaudit.mark(
            owner, states=states, licensees=names, out=out, slots=50, strength=0.05, unchecked=True
        )
    copies = {name: rlaudit.load_policy(out / f"{name}.safetensors") for name in names}
    return SimpleNamespace(
        folder=folder, key=out / "marks.key", owner=owner, states=states, marks=marks, copies=copies
    )
