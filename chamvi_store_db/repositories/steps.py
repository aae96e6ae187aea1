"""`store.steps`."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Final, NamedTuple

from chamvi_store_db import limits
from chamvi_store_db.errors import RunNotFoundError
from chamvi_store_db.limits import Id
from chamvi_store_db.protocols import StepRepository
from chamvi_store_db.records.runs import UNFINISHED, Step
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.run_table import RunTable, lookup_id, not_found
from chamvi_store_db.repositories.waiting import SharedPoll
from chamvi_store_db.rows.steps import StepRow, step_row, to_step

PAGE: Final = 200
"""The most steps that one look gives a follower."""


class Cursor(NamedTuple):
    run_id: str
    seq: int
    """That of the last step seen, or 0."""


class Start(NamedTuple):
    seq: int
    skipped: int


class News(NamedTuple):
    steps: list[tuple[int, StepRow]]
    """The next `PAGE` steps in the order stored, each after its `seq`."""
    status: str | None
    """The run's, from the same snapshot. `None` if it is gone."""


class Steps(Repository, StepRepository):
    _runs: RunTable
    _poll: SharedPoll[Cursor, News]
    """It answers a cursor if steps follow it, or if its run has ended or is gone."""

    def insert(self, step: Step) -> None:
        """Appends a step, unless the run has one with its key. Equal indexes and gaps are allowed."""
        row = step_row(step)
        if not self._insert(row):
            raise RunNotFoundError(row["run_id"])

    def find(self, run_id: Id) -> list[Step]:
        """The run's steps by index, then by insertion."""
        return [to_step(row) for row in self._list(lookup_id(run_id, "run_id"))]

    def find_or_fail(self, run_id: Id) -> list[Step]:
        return super().find_or_fail(limits.spelling(run_id, "run_id"))

    def follow(self, run_id: Id, *, after: int = 0) -> Iterator[Step]:
        """The run's steps in the order stored, less the first `after`, then each new one until it ends."""
        self._runs.require_no_transaction("steps.follow")
        id, skip = lookup_id(run_id, "run_id"), limits.integer(after, "after", limits.INT64)
        if id is None or (start := self._seek(id, skip)) is None:
            raise not_found(run_id)
        cursor, skip = Cursor(id, start.seq), skip - start.skipped
        news = self._poll.look([cursor]).get(cursor)
        while True:
            news = news or self._poll.wait(id, cursor)
            if news is None or news.status is None:
                # The shared look may not see this caller's rows, under row-level security.
                news = self._poll.look([cursor]).get(cursor)
            if news is None:
                continue
            for seq, row in news.steps:
                cursor, skip = Cursor(id, seq), skip - 1
                if skip < 0:
                    yield to_step(row)
            if len(news.steps) == PAGE:
                news = self._poll.look([cursor]).get(cursor)
            elif news.status in UNFINISHED:
                news = None
            else:
                return

    @abstractmethod
    def _insert(self, row: StepRow) -> bool:
        """`False` for an unknown run."""

    @abstractmethod
    def _list(self, run_id: str | None) -> list[StepRow]: ...

    @abstractmethod
    def _seek(self, run_id: str, count: int) -> Start | None:
        """Where the run's first `count` steps end, or all if it has fewer. `None` if it is unknown."""
