import numpy as np
import pytest
import torch

import rlaudit
from rlaudit.core.errors import as_input_error

ALLOCATIONS = {"NumPy": lambda: np.empty(2**60, "u1"), "PyTorch": lambda: torch.empty(2**58)}


@pytest.mark.parametrize("library", ALLOCATIONS)
def test_too_little_memory_is_not_blamed_on_the_file(library):
    with (
        pytest.raises(rlaudit.InputError, match="out of memory"),
        as_input_error("It is damaged", ""),
    ):
        ALLOCATIONS[library]()


@pytest.mark.parametrize("library", ALLOCATIONS)
def test_too_little_memory_is_not_called_a_fault_in_rlaudit(cli, monkeypatch, library):
    monkeypatch.setattr("rlaudit.safety.audit.check", lambda *_, **__: ALLOCATIONS[library]())
    status, _, error = cli("check", ".")
    assert status == 2 and "out of memory" in error


def test_an_old_gymnasium_is_named_with_its_version(cli, monkeypatch):
    monkeypatch.setattr("rlaudit.core.dependencies.version", lambda _: "1.0.0")
    status, _, error = cli("inspect", "model.zip")
    assert status == 2 and "Gymnasium 1.2.2 or later, but 1.0.0" in error
    with pytest.raises(rlaudit.InputError, match="pip install"):
        rlaudit.load_policy("model.zip")
