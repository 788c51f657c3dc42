import logging
import os

import hypothesis
import pytest

from agent.config.loader import load_settings

# Property tests are seeded, and have no deadline.
hypothesis.settings.register_profile(
    "tests", derandomize=True, deadline=None, database=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("tests")


@pytest.fixture(scope="session", autouse=True)
def _session_environment(tmp_path_factory):
    """No test sees the user's settings or state. The cache is shared, so that the bundle is built once."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("NARRATOR_") and name != "NARRATOR_CACHE_DIR"]:
            patch.delenv(name)
        patch.setenv("NARRATOR_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        patch.setenv("NARRATOR_UPGRADE__ENABLED", "false")
        yield


@pytest.fixture(autouse=True)
def state_dir(tmp_path_factory, monkeypatch):
    """This test's own state directory, which does not exist yet."""
    path = tmp_path_factory.mktemp("home") / "state"
    monkeypatch.setenv("NARRATOR_STATE_DIR", str(path))
    return path


@pytest.fixture(scope="session")
def narrator(_session_environment, tmp_path_factory):
    """The real model with the default vocabulary."""
    from agent.model.narrator import Narrator

    return Narrator.load(load_settings(state_dir=tmp_path_factory.mktemp("state")))


@pytest.fixture
def fake_narrator(monkeypatch):
    """Replaces the pipeline's model with a FakeNarrator."""
    from tests.support.fakes import FakeNarrator

    fake = FakeNarrator()
    monkeypatch.setattr("agent.runtime.inference.load_narrator", lambda settings: fake)
    monkeypatch.setattr("agent.runtime.inference.load_activity_scorer", lambda settings, narrator: None)
    yield fake
    fake.encode_allowed.set()


@pytest.fixture
def sink():
    from tests.support.fakes import RecordingSink

    recording_sink = RecordingSink()
    yield recording_sink
    recording_sink.write_allowed.set()


@pytest.fixture
def broker(tmp_path):
    from tests.support.mosquitto import Mosquitto

    with Mosquitto(tmp_path) as server:
        yield server


@pytest.fixture
def subscriber(broker):
    from tests.support.mosquitto import Subscriber

    with Subscriber(broker) as client:
        yield client


@pytest.fixture(autouse=True)
def _restore_log_handlers():
    """A command called in this process would leave a handler on a captured stream that is then closed."""
    root = logging.getLogger()
    original_handlers = set(root.handlers)
    yield
    for handler in set(root.handlers) - original_handlers:
        root.removeHandler(handler)
