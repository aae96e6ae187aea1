"""`store.runs`."""

from abc import ABC, abstractmethod
from datetime import datetime, timedelta
from typing import NamedTuple, Unpack

from chamvi_store_db import limits
from chamvi_store_db.errors import RunNotFoundError
from chamvi_store_db.protocols import RunRepository, Statuses
from chamvi_store_db.records.data import Page
from chamvi_store_db.records.runs import ACTIVE, Order, Run, RunChanges
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change, Condition, passes, refusal
from chamvi_store_db.rows.runs import STATUSES, RunColumns, RunRow, run_columns, run_row, to_run


class RunQuery(NamedTuple):
    equal: dict[str, str | None]
    """Columns and the values that they must have. `None` matches nothing."""
    statuses: tuple[str, ...]
    descending: bool
    limit: int
    offset: int = 0
    after: tuple[datetime, str] | None = None


class RunTable(ABC):
    """Inserts, reads and changes runs. `runs` and `queue` each hold one."""

    @abstractmethod
    def insert(self, row: RunRow) -> bool:
        """Whether the run is new. Raises `unknown_scope()`, with nothing written."""

    @abstractmethod
    def get(self, id: str | None) -> RunRow | None: ...

    @abstractmethod
    def change(self, id: str | None, change: Change, *, whole: bool = True) -> RunRow | None:
        """The changed run, or `None` if it is unknown, fails the guard or would get an unknown scope.

        Unless `whole`, the row may hold only its id.
        """

    def get_or_fail(self, id: str) -> RunRow:
        if (row := self.get(run_id(id))) is None:
            raise RunNotFoundError(id)
        return row


def run_id(id: object) -> str | None:
    return limits.lookup(id, "id", limits.ID)


def _statuses(given: object, field: str) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else limits.several(given, field)
    chosen = {limits.choice(name, field, STATUSES) for name in names}
    return tuple(status for status in STATUSES if status in chosen)


def _query(agent: object, status: object, key: object, order: object, limit: int) -> RunQuery:
    equal = {}
    if agent is not None:
        equal["agent"] = limits.lookup(agent, "agent", limits.AGENT)
    if key is not None:
        equal["concurrency_key"] = limits.lookup(key, "concurrency_key", limits.NAME)
    statuses = STATUSES if status is None else _statuses(status, "status")
    return RunQuery(equal, statuses, limits.choice(order, "order", ("asc", "desc")) == "desc", limit)


class Runs(Repository, RunRepository):
    _runs: RunTable

    def insert(self, run: Run) -> bool:
        """Stores every field as given. `False`, keeping the stored run, if the id exists."""
        return self._runs.insert(run_row(run))

    def find_one(self, id: str) -> Run | None:
        row = self._runs.get(run_id(id))
        return None if row is None else to_run(row)

    def update(
        self,
        id: str,
        /,
        *,
        expect_status: Statuses | None = None,
        expect_owner: str | None = None,
        **changes: Unpack[RunChanges],
    ) -> Run:
        """Sets the given fields, atomically with the guards. `None` clears an optional field.

        An owner whose claim has run out still passes `expect_owner`, until someone else claims the run.
        """
        columns = run_columns(changes if "updated_at" in changes else {**changes, "updated_at": self._now()})
        moved = "agent" in columns or "concurrency_key" in columns
        if moved or "status" in columns:
            columns["in_backlog"] = False
            if moved or columns["status"] not in ACTIVE:
                columns["holds_key"] = False
        guard: tuple[Condition, ...] = ()
        if expect_status is not None:
            guard += (("status", "in", _statuses(expect_status, "expect_status")),)
        if expect_owner is not None:
            guard += (("claim_owner", "is", limits.lookup(expect_owner, "expect_owner", limits.NAME)),)
        if row := self._runs.change(run_id(id), Change(guard, columns)):
            if row["status"] != "running":
                self._hints.let_go(id)
            return to_run(row)
        row = self._runs.get_or_fail(id)
        if columns.get("conversation_scope_id") and passes(row, guard):
            raise unknown_scope()
        raise refusal(id, guard, row) if guard else RunNotFoundError(id)

    def find(
        self,
        *,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: str | None = None,
        limit: int | None = None,
        offset: int = 0,
        order: Order = "asc",
    ) -> Page[Run]:
        """A page by `created_at`, then id. Counting `total` visits every match; `find_after` does not."""
        query = _query(agent, status, concurrency_key, order, limits.page_size(limit))
        found, total = self._page(query._replace(offset=limits.integer(offset, "offset", limits.INT64)))
        return Page([to_run(row) for row in found], total)

    def find_after(
        self,
        after: Run | None,
        *,
        limit: int,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: str | None = None,
        order: Order = "asc",
    ) -> list[Run]:
        """The page that follows the run `after`, or the first page. Its cost does not grow with the table."""
        query = _query(agent, status, concurrency_key, order, limits.integer(limit, "limit", limits.INT64))
        if after is not None:
            limits.instance(after, Run, "after")
            created_at = limits.moment(after.created_at, "after.created_at")
            query = query._replace(after=(created_at, limits.identifier(after.id, "after.id", limits.ID)))
        return [to_run(row) for row in self._list(query)]

    def claim(self, id: str, owner: str, ttl: timedelta) -> bool:
        """Wins if the run has no live claim, not even by `owner`. The status plays no part."""
        now = self._now()
        columns: RunColumns = {
            "claim_owner": limits.identifier(owner, "owner", limits.NAME),
            "claim_expires_at": limits.deadline(now, ttl, "ttl"),
        }
        change = Change((("claim_expires_at", "unset or by", now),), columns)
        return self._runs.change(run_id(id), change, whole=False) is not None

    def renew_claim(self, id: str, owner: str, ttl: timedelta) -> bool:
        """Moves the expiry of `owner`'s live claim to now + `ttl`."""
        now = self._now()
        guard: tuple[Condition, ...] = (
            ("claim_owner", "is", limits.identifier(owner, "owner", limits.NAME)),
            ("claim_expires_at", "after", now),
        )
        change = Change(guard, {"claim_expires_at": limits.deadline(now, ttl, "ttl")})
        return self._runs.change(run_id(id), change, whole=False) is not None

    @abstractmethod
    def _list(self, query: RunQuery) -> list[RunRow]: ...

    @abstractmethod
    def _page(self, query: RunQuery) -> tuple[list[RunRow], int]: ...
