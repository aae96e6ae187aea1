"""For tests: a clock that stands still, a throwaway PostgreSQL, and the contract suite."""

from importlib import import_module
from typing import TYPE_CHECKING

from chamvi_store_db.testing.clock import ManualClock

if TYPE_CHECKING:
    from chamvi_store_db.testing.contract.suite import SerialStoreContract, StoreContract
else:

    def __getattr__(name):
        # The suite needs pytest, which the clock's users may not have.
        if name in __all__:
            return getattr(import_module("chamvi_store_db.testing.contract.suite"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["ManualClock", "SerialStoreContract", "StoreContract"]
