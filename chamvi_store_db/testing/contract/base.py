"""What every case of the suite stands on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import pytest

from chamvi_store_db import ChamviError, Run, Store, ValidationError
from chamvi_store_db.testing.clock import ManualClock
from chamvi_store_db.testing.contract.samples import AGENT, START, TTL, make_run

E = TypeVar("E", bound=ChamviError)

BY_CODE_POINT = ["", " b", "B", "Z", "_a", "a", "a-c", "ab", "k1", "k10", "k2", "é", "\uffee", "🐈"]
"""A linguistic collation sorts these differently, and so does UTF-16."""
SHUFFLED = BY_CODE_POINT[1::2] + BY_CODE_POINT[-2::-2]


def each(argument: str, table: Mapping[str, object]) -> pytest.MarkDecorator:
    """Runs a case for each value of `table`, under the name of its key."""
    return pytest.mark.parametrize(argument, list(table.values()), ids=list(table))


def ids(records: Iterable[Any]) -> list[str]:
    return [record.id for record in records]


class Cases:
    """Gives each case an empty store's repositories and its clock as attributes."""

    @pytest.fixture
    def clock(self) -> ManualClock:
        return ManualClock(START)

    @pytest.fixture(autouse=True)
    def _bind(self, store: Store, clock: ManualClock) -> None:
        self.subject, self.time = store, clock
        self.runs, self.steps, self.checkpoints = store.runs, store.steps, store.checkpoints
        self.idempotency, self.locks, self.effects = store.idempotency, store.locks, store.effects
        self.state, self.artifacts, self.revisions = store.state, store.artifacts, store.agent_revisions

    def extra(self, path: str) -> Any:
        """A part that the protocols do not ask for, such as `locks.renew`. Without it the case is skipped."""
        try:
            part = attrgetter(path)(self.subject)
        except AttributeError:
            part = None
        return pytest.skip(f"the store has no {path}") if part is None else part

    @property
    def queue(self) -> Any:
        return self.extra("queue")

    @property
    def retention(self) -> Any:
        return self.extra("retention")

    def add(self, id: str = "run", **fields: Any) -> Run:
        run = make_run(id, **fields)
        assert self.runs.insert(run) is True
        return run

    def stored(self, id: str = "run") -> Run:
        return self.runs.find_one_or_fail(id)

    def take(self, id: str = "run", **fields: Any) -> Run:
        """Adds a run and claims it through the queue."""
        self.add(id, **fields)
        taken: list[Run] = self.queue.claim_next("worker", TTL)
        assert ids(taken) == [id]
        return taken[0]

    def contents(self) -> object:
        """What is stored under the names that the samples and the cases use."""
        return (
            self.runs.find(),
            self.steps.find("run"),
            self.checkpoints.find_one("run"),
            self.effects.find_one("key"),
            self.state.find(AGENT),
            self.state.find_documents(AGENT, "docs"),
            self.artifacts.find("run"),
            self.revisions.find(),
        )

    @contextmanager
    def refused(
        self, error: type[E], match: str | None = None, *, watch: Callable[[], object] | None = None
    ) -> Iterator[pytest.ExceptionInfo[E]]:
        """The block raises `error` and writes nothing."""
        watch = watch or self.contents
        before = watch()
        with pytest.raises(error, match=match) as caught:
            yield caught
        assert watch() == before

    def rejects(self, write: Callable[[Any], object], values: Iterable[Any]) -> list[ValidationError]:
        """Each value is a `ValidationError`, and none writes anything."""
        before, errors = self.contents(), []
        for value in values:
            with pytest.raises(ValidationError) as caught:
                write(value)
            errors.append(caught.value)
        assert self.contents() == before
        return errors
