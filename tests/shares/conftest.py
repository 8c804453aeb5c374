import pytest

from tests.support.shares import SECRET


@pytest.fixture(autouse=True)
def secret(nothing_crashes_in_the_background, monkeypatch):
    monkeypatch.setenv("PARTYWALL_SECRET", SECRET.decode())
