"""The runs as a backend keeps them. `runs`, `steps` and `queue` each hold one of these."""

from abc import ABC, abstractmethod
from typing import Final, NamedTuple

from chamvi_store_db import limits
from chamvi_store_db.errors import RunNotFoundError, invalid
from chamvi_store_db.records.runs import UNFINISHED
from chamvi_store_db.repositories.waiting import Wakeups
from chamvi_store_db.rows.conversation_checks import unknown_scope
from chamvi_store_db.rows.guards import Change, passes
from chamvi_store_db.rows.runs import RunRow


class Ties(NamedTuple):
    """What may tie a run to others. It is a guess that saves work: a wrong one costs a second try."""

    keyed: bool
    awaited: bool


ANY_TIES: Final = Ties(keyed=True, awaited=True)


class Attempt(NamedTuple):
    changed: RunRow | None
    found: RunRow | None = None
    """The run that failed the guard. If both are `None`, it is unknown."""


def lookup_id(id: object, field: str = "id") -> str | None:
    return limits.lookup(id, field, limits.ID)


def not_found(id: object) -> RunNotFoundError:
    return RunNotFoundError(limits.spelling(id, "id"))


def may_wake(change: Change) -> bool:
    return change.moves or "status" in change.columns or "claim_owner" in change.columns


class RunTable(ABC):
    """Each write also keeps the keys' lines in order, and wakes the runs that wait for one that it ends."""

    in_transaction: bool
    wakeups: Wakeups

    @abstractmethod
    def insert(self, row: RunRow) -> bool:
        """Whether the run is new. Raises `unknown_scope()`, with nothing written."""

    @abstractmethod
    def get(self, id: str | None) -> RunRow | None: ...

    @abstractmethod
    def knows_scope(self, scope_id: str) -> bool: ...

    @abstractmethod
    def change_claim(self, id: str | None, change: Change) -> bool:
        """Whether a change that only sets the claim passed its guard."""

    @abstractmethod
    def try_change(self, id: str | None, change: Change, ties: Ties) -> RunRow | None:
        """`None` if the run is unknown, fails the guard, would get an unknown scope, or has other ties."""

    def change(self, id: str | None, change: Change, ties: Ties = ANY_TIES) -> Attempt:
        while (changed := self.try_change(id, change, ties)) is None:
            found = self.get(id)
            if found is None or not passes(found, change.guard):
                return Attempt(None, found)
            if (scope_id := change.columns.get("conversation_scope_id")) and not self.knows_scope(scope_id):
                raise unknown_scope()
            ties = ANY_TIES
        if may_wake(change):
            frees_others = (
                changed["concurrency_key"] is not None or changed["awaited"] or self.wakeups.saw_limits
            )
            if frees_others or changed["status"] in UNFINISHED:
                self.announce()
        return Attempt(changed)

    def announce(self) -> None:
        self.wakeups.announce(committed=not self.in_transaction)

    def require_no_transaction(self, call: str) -> None:
        if self.in_transaction:
            raise invalid(
                call, "cannot block inside a transaction, which would hold its locks: call the store"
            )
