# ruff: noqa: F403
from tests.worker.test_steps import *
