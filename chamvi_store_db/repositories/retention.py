"""`store.retention`."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Self

from chamvi_store_db import limits
from chamvi_store_db.errors import InvalidRunStateError, quoted
from chamvi_store_db.limits import Id
from chamvi_store_db.records.conversations import ConversationIdentity
from chamvi_store_db.records.runs import TERMINAL
from chamvi_store_db.repositories.base import Repository
from chamvi_store_db.repositories.conversations.locked_chat import ChatTable
from chamvi_store_db.rows import conversation_checks as checks
from chamvi_store_db.rows import conversation_ids as hashes


def _require_finished(statuses: dict[str, str]) -> None:
    for id, status in statuses.items():
        if status not in TERMINAL:
            raise InvalidRunStateError(
                f"run {quoted(id)} is {status}, expected {' or '.join(TERMINAL)}; cancel it first", run_id=id
            )


class Retention(Repository):
    _chats: ChatTable

    def purge_finished(self, before: datetime, *, agent: str | None = None, dry_run: bool = False) -> int:
        """Deletes the runs that ended before then, with all that is theirs, in short batches.

        Spares a run that an unfinished run, a live idempotency key, a turn or a foreign key still needs.
        """
        before = limits.moment(before, "before")
        if agent is not None and (agent := limits.lookup(agent, "agent", limits.AGENT)) is None:
            return 0
        total = 0
        for ids in self._purge(before, agent, dry_run):
            total += len(ids)
            self._forget([] if dry_run else ids)
        return total

    def purge_streams(self, before: datetime, *, dry_run: bool = False) -> int:
        """Deletes the streams that were last written before then, in short batches. Returns how many.

        Spares one that belongs to an unfinished run, or whose last fenced change came from one.
        """
        return self._purge_streams(limits.moment(before, "before"), dry_run)

    def delete_run(self, id: Id) -> bool:
        """Deletes a finished run, all that is its own and the keys that name it. `False` if unknown."""
        wanted = limits.lookup(id, "id", limits.ID)

        def work(repository: Self) -> bool:
            statuses = repository._lock_run(wanted)
            repository._require_deletable(statuses, None)
            if statuses:
                repository._delete(list(statuses))
            self._forget(statuses)
            return bool(statuses)

        return self._atomically(work)

    def erase_conversation(self, identity: ConversationIdentity) -> int:
        """Erases a chat, its identity, its runs and their children, all or nothing. Returns how many runs.

        An unfinished run is an `InvalidRunStateError` whose `run_id` says what to cancel.
        """
        scope_id = hashes.digest(checks.identity(identity))

        def work(repository: Self) -> int:
            chat = repository._chats.lock(scope_id, "exclusive")
            if chat is None or chat.erased:
                return 0
            if chat.owner is not None:
                _require_finished(repository._lock_run(chat.owner))
            statuses = dict(sorted(repository._lock_bound_runs(scope_id).items()))
            repository._require_deletable(statuses, scope_id)
            if chat.owner is not None:
                chat.end([])
            chat.advance(self._now(), drop=("items", "notes", "receipts", "identity"))
            repository._delete(list(statuses))
            self._forget(statuses)
            return len(statuses)

        return self._atomically(work)

    def _forget(self, ids: Iterable[str]) -> None:
        for id in ids:
            self._hints.let_go(id)

    def _require_deletable(self, statuses: dict[str, str], erased_scope_id: str | None) -> None:
        _require_finished(statuses)
        for id, scope_id in self._turns(list(statuses)) if statuses else ():
            if scope_id != erased_scope_id:
                raise InvalidRunStateError(
                    f"run {quoted(id)} holds a conversation's turn, expected none; end that turn first",
                    run_id=id,
                )

    @abstractmethod
    def _purge(self, before: datetime, agent: str | None, dry_run: bool) -> Iterator[list[str]]:
        """The ids of each batch that it deletes."""

    @abstractmethod
    def _purge_streams(self, before: datetime, dry_run: bool) -> int: ...

    @abstractmethod
    def _lock_run(self, id: str | None) -> dict[str, str]:
        """The run's status by its id, or nothing."""

    @abstractmethod
    def _lock_bound_runs(self, scope_id: str) -> dict[str, str]:
        """The statuses by id of the chat's runs, and of their descendants of kind "child"."""

    @abstractmethod
    def _turns(self, ids: list[str]) -> list[tuple[str, str]]:
        """In order, the run id and the scope id of each turn that one of these runs holds."""

    @abstractmethod
    def _delete(self, ids: list[str]) -> None:
        """Deletes the runs, all that is theirs and the keys that name them."""
