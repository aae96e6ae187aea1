# ruff: noqa: F403
import pytest

from tests.postgres.test_stream_races import *


@pytest.fixture(autouse=True)
def waiters_on_any_node(monkeypatch):
    monkeypatch.setattr("tests.postgres.test_stream_races.WAITING", "SELECT 1 FROM citus_lock_waits")
