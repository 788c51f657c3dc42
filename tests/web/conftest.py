import pytest

from tests.support.browser import launch_chromium
from tests.support.fake_control import FakeControl, serve_test_app


@pytest.fixture
def control():
    return FakeControl()


@pytest.fixture
async def client(control, state_dir):
    async with serve_test_app(control, state_dir) as (client, _):
        yield client


@pytest.fixture
async def page(tmp_path):
    async with launch_chromium(tmp_path / "profile") as page:
        yield page
