"""For tests: a clock that stands still, a throwaway PostgreSQL, and the contract suite."""

from chamvi_store_db.testing.clock import ManualClock

__all__ = ["ManualClock"]
