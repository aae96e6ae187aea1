import pytest

from tests.worker.conftest import engines, new_rig, on_loop, rig  # noqa: F401


@pytest.fixture
def face():
    return "async"
