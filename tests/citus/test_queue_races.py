# ruff: noqa: F403
from tests.postgres.test_queue_races import *
