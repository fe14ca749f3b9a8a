import payloads
import pytest


@pytest.fixture(scope="session")
def sound():
    return payloads.sound_files()
