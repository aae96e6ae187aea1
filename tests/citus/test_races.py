# ruff: noqa: F403
from tests.postgres.test_races import *

del database_url  # noqa: F821  Citus would not pass its lock timeout on
