"""Keeps claims quick while an old snapshot, such as that of `pg_dump`, stops the index from being cleaned.

The front of each lane then fills with the dead entries of every run claimed since, and a claim reads them
all. For as long as it does, this process goes on from where it last found work, and scans in full once a
second. A run that comes due elsewhere, such as at a higher priority, can wait for that scan.
"""

import time
from typing import Any, Final

from sqlalchemy import Text, bindparam, func, select

from chamvi_store_db.database.execution.commands import Tuples
from chamvi_store_db.database.execution.executor import Executor, Params
from chamvi_store_db.database.execution.statements import Statement, qualified, read
from chamvi_store_db.database.queue.claim import PLACE
from chamvi_store_db.rows.times import utc

_INTERVAL: Final = 1.0
_SUSPECT_SECONDS: Final = 0.002
"""A slower scan has the next one measured. Only the measure decides, so load changes no order."""
_CLOGGED_ENTRIES: Final = 2000
_MOST_LANES: Final = 64
_ENTRIES_READ: Final = read(
    lambda: select(
        func.pg_stat_get_xact_tuples_returned(func.to_regclass(bindparam("index", type_=Text))).label(
            "entries"
        )
    )
)

Agents = tuple[str, ...] | None


class Shortcut:
    def __init__(self, executor: Executor) -> None:
        self._meter = _ENTRIES_READ, {"index": qualified(executor.schema, "ix_chamvi_runs_due")}
        self.is_needed = self._is_suspect = False
        self._scanned_at: dict[Agents, float] = {}
        self._places: dict[Agents, dict[tuple[Any, ...], tuple[Any, ...]]] = {}

    def lanes(self, agents: list[str] | None) -> Params:
        """The parameters of a claim from the remembered places, or none if a full scan is due."""
        if (
            not self.is_needed
            or time.monotonic() - self._scanned_at.get(_key(agents), -_INTERVAL) >= _INTERVAL
        ):
            return {}
        places = list(self._places.get(_key(agents), {}).values())
        return {f"lane_{name}": [place[n] for place in places] for n, name in enumerate(PLACE)}

    def knows_all(self, agents: list[str] | None, news_at: float) -> bool:
        """Whether nothing is known to have happened since the last full scan."""
        return news_at < self._scanned_at.get(_key(agents), float("-inf"))

    def full_scan(
        self, executor: Executor, agents: list[str] | None, calls: list[tuple[Statement[Any], Params]]
    ) -> Tuples:
        """The result of the last call."""
        start = time.monotonic()
        if self._is_suspect or self.is_needed:
            before, *_, rows, after = executor.run_together(self._meter, *calls, self._meter)
            self.is_needed = (after[0][0] or 0) - (before[0][0] or 0) > _CLOGGED_ENTRIES + 10 * len(rows)
        else:
            rows = executor.run_together(*calls)[-1]
        self._is_suspect = time.monotonic() - start > _SUSPECT_SECONDS + 0.0001 * len(rows)
        if self.is_needed:
            self._scanned_at[_key(agents)] = start
            # Claims do not move a timed lane's place past the leases of the runs that have ended.
            places = self._places.get(_key(agents), {})
            self._places[_key(agents)] = {
                lane: place for lane, place in list(places.items())[-_MOST_LANES:] if not lane[2]
            }
        elif self._scanned_at:
            self._scanned_at, self._places = {}, {}
        return rows

    def advance(self, agents: list[str] | None, taken: list[Any]) -> None:
        for row in taken if self.is_needed else ():
            place = tuple(utc(row[name]) if name == "due_at" else row[name] for name in PLACE)
            self._places.setdefault(_key(agents), {})[place[:3]] = place


def _key(agents: list[str] | None) -> Agents:
    return None if agents is None else tuple(agents)
