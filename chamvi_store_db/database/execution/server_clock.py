"""The host's clock, corrected by its offset from the database server's, so that all hosts agree."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from time import monotonic
from typing import Final

from sqlalchemy.util.concurrency import in_greenlet

from chamvi_store_db.clock import system_clock

_MEASURE_EVERY: Final = 10.0
_PRECISE: Final = 0.05
"""After an answer that took longer, the next round trip measures again."""
_JUMP: Final = timedelta(seconds=1)
_TICK: Final = timedelta(microseconds=1)


class Offset:
    """Measured in passing, by round trips that calls make anyway."""

    def __init__(self) -> None:
        self._offset = timedelta()
        self._measured: tuple[datetime, float] | None = None
        """When, by the host's clock and by one that nobody can set."""
        self._due = 0.0
        self._latest = datetime.min.replace(tzinfo=UTC)

    def is_due(self) -> bool:
        return monotonic() >= self._due

    def note(self, asked: float, server_time: datetime) -> None:
        """The server read its clock between `asked` and now. An offset that fits this is left as it is."""
        self._measured = host_time, answered = system_clock.now(), monotonic()
        least = server_time - host_time
        self._offset = min(max(self._offset, least), least + timedelta(seconds=answered - asked))
        if answered - asked < _PRECISE:
            self._due = answered + _MEASURE_EVERY

    def is_known(self, host_time: datetime) -> bool:
        """False at first, and after the host's clock was set or the host has slept."""
        if self._measured is not None:
            then, steady = self._measured
            if abs((host_time - then).total_seconds() - (monotonic() - steady)) < 1:
                return True
        self._due = 0.0
        return False

    def corrected(self, host_time: datetime) -> datetime:
        now = host_time + self._offset
        if now <= self._latest and self._latest - now < _JUMP:  # a small correction never turns time back
            now = self._latest + _TICK
        self._latest = now
        return now


class ServerClock:
    def __init__(self, offset: Offset, round_trip: Callable[[], object], *, is_async: bool) -> None:
        self._offset = offset
        self._round_trip = round_trip
        self._is_async = is_async

    def now(self) -> datetime:
        """Asks the server if the offset is unknown. On an event loop, only a call of the store does."""
        offset = self._offset
        host_time = system_clock.now()
        if not offset.is_known(host_time) and (not self._is_async or in_greenlet()):
            self._round_trip()
            host_time = system_clock.now()
        return offset.corrected(host_time)
