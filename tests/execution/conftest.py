import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of this test's own; gives the folder of its entries."""
    monkeypatch.setenv("RLAUDIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "format-1"
