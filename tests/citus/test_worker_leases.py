# ruff: noqa: F403
from tests.worker.test_leases import *

del test_the_worker_outlives_cut_connections  # noqa: F821  its proxy goes to the throwaway server
