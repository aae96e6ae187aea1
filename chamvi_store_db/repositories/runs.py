"""`store.runs`."""

from abc import abstractmethod
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Final, NamedTuple, Unpack

from chamvi_store_db import limits
from chamvi_store_db.errors import RepositoryNotFoundError
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import RunRepository, Statuses
from chamvi_store_db.records.data import Page
from chamvi_store_db.records.runs import Order, Run, RunChanges
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.run_table import RunTable, lookup_id, not_found
from chamvi_store_db.rows.guards import Change, Guard, refusal
from chamvi_store_db.rows.run_references import label_digests
from chamvi_store_db.rows.runs import STATUSES, RunColumns, RunRow, run_columns, run_row, to_run

_PLACING: Final = frozenset({"status", "agent", "concurrency_key", "available_at"})
"""The fields that decide a run's place in its key's line."""


class RunQuery(NamedTuple):
    equal: dict[str, str | None]
    """Columns and the values that they must have. `None` matches nothing."""
    statuses: tuple[str, ...]
    labels: list[bytes] | None
    since: datetime | None
    before: datetime | None
    descending: bool
    limit: int = 0
    offset: int = 0
    after: tuple[datetime, str] | None = None


def statuses(given: object, field: str) -> tuple[str, ...]:
    names = [given] if isinstance(given, str) else limits.several(given, field)
    chosen = {limits.choice(name, field, STATUSES) for name in names}
    return tuple(status for status in STATUSES if status in chosen)


def _query(
    agent: object,
    status: object,
    key: object,
    labels: object,
    parent: object,
    since: object,
    before: object,
    order: object,
) -> RunQuery:
    equal = {}
    if agent is not None:
        equal["agent"] = limits.lookup(agent, "agent", limits.AGENT)
    if key is not None:
        equal["concurrency_key"] = limits.lookup(key, "concurrency_key", limits.NAME)
    if parent is not None:
        equal["parent_id"] = lookup_id(parent, "parent")
    return RunQuery(
        equal,
        STATUSES if status is None else statuses(status, "status"),
        None if labels is None else label_digests(labels),
        limits.optional_moment(since, "since"),
        limits.optional_moment(before, "before"),
        limits.choice(order, "order", ("asc", "desc")) == "desc",
    )


class Runs(Repository, RunRepository):
    _runs: RunTable

    def insert(self, run: Run) -> bool:
        """Stores every field as given. `False`, keeping the stored run, if the id exists."""
        return self._runs.insert(run_row(run, self._now()))

    def find_one(self, id: Id) -> Run | None:
        row = self._runs.get(lookup_id(id))
        return None if row is None else to_run(row)

    def find_one_or_fail(self, id: Id) -> Run:
        return super().find_one_or_fail(limits.spelling(id, "id"))

    def update(
        self,
        id: Id,
        /,
        *,
        expect_status: Statuses | None = None,
        expect_owner: Id | None = None,
        **changes: Unpack[RunChanges],
    ) -> Run:
        """Sets the given fields, atomically with the guards. `None` clears an optional field.

        An owner whose claim has run out still passes `expect_owner`, until someone else claims the run.
        """
        now = self._now()
        columns = run_columns({"updated_at": now, **changes})
        if "created_at" in columns:
            columns["ready_at"] = min(columns["created_at"], now)
        if "status" in columns:
            columns["wait_id"] = None
        guard: Guard = ()
        if expect_status is not None:
            guard += (("status", "in", statuses(expect_status, "expect_status")),)
        if expect_owner is not None:
            guard += (("claim_owner", "is", limits.lookup(expect_owner, "expect_owner", limits.NAME)),)
        change = Change(guard, columns, now, moves=not _PLACING.isdisjoint(columns))
        row, found = self._runs.change(lookup_id(id), change)
        if row is None:
            raise refusal(found["id"], guard, found) if found else not_found(id)
        if row["status"] != "running":
            self._hints.let_go(row["id"])
        return to_run(row)

    def find(
        self,
        *,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: Id | None = None,
        labels: Mapping[str, str] | None = None,
        parent: Id | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        limit: int | None = None,
        offset: int = 0,
        order: Order = "asc",
    ) -> Page[Run]:
        """A page by `created_at`, then id. Counting `total` visits every match; `find_after` does not."""
        query = _query(agent, status, concurrency_key, labels, parent, since, before, order)
        found, total = self._page(
            query._replace(
                limit=limits.page_size(limit), offset=limits.integer(offset, "offset", limits.INT64)
            )
        )
        return Page([to_run(row) for row in found], total)

    def find_or_fail(
        self,
        *,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: Id | None = None,
        labels: Mapping[str, str] | None = None,
        parent: Id | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        limit: int | None = None,
        offset: int = 0,
        order: Order = "asc",
    ) -> Page[Run]:
        page = self.find(
            agent=agent,
            status=status,
            concurrency_key=concurrency_key,
            labels=labels,
            parent=parent,
            since=since,
            before=before,
            limit=limit,
            offset=offset,
            order=order,
        )
        if not page.data:
            raise RepositoryNotFoundError("runs")
        return page

    def find_after(
        self,
        after: Run | None,
        *,
        limit: int,
        agent: str | None = None,
        status: Statuses | None = None,
        concurrency_key: Id | None = None,
        labels: Mapping[str, str] | None = None,
        parent: Id | None = None,
        since: datetime | None = None,
        before: datetime | None = None,
        order: Order = "asc",
    ) -> list[Run]:
        """The page that follows the run `after`, or the first page. Its cost does not grow with the table."""
        query = _query(agent, status, concurrency_key, labels, parent, since, before, order)
        query = query._replace(limit=limits.integer(limit, "limit", limits.INT64))
        if after is not None:
            limits.instance(after, Run, "after")
            created_at = limits.moment(after.created_at, "after.created_at")
            query = query._replace(after=(created_at, limits.identifier(after.id, "after.id", limits.ID)))
        return [to_run(row) for row in self._list(query)]

    def claim(self, id: Id, owner: Id, ttl: timedelta) -> bool:
        """Wins if the run has no live claim, not even by `owner`. The status plays no part."""
        now = self._now()
        columns: RunColumns = {
            "claim_owner": limits.identifier(owner, "owner", limits.NAME),
            "claim_expires_at": limits.deadline(now, ttl, "ttl"),
        }
        guard: Guard = (("claim_expires_at", "unset or by", now),)
        return self._runs.change_claim(lookup_id(id), Change(guard, columns, now))

    def renew_claim(self, id: Id, owner: Id, ttl: timedelta) -> bool:
        """Moves the expiry of `owner`'s live claim to now + `ttl`."""
        now = self._now()
        guard: Guard = (
            ("claim_owner", "is", limits.identifier(owner, "owner", limits.NAME)),
            ("claim_expires_at", "after", now),
            ("claim_lapsed", "not true", None),
        )
        columns: RunColumns = {"claim_expires_at": limits.deadline(now, ttl, "ttl")}
        return self._runs.change_claim(lookup_id(id), Change(guard, columns, now))

    @abstractmethod
    def _list(self, query: RunQuery) -> list[RunRow]: ...

    @abstractmethod
    def _page(self, query: RunQuery) -> tuple[list[RunRow], int]: ...
