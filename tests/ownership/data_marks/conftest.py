from types import SimpleNamespace

import numpy as np
import pytest
from demonstrations import demonstrations

import rlaudit
from rlaudit.ownership.marks.key import fixed_secret


@pytest.fixture(autouse=True)
def repeatable_keys():
    with fixed_secret("data"):
        yield


@pytest.fixture(scope="session")
def sold(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sold")
    arrays = demonstrations(30)
    np.savez(folder / "data.npz", **arrays)
    with fixed_secret("sold"):
        result = rlaudit.mark(folder / "data.npz", licensees=["acme", "bolt"], out=folder / "out")
    copies = {name: dict(np.load(folder / "out" / f"{name}.npz")) for name in ("acme", "bolt")}
    return SimpleNamespace(
        data=folder / "data.npz",
        out=folder / "out",
        arrays=arrays,
        copies=copies,
        result=result,
        trace=lambda suspect, **more: rlaudit.trace(
            folder / "out", suspect, **{"data": folder / "data.npz"} | more
        ),
    )
