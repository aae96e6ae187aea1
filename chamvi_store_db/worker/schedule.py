"""Cron schedules, and the hourly purge."""

import uuid
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from typing import Any, Final
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from chamvi_store_db import limits
from chamvi_store_db.errors import invalid
from chamvi_store_db.worker.results import digest
from chamvi_store_db.worker.runtime import Runtime

STATE: Final = "chamvi.cron"
"""The agent in `store.state` under which the fleet keeps how far each schedule has got."""
_PURGE_EVERY: Final = timedelta(hours=1)
_NEVER: Final = datetime.max.replace(tzinfo=UTC)
_LOOKS_BACK: Final = (timedelta(hours=1), timedelta(days=2), timedelta(days=40))


class Schedule:
    def __init__(self, cron: str, timezone: str) -> None:
        fields = limits.text(cron, "cron").split()
        if len(fields) != 5:
            raise invalid("cron", 'must have five fields, such as "30 2 * * *" for 02:30 each day')
        self._cron = " ".join(fields)
        self.text = f"{self._cron} {limits.text(timezone, 'timezone')}"
        try:
            self._zone = UTC if timezone == "UTC" else ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise invalid("timezone", 'must name a time zone, such as "Europe/Berlin"') from None
        try:
            if self.after(datetime.now(UTC)) == _NEVER:
                raise invalid("cron", "names a day that never comes")
        except CronSimError as error:
            raise invalid("cron", f"cannot be read: {error}") from None

    def after(self, moment: datetime) -> datetime:
        return next(self._ticks(moment), _NEVER)

    def latest(self, since: datetime, now: datetime) -> datetime | None:
        """The last tick after `since` that has come. It looks nearby first, since downtime can be long."""
        for start in (*(now - span for span in _LOOKS_BACK if span < now - since), since):
            if ticks := list(takewhile(lambda tick: tick <= now, self._ticks(start))):
                return ticks[-1]
        return None

    def payload(self, tick: datetime) -> str:
        return tick.astimezone(self._zone).isoformat()

    def _ticks(self, moment: datetime) -> Iterator[datetime]:
        """In an hour that the clock repeats, the library can give a time that has passed."""
        ticks = (tick.astimezone(UTC) for tick in CronSim(self._cron, moment.astimezone(self._zone)))
        return (tick for tick in ticks if tick > moment)


class Chores:
    """What a worker does by the store's clock. Each part may be repeated, by any number of workers."""

    def __init__(self, store: Any, runtime: Runtime) -> None:
        self._store = store
        self._result = runtime.result
        self._since: dict[str, datetime] = {}
        """For each agent that has been seen to, the time up to which its ticks have started their runs."""
        self._next: dict[str, datetime] = {}
        self._next_purge: datetime | None = None

    async def tick(self, schedules: Mapping[str, Schedule | None]) -> None:
        now = self._store.clock.now()
        if not (due := [agent for agent in schedules if self._next.get(agent, now) <= now]):
            return
        states = await self._result(self._store.state.find_many(STATE, due))
        for agent in due:
            if schedule := schedules[agent]:
                await self._catch_up(agent, schedule, states.get(agent))
                continue
            if agent in states:
                await self._result(self._store.state.delete(STATE, agent))
            self._next[agent] = _NEVER

    async def purge(self) -> None:
        now = self._store.clock.now()
        if self._next_purge is None or self._next_purge <= now:
            await self._result(self._store.purge_expired())
            self._next_purge = now + _PURGE_EVERY

    async def _catch_up(self, agent: str, schedule: Schedule, state: dict[str, str] | None) -> None:
        # A worker also remembers for itself: during a deploy, two schedules overwrite each other's state.
        now = self._store.clock.now()
        known = [self._since[agent]] if agent in self._since else []
        if state and state["schedule"] == schedule.text:
            known.append(datetime.fromisoformat(state["since"]))
        since = max(known, default=now)
        if tick := schedule.latest(since, now):
            id = uuid.UUID(digest(STATE, agent, tick.isoformat(), size=16))
            await self._result(self._store.queue.submit(agent, schedule.payload(tick), id=id))
            since = tick
        if tick or not known:
            await self._result(
                self._store.state.set(STATE, agent, {"schedule": schedule.text, "since": since})
            )
        self._since[agent], self._next[agent] = since, schedule.after(since)
