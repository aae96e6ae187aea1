"""Where the store gets the time, which its statements take as a parameter."""

from datetime import UTC, datetime
from typing import Protocol

from chamvi_store_db.errors import invalid


class Clock(Protocol):
    def now(self) -> datetime:
        """The current time, timezone-aware."""


class SystemClock:
    def now(self) -> datetime:
        return datetime.now(UTC)


system_clock: Clock = SystemClock()


def check_clock(clock: Clock) -> Clock:
    if not callable(getattr(clock, "now", None)):
        raise invalid("clock", "must have a now() method that returns an aware datetime")
    return clock
