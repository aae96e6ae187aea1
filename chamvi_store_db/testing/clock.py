"""A clock for tests."""

import threading
from datetime import UTC, datetime, timedelta

from chamvi_store_db import limits

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class ManualClock:
    """Stands still until it is advanced."""

    def __init__(self, start: datetime = EPOCH) -> None:
        self._now = limits.moment(start, "start")
        self._lock = threading.Lock()

    def now(self) -> datetime:
        return self._now

    def advance(self, delta: timedelta) -> None:
        with self._lock:
            self._now += limits.instance(delta, timedelta, "delta")
