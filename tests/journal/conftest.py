import pytest

from tests.support.journal import FakeClock, open_writer


@pytest.fixture
def clock(monkeypatch):
    return FakeClock(monkeypatch)


@pytest.fixture
def writer(state_dir, clock):
    with open_writer(state_dir) as journal_writer:
        yield journal_writer
